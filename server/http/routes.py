"""The routes, and what is done for every request: its key, its id, its line in the log, its errors' shape."""

from __future__ import annotations

import asyncio
import logging
import time
from contextlib import suppress
from functools import partial

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from ..api.lmdeploy.routes import LMDEPLOY_ROUTES
from ..api.openai import openapi
from ..api.openai.errors import ApiError, as_api_error
from ..api.openai.requests import ChatRequest, CompletionRequest
from ..api.openai.responses import Health
from ..generate.service import Service
from ..limits import BODY_BYTES_PER_SECOND, GOODBYE_SECONDS, HEADER_SECONDS, RETRY_SECONDS
from ..page.files import PAGE_ROUTES, add_page
from . import metrics
from .access import Access, caller_of
from .admission import Admission
from .connections import IDLE_SECONDS, Connections
from .post import Route, answer, serve_post
from .record import Record
from .websocket import Connection

log = logging.getLogger(__name__)

PROBES = ("/health", "/ready")
POLLED = (*PROBES, "/metrics")  # by machines, so often that the log would hold little else
RECORD = web.RequestKey("record", Record)
_RETRY = {"Retry-After": str(RETRY_SECONDS)}
_REFUSAL_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}


class Routes:
    """They answer 503 while `service` is None: until the model has loaded, and while the server stops."""

    def __init__(self, access: Access | None = None, admission: Admission | None = None) -> None:
        self.service: Service | None = None
        self.admission = admission or Admission()
        self.connections = Connections()
        self._access = access or Access()
        self._websockets: set[Connection] = set()

    def runner(self) -> web.AppRunner:
        app = web.Application(middlewares=[self._every_request])
        for path, route in _POSTS.items():
            app.router.add_post(path, partial(self._post, route))
        app.router.add_get("/v1/ws", self._websocket)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{model:.+}", self._model)
        app.router.add_get("/health", self._health)
        app.router.add_get("/ready", self._ready)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/openapi.json", self._openapi)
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
    async def _every_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        resource = request.match_info.route.resource
        route = resource.canonical if resource else None  # never the path itself, which is the client's text
        name = f"{request.method} {route}" if route else "no route"
        record = request[RECORD] = Record(name, caller_of(request))
        try:
            response: web.StreamResponse | None = self._access.preflight(request)
            if response is None:
                if route not in PROBES and route not in PAGE_ROUTES:
                    self._access.check_origin(request)
                    self._access.check_key(request)
                response = await handler(request)
            if response.content_type != "text/event-stream":  # a stream knows better how it ended
                record.status = response.status
            return response
        except Exception as fault:
            return _refusal(request, fault)
        finally:
            if route not in POLLED or record.status in (401, 403):
                record.write()

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if record := request.get(RECORD):
            response.headers["X-Request-Id"] = record.id
        self._access.add_cors_headers(request, response)

    def _loaded(self) -> Service:
        if self.service is None:
            raise ApiError("The server is starting or stopping.", status=503)
        return self.service

    async def _health(self, request: web.Request) -> web.StreamResponse:
        if trouble := self._loaded().engine.trouble:
            raise ApiError(f"The server is not healthy: {trouble}.", status=503)
        return _json(Health())

    async def _ready(self, request: web.Request) -> web.StreamResponse:
        self.admission.check_open()
        return await self._health(request)

    async def _metrics(self, request: web.Request) -> web.StreamResponse:
        text = self._loaded().metrics.text()
        return web.Response(body=text, headers={"Content-Type": metrics.CONTENT_TYPE})

    async def _openapi(self, request: web.Request) -> web.StreamResponse:
        self._loaded()
        return _json(openapi.document(needs_key=self._access.needs_key))

    async def _models(self, request: web.Request) -> web.StreamResponse:
        return _json(self._loaded().models())

    async def _model(self, request: web.Request) -> web.StreamResponse:
        return _json(self._loaded().card(request.match_info["model"]))

    async def _post(self, route: Route, request: web.Request) -> web.StreamResponse:
        record = request[RECORD]
        with self.connections.serving(request, partial(_keeps_pace, request, record.arrived)):
            return await serve_post(route, self._loaded(), self.admission, request, record)

    async def _websocket(self, request: web.Request) -> web.StreamResponse:
        self.admission.check_open()
        connection = Connection(self._loaded(), self.admission, request)
        self._websockets.add(connection)
        try:
            with self.connections.serving(request, lambda: connection.busy):
                return await connection.serve()
        finally:
            self._websockets.remove(connection)

    async def _close_websockets(self, app: web.Application) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(GOODBYE_SECONDS):
                await asyncio.gather(*(connection.close() for connection in self._websockets))


_POSTS: dict[str, Route] = {
    "/v1/chat/completions": partial(answer, ChatRequest),
    "/v1/completions": partial(answer, CompletionRequest),
    "/tokenize": Service.tokenize,
    "/detokenize": Service.detokenize,
    **LMDEPLOY_ROUTES,
}


def _keeps_pace(request: web.Request, arrived: float) -> bool:
    """Whether its body is whole, or has come no slower than a body must in the long run."""
    seconds = time.monotonic() - arrived - IDLE_SECONDS
    return request.content.is_eof() or request.content.total_bytes >= BODY_BYTES_PER_SECOND * seconds


def _refusal(request: web.Request, fault: Exception) -> web.Response:
    headers = {}
    if isinstance(fault, web.HTTPException):  # from the router: 404 or 405
        headers = {"Allow": fault.headers["Allow"]} if "Allow" in fault.headers else {}
        fault = ApiError(f"{fault.reason}: {request.method} {request.raw_path[:200]!a}", status=fault.status)
    error = as_api_error(fault)
    request[RECORD].failed(error)
    response = _json(error.body, error.status)
    response.headers.update(_REFUSAL_HEADERS.get(error.status, headers))
    if error.status in (408, 503):  # a load balancer's next connection may reach another server
        response.force_close()
    return response


def _is_our_fault(line: logging.LogRecord) -> bool:
    """aiohttp logs malformed HTTP with a traceback that quotes the client. The 400 says enough."""
    return not (line.exc_info and isinstance(line.exc_info[1], HttpProcessingError | web.RequestPayloadError))


def _json(value: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")
