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
    folder: ModelFingerprint | None  # a hub model is named by its commit instead
    version: str

    @classmethod
    def of(cls, parameters: dict[str, Any]) -> Self:
        path, weights = Path(parameters["model"]), not parameters["random_weights"]
        folder = ModelFingerprint.of(path, weights=weights) if path.is_absolute() else None
        return cls(parameters, forwarded_variables(os.environ), folder, __version__)

    def check_here(self) -> None:
        if self.version != __version__:
            raise NybbleError(f"it has nybble {__version__}, and not {self.version}: install the same")
        if self.folder:
            self.folder.locate()
