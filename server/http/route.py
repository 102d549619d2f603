"""What an API gives the server."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from msgspec import Struct

from ..generate.context import RequestContext
from ..generate.errors import RequestError
from ..generate.llm import AsyncLLM
from ..generate.request import Json

Send = Callable[[bytes], Awaitable[None]]  # takes one event, as JSON
Stream = Callable[[Send], Awaitable[None]]
Fragments = list[bytes | bytearray]  # they join to a JSON text

# A handler checks a request and returns: a reply, a reply to await, or a stream to run. It does not wait for
# the engine itself, so that an error comes before any stream starts, and the parsed body is freed meanwhile.
Result = Struct | Json | Awaitable[Struct | Fragments] | Stream
Handler = Callable[[AsyncLLM, Json, RequestContext], Awaitable[Result]]  # of a body, or of a GET's path


class Dialect(NamedTuple):
    """What the server itself must write in an API's own form."""

    error_body: Callable[[RequestError], Struct]
    error_type: type[Struct]
    end_of_stream: bytes
    sse_event: Callable[[bytes], bytes] = b"data: %b\n\n".__mod__  # of its JSON; some APIs add `event:`


class Route(NamedTuple):
    path: str  # it may end in a {variable}
    handler: Handler  # its docstring is the summary in the OpenAPI document
    request: type[Struct] | None  # the type of a POST's body; None is a GET
    response: Any  # the type of a plain reply
    dialect: Dialect
    streams: bool = False
    uses_engine: bool = True  # a POST that does not is served even when the queue has no room for a sequence
