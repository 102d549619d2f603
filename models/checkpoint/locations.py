"""Where a family keeps each of the decoder's matrices: in which module, and in which of its rows.

Fused modules are split, and query and key rows reordered, as they are read. So the decoder and the kernels
know one layout and one kind of RoPE.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..config import ModelConfig
from ..families import ATTENTION, FAMILIES, MLP, QKV


@dataclass(frozen=True, slots=True)
class MatrixLocation:
    config: ModelConfig
    layer: int
    role: str  # a key of `linear_shapes`
    expert: int | None = None

    @property
    def module(self) -> str:
        return self.config.names.of(self.layer, self.role, self.expert)

    @property
    def shape(self) -> tuple[int, int]:
        """(outputs, inputs) of the role's matrix."""
        config = self.config
        if config.experts and self.role in MLP and self.expert is None:
            width = config.experts.dense_width
            return (config.hidden, width) if self.role == "down" else (width, config.hidden)
        return config.linear_shapes[self.role]

    @property
    def module_shape(self) -> tuple[int, int]:
        return sum(place.shape[0] for place in self._fused()), self.shape[1]

    def sibling(self, role: str) -> MatrixLocation:
        return MatrixLocation(self.config, self.layer, role, self.expert)

    def rows(self) -> NDArray[np.intp]:
        """The module's row for each of the role's outputs."""
        config, family, fused = self.config, FAMILIES[self.config.family], self._fused()
        sizes, own = [place.shape[0] for place in fused], fused.index(self)
        blocks = config.kv_heads if family.qkv_by_kv_head and self.role in QKV else 1
        start = sum(sizes[:own]) // blocks
        rows = np.arange(sum(sizes)).reshape(blocks, -1)[:, start : start + sizes[own] // blocks]
        if family.adjacent_pairs and self.role in ("q", "k"):
            rows = rows.reshape(-1, config.head_size)[:, _paired_by_halves(config)]
        return rows.ravel()

    def _fused(self) -> list[MatrixLocation]:
        siblings = map(self.sibling, MLP if self.role in MLP else ATTENTION)
        return [place for place in siblings if place.module == self.module]


def matrix_locations(config: ModelConfig, layer: int) -> Iterator[MatrixLocation]:
    """Every matrix of a layer but its router."""
    yield from (MatrixLocation(config, layer, role) for role in ATTENTION)
    for expert in range(config.experts_in(layer)) or (None,):
        yield from (MatrixLocation(config, layer, role, expert) for role in MLP)


def norm_sizes(config: ModelConfig) -> dict[str, int]:
    """Of the gains in a layer, by role."""
    heads = dict.fromkeys(("q_norm", "k_norm"), config.head_size) if config.qk_norm else {}
    return {"attention_norm": config.hidden, "mlp_norm": config.hidden} | heads


def _paired_by_halves(config: ModelConfig) -> NDArray[np.intp]:
    """An order of a head that moves neighbours 2i and 2i + 1 to i and i + half. It changes no score."""
    return np.arange(config.head_size).reshape(-1, 2).T.ravel()
