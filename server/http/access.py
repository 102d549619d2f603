"""Who may use the server: API keys, and the origins of web pages."""

from __future__ import annotations

import hashlib
import hmac
from collections.abc import Iterable

from aiohttp import web

from .errors import ApiError

KEY_PROTOCOL = "bearer."  # a browser cannot set a WebSocket's headers, but it can offer this and the key
PREFLIGHT_SECONDS = 600


class Access:
    """With no keys anyone may, and with no origins no web page but the server's own."""

    def __init__(self, keys: Iterable[str] = (), origins: Iterable[str] = ()) -> None:
        self._digests = [_digest(key) for key in keys]
        self._origins = {origin.lower().removesuffix("/") for origin in origins}

    @property
    def needs_key(self) -> bool:
        return bool(self._digests)

    def check_key(self, request: web.Request) -> None:
        """Digests are compared, and all of them, so that the time taken tells nothing of any key."""
        if self._digests:
            given = _digest(_given_key(request))
            if not sum(hmac.compare_digest(given, digest) for digest in self._digests):
                raise ApiError(
                    "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.",
                    status=401,
                    code="invalid_api_key",
                )

    def check_origin(self, request: web.Request) -> None:
        """For a WebSocket, which browsers let any page open and read."""
        origin = request.headers.get("Origin")
        own = origin is None or origin.lower().partition("://")[2] == request.host.lower()
        if not own and not self._allows(request):
            raise _foreign_origin()

    def preflight(self, request: web.Request) -> web.Response | None:
        """The answer to a browser that asks before it sends. It never has a key with it."""
        if request.method != "OPTIONS" or "Access-Control-Request-Method" not in request.headers:
            return None
        if not self._allows(request):
            raise _foreign_origin()
        asked = request.headers.get("Access-Control-Request-Headers", "")
        headers = {
            "Access-Control-Allow-Methods": "GET, POST",
            "Access-Control-Allow-Headers": asked if _is_plain(asked) else "",
            "Access-Control-Max-Age": str(PREFLIGHT_SECONDS),
        }
        return web.Response(status=204, headers=headers)

    def add_cors_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if self._origins:
            response.headers["Vary"] = "Origin"
            if self._allows(request):
                response.headers["Access-Control-Allow-Origin"] = request.headers["Origin"]
                response.headers["Access-Control-Expose-Headers"] = "X-Request-Id"

    def _allows(self, request: web.Request) -> bool:
        origin = request.headers.get("Origin", "").lower()
        return bool(origin) and _is_plain(origin) and not self._origins.isdisjoint([origin, "*"])


def caller_of(request: web.Request) -> bytes:
    """The digest of the key that a request bears, or nothing. Callers take turns, and share no cache.

    Keys that this server does not check count as well, since a proxy in front of it may.
    """
    key = _given_key(request)
    return _digest(key) if key else b""


def offered_protocols(request: web.Request) -> list[str]:
    offered = request.headers.get("Sec-WebSocket-Protocol", "")
    return [name.strip() for name in offered.split(",") if name and _is_plain(name)]


def _given_key(request: web.Request) -> str:
    scheme, _, key = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return key.strip()
    offers = (name for name in offered_protocols(request) if name.startswith(KEY_PROTOCOL))
    return next(offers, "").removeprefix(KEY_PROTOCOL)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


def _is_plain(header: str) -> bool:
    """Safe to send back."""
    return header.isascii() and header.isprintable()


def _foreign_origin() -> ApiError:
    return ApiError("Pages of this origin may not use the server. --allow-origins lets them.", status=403)
