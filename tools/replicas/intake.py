"""Reads a client's request into a `ProxiedRequest`, within limits of size and time."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING

from ...server.api.responses.store import home_of_id
from ...server.generate.errors import RequestError
from ...server.http.access import caller_of
from ...server.http.context import CLIENT_HEADER
from ...server.http.upload import check_size, read_in_time
from .prefix_hashes import prefixes_of
from .proxied_request import ProxiedRequest, end_to_end_headers

if TYPE_CHECKING:
    from starlette.requests import Request

MAX_BODY_BYTES = 96 << 20  # room for images. Each replica then applies its own limit.
MAX_HELD_BYTES = 1 << 30  # of all the open requests
THREAD_BYTES = 1 << 16  # a larger body is hashed off the event loop


class RequestIntake:
    def __init__(self) -> None:
        self._held_bytes = 0

    @asynccontextmanager
    async def proxied(self, request: Request, *, with_origin: bool = False) -> AsyncIterator[ProxiedRequest]:
        """A replica does not know the endpoint's names, so it gets an origin only to answer with CORS."""
        path, query = (request.scope[part].decode("latin-1") for part in ("raw_path", "query_string"))
        path = path.removeprefix(request.scope["root_path"])  # the application's route_prefix
        if not path.startswith("/"):  # it will be joined to a replica's address
            raise RequestError("The request's target must be a path.")
        body = bytearray()
        dropped = ("host", CLIENT_HEADER) if with_origin else ("host", CLIENT_HEADER, "origin")
        headers = [each for each in end_to_end_headers(request.headers.items()) if each[0] not in dropped]
        if client := request.scope.get("client"):
            headers.append((CLIENT_HEADER, client[0]))
        proxied = ProxiedRequest(request.method, f"{path}?{query}" if query else path, headers, body)
        try:
            await read_in_time(request.stream(), body, partial(self._admit, body))
            hash_body = partial(prefixes_of, bytes(body), caller_of(request))
            proxied.prefixes = await asyncio.to_thread(hash_body) if len(body) > THREAD_BYTES else hash_body()
            del hash_body  # and its copy of the body
            proxied.home = proxied.prefixes.home or home_of_id(path.removeprefix("/v1/responses/"))
            yield proxied
        finally:
            proxied.is_open, proxied.body = False, bytearray()
            self._held_bytes -= len(body)

    async def _admit(self, body: bytearray, size: int) -> None:
        check_size(size, MAX_BODY_BYTES)
        if self._held_bytes + size - len(body) > MAX_HELD_BYTES:
            raise RequestError("The open requests hold too many bytes. Try again shortly.", status=429)
        self._held_bytes += size - len(body)
