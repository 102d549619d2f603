"""Errors in OpenAI's shape."""

from __future__ import annotations

import logging

import msgspec

log = logging.getLogger(__name__)


class ErrorDetails(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(msgspec.Struct):
    error: ErrorDetails


class ApiError(Exception):
    """Clients retry on a 5xx, so a fault in the request itself must be a 4xx."""

    def __init__(
        self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = ErrorBody(ErrorDetails(message, kind, param, code))


def as_api_error(error: Exception) -> ApiError:
    """Anything but an `ApiError` is a bug: the log gets its traceback, and the client a 500."""
    if isinstance(error, ApiError):
        return error
    log.error("a request failed", exc_info=error)
    return ApiError("The server had an internal error; its log has the details.", status=500)
