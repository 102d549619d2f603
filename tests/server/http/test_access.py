"""Keys and origins."""

import logging

import aiohttp
import pytest

from nybble.server.http.access import Access
from nybble.server.page.files import PAGE_ROUTES

KEY = {"Authorization": "Bearer second"}
PAGE, STRANGER = "http://localhost:3000", "http://localhost:3000.example"
ASKING = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-a"}
locked = pytest.mark.parametrize("access", [Access(["first", "second"], [PAGE.upper() + "/"])])


async def handshake(client, **options):
    try:
        async with client.session.ws_connect("/v1/ws", **options) as connection:
            await connection.send_json({"id": 0, "type": "completions", "body": {"prompt": "X"}})
            return (await connection.receive_json())["type"]
    except aiohttp.WSServerHandshakeError as refusal:
        return refusal.status


@locked
async def test_every_route_but_health_and_the_page_needs_a_key(client, engine):
    routes = {(each.method, each.resource.canonical) for each in client.routes.runner().app.router.routes()}
    assert len(routes) > 10
    for method, path in [*routes, ("GET", "/nothing"), ("GET", "/health/"), ("OPTIONS", "/v1/models")]:
        response = await client.session.request(method, path)
        is_open = path in ("/health", "/ready", *PAGE_ROUTES)
        assert response.status == (200 if is_open else 401), (method, path)
        assert (await client.session.request(method, path, headers=KEY)).status != 401
    assert engine.started.empty()


@locked
async def test_what_counts_as_the_key(client):
    for header in ["Bearer first", "bearer  second"]:
        assert (await client.session.get("/v1/models", headers={"Authorization": header})).status == 200
    for header in ["", "Bearer", "Bearer firs", "Bearer first1", "Bearer FIRST", "Basic first", "Bearer é"]:
        response = await client.session.get("/v1/models", headers={"Authorization": header})
        assert (response.status, response.headers["WWW-Authenticate"]) == (401, "Bearer")
        assert (await response.json())["error"]["code"] == "invalid_api_key"


@locked
async def test_a_websocket_bears_the_key_as_a_header_or_a_protocol(client, caplog):
    caplog.set_level(logging.DEBUG)
    assert await handshake(client) == await handshake(client, protocols=["bearer.third"]) == 401
    assert (
        await handshake(client, headers=KEY) == await handshake(client, protocols=["bearer.first"]) == "chunk"
    )
    assert not {"first", "second", "third"} & set(caplog.text.replace(".", " ").replace("'", " ").split())


async def test_cors_is_off_unless_asked(client):
    response = await client.session.get("/v1/models", headers={"Origin": PAGE})
    preflight = await client.session.options("/v1/completions", headers=ASKING | {"Origin": PAGE})
    assert preflight.status == 403
    assert not [name for name in (*response.headers, *preflight.headers) if name.startswith("Access-Control")]
    assert await handshake(client, origin=PAGE) == await handshake(client, origin="null") == 403
    assert await handshake(client, origin=client.url) == "chunk"


@locked
async def test_an_allowed_page_can_read_streams_and_errors(client):
    preflight = await client.session.options("/v1/completions", headers=ASKING | {"Origin": PAGE})
    assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (204, "authorization,x-a")
    for origin, allowed in [(PAGE, PAGE), (STRANGER, None)]:
        for headers in ({"Origin": origin}, {"Origin": origin} | KEY):
            body = {"prompt": "X", "stream": True}
            async with client.session.post("/v1/completions", json=body, headers=headers) as response:
                assert response.headers.get("Access-Control-Allow-Origin") == allowed
                assert response.headers["Vary"] == "Origin"
    assert await handshake(client, origin=PAGE, headers=KEY) == "chunk"
    assert await handshake(client, origin=STRANGER, headers=KEY) == 403


@pytest.mark.parametrize("access", [Access(origins=["*"])])
async def test_a_star_allows_any_page(client):
    response = await client.session.get("/v1/models", headers={"Origin": STRANGER})
    assert response.headers["Access-Control-Allow-Origin"] == STRANGER
    assert await handshake(client, origin=STRANGER) == "chunk"
