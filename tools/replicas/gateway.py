"""The one endpoint. It checks key and origin, and proxies the bytes. The replicas implement the API."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from typing import Any

import msgspec
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...server.api.routes import DIALECTS, ROUTES
from ...server.generate.errors import RequestError
from ...server.http import metrics
from ...server.http.access import Access
from ...server.http.route import Dialect, dialect_at
from ...server.http.server import ERROR_HEADERS, PROBES
from ...server.page.files import PAGE_ROUTES
from .intake import RequestIntake
from .loopback import stay_on_loopback
from .merging import merged_metrics
from .parameters import api_keys_from_environment
from .proxied_request import ProxiedRequest, ResponseHead

log = logging.getLogger(__name__)

ACCEPT_SECONDS = 30.0, 5.0  # for any replica to accept a request, and for the first one
PROBE_ACCEPT_SECONDS = 5.0, 2.0
COOLDOWN_SECONDS = 15.0  # a silent replica is tried last. Serve takes longer to replace it.
METRICS_SECONDS = 5.0
ATTEMPTS = 3
RETRY_STATUSES = (429, 503)  # the replica is full, or is stopping. It has begun nothing, so another may try.
LOST = "The replica that had this request was lost. Send it again."


class Gateway:
    def __init__(self, replicas: Any, keys: Sequence[str], origins: Sequence[str], host: str) -> None:
        stay_on_loopback()
        self._replicas = replicas
        self._relay = replicas.options(method_name="relay", stream=True)
        self._intake = RequestIntake()
        self._access = Access(keys or api_keys_from_environment(), origins, host)
        self._refusals = metrics.RequestCounts()  # its own, which no replica sees
        self._cooldowns: dict[str, float] = {}  # by replica: until when it is tried last

    async def answer(self, request: Request, send: Send) -> None:
        path = request.scope["path"].removeprefix(request.scope["root_path"])
        dialect = dialect_at(path, DIALECTS)
        try:
            if request.method != "OPTIONS" and path not in PROBES and path not in PAGE_ROUTES:
                self._access.check_origin(request)
                self._access.check_key(request)  # here too, or anyone could trigger autoscaling
            if path == "/v1/ws":
                raise RequestError("Replicas do not serve the WebSocket. Use `stream` over HTTP.", status=404)
            if (request.method, path) != ("GET", "/metrics"):
                for_cors = self._access.allows(request)
                async with self._intake.proxied(request, with_origin=for_cors) as proxied:
                    await self._forward(proxied, dialect, send, probe=path in PROBES)
                return
            response = Response(await self._metrics(), headers={"Content-Type": metrics.CONTENT_TYPE})
        except ClientDisconnect:
            return
        except RequestError as error:
            route = next((each.path for each in ROUTES if each.path == path), None)
            self._refusals.add(request.method, route, error.status)
            body = msgspec.json.encode(dialect.error_body(error))
            response = Response(body, error.status, ERROR_HEADERS.get(error.status), "application/json")
        self._access.add_cors_headers(request, response)
        await response(request.scope, request.receive, send)

    async def _forward(self, proxied: ProxiedRequest, dialect: Dialect, send: Send, *, probe: bool) -> None:
        """Retry on another replica if one refuses, is gone or is silent before it has begun."""
        seconds, timeout = PROBE_ACCEPT_SECONDS if probe else ACCEPT_SECONDS
        deadline, attempts = time.monotonic() + seconds, 0
        self._cooldowns = {name: until for name, until in self._cooldowns.items() if until > time.monotonic()}
        proxied.refused_by.update(self._cooldowns)
        while attempts < ATTEMPTS and (left := deadline - time.monotonic()) > 0:
            try:
                async with aclosing(self._call_replica(proxied, min(left, timeout))) as parts:
                    head = await anext(parts, None)
                    attempts += 1
                    is_last = attempts == ATTEMPTS
                    if isinstance(head, ResponseHead) and (is_last or head.status not in RETRY_STATUSES):
                        await _send_response(head, parts, dialect, send)
                        return
            except TimeoutError:
                timeout *= 2  # they may all be slow, and then more tries only add to it
                if proxied.replica and not probe:
                    self._cooldowns[proxied.replica] = time.monotonic() + COOLDOWN_SECONDS
            proxied.refused_by.add(proxied.replica or "")
        raise RequestError("No replica can take the request now.", status=503)

    async def _call_replica(self, proxied: ProxiedRequest, seconds: float) -> AsyncGenerator[Any, None]:
        """The head and then the body, or nothing if the replica was gone before it could begin."""
        parts, accepted = self._relay.remote(proxied), False
        try:
            async with asyncio.timeout(seconds):
                accepted = bool(await anext(parts))
            async for part in parts:
                yield part
        except ConnectionRefusedError:
            return
        except (RayError, RayServeException) as error:
            if accepted:
                kind = type(error).__name__
                log.warning("replica %s was lost with a request open (%s)", proxied.replica, kind)
                raise RequestError(LOST, status=502) from None
        finally:
            parts.cancel()

    async def _metrics(self) -> bytes:
        try:
            async with asyncio.timeout(2 * METRICS_SECONDS):
                reports = await self._replicas.broadcast("metrics").results_async(
                    timeout_s=METRICS_SECONDS, return_exceptions=True
                )
        except (TimeoutError, RayServeException):
            raise RequestError("No replica is running.", status=503) from None
        expositions: dict[str, str] = dict(report for report in reports if isinstance(report, tuple))
        return merged_metrics(expositions, self._refusals.metric())


async def asgi_application(scope: Scope, receive: Receive, send: Send) -> None:
    """The ASGI application that Serve calls. It cancels the call if the client goes."""
    if scope["type"] == "http":
        await serve.get_replica_context().servable_object.answer(Request(scope, receive), send)
    elif scope["type"] == "websocket":
        await send({"type": "websocket.close"})
    else:  # the lifespan: "lifespan.startup", and in the end "lifespan.shutdown"
        for _ in range(2):
            await send({"type": f"{(await receive())['type']}.complete"})


async def _send_response(
    head: ResponseHead, body: AsyncIterator[bytes], dialect: Dialect, send: Send
) -> None:
    """A plain body goes whole or not at all. A stream goes in whole events, and can end with an error."""
    headers = [(name.encode(), value.encode("latin-1", "replace")) for name, value in head.headers]
    start = {"type": "http.response.start", "status": head.status, "headers": headers}
    if not dict(head.headers).get("content-type", "").startswith("text/event-stream"):
        whole = b"".join([chunk async for chunk in body])
        await send(start)
        await send({"type": "http.response.body", "body": whole})
        return
    await send(start)
    rest, sent = b"", 0
    try:
        async for chunk in body:
            events, end, rest = (rest + chunk).rpartition(b"\n\n")
            if end:
                sent += events.count(b"\ndata: ")  # of the events that have names
                await send({"type": "http.response.body", "body": events + end, "more_body": True})
    except RequestError as error:
        event = dialect.error_event(dialect.error_body(error), sent)
        rest = dialect.sse_event(msgspec.json.encode(event)) + dialect.end_of_stream
    await send({"type": "http.response.body", "body": rest})
