"""Which matmul kernel suits a shape, and how it is spread over the card. Pure, so tests need no card."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..driver import Card
from .compiler import Source
from .kernel import source_of
from .records import STRIP, MatrixShape, record_bytes, record_inputs

STREAM_TOKENS, STREAM_WARPS = 8, 16
MAX_STREAM_STRIPS = 64  # for one block, which bounds its sums in shared memory
MIN_SPLIT_RECORDS = 4  # a shorter split of K never fills its pipeline
MAX_JOINED_BYTES = 128 << 10  # one block reads all of a tile's splits, while the rest of the card idles
MIN_WAVE_USE = 0.75  # below this, the tile that is too large to split should lose to the next smaller
SPLIT_BLOCKS = 2  # for each SM, when K is split


@dataclass(frozen=True, slots=True)
class Stream:
    """cuda_src/matmul_stream.cu, built for one format of weights."""

    group: int
    stages: int

    def source(self, dtype: np.dtype[Any]) -> Source:
        return source_of("matmul_stream", dtype, GROUP=self.group, STAGES=self.stages)

    def __str__(self) -> str:
        return f"matmul_stream for {_format(self.group)}"


@dataclass(frozen=True, slots=True)
class Tile:
    """cuda_src/matmul_tiled.cu, built for one format of weights and one size of tile."""

    group: int
    stages: int
    warp_strips: int
    warp_tiles: int
    strip_warps: int
    token_warps: int

    @property
    def tokens(self) -> int:
        return 8 * self.warp_tiles * self.token_warps

    @property
    def strips(self) -> int:
        return self.warp_strips * self.strip_warps

    @property
    def stage_bytes(self) -> int:
        return self.tokens * 2 * record_inputs(self.group) + self.strips * record_bytes(self.group)

    @property
    def most_splits(self) -> int:
        return MAX_JOINED_BYTES // (4 * self.tokens * self.strips * STRIP)

    def source(self, dtype: np.dtype[Any]) -> Source:
        return source_of(
            "matmul_tiled",
            dtype,
            GROUP=self.group,
            STAGES=self.stages,
            WARP_STRIPS=self.warp_strips,
            WARP_TILES=self.warp_tiles,
            STRIP_WARPS=self.strip_warps,
            TOKEN_WARPS=self.token_warps,
            CAN_SPLIT=self.most_splits > 1,
        )

    def __str__(self) -> str:
        return f"matmul_tiled for {_format(self.group)} and {self.tokens} tokens"


Variant = Stream | Tile


@dataclass(frozen=True, slots=True)
class Plan:
    variant: Variant
    grid: tuple[int, int, int]
    shared_bytes: int


def _format(group: int) -> str:
    return f"4-bit weights in groups of {group}" if group else "16-bit weights"


def variants(group: int, shared_bytes: int) -> list[Variant]:
    """All that may run for one format on a card with this much shared memory, from few tokens to many."""
    # The stream's rings take at most half of shared memory, and leave the rest for its input.
    ring_stages = shared_bytes // 2 // (STREAM_WARPS * record_bytes(group))
    found: list[Variant] = [Stream(group, min(max(ring_stages, 2), 4))]
    # Two blocks of a small tile share an SM. The large one has it alone, with 64 x 64 sums in each warp.
    for warps, blocks in (((2, 2, 4, 1), 2), ((2, 4, 4, 1), 2), ((2, 8, 4, 1), 2), ((4, 8, 4, 2), 1)):
        stage_bytes = Tile(group, 0, *warps).stage_bytes
        if 2 * stage_bytes <= shared_bytes:
            room = shared_bytes // blocks - 1024
            found.append(Tile(group, min(max(room // stage_bytes, 2), 6), *warps))
    return found


def choose(tokens: int, shape: MatrixShape, card: Card, allowed: Collection[Variant]) -> Plan:
    """The stream if it fits, or else the smallest tile that holds the tokens. A tile must be allowed."""
    for variant in allowed:
        if isinstance(variant, Stream) and tokens <= STREAM_TOKENS:
            plan = plan_stream(variant, tokens, shape, card)
            if plan.shared_bytes <= card.shared_bytes:
                return plan

    tiles = sorted((tile for tile in allowed if isinstance(tile, Tile)), key=lambda tile: tile.tokens)
    plans = [plan_tile(tile, tokens, shape, card) for tile in tiles]
    useful = [
        (tile, plan)
        for tile, plan in zip(tiles, plans, strict=True)
        if tile.most_splits > 1 or _wave_use(plan, card) >= MIN_WAVE_USE or tile is tiles[0]
    ]
    return next((plan for tile, plan in useful if tile.tokens >= tokens), useful[-1][1])


def _wave_use(plan: Plan, card: Card) -> float:
    """The share of the SMs that is busy, on average, when each runs one block at a time."""
    waves = math.prod(plan.grid) / card.sms
    return waves / math.ceil(waves)


def plan_stream(stream: Stream, tokens: int, shape: MatrixShape, card: Card) -> Plan:
    """A block for each SM, or several waves of them for a very tall matrix."""
    waves = -(-shape.strips // (card.sms * MAX_STREAM_STRIPS))
    blocks = -(-shape.strips // -(-shape.strips // (card.sms * waves)))
    rings = STREAM_WARPS * stream.stages * record_bytes(shape.group)
    inputs = tokens * 2 * shape.records * record_inputs(shape.group)
    sums = (-(-shape.strips // blocks) + STREAM_WARPS) * tokens * STRIP * 4
    return Plan(stream, (blocks, 1, 1), rings + inputs + sums)


def plan_tile(tile: Tile, tokens: int, shape: MatrixShape, card: Card) -> Plan:
    """K is split when the tiles alone would leave SMs idle."""
    across, down = -(-tokens // tile.tokens), -(-shape.strips // tile.strips)
    splits = min(
        SPLIT_BLOCKS * card.sms // (across * down),
        shape.records // MIN_SPLIT_RECORDS,
        tile.most_splits,
    )
    return Plan(tile, (across, down, max(splits, 1)), tile.stages * tile.stage_bytes)
