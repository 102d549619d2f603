"""Sends the traffic, and records when each chunk of each response arrives."""

from __future__ import annotations

import asyncio
from contextlib import aclosing
from dataclasses import dataclass, field
from time import perf_counter

import aiohttp
import msgspec

from ... import NybbleError
from .load_traffic import Json, Traffic
from .load_transports import RequestFailed, Stream, explain, over_sse, over_websocket

TRANSPORTS = {"sse": over_sse, "websocket": over_websocket}


class PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class ReportedUsage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: PromptDetails | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: dict[str, object] | None = None
    finish_reason: str | None = None

    @property
    def has_text(self) -> bool:
        """Content, reasoning or a tool call. Many servers send the role alone, before there is any token."""
        return bool(self.text) or any(value for key, value in (self.delta or {}).items() if key != "role")


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: ReportedUsage | None = None
    error: object = None


@dataclass
class Timing:
    """One request, in seconds on one clock. It has either a `usage` or a `failure`."""

    start: float
    end: float = 0.0
    chunks: list[float] = field(default_factory=list)  # the arrival of each chunk that has text
    usage: ReportedUsage | None = None
    failure: str | None = None


async def run_load(
    traffic: Traffic, url: str, *, transport: str, model: str | None, api_key: str | None, timeout: float
) -> tuple[str, list[Timing]]:
    """The model's name, and a timing for each request."""
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),  # the default would quietly cap the concurrency at 100
        timeout=aiohttp.ClientTimeout(total=None, connect=timeout, sock_read=timeout),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
    ) as session:
        model = model or await _first_model(session, url, timeout)
        bodies = traffic.bodies(model)
        permits = asyncio.Semaphore(traffic.concurrency or traffic.requests)
        async with TRANSPORTS[transport](session, url, traffic.api) as stream, asyncio.TaskGroup() as group:
            start = perf_counter()
            tasks = []
            for body, arrival in zip(bodies, traffic.arrivals(), strict=True):
                await asyncio.sleep(start + arrival - perf_counter())
                await permits.acquire()
                tasks.append(group.create_task(_time_request(stream, body, timeout)))
                tasks[-1].add_done_callback(lambda _: permits.release())
    return model, [task.result() for task in tasks]


async def _first_model(session: aiohttp.ClientSession, url: str, timeout: float) -> str:
    try:
        async with asyncio.timeout(timeout), session.get(f"{url}/v1/models") as response:
            body = await response.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise NybbleError(f"cannot reach {url}: {str(error) or 'no answer'}") from error
    try:
        return str(msgspec.json.decode(body)["data"][0]["id"])
    except (msgspec.DecodeError, LookupError, TypeError) as error:
        raise NybbleError(
            f"{url}/v1/models lists no model (HTTP {response.status}: {explain(body)}); name one with --model"
        ) from error


async def _time_request(stream: Stream, body: Json, timeout: float) -> Timing:
    timing = Timing(start=perf_counter())
    try:
        async with asyncio.timeout(timeout):
            timing.usage = await _read_answer(stream, body, timing.chunks)
    except TimeoutError:
        timing.failure = f"not finished after {timeout:g} s"
    except RequestFailed as error:
        timing.failure = str(error)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        timing.failure = f"a chunk is not in OpenAI's shape: {error}"
    except (aiohttp.ClientError, OSError) as error:
        timing.failure = f"{type(error).__name__}: {error}"
    timing.end = perf_counter()
    return timing


async def _read_answer(stream: Stream, body: Json, times: list[float]) -> ReportedUsage:
    usage = None
    finished = False
    async with aclosing(stream(body)) as chunks:
        async for parsed in chunks:
            chunk = msgspec.convert(parsed, _Chunk)
            if chunk.error:
                raise RequestFailed(explain(chunk.error))
            for choice in chunk.choices or ():
                if choice.has_text:
                    times.append(perf_counter())
                finished = finished or choice.finish_reason is not None
            usage = chunk.usage or usage
    if not finished:
        raise RequestFailed("the stream ended with no finish_reason")
    if usage is None:
        raise RequestFailed("the stream had no usage, so its tokens cannot be counted")
    return usage


async def send_one_request(
    url: str, api_key: str, prompt_tokens: int, output_tokens: int, vocab_size: int | None = None
) -> Timing:
    """Raises if it fails."""
    prompt, output = (prompt_tokens, prompt_tokens), (output_tokens, output_tokens)
    traffic = Traffic(api="completions", prompt_tokens=prompt, output_tokens=output, vocab_size=vocab_size)
    _, (timing,) = await run_load(traffic, url, transport="sse", model=None, api_key=api_key, timeout=600)
    if timing.failure:
        raise NybbleError(f"the first request failed: {timing.failure}")
    return timing
