import asyncio
import json
from types import SimpleNamespace

import pytest

from nybble.server.api.responses.store import ResponseStore, item_id
from nybble.server.generate.errors import RequestError
from nybble.server.http import upload
from nybble.tools.replicas import intake


def request(*chunks, path=b"/v1/completions", stall=0, key="k"):
    async def stream():
        for chunk in chunks:
            yield chunk
        await asyncio.sleep(stall)

    headers = {"Connection": "close", "Authorization": f"Bearer {key}", "Host": "h", "Origin": "http://h"}
    scope = {"root_path": "/m", "raw_path": b"/m" + path, "query_string": b"a=%20"}
    return SimpleNamespace(method="POST", scope=scope, headers=headers, stream=stream)


async def status_of(reader, given):
    try:
        async with reader.proxied(given):
            return 200
    except RequestError as error:
        return error.status


async def test_bodies_are_limited_alone_together_and_in_time(monkeypatch):
    monkeypatch.setattr(intake, "MAX_BODY_BYTES", 20)
    monkeypatch.setattr(intake, "MAX_HELD_BYTES", 30)
    reader = intake.RequestIntake()
    async with reader.proxied(request(b'{"prompt"', b':"hello"}')) as proxied:
        assert (proxied.target, proxied.body) == ("/v1/completions?a=%20", b'{"prompt":"hello"}')
        assert proxied.headers == [("authorization", "Bearer k")] and proxied.prefixes.hashes
        assert await status_of(reader, request(bytes(10), bytes(10))) == 429
    assert not proxied.is_open
    assert await status_of(reader, request(bytes(20), bytes(1))) == 413
    assert await status_of(reader, request(bytes(20))) == 200
    monkeypatch.setattr(upload, "BODY_SECONDS", 0.01)
    assert await status_of(reader, request(b"{", stall=60)) == 408


async def test_no_hash_is_shared_across_keys_or_salts():
    async def hashes(key, **fields):
        body = json.dumps({"messages": [{"role": "user", "content": "secret " * 200}]} | fields).encode()
        async with intake.RequestIntake().proxied(request(body, key=key)) as proxied:
            return set(proxied.prefixes.hashes)

    apart = [
        await hashes("a"),
        await hashes("b"),
        await hashes("a", cache_salt="s"),
        await hashes("a", extra_key="t"),
    ]
    assert apart[0] == await hashes("a", seed=1) and len(apart[0]) > 1
    assert len(set.union(*apart)) == 4 * len(apart[0])


async def test_a_stored_response_is_sought_where_it_was_made():
    async def candidates(body=None, path="/v1/responses", replicas="abc"):
        given = request(json.dumps(body).encode(), path=path.encode())
        async with intake.RequestIntake().proxied(given) as proxied:
            return "".join(proxied.candidates(list(replicas)))

    id = ResponseStore("b").new_id()
    item = {"id": item_id("msg", id, 1)}
    assert await candidates({"previous_response_id": id}) == "b"
    assert await candidates({"input": ["x", item | {"type": "item_reference"}]}) == "b"
    assert await candidates(path=f"/v1/responses/{id}") == "b"
    assert await candidates({"input": [item | {"role": "assistant", "content": "x"}]}) == "abc"
    assert await candidates({"previous_response_id": id}, replicas="ac") == "ac"


@pytest.mark.parametrize("path", [b"*", b"@elsewhere.invalid/"])
async def test_a_target_cannot_change_the_replicas_address(path):
    assert await status_of(intake.RequestIntake(), request(path=path)) == 400


async def test_a_replica_is_told_the_clients_address_and_not_its_claim():
    given = request()
    given.scope["client"], given.headers["X-Forwarded-For"] = ("127.0.0.7", 1), "claimed"
    async with intake.RequestIntake().proxied(given) as proxied:
        assert [value for name, value in proxied.headers if name == "x-forwarded-for"] == ["127.0.0.7"]
