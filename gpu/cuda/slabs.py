"""Long prefills through cuBLAS. A matrix is dequantized a slab at a time, so buffers suit any model."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..device import Capacity, Epilogue
from ..driver import Card
from ..formats.base import STRIP, WeightFormat
from . import cublas
from .array import Array
from .compiler import Source
from .kernel import Kernels, source_of
from .memory import Memory
from .records import PackedMatrix
from .variants import EPILOGUES, CublasGemm

SLAB_SIDE = 4096  # channels and inputs: 32 MiB, which an H100's L2 can hold between the two kernels
SLAB_TOKENS = 2048  # with more, a slab has fewer channels
UNPACK_WARPS = 8


def may_use_cublas(capacity: Capacity) -> bool:
    """Its order of sums depends on the number of rows, so it is not batch-invariant."""
    return not capacity.batch_invariant and cublas.installed()


def finish_source(dtype: np.dtype[Any]) -> Source:
    return source_of("gemm/cublas_epilogue", dtype)


def cublas_variants(formats: Iterable[WeightFormat]) -> list[CublasGemm]:
    """cuBLAS is given 16-bit inputs, so it serves no format that quantizes them."""
    return [CublasGemm(format) for format in formats if not format.quantizes_input]


def library_sources(dtype: np.dtype[Any], formats: Iterable[WeightFormat]) -> list[Source]:
    """Our kernels on either side of cuBLAS."""
    return [*(variant.source(dtype) for variant in cublas_variants(formats)), finish_source(dtype)]


class SlabMatmul:
    def __init__(
        self, kernels: Kernels, memory: Memory, card: Card, dtype: np.dtype[Any], capacity: Capacity
    ) -> None:
        self._kernels, self._dtype = kernels, dtype
        self._side = side = min(SLAB_SIDE, 4 * -(-capacity.hidden // 128) * 128)
        self._weights = memory.empty((side * side,), dtype)
        sums = max(side * min(capacity.rows, SLAB_TOKENS), 128 * capacity.rows)
        self._sums = memory.empty((sums,), np.float32)
        self._workspace = memory.empty(((32 if card.arch >= 90 else 4) << 20,), np.uint8)  # as NVIDIA advises
        self.library: cublas.Cublas | None = None

    def start(self, stream: Callable[[], int]) -> None:
        """cuBLAS loads its kernels at their first use, so a small product shows now whether it can."""
        library = cublas.Cublas(cublas.load(), stream, self._workspace)
        square, sums = self._weights[: 128 * 128].reshape(128, 128), self._sums[: 16 * 128].reshape(16, 128)
        x, weights, out = map(cublas.Rows, (square[:16], square, sums))
        library.multiply(x, weights, out, 128, 128, add=False)
        self.library = library

    def matmul(
        self, x: Array, matrix: PackedMatrix, bias: Array | None, out: Array, epilogue: Epilogue
    ) -> None:
        """cuBLAS writes `out` itself, unless that would skip a step or add up slabs in 16 bits."""
        tokens, outputs = len(x), matrix.outputs + matrix.outputs % 2
        one_slab_deep = matrix.inputs <= self._side
        is_plain = out.dtype == np.float32 or (epilogue is Epilogue.ACTIVATION and one_slab_deep)
        most = min(self._side, len(self._sums) // tokens // 128 * 128)
        for first in range(0, outputs, most):
            channels = min(most, outputs - first)
            if is_plain and bias is None:
                self._sum(x, matrix, first, channels, cublas.Rows(out, first), epilogue is Epilogue.RESIDUAL)
                continue
            sums = self._sums[: tokens * channels].reshape(tokens, channels)
            self._sum(x, matrix, first, channels, cublas.Rows(sums), add=False)
            self._kernels[finish_source(self._dtype)].launch(
                (tokens,),
                sums=sums,
                first=first,
                channels=channels,
                bias=bias,
                outputs=outputs,
                epilogue=EPILOGUES[epilogue],
                out=out,
            )

    def _sum(
        self, x: Array, matrix: PackedMatrix, first: int, channels: int, sums: cublas.Rows, add: bool
    ) -> None:
        assert self.library
        shape, strips, size = matrix.shape, -(-channels // STRIP), matrix.format.record_inputs
        scale = matrix.largest_scale  # left out of the slab, where it could make the weights subnormal
        for start in range(0, shape.inputs, self._side):
            inputs = min(self._side, shape.inputs - start)
            records = -(-inputs // size)
            slab = self._weights[: strips * STRIP * records * size].reshape(strips * STRIP, records * size)
            self._kernels[CublasGemm(shape.format).source(self._dtype)].launch(
                (-(-strips * records // UNPACK_WARPS),),
                weights=matrix.records[first // STRIP][start // size],
                strip_records=shape.records,
                strips=strips,
                records=records,
                scales=matrix.scales and matrix.scales[first // STRIP],
                largest_scale=scale,
                out=slab,
            )
            operands = cublas.Rows(x, start), cublas.Rows(slab)
            self.library.multiply(*operands, sums, inputs, channels, add=add or start > 0, scale=scale)
