"""What a health probe and two streams see, while other clients send the largest requests."""

from __future__ import annotations

import asyncio
import io
import itertools
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial

import aiohttp
import msgspec

from ....server.limits import MAX_OPEN_REQUESTS
from ...bench.load_traffic import WORDS
from ...bench.load_transports import explain
from ...bench.server_process import Server
from .answers import Fault
from .clients import BUSY_CODE, expect, new_session
from .largest import COMPLETIONS, WEBSOCKET, Hog, hogs
from .vitals import read_vitals

MAX_PAUSE_SECONDS = 0.25
MAX_GROWTH_BYTES = {"front": 1536 << 20, "engine": 512 << 20}  # docs/reliability.md accounts for these
PROBE_SECONDS = 0.01
STREAM = {"prompt": "Go on.", "max_tokens": 500, "ignore_eos": True, "stream": True}


class Interference(msgspec.Struct):
    """The longest pauses beside one kind of request."""

    name: str
    clients: int
    answered: int = 0  # requests of that kind that were answered to the end, or refused as they must be
    refusals: int = 0  # with 429
    health_seconds: float = 0.0
    stream_seconds: float = 0.0  # between two chunks
    first_token_seconds: float = 0.0
    growth: dict[str, int] = {}  # bytes of each kind of process at its peak so far, over its peak when idle

    def cells(self) -> dict[str, str]:
        counts = {"clients": self.clients, "ended": self.answered, "429s": self.refusals}
        pauses = {"/health": self.health_seconds, "stream": self.stream_seconds}
        pauses["first token"] = self.first_token_seconds
        return (
            {"beside": self.name}
            | {name: f"{count:,}" for name, count in counts.items()}
            | {f"{name} ms": f"{1e3 * seconds:.0f}" for name, seconds in pauses.items()}
            | {f"{role} MiB": f"+{size >> 20}" for role, size in self.growth.items()}
        )

    def violations(self, own_model: bool) -> list[str]:
        """With the user's `own_model`, a step may take any time and the KV pool any room."""
        pauses = {"/health": self.health_seconds} | ({} if own_model else {"a stream": self.stream_seconds})
        roles = ["front"] if own_model else ["front", "engine"]
        grown = [role for role, size in self.growth.items() if size > MAX_GROWTH_BYTES[role]]
        found = [f"{who} paused for {x:.2f} s" for who, x in pauses.items() if x > MAX_PAUSE_SECONDS]
        found += [f"the {role} grew by {self.growth[role] >> 20} MiB" for role in roles if role in grown]
        return [f"{words} beside {self.name}" for words in found]


_Action = Callable[[Interference], Awaitable[None]]


class Neighbours:
    def __init__(self, server: Server, seconds: float, timeout: float, seed: int) -> None:
        """Each kind of request is sent for so many `seconds`."""
        self.rows: list[Interference] = []
        self.faults = Counter[str]()
        self._server, self._seconds, self._timeout, self._seed = server, seconds, timeout, seed

    async def run(self) -> None:
        try:
            async with new_session(self._server.url) as self._session:
                text = {"prompt": " ".join(WORDS), "add_special_tokens": False}
                words = await (await self._session.post("/tokenize", json=text)).json()
                idle = await self._peaks()
                for hog in hogs(words["max_model_len"], words["tokens"], self._seed):
                    self.rows.append(row := Interference(hog.name, hog.clients))
                    async with asyncio.timeout(self._seconds + self._timeout):
                        await self._watch(hog, row)
                        row.growth = {role: size - idle[role] for role, size in (await self._peaks()).items()}
        except (aiohttp.ClientError, OSError) as fault:
            self.faults[f"the server no longer answers: {fault!r}"] += 1

    async def _watch(self, hog: Hog, row: Interference) -> None:
        """The watchers go on until the server has released the hogs, which is work too."""
        data, over = msgspec.json.encode(hog.body()), asyncio.Event()
        # One stream has a key of its own, and one is a client of the same key as the hogs.
        streams: list[_Action] = [partial(self._stream, key) for key in ({}, {"Authorization": "Bearer x"})]
        watching = asyncio.gather(*(self._repeat(each, row, over) for each in (self._probe, *streams)))
        await asyncio.sleep(0.1)
        send = partial(self._flood if hog.route == WEBSOCKET else self._post, hog, data)
        with suppress(TimeoutError):
            async with asyncio.timeout(self._seconds):
                await asyncio.gather(*(self._repeat(send, row, over) for _ in range(hog.clients)))
        await asyncio.sleep(2 * MAX_PAUSE_SECONDS)
        over.set()
        await watching

    async def _repeat(self, action: _Action, row: Interference, over: asyncio.Event) -> None:
        try:
            while not over.is_set():
                await action(row)
        except (Fault, aiohttp.ClientError) as fault:
            self.faults[f"{fault}, beside {row.name}"] += 1

    async def _probe(self, row: Interference) -> None:
        began = time.monotonic()
        async with self._session.get("/health", headers={"Connection": "close"}) as response:
            await expect(response, 200)
        row.health_seconds = max(row.health_seconds, time.monotonic() - began)
        await asyncio.sleep(PROBE_SECONDS)

    async def _stream(self, headers: dict[str, str], row: Interference) -> None:
        times = [time.monotonic()]
        async with self._session.post(COMPLETIONS, json=STREAM, headers=headers) as response:
            await expect(response, 200)
            times += [time.monotonic() async for _ in _chunks(response)]
        first, *gaps = (after - before for before, after in itertools.pairwise(times))
        row.first_token_seconds = max(row.first_token_seconds, first)
        row.stream_seconds = max([row.stream_seconds, *gaps])

    async def _post(self, hog: Hog, data: bytes, row: Interference) -> None:
        async with self._session.post(hog.route, data=io.BytesIO(data)) as response:
            if response.status == 429:
                row.refusals += 1
                await asyncio.sleep(int(response.headers["Retry-After"]))
                return
            await expect(response, 400 if hog.ends == "too long" else 200)
            if hog.ends == "unread":
                await asyncio.Future()  # until it is cancelled
            if hog.ends == "too long" and b"context_length_exceeded" not in (body := await response.read()):
                raise Fault(f"HTTP 400: {explain(body)}")
            async for _ in _chunks(response):
                pass
            row.answered += 1

    async def _flood(self, hog: Hog, data: bytes, row: Interference) -> None:
        async with self._session.ws_connect(hog.route) as socket:
            for id in range(MAX_OPEN_REQUESTS):
                await socket.send_bytes(b'{"id":%d,"type":"completions","body":%b}' % (id, data))
                await asyncio.sleep(0)
            for _ in range(MAX_OPEN_REQUESTS):
                while (message := await socket.receive_json())["type"] == "chunk":
                    await asyncio.sleep(0)
                if message["type"] == "error" and message["body"]["error"]["code"] != BUSY_CODE:
                    raise Fault(f"an error on a WebSocket: {message['body']['error']['message']}")
                row.answered += 1

    async def _peaks(self) -> dict[str, int]:
        return read_vitals(self._server.pid, await (await self._session.get("/metrics")).text()).peak


async def _chunks(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """Unparsed, so that the clients' own work is no pause."""
    async for data in response.content.iter_any():
        if error := data.partition(b'data: {"error":')[2]:
            raise Fault(f"an error in mid-stream: {error[:200]!r}")
        yield data
