"""Who may use the server: API keys, and the origins of web pages."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
import socket
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import urlsplit

from aiohttp import web

from ..generate.errors import RequestError

KEY_PROTOCOL = "bearer."  # a browser cannot set a WebSocket's headers, but it can offer this and the key
PREFLIGHT_SECONDS = 600
PRIVATE_DOMAINS = (".local", ".internal", ".home.arpa")  # which nobody can register
_WRONG_KEY = (
    "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`, or else as `x-api-key`."
)


class Access:
    """With no keys anyone may, and with no origins no web page but the server's own."""

    def __init__(
        self, keys: Iterable[str] = (), origins: Iterable[str] = (), host: str = "localhost"
    ) -> None:
        """`host` is the address that the server listens on."""
        self._digests = [_digest(key) for key in keys]
        self._origins = {origin.lower().removesuffix("/") for origin in origins}
        machine = socket.gethostname().lower()
        self._names = {"localhost", machine, f"{machine}.local", host.lower(), *map(_name_in, self._origins)}
        self._on_network = not _is_loopback(host)

    @property
    def needs_key(self) -> bool:
        return bool(self._digests)

    def check_key(self, request: web.Request) -> None:
        """Digests are compared, and all of them, so that the time taken tells nothing of any key."""
        if self._digests:
            given = _digest(_given_key(request))
            if not sum(hmac.compare_digest(given, digest) for digest in self._digests):
                raise RequestError(_WRONG_KEY, status=401, code="invalid_api_key")

    def check_origin(self, request: web.Request) -> None:
        """Any page can send a POST or open a WebSocket, and can read the reply if it shares our origin.

        A page gets to share it by having its own host name resolve to our address (DNS rebinding). Programs
        send no `Origin`, and may call the server by any name.
        """
        origin, host = request.headers.get("Origin"), request.headers.get("Host", "").lower()
        if self.allows(request) or "*" in self._origins:
            return
        if origin is None:
            if not _is_plain_http_from_browser(request):
                return
            origin = f"http://{host}"
        scheme, _, authority = origin.lower().partition("://")
        # A proxy may have changed Host, but the browser still says what it saw.
        if authority != host and request.headers.get("Sec-Fetch-Site") != "same-origin":
            raise _foreign_origin(origin)
        # Another's page has no key, and we have no certificate for its name.
        if not (self.needs_key or scheme == "https" or self._is_our_name(_name_in(origin))):
            raise _foreign_origin(origin)

    def preflight(self, request: web.Request) -> web.Response | None:
        """The answer to a browser that asks before it sends. It never has a key with it."""
        if request.method != "OPTIONS" or "Access-Control-Request-Method" not in request.headers:
            return None
        if not self.allows(request):
            raise _foreign_origin(request.headers.get("Origin", ""))
        asked = request.headers.get("Access-Control-Request-Headers", "")
        headers = {
            "Access-Control-Allow-Methods": "GET, POST, DELETE",
            "Access-Control-Allow-Headers": asked if _is_plain(asked) else "",
            "Access-Control-Max-Age": str(PREFLIGHT_SECONDS),
        }
        return web.Response(status=204, headers=headers)

    def add_cors_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if self._origins:
            response.headers["Vary"] = "Origin"
            if self.allows(request):
                response.headers["Access-Control-Allow-Origin"] = request.headers["Origin"]
                response.headers["Access-Control-Expose-Headers"] = "X-Request-Id, Request-Id"

    def allows(self, request: web.Request) -> bool:
        """Whether it comes from a page that --allow-origins names."""
        origin = request.headers.get("Origin", "").lower()
        return bool(origin) and _is_plain(origin) and not self._origins.isdisjoint([origin, "*"])

    def _is_our_name(self, name: str) -> bool:
        """Whether no stranger's DNS answers for it. A neighbour may answer for a private one."""
        with suppress(ValueError):
            return bool(ipaddress.ip_address(name).version)
        private = name.endswith(PRIVATE_DOMAINS) or "." not in name
        ours = name in self._names or name.endswith(".localhost") or (private and self._on_network)
        return ours and name != ""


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
    if key := request.headers.get("X-Api-Key", "").strip():
        return key
    offers = (name for name in offered_protocols(request) if name.startswith(KEY_PROTOCOL))
    return next(offers, "").removeprefix(KEY_PROTOCOL)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


def _is_plain(header: str) -> bool:
    """Safe to send back."""
    return header.isascii() and header.isprintable()


def _name_in(origin: str) -> str:
    try:
        return urlsplit(origin).hostname or ""
    except ValueError:
        return ""


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _is_plain_http_from_browser(request: web.Request) -> bool:
    """A page's GET of its own origin has no `Origin`. Sec-Fetch-Site goes only to HTTPS and to localhost."""
    headers = request.headers
    browser = headers.get("User-Agent", "").startswith("Mozilla/") and "Accept-Language" in headers
    return browser and "Sec-Fetch-Site" not in headers


def _foreign_origin(origin: str) -> RequestError:
    return RequestError(
        f"Pages of {origin[:200]!a} may not use the server. If they are yours, name that in --allow-origins.",
        status=403,
        code="origin_not_allowed",
    )
