"""What was asked for: how many replicas, and the parameters of each one's `nybble serve`."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ... import NybbleError
from ...server.engine.messages import EngineOptions


@dataclass(frozen=True, slots=True)
class Fleet:
    replicas: int
    max_replicas: int
    target_requests: int
    routing: str
    serve: dict[str, Any]

    @classmethod
    def of(
        cls, replicas: int, max_replicas: int | None, target_requests: int, routing: str, **serve: Any
    ) -> Self:
        """From the command's parameters. A replica starts in another folder, so paths become absolute."""
        if max_replicas and max_replicas < replicas:
            raise NybbleError(f"--max-replicas is {max_replicas}, which is under --replicas {replicas}")
        if serve["devices"]:
            raise NybbleError("Ray chooses each replica's cards: leave --devices out, and give --tp")
        if serve["ssl_keyfile"] and not serve["ssl_certfile"]:
            raise NybbleError("--ssl-keyfile needs --ssl-certfile")
        serve["model_name"] = (*serve["model_name"], serve["model"])
        for name in ("model", "chat_template", "ssl_certfile", "ssl_keyfile"):
            serve[name] = _absolute(serve[name])
        return cls(replicas, max_replicas or replicas, target_requests, routing, serve)

    @property
    def options(self) -> EngineOptions:
        fields = {name: self.serve[name] for name in EngineOptions.__struct_fields__ if name in self.serve}
        return EngineOptions(folder=self.serve["model"], **fields)


def _absolute(name: str | Path | None) -> str | Path | None:
    """A hub id, or a built-in template's name, stays as it is."""
    with suppress(OSError, RuntimeError):
        if name and (path := Path(name).expanduser()).exists():
            return str(path.absolute())
    return name
