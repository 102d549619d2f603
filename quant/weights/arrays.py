"""Where the quantizer's algebra runs: NumPy, or CuPy on the decoder's own card and stream.

The algorithms are written once, against `xp`. So that a GPU needs no CUDA library but cuBLAS, they keep to
elementwise functions, reductions, indexing and `@`. Whatever sorts or factorizes goes to the host.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import NybbleError
from ...gpu.cuda.array import DeviceArray
from ...gpu.cuda.compiler import Source
from ...gpu.cuda.device import KernelDevice
from ...gpu.cuda.kernel import BFLOAT16
from ...gpu.device import Array, Device
from ...gpu.formats.base import Weight

Tensor = Any  # an array of `xp`
Floats = NDArray[np.float32]

ROUND_SOURCE = Source("round_run.cu", (("BF16", 0),), Path(__file__).with_name("round_run.cu").read_text())


class Arrays:
    """On the host, whichever device runs the decoder."""

    xp: Any = np
    kept_bytes = 1 << 29  # of a block's activations, the most that are kept to save running it again

    def __init__(self, device: Device) -> None:
        self._device = device

    def host(self, tensor: Tensor) -> NDArray[Any]:
        return np.asarray(tensor)

    def floats(self, values: NDArray[Any]) -> Tensor:
        """From the host, of any type of float."""
        return values.astype(np.float32, copy=False)

    def observed(self, array: Array) -> Tensor:
        """A float32 copy of one of the decoder's arrays."""
        return self.floats(self._device.read(array))

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        y = x @ self.floats(weight.dequantize()).T
        return y if weight.bias is None else y + self.floats(weight.bias)

    def make_room(self) -> None:
        """Give cached memory back, for the decoder, which allocates from the same card."""

    def round_run(self, *, feedback: Tensor, top: int, codes: Tensor, errors: Tensor) -> None:
        """round_run.cu describes the arrays."""
        for j in reversed(range(len(errors))):
            np.minimum(np.maximum(np.rint(feedback[j, j:] @ errors[j:]), 0), top, out=codes[j])
            errors[j] -= codes[j]


class GpuArrays(Arrays):
    kept_bytes = 0  # a block runs quickly, and memory is short

    def __init__(self, device: KernelDevice, cupy: Any) -> None:
        super().__init__(device)
        self.xp, self._kernels = cupy, device.kernels

    def host(self, tensor: Tensor) -> NDArray[Any]:
        values: NDArray[Any] = tensor.get()
        return values

    def floats(self, values: NDArray[Any]) -> Tensor:
        if values.dtype == BFLOAT16:
            return self._widened(self.xp.asarray(values.view(np.uint16)))
        if values.dtype == np.float16:
            return self.xp.asarray(values).astype(np.float32)
        return self.xp.asarray(super().floats(values))

    def observed(self, array: DeviceArray) -> Tensor:
        cuda, is_bfloat16 = self.xp.cuda, array.dtype == BFLOAT16
        pointer = cuda.MemoryPointer(cuda.UnownedMemory(array.address, array.nbytes, None), 0)
        view = self.xp.ndarray(array.shape, np.uint16 if is_bfloat16 else array.dtype, pointer)
        return self._widened(view) if is_bfloat16 else view.astype(np.float32)

    def make_room(self) -> None:
        self.xp.get_default_memory_pool().free_all_blocks()

    def round_run(self, *, top: int, **tensors: Tensor) -> None:
        """One launch, where array operations would take several for each input."""
        assert all(tensor.flags.c_contiguous for tensor in tensors.values())
        arrays = {name: DeviceArray(each.data.ptr, each.shape, each.dtype) for name, each in tensors.items()}
        kernel, (inputs, columns) = self._kernels[ROUND_SOURCE], tensors["errors"].shape
        kernel.launch((-(-columns // kernel.threads),), inputs=inputs, columns=columns, top=top, **arrays)

    def _widened(self, bits: Tensor) -> Tensor:
        """By a shift, since CuPy's own bfloat16 needs more of CUDA's headers."""
        return (bits.astype(np.uint32) << 16).view(np.float32)


class NoCublas(NybbleError):
    """CuPy cannot compile its kernels or multiply matrices here."""


@contextmanager
def gpu_arrays(device: KernelDevice, cupy: Any, stream: int) -> Iterator[GpuArrays]:
    """On the driver's `stream`, CuPy's work and the decoder's run in the order of the calls."""
    cupy._core.set_routine_accelerators([])  # or reductions would compile CUB, for seconds each
    cupy._core.set_reduction_accelerators([])
    with cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream))):
        try:
            square = cupy.zeros((8, 8), np.float32) + 1
            (square @ square).get()
        except Exception as error:  # a missing library or header comes up as one of many kinds
            raise NoCublas(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}") from error
        yield GpuArrays(device, cupy)
