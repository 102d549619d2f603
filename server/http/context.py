"""A request's status, and its one line in the log, which has nothing that a client wrote."""

from __future__ import annotations

import logging
import time

import msgspec

from ..generate.context import RequestContext
from ..generate.errors import RequestError
from .route import Dialect

log = logging.getLogger(__name__)

CLIENT_LEFT = 499  # as nginx writes it


class HttpContext(RequestContext):
    def __init__(self, route: str, dialect: Dialect, caller: bytes) -> None:
        super().__init__(caller)
        self.status = CLIENT_LEFT
        self.dialect = dialect
        self._route = route

    def fail(self, error: Exception) -> msgspec.Struct:
        """Record an error and return its body. The message may quote the request, so it is not logged."""
        if not isinstance(error, RequestError):  # a bug
            log.error("a request failed", exc_info=error)
            error = RequestError("The server had an internal error; its log has the details.", status=500)
        self.status = error.status
        self.log_fields |= {"param": error.param, "code": error.code}
        return self.dialect.error_body(error)

    def write_log(self) -> None:
        fields = "".join(f" {name}={value}" for name, value in self.log_fields.items() if value is not None)
        seconds = time.monotonic() - self.arrived
        log.info("%s %d id=%s%s seconds=%.3f", self._route, self.status, self.id, fields, seconds)
