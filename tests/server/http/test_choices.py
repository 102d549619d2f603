"""Several prompts and several samples in one request."""

import asyncio

import msgspec

from nybble.gpu.sampling import Sampling
from nybble.server.engine.ipc.messages import Generate, Output, Token
from support.replies import gather

BATCH = {"prompt": ["XY", [90]], "n": 3, "seed": 1, "stream_options": {"include_usage": True}}


async def test_two_prompts_and_three_samples(client, engine):
    engine.script = [msgspec.structs.replace(output, cached_tokens=1) for output in engine.script]
    body = BATCH | {"echo": True}
    for replies in ([await client.plain(body)], await client.sse(body), await client.websocket(body)):
        assert [choice["content"] for choice in gather(replies)] == ["XYok"] * 3 + ["Zok"] * 3
        assert replies[-1]["usage"] == {
            "prompt_tokens": 3,
            "completion_tokens": 12,
            "total_tokens": 15,
            "prompt_tokens_details": {"cached_tokens": 2},
        }


def test_each_choice_has_a_seed_of_its_own_and_keeps_it():
    def seeds(seed):
        return [Generate(0, [1], 1, Sampling(seed=seed)).sampling_of(choice).seed for choice in range(6)]

    one, again, two = seeds(1), seeds(1), seeds(2)
    assert one == again and one[0] == 1
    assert len({*one, *two}) == 12


async def test_each_choice_of_a_chat_gets_its_role_once(client):
    chunks = await client.sse({"messages": [{"role": "user", "content": "X"}], "n": 2})
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    for index in range(2):
        assert [c["delta"].get("role") for c in choices if c["index"] == index] == ["assistant", None]


async def test_a_choice_does_not_wait_for_those_before_it(client, engine):
    engine.say(b"", None)
    async with client.post(BATCH | {"stream": True}) as response:
        generation = await engine.started.get()
        generation.outputs.put_nowait(Output(0, (Token(33, 0.0),), finish="length", choice=4))
        assert b'"index":4,"text":"!"' in await response.content.readline()
    await asyncio.wait_for(generation.cancelled.wait(), 60)


async def test_an_error_in_one_choice_ends_them_all(client, engine):
    engine.say(b"a", None)
    reply = asyncio.create_task(client.plain(BATCH, 500))
    generation = await engine.started.get()
    generation.outputs.put_nowait(Output(0, finish="error", error="broken", choice=2))
    assert (await reply)["error"]["message"] == "broken"
    assert generation.cancelled.is_set()


async def test_usage_so_far_on_every_chunk(client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = await client.sse({"prompt": "X", "stream_options": options})
    assert [(len(each["choices"]), each["usage"]["completion_tokens"]) for each in chunks] == [
        (1, 1),
        (1, 2),
        (0, 2),
    ]
