"""The names by which a request chooses the base model, or one of its LoRA adapters."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from ... import NybbleError
from ..engine.ipc.messages import OWN_ADAPTER
from .errors import RequestError

MAX_SHOWN = 10  # adapters, in an error


class ServedModel(NamedTuple):
    name: str  # that replies carry
    adapter: int | None = None  # as in `Generate`


class ModelNames:
    def __init__(
        self, names: Sequence[str], unlisted: Sequence[str] = (), adapters: Iterable[str] = ()
    ) -> None:
        """MODEL answers to each of its names, to their last components, and to a request that gives none."""
        self.adapters = {name: ServedModel(name, index) for index, name in enumerate(adapters)}
        own = self.adapters.pop(OWN_ADAPTER, None)
        self.default = ServedModel(names[0], own.adapter if own else None)
        self._of_default = {
            "",
            *names,
            *unlisted,
            *(PurePosixPath(name).name for name in (*names, *unlisted)),
        }
        if clashes := self._of_default & self.adapters.keys():
            raise NybbleError(f"{min(clashes)!r} names both the model and an adapter: rename the adapter")

    def find(self, name: str, param: str = "model") -> ServedModel:
        if name in self._of_default:
            return self.default
        if name in self.adapters:
            return self.adapters[name]
        reason = f"There is no model {name[:200]!r}. This server has {self.default.name!r}"
        if self.adapters:
            listed = ", ".join(map(repr, list(self.adapters)[:MAX_SHOWN]))
            reason += f" and the adapters {listed}{' and more' * (len(self.adapters) > MAX_SHOWN)}."
        elif param == "model":
            reason += "; --model-name gives it other names."
        else:
            reason += " and no adapters; --adapters adds them."
        raise RequestError(reason, status=404, param=param, code="model_not_found")
