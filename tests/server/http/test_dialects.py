"""The transport and the neutral request know no API, so a new one needs only handlers and a `Dialect`."""

import subprocess
import sys

import aiohttp
import msgspec
import pytest
from aiohttp import web

from nybble.server.api.openai.errors import OPENAI
from nybble.server.api.routes import ROUTES
from nybble.server.generate.request import Conversation, GenerationRequest
from nybble.server.http.access import Access
from nybble.server.http.admission import Admission
from nybble.server.http.listener import listen, url_of
from nybble.server.http.route import Dialect, Route
from nybble.server.http.server import HttpServer

IMPORTED = """
import importlib, pkgutil, sys
package = importlib.import_module("nybble.server." + sys.argv[1])
for module in pkgutil.iter_modules(package.__path__, package.__name__ + "."):
    importlib.import_module(module.name)
print(*{name.split(".")[2] for name in sys.modules if name.startswith("nybble.server.")})
"""


@pytest.mark.parametrize(("package", "above"), [("generate", {"api", "http"}), ("http", {"api"})])
def test_nothing_is_imported_from_above(package, above):
    imported = set(subprocess.check_output([sys.executable, "-c", IMPORTED, package], text=True).split())
    assert "engine" in imported and not imported & above


class Problem(msgspec.Struct):
    why: str


async def say(llm, body, context):
    request = GenerationRequest(inputs=Conversation([{"role": "user", "content": body["text"]}]))
    output = await llm.generate(request, context)
    return lambda send: output.run(lambda choice, part: send(msgspec.json.encode(part.text)))


def named_event(data):
    return b"event: %b\ndata: %b\n\n" % (b"error" if b"why" in data else b"text", data)


async def test_another_api_has_its_own_errors_and_events_and_the_same_limits(client, engine):
    dialect = Dialect(lambda error: Problem(str(error)[:12]), Problem, b"data: end\n\n", named_event)
    routes = (*ROUTES, Route("/say", say, Problem, Problem, dialect))
    server = HttpServer(routes, {}, OPENAI, Access(["key"]), Admission())
    server.llm, runner = client.server.llm, server.runner()
    await runner.setup()
    with listen("127.0.0.1", 0) as listener:
        await web.SockSite(runner, listener).start()
        async with aiohttp.ClientSession(url_of(listener)) as session:

            async def post(text, path="/say"):
                response = await session.post(path, json={"text": text})
                return response.status, await response.text()

            assert await post("X") == (401, '{"why":"The API key "}')
            assert (await post("X", "/v1/completions"))[1].startswith('{"error":')
            session.headers["Authorization"] = "Bearer key"
            events = 'event: text\ndata: "o"\n\nevent: text\ndata: "k"\n\n'
            assert await post("X") == (200, f"{events}data: end\n\n")
            assert await post("X" * 30_000) == (400, '{"why":"This model\'s"}')
            engine.say(b"", "error", error="broken")
            assert await post("X") == (200, 'event: error\ndata: {"why":"broken"}\n\ndata: end\n\n')
        await runner.cleanup()
