"""Keys, limits and cancellation are the same on every API, and each refusal has that API's shape."""

import asyncio

import aiohttp
import pytest

from nybble.server.http.access import Access

USER = [{"role": "user", "content": "X"}]
BODIES = {
    "/v1/chat/completions": {"messages": USER},
    "/v1/responses": {"input": USER},
    "/v1/messages": {"messages": USER, "max_tokens": 9},
}
ANTHROPIC_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    405: "invalid_request_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
every_api = pytest.mark.parametrize("route", BODIES)


@pytest.fixture
def access():
    return Access(["a", "b"], ["https://ours.example"])


@every_api
async def test_each_refusal_has_the_apis_shape(client, route):
    async def refused(status, path=route, method="POST", **request):
        request = {"headers": {"x-api-key": "a"}} | (
            request if "data" in request else {"json": body} | request
        )
        response = await client.session.request(method, path, **request)
        reply = await response.json()
        assert response.status == status and reply["error"]["message"]
        assert ("Retry-After" in response.headers) == (status in (429, 503))
        if route == "/v1/messages":
            assert (reply["type"], reply["error"]["type"]) == ("error", ANTHROPIC_TYPES[status])
        else:
            assert reply.keys() == {"error"} and reply["error"].keys() == {"message", "type", "param", "code"}

    body, server = BODIES[route], client.server
    await refused(400, data=b"{")
    await refused(401, headers={})
    await refused(401, headers={"x-api-key": "c"})
    await refused(403, headers={"x-api-key": "a", "Origin": "https://theirs.example"})
    await refused(404, json=body | {"model": "another"})
    await refused(404, f"{route}/batches", "GET")
    await refused(405, method="GET")
    server.llm.max_body_bytes = 200
    await refused(413, data=b" " * 201)
    server.admission.sequences.total = 2 * server.admission.max_sequences
    await refused(429)
    server.llm = None
    await refused(503)


@every_api
async def test_a_key_is_one_caller_in_either_header(client, engine, route):
    for headers in ({"x-api-key": "a"}, {"Authorization": "Bearer a"}, {"x-api-key": "b"}):
        assert (await client.session.post(route, json=BODIES[route], headers=headers)).status == 200
    first, same, other = (engine.started.get_nowait().request.caller for _ in range(3))
    assert first == same != other


@every_api
@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_cancels_its_request(client, engine, route, stream):
    engine.say(b"abc", finish=None)
    body = BODIES[route] | {"stream": stream}

    async def wait_for_ever():
        async with client.session.post(route, json=body, headers={"x-api-key": "a"}) as response:
            await response.read()

    waiting = asyncio.create_task(wait_for_ever())
    generation = await engine.started.get()
    waiting.cancel()
    await asyncio.wait_for(generation.cancelled.wait(), 60)
    await asyncio.wait_for(client.server.admission.drain(), 60)


async def test_a_stream_over_http_1_0_has_no_chunks_and_ends(client):
    body = {"messages": USER, "max_tokens": 9, "stream": True}
    async with asyncio.timeout(60), aiohttp.ClientSession(client.url, version=aiohttp.HttpVersion10) as old:
        text = await (await old.post("/v1/messages", json=body, headers={"x-api-key": "a"})).text()
    assert {line.partition(":")[0] for line in text.splitlines()} == {"event", "data", ""}


async def test_a_page_may_send_anthropics_headers_and_delete(client):
    asked = {"Access-Control-Request-Method": "DELETE", "Access-Control-Request-Headers": "x-api-key"}
    response = await client.session.options(
        "/v1/responses/a", headers={"Origin": "https://ours.example"} | asked
    )
    assert "DELETE" in response.headers["Access-Control-Allow-Methods"]
    assert response.headers["Access-Control-Allow-Headers"] == "x-api-key"
