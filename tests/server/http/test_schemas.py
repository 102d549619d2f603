"""Replies against OpenAI's published schemas, and against the server's own OpenAPI document."""

import json

import jsonschema
import pytest

from nybble.server.page.files import PAGE_ROUTES

CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "X"}]}
TOOLS = {"tools": [{"type": "function", "function": {"name": "f"}}]}
EXTRAS = {"n": 2, "return_token_ids": True, "stream_options": {"include_usage": True}}
BODIES = [
    CHAT,
    CHAT | TOOLS | EXTRAS | {"logprobs": True, "top_logprobs": 1},
    {"model": "tiny", "prompt": "X"},
    {"model": "tiny", "prompt": ["X", "Y"], "logprobs": 1} | EXTRAS,
    {"model": "tiny", "prompt": "X", "logprobs": 1, "echo": True},
]


@pytest.fixture(autouse=True)
def a_thought_and_a_call(engine, serve_checkpoint):
    serve_checkpoint("</think>{{ messages[0].content }}")
    said = '<think>é</think>So<tool_call>{"name": "f"}</tool_call>'
    engine.say(said.encode(), "stop", together=4, top=((0xE5, -0.5),))


def faults(value, reference, document):
    """Where the value breaks the schema, with * for an index."""
    validator = jsonschema.Draft202012Validator(reference | {"components": document["components"]})
    paths = (error.absolute_path for error in validator.iter_errors(value))
    return {".".join("*" if isinstance(step, int) else step for step in path) for path in paths}


def allow_nullable(schema):
    """The document mixes OpenAPI 3.0's `nullable` into 3.1, where a validator would pass over it."""
    return {"anyOf": [schema, {"type": "null"}]} if schema.get("nullable") is True else schema


async def test_against_openais(client, fixtures):
    document = json.loads((fixtures / "openai-schemas.json").read_text("utf-8"), object_hook=allow_nullable)

    def against(name, value):
        return faults(value, {"$ref": f"#/components/schemas/{name}"}, document)

    for body in BODIES:
        plain, chunks = await client.plain(body), await client.sse(body)
        if "messages" in body:
            assert not against("CreateChatCompletionResponse", plain)
            assert not any(against("CreateChatCompletionStreamResponse", chunk) for chunk in chunks)
            continue
        # The two deviations that docs/api.md lists.
        first_token = {"choices.*.logprobs"} if "echo" in body else set()
        assert against("CreateCompletionResponse", plain) == first_token
        found = set().union(*(against("CreateCompletionResponse", chunk) for chunk in chunks))
        assert found == first_token | {"choices.*.finish_reason"}
    assert not against("ErrorResponse", await client.plain({}, 400))
    assert not against("ListModelsResponse", await (await client.session.get("/v1/models")).json())
    assert not against("Model", await (await client.session.get("/v1/models/tiny")).json())


async def test_against_our_own(client):
    document = await (await client.session.get("/openapi.json")).json()
    routes = {(each.method, each.resource.canonical) for each in client.server.runner().app.router.routes()}
    described = {(method.upper(), path) for path, methods in document["paths"].items() for method in methods}
    assert described == {route for route in routes if route[0] != "HEAD" and route[1] not in PAGE_ROUTES}

    def against(entry, value):
        return faults(value, entry["content"]["application/json"]["schema"], document)

    posts = [("/v1/chat/completions" if "messages" in body else "/v1/completions", body) for body in BODIES]
    for path, body in [*posts, ("/tokenize", CHAT), ("/detokenize", {"tokens": [1]})]:
        operation = document["paths"][path]["post"]
        assert not against(operation["requestBody"], body)
        assert against(operation["requestBody"], body | {"model": 1}) == {"model"}
        replies = [await (await client.session.post(path, json=body)).json()]
        replies += await client.sse(body) if path.startswith("/v1") else []
        assert not any(against(operation["responses"]["200"], reply) for reply in replies)
        assert not against(operation["responses"]["default"], await client.plain({}, 400))

    response = {"input": "X", "tools": [{"type": "function", "name": "f"}], "max_output_tokens": 99}
    message = CHAT | {"tools": [{"name": "f", "input_schema": {}}], "max_tokens": 99}
    for path, body in [
        ("/v1/responses", response),
        ("/v1/responses/input_tokens", response),
        ("/v1/messages", message),
        ("/v1/messages/count_tokens", message),
    ]:
        operation = document["paths"][path]["post"]
        assert not against(operation["requestBody"], body)
        for status, sent in (("200", body), ("default", {})):
            reply = await (await client.session.post(path, json=sent)).json()
            assert not against(operation["responses"][status], reply)
