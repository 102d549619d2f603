"""Serves the routes, and does what every request needs: its key, its id, its line in the log, its errors."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal

import msgspec
from aiohttp import typedefs, web
from aiohttp.http import HttpProcessingError

from ..generate.errors import RequestError
from ..generate.llm import AsyncLLM
from ..limits import BODY_BYTES_PER_SECOND, GOODBYE_SECONDS, HEADER_SECONDS, RETRY_SECONDS
from ..page.files import PAGE_ROUTES, add_page
from . import metrics
from .access import Access, caller_of
from .admission import Admission
from .connections import IDLE_SECONDS, Connections
from .context import CLIENT_HEADER, HttpContext
from .post import WRITE_BYTES, send_json, serve_post
from .route import Dialect, Handler, Route, dialect_at
from .websocket import WebSocketSession

log = logging.getLogger(__name__)

PROBES = ("/health", "/ready")
POLLED = (*PROBES, "/metrics")  # by machines, so often that the log would hold little else
CONTEXT = web.RequestKey("context", HttpContext)
_RETRY = {"Retry-After": str(RETRY_SECONDS)}
ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}


class Health(msgspec.Struct):
    status: Literal["ok"] = "ok"


class HttpServer:
    """It answers 503 while `llm` is None: until the model has loaded, and while the server stops."""

    def __init__(
        self,
        routes: Sequence[Route],
        websocket_types: Mapping[str, Handler],
        dialect: Dialect,
        access: Access,
        admission: Admission,
        *,
        is_replica: bool = False,
    ) -> None:
        """`dialect` is for the server's own routes, and for a path that has none."""
        self.llm: AsyncLLM | None = None
        self.admission, self.connections = admission, Connections()
        self._routes, self._is_replica = routes, is_replica
        self._dialects = {route.path: route.dialect for route in routes}
        self._websocket_types, self._dialect, self._access = websocket_types, dialect, access
        self._websockets: set[WebSocketSession] = set()
        self._answered = metrics.RequestCounts()

    def runner(self) -> web.AppRunner:
        app = web.Application(middlewares=[self._every_request])
        add = {"POST": app.router.add_post, "GET": app.router.add_get, "DELETE": app.router.add_delete}
        for route in self._routes:
            path = route.path.replace("}", ":.+}")  # a variable, such as a model's name, may have slashes
            add[route.method](path, partial(self._post if route.request else self._bodiless, route))
        app.router.add_get("/v1/ws", self._websocket)
        app.router.add_get("/health", self._health)
        app.router.add_get("/ready", self._ready)
        app.router.add_get("/metrics", self._metrics)
        add_page(app.router)
        app.on_response_prepare.append(self._add_headers)
        app.on_shutdown.append(self._close_websockets)
        log.addFilter(_is_our_fault)
        return web.AppRunner(
            app,
            handler_cancellation=True,  # or a plain request would run on after its client had gone
            auto_decompress=False,
            keepalive_timeout=HEADER_SECONDS,
            shutdown_timeout=GOODBYE_SECONDS,
            access_log=None,
            logger=log,
        )

    @web.middleware
    async def _every_request(self, request: web.Request, handler: typedefs.Handler) -> web.StreamResponse:
        resource = request.match_info.route.resource
        route = resource.canonical if resource else None
        dialect = self._dialects.get(route or "") or dialect_at(
            request.path, [self._dialect, *self._dialects.values()]
        )
        context = request[CONTEXT] = HttpContext(
            request.method,
            request.rel_url.raw_path,
            request.headers.get(CLIENT_HEADER, request.remote) if self._is_replica else request.remote,
            dialect,
            caller_of(request),
            request.headers.get("X-Request-Id", ""),
        )
        try:
            response: web.StreamResponse | None = self._access.preflight(request)
            if response is None:
                if route not in PROBES and route not in PAGE_ROUTES:
                    self._access.check_origin(request)
                    self._access.check_key(request)
                response = await handler(request)
            if response.content_type != "text/event-stream":  # a stream knows better how it ended
                context.status = response.status
            return response
        except Exception as error:
            return _error_response(request, error)
        finally:
            self._answered.add(request.method, route, context.status)
            if route not in POLLED or context.status in (401, 403):
                context.write_log()

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if context := request.get(CONTEXT):
            response.headers["X-Request-Id"] = response.headers[context.dialect.id_header] = context.id
        self._access.add_cors_headers(request, response)

    def _loaded(self) -> AsyncLLM:
        if self.llm is None:
            raise RequestError("The server is starting or stopping.", status=503)
        return self.llm

    async def _health(self, request: web.Request) -> web.StreamResponse:
        if error := self._loaded().engine.health_error:
            raise RequestError(f"The server is not healthy: {error}.", status=503)
        return _json(Health())

    async def _ready(self, request: web.Request) -> web.StreamResponse:
        self.admission.check_open()
        return await self._health(request)

    async def _metrics(self, request: web.Request) -> web.StreamResponse:
        text = metrics.PrometheusCollector(self._loaded(), self._answered).text()
        return web.Response(body=text, headers={"Content-Type": metrics.CONTENT_TYPE})

    async def _bodiless(self, route: Route, request: web.Request) -> web.StreamResponse:
        llm, context = self._loaded(), request[CONTEXT]
        reply = msgspec.json.encode(
            await route.handler(llm, {**request.query, **request.match_info}, context)
        )
        if len(reply) <= WRITE_BYTES or request.method == "HEAD":
            return web.Response(body=reply, content_type="application/json")
        with self.admission.enter(llm.max_body_bytes, context.caller) as ticket:  # each reader has a copy
            ticket.hold_reply(len(reply))
            return await send_json(request, [reply])

    async def _post(self, route: Route, request: web.Request) -> web.StreamResponse:
        context = request[CONTEXT]
        with self.connections.serving(request, partial(_keeps_pace, request, context.arrived)):
            return await serve_post(route, self._loaded(), self.admission, request, context)

    async def _websocket(self, request: web.Request) -> web.StreamResponse:
        self.admission.check_open()
        llm, types = self._loaded(), self._websocket_types
        session = WebSocketSession(llm, self.admission, types, self._dialect, request)
        self._websockets.add(session)
        try:
            with self.connections.serving(request, lambda: session.busy):
                return await session.serve()
        finally:
            self._websockets.remove(session)

    async def _close_websockets(self, app: web.Application) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(GOODBYE_SECONDS):
                await asyncio.gather(*(session.close() for session in self._websockets))


def _keeps_pace(request: web.Request, arrived: float) -> bool:
    """Whether its body is whole, or has come no slower than a body must in the long run."""
    seconds = time.monotonic() - arrived - IDLE_SECONDS
    return request.content.is_eof() or request.content.total_bytes >= BODY_BYTES_PER_SECOND * seconds


def _error_response(request: web.Request, error: Exception) -> web.Response:
    headers, context = {}, request[CONTEXT]
    if isinstance(error, web.HTTPException):  # from the router: 404 or 405
        headers = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else {}
        reason = f"{error.reason}: {request.method} {request.raw_path[:200]!a}"
        error = RequestError(reason, status=error.status)
    body = context.fail(error)
    response = _json(body, context.status)
    response.headers.update(ERROR_HEADERS.get(context.status, headers))
    if context.status in (408, 503):  # a load balancer's next connection may reach another server
        response.force_close()
    return response


def _is_our_fault(line: logging.LogRecord) -> bool:
    """aiohttp logs malformed HTTP with a traceback that quotes the client. The 400 says enough."""
    return not (line.exc_info and isinstance(line.exc_info[1], HttpProcessingError | web.RequestPayloadError))


def _json(value: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")
