"""Errors in Anthropic's shape."""

from __future__ import annotations

import msgspec

from ...generate.errors import RequestError
from ...http.route import Dialect
from ...http.sse import named_event

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
TOO_LONG = "prompt is too long. "  # on these words, Claude Code compacts its conversation


class AnthropicErrorDetails(msgspec.Struct):
    type: str
    message: str


class AnthropicError(msgspec.Struct, tag="error"):
    error: AnthropicErrorDetails


def error_body(error: RequestError) -> AnthropicError:
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    opening = TOO_LONG if error.code == "context_length_exceeded" else ""
    return AnthropicError(AnthropicErrorDetails(kind, f"{opening}{error}"))


ANTHROPIC = Dialect(
    error_body, AnthropicError, b"", named_event, prefix="/v1/messages", id_header="Request-Id"
)
