"""Errors in OpenAI's shape."""

from __future__ import annotations

import msgspec

from ...generate.errors import RequestError
from ...http.route import Dialect


class ErrorDetails(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(msgspec.Struct):
    error: ErrorDetails


def error_body(error: RequestError) -> ErrorBody:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return ErrorBody(ErrorDetails(str(error), kind, error.param, error.code))


OPENAI = Dialect(error_body, ErrorBody, end_of_stream=b"data: [DONE]\n\n")
