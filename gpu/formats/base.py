"""What a weight format provides, and the weights on the host that a checkpoint reader hands to a device."""

from __future__ import annotations

import mmap
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import DTypeLike, NDArray

Floats = NDArray[np.float32]

STRIP = 16  # the output channels of a record: see cuda_src/gemm/records.cuh
STAGING_PADDING = 1024  # room to align the arrays of one `RecordPiece`


@dataclass(frozen=True, slots=True)
class Cut:
    """A rectangle of a matrix. In a quantized one, its outputs begin and end at multiples of eight."""

    outputs: range
    inputs: range

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.outputs), len(self.inputs)

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.outputs.start, self.outputs.stop), slice(self.inputs.start, self.inputs.stop)


@dataclass(frozen=True, slots=True)
class Weight(ABC):
    """A linear layer's matrix, in some format. Its arrays may map a file."""

    name: str  # for messages
    _: KW_ONLY
    bias: Floats | None = None  # [outputs]
    order: NDArray[np.int32] | None = None  # GPTQ's act-order: stored input i multiplies input order[i]

    @property
    @abstractmethod
    def format(self) -> WeightFormat: ...

    @property
    @abstractmethod
    def data(self) -> NDArray[Any]:
        """The largest of its arrays, which is [outputs][inputs] unless the next two say otherwise."""

    @property
    def outputs(self) -> int:
        return int(self.data.shape[0])

    @property
    def inputs(self) -> int:
        return int(self.data.shape[1])

    @abstractmethod
    def cut(self, cut: Cut) -> Weight: ...

    @abstractmethod
    def dequantize(self) -> NDArray[Any]:
        """[outputs][inputs] floats: the reference for every kernel."""

    def dequantize_rows(self, start: int, stop: int) -> NDArray[Any]:
        """Some outputs' values, so that a large matrix can be expanded a piece at a time."""
        if not (rows := range(self.outputs)[start:stop]):
            return np.empty((0, self.inputs), np.float32)
        words = range(rows.start // 8 * 8, min(-(-rows.stop // 8) * 8, self.outputs))
        return self.cut(Cut(words, range(self.inputs))).dequantize()[rows.start % 8 :][: len(rows)]

    def _bias_of(self, outputs: slice) -> Floats | None:
        return None if self.bias is None else self.bias[outputs]


@dataclass(frozen=True, slots=True)
class RecordPiece:
    """One launch of a format's `repack_kernel`, on as much of a matrix as the staging buffer holds."""

    grid: tuple[int, int]
    arrays: Mapping[str, Sequence[NDArray[Any]]]  # arguments to upload, each from its parts side by side
    sizes: Mapping[str, int]  # the other arguments
    first_strip: int = 0


class WeightFormat(ABC):
    """A frozen dataclass, whose `str` is for messages. The `parts` of a matrix are its own `Weight`s."""

    group_size: int | None = None  # the inputs that share a scale, if there are several along a row
    max_inputs: ClassVar[float] = np.inf  # with more, the matrix is dequantized as it is loaded
    dequantizes: ClassVar[bool] = False  # whether the CUDA kernels convert each weight before the mma
    scales_sums: ClassVar[bool] = False  # whether, with few tokens, they scale a group's sum instead
    has_channel_scales: ClassVar[bool] = False  # whether they multiply each output by a float32 of its own
    has_wgmma: ClassVar[bool] = False  # whether Hopper's own GEMM is built for it
    exact_sums: ClassVar[bool] = False  # whether a sum is the same in any order

    @property
    @abstractmethod
    def name(self) -> str:
        """As its header in gpu/cpu/native/core/formats/ exports it."""

    @abstractmethod
    def blank(self, name: str, outputs: int, inputs: int) -> Weight:
        """With shapes and no content, for planning memory."""

    @abstractmethod
    def random(self, rng: np.random.Generator, name: str, outputs: int, inputs: int) -> Weight:
        """For checks: independent values, over the whole range of the codes."""

    @abstractmethod
    def random_compact(self, rng: np.random.Generator, name: str, outputs: int, inputs: int) -> Weight:
        """For benchmarks: it preserves the variance of its input, and is made of `overlapping_rows`."""

    # ---- Activation quantization

    input_kernel: ClassVar[str | None] = None  # the CUDA kernel that does it

    @property
    def quantizes_input(self) -> bool:
        return self.input_kernel is not None

    def quantized_input(self, x: Floats) -> Floats:
        """The values that the weights are multiplied by."""
        return x

    def clear_of_ties(self, rng: np.random.Generator, x: Floats) -> Floats:
        """Normal values, moved so that there is only one right way to quantize them."""
        return x

    def product_error(self, activation_error: float, *, cpu_kernels: bool) -> float:
        """The relative error that the self-check allows in one product, given that of an activation."""
        return activation_error

    # ---- CUDA records: cuda_src/gemm/records.cuh

    record_inputs: ClassVar[int]  # that one record covers
    input_bytes: ClassVar[int]  # of one token's inputs to a record
    repack_kernel: ClassVar[str]

    @property
    def on_cuda(self) -> WeightFormat:
        """The member of WEIGHT_FORMATS that such a matrix is loaded as."""
        return self

    @property
    @abstractmethod
    def record_bytes(self) -> int: ...

    @property
    @abstractmethod
    def macros(self) -> dict[str, int | str]:
        """For the kernels that read its records. FORMAT names its header."""

    @property
    def repack_macros(self) -> dict[str, int | str]:
        return {}

    def min_piece_records(self, strips: int, records: int) -> int:
        """In the smallest `RecordPiece`, of a matrix with so many records in each of its strips."""
        return records

    @abstractmethod
    def record_pieces(
        self, parts: Sequence[Any], gated: bool, dtype: np.dtype[Any], staging_bytes: int
    ) -> Iterator[RecordPiece]:
        """A gated matrix has its gates and ups interleaved. `dtype` is that of the activations."""

    def channel_scales(self, parts: Sequence[Any]) -> Floats | None:
        """One for each output, if it `has_channel_scales`. They lie outside the records."""
        return None

    # ---- CPU strips: gpu/cpu/native/core/strips.h

    @abstractmethod
    def strip_bytes(self, inputs: int) -> float:
        """For each output of a strip, with its scales and zeros."""

    @abstractmethod
    def strip_sources(self, weight: Any) -> list[NDArray[Any]]:
        """The `values` of a `Repack`, then its `scales` and `zeros` if the format has them."""


def blank(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Zeros that take no memory."""
    return np.ndarray(shape, dtype, bytes(np.dtype(dtype).itemsize), strides=(0,) * len(shape))


def contiguous_rows(array: NDArray[Any]) -> NDArray[Any]:
    """With no copy if only the gaps between rows keep it from being contiguous."""
    return array if array.strides[1] == array.itemsize else np.ascontiguousarray(array)


def overlapping_rows(run: NDArray[Any], columns: int) -> NDArray[Any]:
    """A read-only matrix of len(run) - columns rows, in which row r starts at element r of the run."""
    return sliding_window_view(run, columns)[:-1]


def joined_bias(parts: Sequence[Weight]) -> Floats | None:
    """The parts' biases end to end, with zeros for a part that has none."""
    if all(part.bias is None for part in parts):
        return None
    biases = [np.zeros(part.outputs, np.float32) if part.bias is None else part.bias for part in parts]
    return np.concatenate(biases)


def release_pages(values: Any) -> None:
    """If the array maps a file, release what has been read of it, or memory grows with every layer."""
    while isinstance(values, np.ndarray | memoryview):
        values = values.base if isinstance(values, np.ndarray) else values.obj
    if isinstance(values, mmap.mmap):
        values.madvise(mmap.MADV_DONTNEED)
