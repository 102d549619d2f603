"""A request's status, and its one line in the log, which has nothing of its body, query or key."""

from __future__ import annotations

import logging
import time
from urllib.parse import quote

import msgspec

from ..generate.context import RequestContext
from ..generate.errors import RequestError
from ..limits import MAX_LOGGED_CHARACTERS
from .route import Dialect

log = logging.getLogger(__name__)

CLIENT_LEFT = 499  # as nginx writes it
CLIENT_HEADER = "x-forwarded-for"  # which only a replica believes, since its gateway writes it


class HttpContext(RequestContext):
    def __init__(
        self, method: str, path: str, client: str | None, dialect: Dialect, caller: bytes, id: str = ""
    ) -> None:
        super().__init__(caller)
        self.id = _as_word(id.strip()) or self.id
        self.status = CLIENT_LEFT
        self.dialect = dialect
        self._method, self._path, self._client = method, path, client and _as_word(client)

    def fail(self, error: Exception) -> msgspec.Struct:
        """Record an error and return its body. The message may quote the request, so it is not logged."""
        if not isinstance(error, RequestError):  # a bug
            log.error("a request failed", exc_info=error)
            error = RequestError("The server had an internal error; its log has the details.", status=500)
        self.status = error.status
        self.log_fields |= {"param": error.param, "code": error.code}
        return self.dialect.error_body(error)

    def write_log(self) -> None:
        head = {"method": _as_word(self._method), "path": _as_word(self._path), "status": self.status}
        rest = {"client": self._client, "id": self.id, **self.log_fields}
        rest = {name: value for name, value in rest.items() if value is not None}
        seconds = round(time.monotonic() - self.arrived, 3)
        text = " ".join([*map(str, head.values()), *(f"{name}={value}" for name, value in rest.items())])
        log.info("%s seconds=%.3f", text, seconds, extra={"fields": head | rest | {"seconds": seconds}})


def _as_word(text: str) -> str:
    """A client's text, percent-encoded where it could pass for more than one word of a log or header."""
    cut = text[:MAX_LOGGED_CHARACTERS]
    return quote(cut, safe="/:@+=%,;", errors="backslashreplace")[:MAX_LOGGED_CHARACTERS]
