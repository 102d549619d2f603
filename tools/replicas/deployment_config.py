"""How many replicas, and the parameters of each one's `nybble serve`."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ... import NybbleError
from ...models.checkpoint.source import resolve_model
from ...models.config import read_config
from ...models.sharding import split_model
from ...server.engine.ipc.messages import EngineOptions
from ...server.text.templates.choice import choose_template


@dataclass(frozen=True, slots=True)
class DeploymentConfig:
    replicas: int
    max_replicas: int
    target_requests: int
    routing: str
    serve: dict[str, Any]

    @classmethod
    def of(
        cls, replicas: int, max_replicas: int | None, target_requests: int, routing: str, **serve: Any
    ) -> Self:
        """From the command's parameters. It checks what can be checked before Ray starts."""
        if max_replicas and max_replicas < replicas:
            raise NybbleError(f"--max-replicas is {max_replicas}, which is under --replicas {replicas}")
        if serve["devices"]:
            raise NybbleError("Ray chooses each replica's cards: leave --devices out, and give --tp")
        if serve["ssl_keyfile"] and not serve["ssl_certfile"]:
            raise NybbleError("--ssl-keyfile needs --ssl-certfile")
        serve["typed_model"], serve["model"] = (
            serve["model"],
            _pinned(serve["model"], serve["tp"], serve["hf_overrides"]),
        )
        if serve["draft_model"]:
            serve["draft_model"] = _pinned(serve["draft_model"], serve["tp"], None)
        choose_template(serve["chat_template"])
        for name in ("chat_template", "ssl_certfile", "ssl_keyfile"):
            if serve[name] and os.path.isfile(serve[name]):  # noqa: PTH113 (it may be too long for a path)
                serve[name] = str(Path(serve[name]).absolute())
        return cls(replicas, max_replicas or replicas, target_requests, routing, serve)

    @property
    def options(self) -> EngineOptions:
        fields = {name: self.serve[name] for name in EngineOptions.__struct_fields__ if name in self.serve}
        return EngineOptions(folder=self.serve["model"], **fields)


def _pinned(model: str, tp: int, overrides: dict[str, Any] | None) -> str:
    """A name that means the same weights in any working directory, and for a replica that starts later."""
    folder = resolve_model(model, weights=False, tokenizer=False, overrides=overrides)
    split_model(read_config(folder, overrides), tp)
    if Path(model).expanduser().exists():
        return str(folder.absolute())
    return f"{model.partition('@')[0]}@{folder.name}"  # the hub's cache names a folder after its commit
