"""Devices for the tests of single operations."""

from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from nybble.gpu.attention import AttentionShape
from nybble.gpu.batch import BatchWriter
from nybble.gpu.cpu.device import CpuDevice
from nybble.gpu.cpu.native.build import find_or_build, runnable_isas
from nybble.gpu.cpu.native.device import NativeDevice
from nybble.gpu.cpu.native.library import KernelLibrary
from nybble.gpu.cuda.backend import CudaBackend
from nybble.gpu.cuda.device import KernelDevice
from nybble.gpu.device import Capacity, upload
from nybble.gpu.emulator.driver import EmulatedDriver

CAPACITY = Capacity(
    rows=320, slots=16, samples=16, hidden=328, attention=(AttentionShape(4, 2, 64),), vocab_size=300
)

SPARE = 3

# Both types in both warp orders. One order runs a large card's pipelines, and the other a small card's.
EMULATED = [f"{dtype}-{order}" for dtype in ("float16", "bfloat16") for order in ("forward", "reverse")]
HOPPER = [f"{kind}-sm90" for kind in EMULATED]  # the same, all on the one card that has wgmma
# The CPU's kernels, for each instruction set that this machine has. With "-half", the KV cache is float16.
NATIVE = [isa.name for isa in runnable_isas()]
every_device = pytest.mark.parametrize("kind", ["cpu", *EMULATED])
every_kernel = pytest.mark.parametrize("kind", ["cpu", *NATIVE, *EMULATED])


@cache
def library_for(name):
    (isa,) = (isa for isa in runnable_isas() if isa.name == name)
    return KernelLibrary(find_or_build(isa), name)


class Unpadded(NativeDevice):
    """Each array is an allocation of its exact size, so that AddressSanitizer sees a step past its end."""

    empty = CpuDevice.empty

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._arena = SimpleNamespace(take=lambda nbytes: np.zeros(nbytes, np.uint8))


def open_device(kind, *, sms=4, threads=2, **sizes):
    shape = {name: sizes.pop(name) for name in ("heads", "kv_heads", "head_size") if name in sizes}
    capacity = replace(CAPACITY, **{"attention": (replace(CAPACITY.attention[0], **shape),), **sizes})
    if kind == "cpu":
        return CpuDevice(capacity)
    if (isa := kind.removesuffix("-half")) in NATIVE:
        return Unpadded(library_for(isa), threads, capacity, np.float32 if isa == kind else np.float16)
    dtype, order = kind.removesuffix("-sm90").split("-")
    arch = 86 if kind.endswith("reverse") else 90
    driver = EmulatedDriver(arch=arch, sms=sms, reverse=order == "reverse")
    return KernelDevice(driver, np.float16 if dtype == "float16" else ml_dtypes.bfloat16, capacity)


def padded_batch(device, spans, work, slot_pages):
    """A step as a graph sees it: every table has spare entries, and these point far out of bounds."""
    rows, samples = sum(span.stop - span.start for span in spans), sum(span.samples for span in spans)
    room = work.most(rows + SPARE, len(spans) + SPARE, samples + SPARE)
    writer = BatchWriter(room, slot_pages)
    writer.buffer[:] = 0x3F
    writer.write(spans, work)
    return room.of(writer.views(upload(device, writer.buffer)))


def rounding(device):
    """Relative, for one rounding of an activation. Sums of many float32 terms set the floor."""
    return max(float(ml_dtypes.finfo(device.kv_dtype).eps) / 2, 1e-6)


def assert_close(got, wanted, allowed):
    ratios = np.abs(got.astype(np.float64) - wanted) / allowed
    assert np.isfinite(ratios).all()
    assert ratios.max() <= 1, (
        f"{ratios.max():.3g} times the bound at {np.unravel_index(ratios.argmax(), ratios.shape)}"
    )


GPU_BYTES = 384 << 20  # a little more than start-up keeps in reserve


class AsGpu(CudaBackend):
    """The `cuda` back end on the emulator's driver, so that start-up sizes and checks as on a real card."""

    deadline, tunes_at_start = staticmethod(nullcontext), False

    def __init__(self, **options):
        super().__init__(EmulatedDriver(**options))


def turned(x, angles):
    """RoPE: channel i and channel i + half are one complex number."""
    half = x.shape[-1] // 2
    z = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles[:, None])
    return np.concatenate([z.real, z.imag], axis=-1)
