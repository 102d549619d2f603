"""Where a family keeps each of a layer's matrices: in which module, and in which of its rows.

Fused modules are split, and query and key rows reordered, as they are read. So the blocks and the kernels
know one layout and one kind of RoPE.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ..blocks.attention import AttentionConfig
from ..blocks.block import BlockConfig, MatrixConfig
from ..config import ModelConfig
from ..families.table import FAMILIES


@dataclass(frozen=True, slots=True)
class MatrixLocation:
    config: ModelConfig
    layer: int
    block: BlockConfig  # unsharded; for an expert, its own
    role: str
    expert: int | None = None

    @property
    def module(self) -> str:
        return self.config.names.of(self.layer, self.role, self.expert)

    @property
    def matrix(self) -> MatrixConfig:
        return self.block.matrices[self.role]

    @property
    def shape(self) -> tuple[int, int]:
        """(outputs, inputs)"""
        return self.matrix.cut.shape

    @property
    def module_shape(self) -> tuple[int, int]:
        return sum(location.shape[0] for location in self._fused()), self.shape[1]

    def sibling(self, role: str) -> MatrixLocation:
        return replace(self, role=role)

    def same_input(self) -> list[MatrixLocation]:
        """The parts of its projection."""
        roles = next(parts for parts in self.block.projections.values() if self.role in parts)
        return list(map(self.sibling, roles))

    def rows(self) -> NDArray[np.intp]:
        """The module's row for each of the matrix's outputs."""
        block, family, fused = self.block, FAMILIES[self.config.family], self._fused()
        sizes, own = [each.shape[0] for each in fused], [each.role for each in fused].index(self.role)
        attention = block if isinstance(block, AttentionConfig) else None
        runs = len(attention.kv_heads) if attention and family.qkv_by_kv_head and len(fused) > 1 else 1
        start = sum(sizes[:own]) // runs
        rows = np.arange(sum(sizes)).reshape(runs, -1)[:, start : start + sizes[own] // runs]
        if attention and family.adjacent_pairs and self.role in ("q", "k"):
            # Neighbours 2i and 2i + 1 of a head move to i and i + half, which changes no score.
            rows = rows.reshape(-1, attention.head_size // 2, 2).swapaxes(1, 2)
        return rows.ravel()

    def _fused(self) -> list[MatrixLocation]:
        return [each for each in self.same_input() if each.module == self.module]


def matrix_locations(config: ModelConfig, layer: int) -> Iterator[MatrixLocation]:
    for block in config.layers[layer]:
        for expert, owner in ((None, block), *enumerate(block.experts)):
            yield from (MatrixLocation(config, layer, owner, role, expert) for role in owner.matrices)


def gain_sizes(config: ModelConfig, layer: int) -> dict[str, int]:
    """By module name."""
    sizes = (item for block in config.layers[layer] for item in block.gains.items())
    return {config.names.of(layer, role): size for role, size in sizes}
