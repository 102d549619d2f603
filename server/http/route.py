"""What an API gives the server."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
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
Handler = Callable[[AsyncLLM, Json, RequestContext], Awaitable[Result]]  # of a body, or of a path and query


class Dialect(NamedTuple):
    """What the server itself must write in an API's own form."""

    error_body: Callable[[RequestError], Struct]
    error_type: type[Struct]
    end_of_stream: bytes
    sse_event: Callable[[bytes], bytes] = b"data: %b\n\n".__mod__  # of its JSON; some APIs add `event:`
    # An error in mid-stream, from its body and the number of events before it.
    error_event: Callable[[Any, int], object] = lambda body, events: body
    prefix: str = ""  # of its paths, also of those that have no route
    id_header: str = "X-Request-Id"  # where its clients look for the request's id


def dialect_at(path: str, dialects: Iterable[Dialect]) -> Dialect:
    """The one with the longest prefix of the path. Of equals, the first."""
    return max((each for each in dialects if path.startswith(each.prefix)), key=lambda each: len(each.prefix))


class Route(NamedTuple):
    path: str  # it may end in a {variable}
    handler: Handler  # its docstring is the summary in the OpenAPI document
    request: type[Struct] | None  # the type of a POST's body; None is a GET or a DELETE
    response: Any  # the type of a plain reply
    dialect: Dialect
    streams: bool = False
    uses_engine: bool = True  # a POST that does not is served even when the queue has no room for a sequence
    deletes: bool = False

    @property
    def method(self) -> str:
        return "POST" if self.request else "DELETE" if self.deletes else "GET"
