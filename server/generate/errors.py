"""Why a request failed. Each API gives it a body of its own."""

from __future__ import annotations

from ... import NybbleError


class RequestError(NybbleError):
    """`status` is HTTP's. Clients retry on a 5xx, so a fault in the request itself must be a 4xx."""

    def __init__(
        self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param  # the field at fault
        self.code = code


def unsupported(name: str, remedy: str = "") -> RequestError:
    """`name` may be a path into an object, such as `a.b`."""
    message = f"`{name}` is not supported here. {remedy}".rstrip()
    return RequestError(message, param=name.partition(".")[0], code="unsupported_parameter")


def overloaded(message: str) -> RequestError:
    """The request is valid, and can be sent again."""
    return RequestError(f"{message} Try again.", status=429, code="queue_full")
