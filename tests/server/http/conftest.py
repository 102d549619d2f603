"""The real routes on loopback, in front of an engine that says what the test tells it to.

The tokenizer is the synthetic checkpoint's: token b is the byte b, and ids 317 to 319 are special.
"""

import asyncio
import copy
import json
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from msgspec.structs import replace

from nybble.server.api.routes import make_server
from nybble.server.engine.ipc.messages import Output, Ready, Stats, Token
from nybble.server.generate.inputs import InputProcessor
from nybble.server.generate.llm import AsyncLLM
from nybble.server.http.access import Access
from nybble.server.http.listener import BACKLOG, listen, url_of
from nybble.server.text.grammar.check import GrammarChecker
from nybble.tools.dev.synthetic.decoder import CHAT_TEMPLATE, SPECIAL_TOKENS, write_checkpoint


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

    def cancel(self, choice=None):
        if choice is None:
            self.cancelled.set()


class ScriptedEngine:
    ready = Ready(session_len=20_000, vocab_size=320, summary="scripted", pages=40)
    stats = Stats()
    health_error = None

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

    def generate(self, prompt, hold, **request):
        choices = range((1 + len(request["more_prompts"])) * request["n"])
        script = [replace(output, choice=choice) for choice in choices for output in self.script]
        generation = ScriptedGeneration(script, prompt=prompt, **request)
        self.started.put_nowait(generation)
        return generation


class Client:
    def __init__(self, session, url, server, runner):
        self.session, self.url, self.server, self.runner = session, url, server, runner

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
def model(tmp_path_factory):
    return InputProcessor(write_checkpoint(tmp_path_factory.mktemp("model"), eos_token_id=0))


@pytest.fixture(scope="session")
def grammar_checker():
    """One process for all the tests."""
    checker = GrammarChecker()
    yield checker
    checker.close()


@pytest.fixture
def access():
    return Access()


@pytest.fixture
def sent(client, engine):
    """What the engine is asked, for a request."""

    async def sent(body):
        await client.plain(body)
        return engine.started.get_nowait().request

    return sent


@pytest.fixture
def own_tokenizer(client):
    """The served one, for a test to change."""
    model = client.server.llm.processor = copy.copy(client.server.llm.processor)
    model.tokenizer = copy.copy(model.tokenizer)
    return model.tokenizer


@pytest.fixture
def serve_checkpoint(client, tmp_path):
    """Swap in a model with this template, these names for tokens 317 and 318, and this generation config."""

    def swap(template=CHAT_TEMPLATE, special=(), generation=None):
        folder = write_checkpoint(tmp_path, eos_token_id=0, num_hidden_layers=1)
        text = (folder / "tokenizer.json").read_text("utf-8")
        for old, new in zip(SPECIAL_TOKENS, special, strict=False):
            text = text.replace(old, new)
        (folder / "tokenizer.json").write_text(text, "utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
        (folder / "generation_config.json").write_text(json.dumps(generation or {}))
        old = client.server.llm
        client.server.llm = AsyncLLM(["tiny"], InputProcessor(folder), old.engine)
        client.server.llm._grammars = old._grammars

    return swap


@pytest.fixture
async def engine():
    return ScriptedEngine()


@pytest.fixture
async def client(engine, model, access, grammar_checker):
    server = make_server(access)
    server.llm = AsyncLLM(["tiny", "owner/long-name"], model, engine)
    server.llm._grammars = grammar_checker
    runner = server.runner()
    await runner.setup()
    with listen("127.0.0.1", 0) as listener:
        await web.SockSite(runner, listener, backlog=BACKLOG).start()
        timeout = aiohttp.ClientTimeout(total=60)
        async with aiohttp.ClientSession(url_of(listener), timeout=timeout) as session:
            yield Client(session, url_of(listener), server, runner)
        await runner.cleanup()


@pytest.fixture
def prompt_of(client, engine):
    """The prompt that the engine gets for a body, which goes to chat completions unless a route is named."""

    async def prompt_of(body, route="/v1/chat/completions"):
        response = await client.session.post(route, json=body)
        assert response.status == 200, await response.text()
        await response.read()
        while not engine.started.empty():
            generation = engine.started.get_nowait()
        pieces = client.server.llm.processor.tokenizer.vocabulary.pieces
        return b"".join(pieces[token] for token in generation.request.prompt).decode()

    return prompt_of
