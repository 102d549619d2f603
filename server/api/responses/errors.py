"""Errors are OpenAI's usual ones, until a stream has begun."""

from __future__ import annotations

from msgspec.structs import asdict

from ...generate.request import Json
from ...http.route import Dialect
from ...http.sse import named_event
from ..openai.errors import ErrorBody, error_body


def error_event(body: ErrorBody, events: int) -> Json:
    """The SDK's type has the error's fields at the top, but its client raises only for an `error` object."""
    fields = {name: value for name, value in asdict(body.error).items() if name != "type"}
    return {"type": "error", "sequence_number": events, **fields, "error": body.error}


RESPONSES = Dialect(error_body, ErrorBody, b"", named_event, error_event, prefix="/v1/responses")
