"""Where a family keeps each of a layer's weights: in which module, and in which of its rows.

Fused modules are split, and query and key rows reordered, as they are read. So the blocks and the kernels
know one layout and one kind of RoPE.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from numpy.typing import NDArray

from ...gpu.formats.base import Floats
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
        runs = 1  # of the fused matrices in turn
        if attention and len(fused) > 1 and (attention.gated or family.qkv_by_kv_head):
            runs = len(attention.heads if attention.gated else attention.kv_heads)
        start = sum(sizes[:own]) // runs
        rows = np.arange(sum(sizes)).reshape(runs, -1)[:, start : start + sizes[own] // runs]
        if attention and self.role in ("q", "k"):
            rows = rows.reshape(-1, attention.head_size)[:, _head_order(self.config, attention)]
        return rows.ravel()

    def _fused(self) -> list[MatrixLocation]:
        return [each for each in self.same_input() if each.module == self.module]


def matrix_locations(config: ModelConfig, layer: int) -> Iterator[MatrixLocation]:
    for block in config.layers[layer]:
        for expert, owner in ((None, block), *enumerate(block.experts)):
            yield from (MatrixLocation(config, layer, owner, role, expert) for role in owner.matrices)


@dataclass(frozen=True, slots=True)
class GainLocation:
    module: str
    size: int
    offset: int  # gain = offset + the stored weight
    order: NDArray[np.intp] | None = None  # the stored element for each of the gain's

    def gain(self, stored: Floats) -> Floats:
        return (stored if self.order is None else stored[self.order]) + np.float32(self.offset)

    def stored(self, gain: Floats) -> Floats:
        return (gain if self.order is None else gain[np.argsort(self.order)]) - np.float32(self.offset)


def gain_locations(config: ModelConfig, layer: int) -> dict[str, GainLocation]:
    """By role."""
    found, zero_centred = {}, FAMILIES[config.family].zero_centred
    for block in config.layers[layer]:
        for role, size in block.all_gains.items():
            of_heads = isinstance(block, AttentionConfig) and role in ("q_norm", "k_norm")
            order = _head_order(config, cast(AttentionConfig, block)) if of_heads else None
            found[role] = GainLocation(config.names.of(layer, role), size, role in zero_centred, order)
    return found


def final_gain_location(config: ModelConfig) -> GainLocation:
    offset = "final_norm" in FAMILIES[config.family].zero_centred
    return GainLocation(config.names.final_norm, config.hidden, offset)


@dataclass(frozen=True, slots=True)
class OuterLocation:
    """A matrix outside the layers, other than the embedding and the head."""

    module: str
    shape: tuple[int, int]


def per_layer_locations(config: ModelConfig) -> tuple[OuterLocation, OuterLocation, GainLocation] | None:
    """The table, the projection and the norm of per-layer embeddings."""
    if not (block := config.per_layer):
        return None
    table, projection, norm = (config.names.body + name for name in config.names.per_layer)
    width = block.layers * block.width
    return (
        OuterLocation(table, (config.vocab_size, width)),
        OuterLocation(projection, (width, config.hidden)),
        GainLocation(norm, block.width, 0),
    )


def draft_input_locations(config: ModelConfig) -> tuple[OuterLocation, GainLocation, GainLocation] | None:
    """Of a draft layer: the projection, and the norms of the embedding and of the hidden state."""
    if not (config.drafts_after and (layout := FAMILIES[config.family].draft)):
        return None
    prefix, final = layout.prefix(config.names, config.drafts_after), final_gain_location(config)
    return (
        OuterLocation(prefix + layout.projection, (config.hidden, 2 * config.hidden)),
        replace(final, module=prefix + layout.embedding_norm),
        replace(final, module=prefix + layout.hidden_norm),
    )


def parameter_shapes(config: ModelConfig, layer: int) -> dict[str, tuple[int, ...]]:
    """By tensor name."""
    shapes = (item for block in config.layers[layer] for item in block.all_parameters.items())
    return {config.names.of(layer, role): shape for role, shape in shapes}


def _head_order(config: ModelConfig, attention: AttentionConfig) -> NDArray[np.intp]:
    """The stored element for each of a query's or a key's. RoPE's partners move to i and i + half.

    Queries and keys move alike, which changes no score.
    """
    elements, turned = np.arange(attention.head_size), 2 * attention.rope.pairs
    if FAMILIES[config.family].adjacent_pairs:
        return elements.reshape(-1, 2).T.ravel()
    halves = np.hstack([part.reshape(2, -1) for part in np.split(elements, [turned])])
    return halves.ravel()
