"""What a replica must serve, wherever and whenever it starts."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ... import NybbleError, __version__
from ...server.engine.distributed.cluster.fingerprint import ModelFingerprint
from ...server.engine.distributed.cluster.layout import forwarded_variables


@dataclass(frozen=True, slots=True)
class ReplicaSpec:
    parameters: dict[str, Any]  # of `nybble serve`
    environment: dict[str, str]  # the node's own variables take precedence
    folders: list[ModelFingerprint]  # the model's and its adapters'. On the hub, a commit stands for one.
    version: str

    @classmethod
    def of(cls, parameters: dict[str, Any]) -> Self:
        path, weights = Path(parameters["model"]), not parameters["random_weights"]
        folders = [ModelFingerprint.of(path, weights=weights)] if path.is_absolute() else []
        adapters = map(Path, (parameters.get("adapters") or {}).values())
        folders += [
            ModelFingerprint.of(it, weights=False, adapter=True) for it in adapters if it.is_absolute()
        ]
        return cls(parameters, forwarded_variables(os.environ), folders, __version__)

    def check_here(self) -> None:
        if self.version != __version__:
            raise NybbleError(f"it has nybble {__version__}, and not {self.version}: install the same")
        for folder in self.folders:
            folder.locate()
