"""The real routes on loopback, in front of an engine that says what the test tells it to.

The tokenizer is the synthetic checkpoint's: token b is the byte b, and ids 317 to 319 are special.
"""

import asyncio
import json
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web

from nybble.models.synthetic import write_checkpoint
from nybble.server.engine.messages import Output, Ready, Token
from nybble.server.http.listener import listen, url_of
from nybble.server.http.routes import Routes
from nybble.server.http.service import Service
from nybble.server.text.tokenizer import Tokenizer


class ScriptedGeneration:
    """Gives its outputs, and then waits for more to be put in its queue."""

    def __init__(self, outputs, **request):
        self.request = SimpleNamespace(**request)
        self.cancelled = asyncio.Event()
        self.outputs = asyncio.Queue()
        for output in outputs:
            self.outputs.put_nowait(output)

    def __aiter__(self):
        return self

    async def __anext__(self):
        return await self.outputs.get()

    def cancel(self):
        self.cancelled.set()


class ScriptedEngine:
    ready = Ready(session_len=20_000, vocab_size=320, summary="scripted")

    def __init__(self):
        self.started = asyncio.Queue()
        self.say(b"ok")

    def say(self, ids, finish="length", *, together=1, top=(), error=None):
        """Every request from now on gets these ids, so many to an output. With no finish, it then hangs."""
        tokens = tuple(Token(token, -1.0 - n, top) for n, token in enumerate(ids))
        self.script = [Output(0, tokens[n : n + together]) for n in range(0, len(tokens), together)]
        if finish:
            last = self.script.pop().tokens if self.script else ()
            self.script.append(Output(0, last, finish=finish, error=error))

    def generate(self, prompt, **request):
        generation = ScriptedGeneration(self.script, prompt=prompt, **request)
        self.started.put_nowait(generation)
        return generation


class Client:
    def __init__(self, session, url, routes):
        self.session, self.url, self.routes = session, url, routes

    @staticmethod
    def kind(body):
        return "chat.completions" if "messages" in body else "completions"

    def post(self, body):
        return self.session.post("/v1/" + self.kind(body).replace(".", "/"), json=body)

    async def plain(self, body, status=200):
        async with self.post(body) as response:
            assert response.status == status, await response.text()
            return await response.json()

    async def sse(self, body):
        async with self.post(body | {"stream": True}) as response:
            assert response.status == 200
            *events, done = filter(None, (await response.text()).splitlines())
        assert done == "data: [DONE]"
        return [json.loads(event.removeprefix("data: ")) for event in events]

    async def websocket(self, body):
        chunks = []
        async with self.session.ws_connect("/v1/ws") as socket:
            await socket.send_json({"id": "a", "type": self.kind(body), "body": body})
            while (message := await socket.receive_json())["type"] == "chunk":
                chunks.append(message["body"])
        assert message == {"id": "a", "type": "done"}
        return chunks


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    return Tokenizer(write_checkpoint(tmp_path_factory.mktemp("model")), vocab_size=320, stop_ids=[0])


@pytest.fixture
async def engine():
    return ScriptedEngine()


@pytest.fixture
async def client(engine, tokenizer):
    routes = Routes()
    routes.service = Service("tiny", tokenizer, engine)
    runner = routes.runner()
    await runner.setup()
    with listen("127.0.0.1", 0) as listener:
        await web.SockSite(runner, listener).start()
        timeout = aiohttp.ClientTimeout(total=60)
        async with aiohttp.ClientSession(url_of(listener), timeout=timeout) as session:
            yield Client(session, url_of(listener), routes)
        await runner.cleanup()
