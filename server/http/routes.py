"""The routes, and the rule that every failure is answered in OpenAI's shape."""

from __future__ import annotations

import asyncio
from contextlib import suppress

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from .body import read_object
from .errors import ApiError, as_api_error
from .requests import ChatRequest, CompletionRequest, RequestType
from .service import Service
from .sse import EventStream
from .websocket import Connection

GOODBYE_SECONDS = 1.0  # for open connections to send their last words when the server stops


class Routes:
    """They answer 503 while `service` is None: until the model has loaded, and while the server stops."""

    def __init__(self) -> None:
        self.service: Service | None = None
        self._connections: set[Connection] = set()

    def runner(self) -> web.AppRunner:
        app = web.Application(middlewares=[_answer_errors])
        app.router.add_get("/health", self._health)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_post("/v1/completions", self._completions)
        app.router.add_get("/v1/ws", self._websocket)
        app.on_shutdown.append(self._close_websockets)
        # Without `handler_cancellation`, a plain request would run on after its client had gone.
        return web.AppRunner(
            app, handler_cancellation=True, access_log=None, shutdown_timeout=GOODBYE_SECONDS
        )

    def _ready(self) -> Service:
        if self.service is None:
            raise ApiError("The server is starting or stopping.", status=503)
        return self.service

    async def _health(self, request: web.Request) -> web.StreamResponse:
        self._ready()
        return _json({"status": "ok"})

    async def _models(self, request: web.Request) -> web.StreamResponse:
        service = self._ready()
        model = {
            "id": service.name,
            "object": "model",
            "created": service.created,
            "owned_by": "nybble",
            "max_model_len": service.engine.ready.session_len,
        }
        return _json({"object": "list", "data": [model]})

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, ChatRequest)

    async def _completions(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, CompletionRequest)

    async def _answer(self, request: web.Request, shape: RequestType) -> web.StreamResponse:
        service = self._ready()
        data = await _read_body(request, service.max_body_bytes)
        reply = await service.accept(read_object(data), shape, len(data))
        if reply.request.stream:
            return await EventStream(request).send(reply)
        return _json(await reply.whole())

    async def _websocket(self, request: web.Request) -> web.StreamResponse:
        connection = Connection(self._ready())
        self._connections.add(connection)
        try:
            return await connection.serve(request)
        finally:
            self._connections.remove(connection)

    async def _close_websockets(self, app: web.Application) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(GOODBYE_SECONDS):
                await asyncio.gather(*(connection.close() for connection in self._connections))


async def _read_body(request: web.Request, limit: int) -> bytes:
    try:
        return await request.clone(client_max_size=limit).read()
    except web.HTTPRequestEntityTooLarge:
        raise ApiError(f"The body is larger than the limit of {limit} bytes.", status=413) from None
    except (web.RequestPayloadError, ConnectionError):
        raise ApiError("The body is cut short, or does not match its Content-Encoding.") from None


@web.middleware
async def _answer_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPException as refusal:  # from the router: 404 or 405
        error = ApiError(
            f"{refusal.reason}: {request.method} {request.raw_path[:200]!a}", status=refusal.status
        )
        response = _json(error.body, error.status)
        if "Allow" in refusal.headers:
            response.headers["Allow"] = refusal.headers["Allow"]
        return response
    except Exception as fault:
        error = as_api_error(fault)
        return _json(error.body, error.status)


def _json(value: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")
