"""The ways to multiply by a matrix: each is one build of one kernel, for one format of weights."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from ..device import Epilogue
from ..driver import BLOCK_RESERVE, SHARED_BYTES
from ..formats.base import STRIP, WeightFormat
from .compiler import Source
from .kernel import source_of

GEMV_TOKENS, GEMV_WARPS = 8, 16

# The kernels' numbering, from cuda_src/gemm/epilogue.cuh.
EPILOGUES = {
    Epilogue.ACTIVATION: 0,
    Epilogue.SWIGLU: 1,
    Epilogue.FLOAT: 2,
    Epilogue.PARTIAL: 2,
    Epilogue.RESIDUAL: 3,
    Epilogue.GEGLU: 4,
    Epilogue.CLAMPED_SWIGLU: 5,
}


@dataclass(frozen=True, slots=True)
class Gemv:
    """cuda_src/gemm/gemv.cu"""

    format: WeightFormat

    def source(self, dtype: np.dtype[Any]) -> Source:
        return source_of("gemm/gemv", dtype, **self.format.macros)

    def __str__(self) -> str:
        return f"GEMV for {self.format}"


@dataclass(frozen=True, slots=True)
class Gemm:
    """cuda_src/gemm/gemm.cu, for one size of tile."""

    kernel: ClassVar[str] = "gemm/gemm"
    stage_alignment: ClassVar[int] = 128
    stages_in_use: ClassVar[int] = 1  # the others are being fetched

    format: WeightFormat
    warp_strips: int  # a warp takes this many strips of 16 channels,
    warp_tiles: int  # by this many tiles of 8 tokens
    strip_warps: int  # a block has this many warps along the channels,
    token_warps: int  # by this many along the tokens
    blocks: int  # that it takes to fill an SM
    stages: int = 2
    leaves_half: bool = False  # of the SM's shared memory and registers, to the kernel that overlaps it

    @property
    def warps(self) -> int:
        return self.strip_warps * self.token_warps

    @property
    def tokens(self) -> int:
        return 8 * self.warp_tiles * self.token_warps

    @property
    def strips(self) -> int:
        return self.warp_strips * self.strip_warps

    @property
    def scales_sums(self) -> bool:
        """Whether a group's scale multiplies its sum, and not each weight. From cuda_src/gemm/matmul.cuh."""
        return self.format.scales_sums and self.warp_tiles <= 2

    @property
    def stage_bytes(self) -> int:
        used = self.tokens * self.format.input_bytes + self.strips * self.format.record_bytes
        return -(-used // self.stage_alignment) * self.stage_alignment

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def sum_bytes(self) -> int:
        return 4 * self.tokens * self.strips * STRIP

    def source(self, dtype: np.dtype[Any]) -> Source:
        return source_of(
            self.kernel,
            dtype,
            **self.format.macros,
            STAGES=self.stages,
            WARP_STRIPS=self.warp_strips,
            WARP_TILES=self.warp_tiles,
            STRIP_WARPS=self.strip_warps,
            TOKEN_WARPS=self.token_warps,
            RESIDENT=2 * self.blocks if self.leaves_half else 1,
        )

    @property
    def tile_name(self) -> str:
        return f"GEMM tile of {self.tokens}"

    def __str__(self) -> str:
        return f"GEMM for {self.format} and {self.tokens} tokens"


@dataclass(frozen=True, slots=True)
class WgmmaGemm(Gemm):
    """cuda_src/gemm/gemm_wgmma.cu, for one size of tile."""

    kernel: ClassVar[str] = "gemm/gemm_wgmma"
    stage_alignment: ClassVar[int] = 1024
    stages_in_use: ClassVar[int] = 2

    @property
    def tile_name(self) -> str:
        return f"wgmma tile of {self.tokens} x {self.strips * STRIP}"

    def __str__(self) -> str:
        return f"{self.tile_name} for {self.format}"


@dataclass(frozen=True, slots=True)
class CublasGemm:
    """cuda_src/gemm/cublas_unpack.cu, and then cuBLAS."""

    format: WeightFormat

    def source(self, dtype: np.dtype[Any]) -> Source:
        return source_of("gemm/cublas_unpack", dtype, **self.format.macros)

    def __str__(self) -> str:
        return f"cuBLAS for {self.format}"


Variant = Gemv | Gemm | CublasGemm


def share_of_sm(shared_bytes: int, blocks: int) -> int:
    """The shared memory of each of so many blocks, on a card that gives one block `shared_bytes`."""
    return (shared_bytes + BLOCK_RESERVE) // blocks - BLOCK_RESERVE


def variants(format: WeightFormat, shared_bytes: int) -> list[Gemv | Gemm]:
    """Our own kernels for one format on a card with this much shared memory, from few tokens to many."""
    found: list[Gemv | Gemm] = [Gemv(format)]
    is_old = shared_bytes <= SHARED_BYTES[70]  # copies pass through registers, so a deep ring gains nothing
    # The largest tile has 64 x 64 sums in each warp, which takes all of an SM's registers, and spills on the
    # cards with less shared memory. A V100 is bound by its shuffles, which no larger tile would lessen.
    max_tokens = 16 if shared_bytes == SHARED_BYTES[70] else 128 if shared_bytes > 100 << 10 else 64
    for sizes in ((1, 2, 8, 1, 1), (2, 4, 4, 1, 2), (2, 8, 4, 1, 2), (4, 8, 4, 2, 1)):  # 16 to 128 tokens
        tile = Gemm(format, *sizes)
        needless = tile.tokens == 32 and format.quantizes_input  # the next is still bound by memory
        if tile.shared_bytes > shared_bytes or needless or tile.tokens > max_tokens:
            continue
        alone, beside = (share_of_sm(shared_bytes, tile.blocks * n) // tile.stage_bytes for n in (1, 2))
        # Those that are bound by memory leave half of the SM to the next kernel, if their ring stays deep.
        leaves_half = tile.tokens <= 32 and beside >= 3 and not is_old
        stages = min(max(beside if leaves_half else alone, 2), 2 if is_old else 6)
        found.append(replace(tile, stages=stages, leaves_half=leaves_half))
    return found


def wgmma_variants(format: WeightFormat) -> list[WgmmaGemm]:
    """Hopper's tiles, of two warpgroups each.

    One of 256 channels reads the inputs half as often. One of 128 needs half as many parts to fill the card.
    """
    if not format.has_wgmma:
        return []
    found = []
    for tokens, warp_strips in ((32, 1), (64, 2), (64, 1), (128, 2), (128, 1)):
        tile = WgmmaGemm(format, warp_strips, tokens // 8, 8, 1, 1, leaves_half=tokens <= 32)
        room = share_of_sm(SHARED_BYTES[90], 2 if tile.leaves_half else 1)
        found.append(replace(tile, stages=min(room // tile.stage_bytes, 8)))
    return found


def wgmma_sources(dtype: np.dtype[Any], formats: Iterable[WeightFormat]) -> list[Source]:
    """Only the tuner and its winners need these."""
    return [tile.source(dtype) for format in formats for tile in wgmma_variants(format)]
