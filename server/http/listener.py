"""The listening socket, and its TLS."""

from __future__ import annotations

import errno
import resource
import socket
import ssl
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from ... import NybbleError
from ..limits import STALLED_READER_SECONDS

BACKLOG = 4096  # load tests open thousands of connections at once


def listen(host: str, port: int) -> socket.socket:
    """Take the port. Port 0 takes any free one."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:  # TypeError: a host name that cannot be encoded
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise NybbleError(
                f"port {port} on {host} is already in use; choose another with --port"
            ) from None
        raise NybbleError(f"cannot listen on {host} port {port}: {error}") from None
    # aiohttp would wait for ever on a client that has stopped reading. With this option, which connections
    # inherit, Linux drops one whose data stays undelivered, at no cost for each write.
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALLED_READER_SECONDS * 1000)
    return listener


def allow_open_files() -> int:
    """As many as the system lets us, since each connection is one and the usual limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS has no hard limit, and refuses that as a soft one
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def tls_context(certificate: Path, key: Path | None) -> ssl.SSLContext:
    """With no file of its own, the key is in the certificate's."""

    def refuse_password() -> NoReturn:  # OpenSSL would ask on the terminal, and a service has none
        raise NybbleError(f"the key in {key or certificate} is encrypted; decrypt it with `openssl pkey`")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, refuse_password)
    except OSError as error:
        files = f"{certificate} and {key}" if key else f"{certificate} (there is no --ssl-keyfile)"
        raise NybbleError(f"cannot read a PEM certificate and its key from {files}: {error}") from None
    return context


def url_of(listener: socket.socket, scheme: str = "http") -> str:
    host, port = listener.getsockname()[:2]
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
