"""Per-layer embeddings, as in Gemma 4 E2B and E4B: every layer adds a gated input of its own for the token.

Their table is larger than the rest of the model. A step reads one row for each token, so the host keeps it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from ...gpu.device import Device, Epilogue, Matrix, Norm, Normed, upload
from ...gpu.formats.base import Cut, Floats, Weight
from ...gpu.norm import Sandwich
from .block import Block, BlockConfig, BlockWeights, MatrixConfig, no_norm
from .linear import Partial
from .step import Buffer, Input, Step


@dataclass(frozen=True, kw_only=True)
class PerLayerConfig(BlockConfig):
    width: int  # of one layer's input
    layer: int
    layers: int

    @property
    def gains(self) -> dict[str, int]:
        return {}

    @property
    def projections(self) -> dict[str, dict[str, MatrixConfig]]:
        """They are small, and no norm comes before them that could take AWQ's scales."""
        own, hidden = range(self.width), range(self.hidden)
        cuts = {"per_layer_gate": Cut(own, hidden), "per_layer_out": Cut(hidden, own)}
        return {role: {role: MatrixConfig(cut, dense=True)} for role, cut in cuts.items()}

    @property
    def kind(self) -> object:
        return replace(self, layer=0)

    @property
    def inputs(self) -> Buffer:
        """Of all the layers, side by side."""
        return Buffer("per_layer_inputs", (self.layers * self.width,), np.float32)

    def shard(self, ranks: int, group_size: int | None) -> list[Self]:
        """Each rank has it whole, which takes less time than an all-reduce would."""
        return [self] * ranks

    def load(self, device: Device, weights: BlockWeights) -> PerLayer:
        return PerLayer(device, self, weights)


class PerLayer(Block):
    def __init__(self, device: Device, config: PerLayerConfig, weights: BlockWeights) -> None:
        super().__init__(device, weights)
        self.config = config
        self.gate = self.load_column_parallel(device, weights, "per_layer_gate", Epilogue.FLOAT)
        self.out = self.load_row_parallel(device, weights, "per_layer_out")
        self.gated = self.declare("per_layer_gated", (config.width,), device.dtype)
        self.buffers.append(config.inputs)

    def forward(self, x: Input, step: Step, state: None) -> Partial:
        """out(gelu(gate x) * this layer's input)"""
        parts, gated = [self.gate(x, step), step[self.config.inputs]], step[self.gated]
        step.device.join(parts, gated, Epilogue.GEGLU, self.config.layer * self.config.width)
        return self.out(gated, step)._replace(whole=True)


class PerLayerWeights(NamedTuple):
    table: Weight  # [vocab][layers * width]
    projection: Weight  # [layers * width][hidden]
    gain: Floats  # [width]


class PerLayerInputs:
    """Fills `PerLayerConfig.inputs` at the start of a step."""

    def __init__(self, device: Device, config: PerLayerConfig, weights: PerLayerWeights) -> None:
        self._config, self._no_norm = config, no_norm(device, config.hidden)
        self.table: Matrix = device.load_matrix([weights.table], on_host=True)
        self.projection: Matrix = device.load_matrix([weights.projection])
        self.projected = config.inputs._replace(name="per_layer_projected")
        # Under an RMSNorm, dividing by √hidden only moves the epsilon.
        self._mean = Sandwich(Norm(upload(device, weights.gain), config.norm_eps * config.hidden), 0.5**0.5)

    def fill(self, step: Step, embed: Callable[..., None]) -> None:
        """(√width table[token] + RMSNorm(projection x / √hidden)) / √2, by layer, for the embedding x"""
        config, device = self._config, step.device
        inputs, projected = step[config.inputs], step[self.projected]
        embed(step.batch, step.tables, self.table, inputs, scale=config.width**0.5)
        device.matmul(Normed(step.residual, self._no_norm), self.projection, projected, Epilogue.FLOAT)
        by_layer = (len(inputs) * config.layers, config.width)
        device.sandwich_norm(
            projected.reshape(*by_layer), None, self._mean, inputs.reshape(*by_layer), None, None
        )
