"""Errors in Anthropic's shape."""

from __future__ import annotations

import msgspec
from msgspec import UNSET, UnsetType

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
NO_THREADS = {"error_code": "thread_unsupported_request"}  # on this, the SDK sends whole conversations


class AnthropicErrorDetails(msgspec.Struct):
    type: str
    message: str
    details: dict[str, str] | UnsetType = UNSET


class AnthropicError(msgspec.Struct, tag="error"):
    error: AnthropicErrorDetails


def error_body(error: RequestError) -> AnthropicError:
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    opening = TOO_LONG if error.code == "context_length_exceeded" else ""
    details = NO_THREADS if error.param == "thread" else UNSET
    return AnthropicError(AnthropicErrorDetails(kind, f"{opening}{error}", details))


ANTHROPIC = Dialect(
    error_body, AnthropicError, b"", named_event, prefix="/v1/messages", id_header="Request-Id"
)
