"""The routes, and what is done for every request: its key, its id, its line in the log, its errors' shape."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from ..page.files import PAGE_ROUTES, add_page
from . import metrics, openapi
from .access import Access
from .body import read_object
from .errors import ApiError, as_api_error
from .lmdeploy import LMDEPLOY_ROUTES, Route
from .record import Record
from .requests import ChatRequest, CompletionRequest, RequestType
from .responses import Health
from .service import Service
from .sse import EventStream
from .websocket import Connection

GOODBYE_SECONDS = 1.0  # for open connections to send their last words when the server stops
POLLED = ("/health", "/metrics")  # by machines, so often that the log would hold little else
RECORD = web.RequestKey("record", Record)


class Routes:
    """They answer 503 while `service` is None: until the model has loaded, and while the server stops."""

    def __init__(self, access: Access | None = None) -> None:
        self.service: Service | None = None
        self._access = access or Access()
        self._connections: set[Connection] = set()

    def runner(self) -> web.AppRunner:
        app = web.Application(middlewares=[self._every_request])
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_post("/v1/completions", self._completions)
        app.router.add_get("/v1/ws", self._websocket)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{model:.+}", self._model)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/detokenize", self._detokenize)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/openapi.json", self._openapi)
        for path, route in LMDEPLOY_ROUTES.items():
            app.router.add_post(path, partial(self._lmdeploy, route))
        add_page(app.router)
        app.on_response_prepare.append(self._add_headers)
        app.on_shutdown.append(self._close_websockets)
        # Without `handler_cancellation`, a plain request would run on after its client had gone.
        return web.AppRunner(
            app, handler_cancellation=True, access_log=None, shutdown_timeout=GOODBYE_SECONDS
        )

    @web.middleware
    async def _every_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        resource = request.match_info.route.resource
        route = resource.canonical if resource else None  # never the path itself, which is the client's text
        record = request[RECORD] = Record(f"{request.method} {route}" if route else "no route")
        try:
            response: web.StreamResponse | None = self._access.preflight(request)
            if response is None:
                if route != "/health" and route not in PAGE_ROUTES:
                    self._access.check_key(request)
                response = await handler(request)
            if response.content_type != "text/event-stream":  # a stream knows better how it ended
                record.status = response.status
            return response
        except Exception as fault:
            return _refusal(request, fault)
        finally:
            if route not in POLLED or record.status == 401:
                record.write()

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if record := request.get(RECORD):
            response.headers["X-Request-Id"] = record.id
        self._access.add_cors_headers(request, response)

    def _ready(self) -> Service:
        if self.service is None:
            raise ApiError("The server is starting or stopping.", status=503)
        return self.service

    async def _health(self, request: web.Request) -> web.StreamResponse:
        self._ready()
        return _json(Health())

    async def _metrics(self, request: web.Request) -> web.StreamResponse:
        return web.Response(body=self._ready().metrics.text(), headers={"Content-Type": metrics.CONTENT_TYPE})

    async def _openapi(self, request: web.Request) -> web.StreamResponse:
        self._ready()
        return _json(openapi.document(needs_key=self._access.needs_key))

    async def _models(self, request: web.Request) -> web.StreamResponse:
        return _json(self._ready().models())

    async def _model(self, request: web.Request) -> web.StreamResponse:
        return _json(self._ready().card(request.match_info["model"]))

    async def _tokenize(self, request: web.Request) -> web.StreamResponse:
        service = self._ready()
        return _json(await service.tokenize(*await _read_body(request, service)))

    async def _detokenize(self, request: web.Request) -> web.StreamResponse:
        service = self._ready()
        return _json(await service.detokenize(*await _read_body(request, service)))

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, ChatRequest)

    async def _completions(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, CompletionRequest)

    async def _answer(self, request: web.Request, shape: RequestType) -> web.StreamResponse:
        service = self._ready()
        body, size = await _read_body(request, service)
        reply = await service.accept(body, shape, size, request[RECORD])
        if reply.request.stream:
            return await EventStream(request).send(reply.stream, reply.record)
        return _json(await reply.whole())

    async def _lmdeploy(self, route: Route, request: web.Request) -> web.StreamResponse:
        service, record = self._ready(), request[RECORD]
        result = await route(service, *await _read_body(request, service), record)
        return await EventStream(request).send(result, record) if callable(result) else _json(result)

    async def _websocket(self, request: web.Request) -> web.StreamResponse:
        self._access.check_origin(request)
        connection = Connection(self._ready(), request)
        self._connections.add(connection)
        try:
            return await connection.serve()
        finally:
            self._connections.remove(connection)

    async def _close_websockets(self, app: web.Application) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(GOODBYE_SECONDS):
                await asyncio.gather(*(connection.close() for connection in self._connections))


async def _read_body(request: web.Request, service: Service) -> tuple[dict[str, Any], int]:
    """The object, and its size in bytes."""
    limit = service.max_body_bytes
    try:
        data = await request.clone(client_max_size=limit).read()
    except web.HTTPRequestEntityTooLarge:
        raise ApiError(f"The body is larger than the limit of {limit} bytes.", status=413) from None
    except (web.RequestPayloadError, ConnectionError):
        raise ApiError("The body is cut short, or does not match its Content-Encoding.") from None
    return read_object(data), len(data)


def _refusal(request: web.Request, fault: Exception) -> web.Response:
    headers = {}
    if isinstance(fault, web.HTTPException):  # from the router: 404 or 405
        headers = {"Allow": fault.headers["Allow"]} if "Allow" in fault.headers else {}
        fault = ApiError(f"{fault.reason}: {request.method} {request.raw_path[:200]!a}", status=fault.status)
    error = as_api_error(fault)
    request[RECORD].failed(error)
    response = _json(error.body, error.status)
    response.headers.update({"WWW-Authenticate": "Bearer"} if error.status == 401 else headers)
    return response


def _json(value: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")
