"""A request chooses a LoRA adapter by name, on every route, and never gets another model than it named."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from nybble.server.engine.ipc.messages import OWN_ADAPTER, Output, Token
from nybble.server.generate.llm import AsyncLLM

USER = [{"role": "user", "content": "X"}]
GENERATING = {
    "/v1/chat/completions": {"messages": USER},
    "/v1/completions": {"prompt": "X"},
    "/v1/responses": {"input": "X"},
    "/v1/messages": {"messages": USER, "max_tokens": 9},
    "/generate": {"prompt": "X"},
}
OTHERS = {
    "/get_ppl": {"input": "XY"},
    "/v1/embeddings": {"input": "X"},
    "/tokenize": {"prompt": "X"},
    "/detokenize": {"tokens": [1]},
    "/v1/encode": {"input": "X"},
    "/v1/messages/count_tokens": {"messages": USER},
    "/v1/responses/input_tokens": {"input": "X"},
}


def serve(client, *adapters):
    old = client.server.llm
    client.server.llm = AsyncLLM(old.names, old.processor, old.engine, adapters=adapters)


@pytest.fixture
def ask(client, engine):
    """The adapter that the engine is asked for, and the name in the reply."""
    serve(client, "sql", "owner/poet")

    async def ask(route="/v1/completions", **fields):
        response = await client.session.post(route, json=GENERATING[route] | fields)
        assert response.status == 200, await response.text()
        return engine.started.get_nowait().request.adapter, (await response.json()).get("model")

    return ask


async def test_every_api_runs_the_named_adapter_and_echoes_it(ask):
    for route in GENERATING:
        for fields, index, name in (
            ({"model": "sql"}, 0, "sql"),
            ({"model": "owner/poet"}, 1, "owner/poet"),
            ({"model": "tiny", "adapter_name": "sql"}, 0, "sql"),
            ({"lora_path": "sql"}, 0, "sql"),
            ({"model": "long-name", "adapter_name": "", "lora_path": []}, None, "tiny"),
            ({}, None, "tiny"),
        ):
            assert await ask(route, **fields) == (index, None if route == "/generate" else name)


async def test_so_do_streams_the_websocket_and_scoring(ask, client, engine):
    for transport in (client.sse, client.websocket):
        assert {chunk["model"] for chunk in await transport({"prompt": "X", "model": "sql"})} == {"sql"}
        assert engine.started.get_nowait().request.adapter == 0
    engine.script = [Output(0, prompt_tokens=(Token(1, -1.0),), finish="length")]
    assert (await client.session.post("/get_ppl", json={"input": "XY", "model": "sql"})).status == 200
    assert engine.started.get_nowait().request.adapter == 0


@pytest.mark.parametrize("adapters", [(), ("sql", "owner/poet")])
async def test_an_unknown_name_is_a_404_everywhere(client, engine, adapters):
    serve(client, *adapters)
    for route, body in (GENERATING | OTHERS).items():
        for field in ("model", "adapter_name", "lora_path"):
            response = await client.session.post(route, json=body | {field: "poet"})
            message = (await response.json())["error"]["message"]
            assert response.status == 404 and "'poet'" in message and all(it in message for it in adapters)
    assert engine.started.empty()


async def test_two_fields_that_name_different_adapters_are_refused(ask, client):
    for fields in ({"model": "sql"}, {"adapter_name": "sql"}):
        reply = await client.plain({"prompt": "X", **fields, "lora_path": "owner/poet"}, 400)
        assert "disagree" in reply["error"]["message"]


async def test_a_models_own_adapter_answers_to_its_names_and_is_not_listed(ask, client):
    serve(client, OWN_ADAPTER, "sql")
    assert await ask() == await ask(model="long-name") == (0, "tiny")
    assert await ask(model="sql") == (1, "sql")
    cards = (await (await client.session.get("/v1/models")).json())["data"]
    listed = [(card["id"], card.get("parent")) for card in cards]
    assert listed == [("tiny", None), ("owner/long-name", None), ("sql", "tiny")]
    assert await (await client.session.get("/v1/models/sql")).json() == cards[2]


async def test_the_log_and_the_metrics_name_the_adapter(ask, client, engine, caplog):
    async def samples(name):
        families = text_string_to_metric_families(await (await client.session.get("/metrics")).text())
        return [sample for family in families for sample in family.samples if sample.name == name]

    async def in_use():
        (info,) = await samples("vllm:lora_requests_info")
        return info.labels["running_lora_adapters"], info.labels["waiting_lora_adapters"]

    caplog.set_level("INFO")
    await ask(model="sql", n=2)
    assert await in_use() == ("", "") and " adapter=sql " in caplog.text
    engine.say(b"", finish=None)
    async with client.post({"prompt": "X", "model": "owner/poet", "stream": True}) as response:
        generation = await engine.started.get()
        assert await in_use() == ("", "owner/poet")
        generation.outputs.put_nowait(Output(0, (Token(65, -1.0),)))
        await response.content.readline()
        assert await in_use() == ("owner/poet", "")
    await generation.cancelled.wait()
    assert await in_use() == ("", "")
    counts = {each.labels["adapter"]: each.value for each in await samples("nybble:adapter_requests_total")}
    assert counts == {"sql": 2, "owner/poet": 1}
