"""What `bench kernels` and `bench decode` share: their flags, their set-up and their report."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, Self, TypeVar

import click
import msgspec

from ...gpu.backend import Backend
from ...gpu.device import Device
from ...gpu.emulator.backend import EmulatorBackend
from ...models.checkpoint.source import resolve_model
from ...server.engine.ipc.messages import EngineOptions
from ...server.engine.startup.start import backend_for
from ..options import device_flag, dtype_flag, pdl_flag, random_weights_flag, tune_flag
from .ceilings import Ceilings
from .flags import context_flag, json_flag, peer_python_flag, peers_flag, plot_flag
from .peer_process import Peers
from .tables import columns, figure
from .timing import is_gpu

EMULATED = "These are the host's times for emulating the kernels. They mean nothing about a GPU."
RATIOS = "Beside a peer's figure is how many times as fast nybble is."


class BenchRow(Protocol):
    peers: dict[str, float]

    def cells(self, peer_titles: Mapping[str, str]) -> dict[str, str]:
        """By heading."""


R = TypeVar("R", bound=BenchRow)


class BenchReport(msgspec.Struct, Generic[R]):
    device: str
    dtype: str
    warning: str | None
    context: int
    ceilings: Ceilings
    peer_titles: dict[str, str]  # of the peers that have a time in some row
    notes: list[str]
    rows: Sequence[R]

    @property
    def title(self) -> str:
        return f"{self.device}, {self.dtype}, {self.context} tokens of context"

    def table(self) -> str:
        best = self.ceilings
        heading = [
            self.title,
            self.warning,
            f"At best it reads {figure(best.read_gb_per_s)} GB/s, copies {figure(best.copy_gb_per_s)} GB/s "
            f"and multiplies at {figure(best.tflops)} TFLOPS.",
            *self.notes,
            RATIOS if self.peer_titles else None,
        ]
        return "\n".join(
            [*filter(None, heading), "", columns([row.cells(self.peer_titles) for row in self.rows])]
        )


@dataclass(frozen=True, slots=True)
class BenchSetup:
    backend: Backend
    options: EngineOptions
    context: int  # the tokens that each request already has
    peers: Peers

    @classmethod
    def of(cls, model: str, context: int | None, peers: bool, peer_python: str | None, **flags: Any) -> Self:
        folder = resolve_model(model, weights=not flags["random_weights"], tokenizer=False)
        backend = backend_for(options := EngineOptions(folder=str(folder), **flags))
        context = context or (1024 if is_gpu(backend) else 128)
        return cls(backend, options, context, Peers(backend, wanted=peers, python=peer_python))

    def report(self, device: Device, best: Ceilings, rows: Sequence[R]) -> BenchReport[R]:
        timed = {peer for row in rows for peer in row.peers}
        titles = {peer: title for peer, title in self.peers.titles().items() if peer in timed}
        names = device.description, device.dtype.name, warning_for(self.backend)
        return BenchReport(*names, self.context, best, titles, self.peers.notes, rows)


def model_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The command takes `plot` and `as_json`, and passes the rest to `BenchSetup.of`."""
    engine = (click.argument("model"), random_weights_flag, device_flag, dtype_flag, pdl_flag, tune_flag)
    for flag in reversed((*engine, context_flag, peers_flag, peer_python_flag, plot_flag, json_flag)):
        command = flag(command)
    return command


def warning_for(backend: Backend) -> str | None:
    return EMULATED if isinstance(backend, EmulatorBackend) else None
