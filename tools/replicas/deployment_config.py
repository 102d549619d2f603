"""How many replicas, and the parameters of each one's `nybble serve`."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ... import NybbleError
from ...models.config import read_config
from ...models.sharding import split_model
from ...server.adapters import resolve_served, with_own_adapter
from ...server.engine.ipc.messages import EngineOptions
from ...server.engine.startup.adapters import check_adapters
from ...server.generate.names import ModelNames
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
        typed = serve["typed_model"] = serve["model"]
        ModelNames([*serve["model_name"], typed], adapters=serve["adapters"] or ())  # which refuses a clash
        named = with_own_adapter(_options(serve), weights=False)
        here = resolve_served(named, weights=False, tokenizer=False)
        split_model(read_config(Path(here.folder), here.hf_overrides, base=here.is_adapted), here.tp)
        check_adapters(here)
        serve["model"] = _pinned(named.folder, here.folder)
        if named.adapters and here.adapters:
            serve["adapters"] = {
                name: _pinned(it, here.adapters[name]) for name, it in named.adapters.items()
            }
        if named.draft_model and here.draft_model:
            serve["draft_model"] = _pinned(named.draft_model, here.draft_model)
        choose_template(serve["chat_template"])
        for name in ("chat_template", "ssl_certfile", "ssl_keyfile"):
            if serve[name] and os.path.isfile(serve[name]):  # noqa: PTH113 (it may be too long for a path)
                serve[name] = str(Path(serve[name]).absolute())
        return cls(replicas, max_replicas or replicas, target_requests, routing, serve)

    @property
    def options(self) -> EngineOptions:
        return _options(self.serve)


def _options(serve: dict[str, Any]) -> EngineOptions:
    fields = {name: serve[name] for name in EngineOptions.__struct_fields__ if name in serve}
    return EngineOptions(folder=serve["model"], **fields)


def _pinned(model: str, folder: str) -> str:
    """A name that means the same weights in any working directory, and for a replica that starts later."""
    if Path(model).expanduser().exists():
        return folder
    return f"{model.partition('@')[0]}@{Path(folder).name}"  # the hub's cache names a folder after its commit
