"""The roofline: the device's peak bandwidth and FLOPS, measured in the same run as the benchmark."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from ...gpu.backend import Backend
from ...gpu.cpu.native.device import NativeDevice
from ...gpu.cuda.array import DeviceArray
from ...gpu.cuda.backend import KernelBackend
from ...gpu.cuda.compiler import Source
from ...gpu.cuda.kernel import Kernels
from ...gpu.device import Device
from ...gpu.formats.int4 import Int4Format
from ...gpu.formats.w8a8 import W8A8Format
from ...models.config import ModelConfig
from .timing import COLD_BYTES, is_gpu, seconds_each

THREADS, LOADS, CHAINS = 256, 8, 8  # a block's threads; a thread's 16-byte loads; a warp's independent sums
BLOCK_BYTES = 16 * THREADS * LOADS
MMA_FLOPS = 2 * 16 * 8 * 16
HOST_MATRIX = 1024  # rows and columns


class Ceilings(msgspec.Struct, frozen=True):
    read_gb_per_s: float
    copy_gb_per_s: float  # of bytes read and bytes written
    tflops: float

    def floor(self, nbytes: float, flops: float) -> float:
        """The fewest seconds that such work can take."""
        return max(nbytes / max(self.read_gb_per_s, self.copy_gb_per_s) / 1e9, flops / self.tflops / 1e12)

    def of(self, device: Device, config: ModelConfig) -> Ceilings:
        """The CPU's rate is measured in float32. An 8-bit dot product has at most four times its products."""
        in_8_bits = isinstance(device, NativeDevice) and isinstance(
            config.weight_format, Int4Format | W8A8Format
        )
        return msgspec.structs.replace(self, tflops=4 * self.tflops) if in_8_bits else self


def measure_ceilings(backend: Backend) -> Ceilings:
    read, copy, flops = _on_kernels(backend) if isinstance(backend, KernelBackend) else _on_host(backend)
    return Ceilings(read / 1e9, copy / 1e9, flops / 1e12)


def _on_host(backend: Backend) -> tuple[float, float, float]:
    data = np.ones((COLD_BYTES // 4 // 4096, 4096), np.float32)
    half = len(data) // 2
    square = np.random.default_rng(0).random((HOST_MATRIX, HOST_MATRIX), np.float32)
    return (
        data.nbytes / seconds_each(backend, [partial(np.dot, data, data[0])]),
        data.nbytes / seconds_each(backend, [partial(np.copyto, data[:half], data[half:])]),
        2 * HOST_MATRIX**3 / seconds_each(backend, [partial(np.dot, square, square)]),
    )


def _on_kernels(backend: KernelBackend) -> tuple[float, float, float]:
    defines = (("BF16", 0), ("THREADS", THREADS), ("LOADS", LOADS), ("CHAINS", CHAINS))
    files = ("read_memory.cu", "copy_memory.cu", "multiply_registers.cu")
    sources = [Source(file, defines, Path(__file__).with_name(file).read_text("utf-8")) for file in files]
    kernels = Kernels(driver := backend.driver)
    kernels.load(sources)
    read, copy, multiply = (kernels[source].launch for source in sources)

    nbytes, rounds = (4 * COLD_BYTES, 2048) if is_gpu(backend) else (4 * BLOCK_BYTES, 1)
    data = DeviceArray(driver.allocate(nbytes), (nbytes // 4,), np.dtype(np.uint32))
    driver.fill(data.address, 0x5A, nbytes)  # equal words cancel, so the sink is never written
    chunks, half, blocks = nbytes // BLOCK_BYTES, len(data) // 2, 2 * driver.card.sms
    reading = seconds_each(backend, [partial(read, (chunks,), data=data, sink=data)])
    copying = seconds_each(backend, [partial(copy, (chunks // 2,), data=data[:half], copy=data[half:])])
    sums, flops = data.view(np.float32), blocks * THREADS // 32 * rounds * CHAINS * MMA_FLOPS
    multiplying = seconds_each(backend, [partial(multiply, (blocks,), rounds=rounds, sums=sums)])
    driver.release(data.address)
    return nbytes / reading, nbytes / copying, flops / multiplying
