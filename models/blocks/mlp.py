"""The gated MLP: SwiGLU or GeGLU (Shazeer, 2020)."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

from ... import NybbleError
from ...gpu.device import Device, Epilogue
from ...gpu.formats.base import Cut
from ...gpu.formats.int4 import GROUP_SIZES
from .block import Block, BlockConfig, BlockWeights, MatrixConfig, split_evenly
from .linear import Partial
from .step import Input, Step


@dataclass(frozen=True, kw_only=True)
class GatedMlpConfig(BlockConfig):
    channels: range  # of the intermediate size, those that this rank holds
    biased: bool = False
    activation: Epilogue = Epilogue.SWIGLU  # a gated one

    @property
    def gains(self) -> dict[str, int]:
        return {"mlp_norm": self.hidden}

    @property
    def projections(self) -> dict[str, dict[str, MatrixConfig]]:
        up = MatrixConfig(Cut(self.channels, range(self.hidden)), self.biased)
        down = MatrixConfig(Cut(range(self.hidden), self.channels), self.biased)
        return {"gate_up": {"gate": up, "up": up}, "down": {"down": down}}

    def shard(self, ranks: int, group_size: int | None, *, prefer_equal: bool = False) -> list[Self]:
        """Between quantization groups if that gives every rank some, and otherwise within them."""
        width = len(self.channels)
        units = [size for size in reversed(GROUP_SIZES) if size <= group_size] if group_size else [64]
        if prefer_equal:
            units.sort(key=lambda unit: width % (unit * ranks) > 0)
        for unit in (*units, 8):
            if (count := -(-width // unit)) >= ranks:
                # Reversed, so that the ranks with a spare head are not also those with a spare unit.
                runs = reversed(split_evenly(range(count), ranks))
                own = (self.channels[unit * (count - run.stop) : unit * (count - run.start)] for run in runs)
                return [replace(self, channels=channels) for channels in own]
        raise NybbleError(
            f"--tp is {ranks}, and the MLP has only {width} channels: use --tp {width // 8} or fewer"
        )

    def load(self, device: Device, weights: BlockWeights) -> GatedMlp:
        return GatedMlp(device, weights, self.activation)


class GatedMlp(Block):
    def __init__(self, device: Device, weights: BlockWeights, activation: Epilogue) -> None:
        super().__init__(device, weights)
        self.gate_up = self.load_column_parallel(device, weights, "gate_up", activation)
        self.down = self.load_row_parallel(device, weights, "down")

    def forward(self, x: Input, step: Step, state: None) -> Partial:
        """down(activation(gate x) * up x)"""
        return self.down(self.gate_up(x, step), step)
