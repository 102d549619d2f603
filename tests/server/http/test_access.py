"""Keys and origins."""

import logging
import socket

import aiohttp
import pytest
from aiohttp.test_utils import TestClient, TestServer

from nybble.server.http.access import Access
from nybble.server.page.files import PAGE_ROUTES
from nybble.tools.lmdeploy import page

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
    routes = {(each.method, each.resource.canonical) for each in client.server.runner().app.router.routes()}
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


BROWSER = {"User-Agent": "Mozilla/5.0", "Accept-Language": "en"}


def page_at(origin, **headers):
    """What a browser sends from a page whose own origin leads to the server."""
    return {"Origin": origin, "Host": origin.partition("://")[2]} | headers


async def outcomes(client, headers):
    """The statuses of a plain-text POST, a WebSocket, and a GET, which a browser sends with no origin."""
    post = await client.session.post("/v1/completions", data='{"prompt": "X"}', headers=headers)
    opened = await handshake(client, headers=headers)
    as_browser = {name: value for name, value in headers.items() if name != "Origin"} | BROWSER
    get = await client.session.get("/v1/models", headers=as_browser if "Origin" in headers else headers)
    return [post.status, 200 if opened == "chunk" else opened, get.status]


@pytest.mark.parametrize("origin", [STRANGER, "null", "http://127.0.0.1:1"])
async def test_a_foreign_page_can_post_nowhere(client, engine, origin):
    routes = client.server.runner().app.router.routes()
    for path in [route.resource.canonical for route in routes if route.method == "POST"]:
        response = await client.session.post(path, data='{"prompt": "X"}', headers={"Origin": origin})
        assert response.status == 403 and origin in (await response.json())["error"]["message"]
    assert engine.started.empty()


@pytest.mark.parametrize(
    "name", ["evil.example:23333", "127.0.0.1.example", "localhost.example", "box.local"]
)
async def test_a_page_whose_name_was_rebound_to_us_is_refused(client, engine, name):
    assert await outcomes(client, page_at(f"http://{name}")) == [403] * 3
    assert engine.started.empty()
    assert (await client.session.get("/health", headers=BROWSER | {"Host": name})).status == 200


@pytest.mark.parametrize(
    ("access", "headers"),
    [
        *((Access(), {"Host": name}) for name in ("nybble.default.svc", "cuda:23333", "llm.example")),
        *((Access(), page_at(f"http://{name}")) for name in ("localhost:8080", "10.0.0.5:80", "[::1]:1")),
        (Access(), page_at(f"http://{socket.gethostname()}:23333")),
        (Access(), page_at("https://llm.example", **{"Sec-Fetch-Site": "same-origin"})),
        (Access(), {"Origin": "https://llm.example", "Sec-Fetch-Site": "same-origin"}),
        (Access(["second"]), page_at("http://llm.example") | KEY),
        (Access(origins=["http://llm.example"]), page_at("http://llm.example")),
    ],
)
async def test_programs_proxies_and_our_own_page_get_through(client, headers):
    assert await outcomes(client, headers) == [200] * 3


async def test_a_server_on_the_network_goes_by_private_names_too(client):
    client.server._access = Access(host="0.0.0.0")
    for name, status in [("box", 200), ("box.local", 200), ("box.example", 403)]:
        assert await outcomes(client, page_at(f"http://{name}:23333")) == [status] * 3


async def test_the_page_of_serve_gradio_keeps_the_same_rules(client, engine):
    body = '{"messages": [{"role": "user", "content": "X"}]}'
    async with TestClient(TestServer(await page._application(client.url, Access()))) as proxy:
        for headers, status in [(page_at("http://evil.example"), 403), (page_at("http://localhost:1"), 200)]:
            assert (await proxy.post("/v1/chat/completions", data=body, headers=headers)).status == status
    assert engine.started.qsize() == 1
