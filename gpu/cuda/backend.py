"""The `cuda` back end, and the part of it that the emulator shares."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ... import NybbleError
from ..backend import GPU, AllGather, Backend, DeviceInfo
from ..collective import Collective
from ..counting import UNLIMITED, CountingKernelDevice
from ..device import Capacity, KernelNeeds
from ..driver import BFLOAT16_ARCH, Card, DeviceError, Driver
from ..formats.dense import DTYPES
from ..host import host_bytes
from ..selfcheck.kernels import ModelUses, check_kernels, cuda_cases
from . import attention_wgmma, variants
from .arena import Arena
from .compare import compare_source
from .compiler import Source
from .delta_net import delta_net_sources
from .device import KernelDevice, sources
from .driver import CudaDriver
from .lora import lora_sources
from .nccl import NcclCollective
from .pool import POOL
from .ranks import RANK_SOURCES, TOKENS
from .records import min_staging_bytes
from .slabs import library_sources, may_use_cublas
from .speculation import SPECULATION_SOURCES
from .tiling import CROSSOVER
from .tuner import Tuner
from .tuning import forces_wgmma

# Allowances, from what other servers report. A running server measures what is free after both exist.
CONTEXT_BYTES = 512 << 20
NCCL_BYTES = 512 << 20
CUBLAS_BYTES = 256 << 20  # its handle and its kernels, if it is installed
SPARE_BYTES = 256 << 20  # for the kernels' code, and the driver's own later needs

# The fraction of the free memory that is left to other programs.
DISPLAY_SHARE = 0.05
SYSTEM_SHARE, MAX_SYSTEM_BYTES = 0.25, 8 << 30  # of unified memory, without which the machine freezes


@dataclass(frozen=True)
class CardInfo(DeviceInfo):
    """A card that runs our kernels and nothing else, as the emulator's does."""

    card: Card
    has_own_memory = True

    @property
    def can_offload(self) -> bool:
        return not self.card.integrated

    def dtype(self, asked: str, needs_range: bool) -> np.dtype[Any]:
        """A model that may need bfloat16's range keeps it. For the rest, float16 is 8 times as precise."""
        has_bfloat16 = self.card.arch >= BFLOAT16_ARCH
        if asked == "float32":
            raise NybbleError(
                "--dtype float32 is the CPU's reference path: add --device cpu, or leave --dtype out"
            )
        if asked == "bfloat16" and not has_bfloat16:
            raise NybbleError(f"--dtype is bfloat16, which {self.name} does not have: leave --dtype out")
        default = "bfloat16" if needs_range and has_bfloat16 else "float16"
        return np.dtype(DTYPES[default if asked == "auto" else asked])

    def counting_device(self, dtype: np.dtype[Any], capacity: Capacity) -> CountingKernelDevice:
        return CountingKernelDevice(self.card, dtype, capacity)

    def matmul_scratch(self, uses: Iterable[tuple[Any, int]]) -> int:
        return max(max(4 * rows * (it.inputs + it.outputs), min_staging_bytes(it)) for it, rows in uses)

    def sources(self, needs: KernelNeeds) -> list[Source]:
        """Start-up loads these, and `nybble compile` builds them in advance."""
        card, dtype, shapes = self.card, needs.dtype, needs.capacity.attention
        fuses, sandwiched = needs.capacity.experts > 0, needs.capacity.sandwiched
        found = sources(dtype, needs.formats, shapes, card.shared_bytes, needs.kv_bits, fuses, sandwiched)
        found += delta_net_sources(dtype) if needs.capacity.delta_value_heads else []
        found += lora_sources(dtype) if needs.capacity.lora else []
        found += [TOKENS, *SPECULATION_SOURCES] if needs.speculates else []
        found += [POOL] if needs.capacity.pools else []
        if needs.encoder_head_sizes:
            from .vision import vision_sources  # a text model never imports it

            found += vision_sources(
                dtype, needs.encoder_head_sizes, card.arch, dynamic=needs.dynamic_resolution
            )
        found += self.wgmma_sources(needs) if forces_wgmma() else []
        return [*found, *(RANK_SOURCES if needs.sharded else ())]

    def wgmma_sources(self, needs: KernelNeeds) -> list[Source]:
        """Candidates, which are loaded only to be tuned or because they have won."""
        if not self.card.has_wgmma or needs.capacity.batch_invariant:
            return []
        found = variants.wgmma_sources(needs.dtype, needs.formats)
        for size in dict.fromkeys(shape.head_size for shape in needs.capacity.attention):
            found += attention_wgmma.wgmma_sources(needs.dtype, size, needs.kv_bits)
        return found

    def tuning_sources(self, needs: KernelNeeds) -> list[Source]:
        """What tuning at start-up loads beside `sources`."""
        return []


class GpuInfo(CardInfo):
    """A real card, which also holds a context, graphs, NCCL and cuBLAS."""

    profile, has_arena = GPU, True

    def overhead(self, capacity: Capacity, ranks: int, graph_launches: int) -> int:
        cublas = CUBLAS_BYTES * (capacity.rows >= CROSSOVER and may_use_cublas(capacity))
        return held_bytes(ranks) + SPARE_BYTES + cublas + graph_launches * self.card.graph_launch_bytes

    def sources(self, needs: KernelNeeds) -> list[Source]:
        around_cublas = library_sources(needs.dtype, needs.formats) if may_use_cublas(needs.capacity) else []
        return super().sources(needs) + around_cublas

    def tuning_sources(self, needs: KernelNeeds) -> list[Source]:
        return [compare_source(needs.dtype), *self.wgmma_sources(needs)] if may_tune(needs) else []


class KernelBackend(Backend):
    captures_vision = True
    _device: KernelDevice
    _arena: Arena | None = None

    def __init__(self, driver: Driver) -> None:
        self.driver = driver

    def describe(self, ranks: int = 1, sharers: int = 1, capped: bool = False) -> CardInfo:
        return CardInfo(self.driver.card.name, self.driver.free_bytes(), self.driver.card)

    def open_device(
        self, needs: KernelNeeds, workspace_bytes: int = UNLIMITED, second: bool = False
    ) -> KernelDevice:
        memory = self._device.memory if second else None
        self._device = device = KernelDevice(self.driver, needs.dtype, needs.capacity, self._arena, memory)
        room = workspace_bytes - device.memory.used_bytes
        device.repacker.staging_bytes = min(device.repacker.staging_bytes, room)
        device.matmuls.start(self.driver, needs.formats)
        device.kernels.load(self.describe().sources(needs))
        return device

    def self_check(self, model: ModelUses) -> bool:
        return check_kernels(self._device, partial(cuda_cases, self._device, model, self.profile.thorough))

    def tuner(self, needs: KernelNeeds) -> Tuner | None:
        return Tuner(self._device, self.describe().wgmma_sources(needs)) if may_tune(needs) else None

    def calibration_device(self, capacity: Capacity, needs_range: bool) -> KernelDevice:
        return KernelDevice(self.driver, self.describe().dtype("auto", needs_range), capacity)


class CudaBackend(KernelBackend):
    profile, tunes_at_start = GPU, True
    driver: CudaDriver
    _held = CONTEXT_BYTES  # of the overhead, what has been taken already

    def deadline(self, seconds: float) -> AbstractContextManager[None]:
        return self.driver.deadline(seconds)

    def connect(self, rank: int, size: int, all_gather: AllGather, host: str) -> Collective:
        self._held = held_bytes(size)
        return NcclCollective(self.driver, rank, size, all_gather)

    def describe(self, ranks: int = 1, sharers: int = 1, capped: bool = False) -> GpuInfo:
        card, free = self.driver.card, usable_bytes(self.driver)
        if card.drives_display and not (card.integrated or capped):
            free -= int(free * DISPLAY_SHARE)
        return GpuInfo(card.name, free // sharers + self._held, card)

    def total_bytes(self) -> int:
        return self.driver.total_bytes()

    def reserve(self, nbytes: int, overhead: int) -> bool:
        """The card must also have what graphs and cuBLAS will ask of it later, and half of SPARE_BYTES."""
        try:
            self._arena = Arena(self.driver.allocate(nbytes), nbytes)
            self.driver.release(self.driver.allocate(overhead - self._held - SPARE_BYTES // 2))
        except DeviceError:
            self.release()
        return self._arena is not None

    def allow_growth(self) -> None:
        if self._arena:
            self._arena.overflow = self.driver

    def release(self) -> None:
        if self._arena:
            self.driver.release(self._arena.address)
        self._arena = None

    def cupy_stream(self) -> int:
        return self.driver.stream_handle()

    def cupy_bytes(self, on_host: int) -> int:
        return max(usable_bytes(self.driver) - on_host * self.driver.card.integrated, 0)


def may_tune(needs: KernelNeeds) -> bool:
    """With --batch-invariant, the bits must not depend on a timing either."""
    return not (needs.capacity.batch_invariant or forces_wgmma())


def held_bytes(ranks: int) -> int:
    """What a rank has taken of a GPU before it plans."""
    return CONTEXT_BYTES + (NCCL_BYTES if ranks > 1 else 0)


def usable_bytes(driver: Driver, root: Path = Path("/")) -> int:
    """What may be allocated on a GPU now.

    With unified memory, the driver's figure leaves out the page cache, which the system would give up, and
    includes all that the system needs.
    """
    if not driver.card.integrated:
        return driver.free_bytes()
    (kib,) = re.findall(r"^MemAvailable:\s*(\d+)", (root / "proc/meminfo").read_text(), re.MULTILINE)
    available = min(int(kib) << 10, host_bytes(root))
    return available - min(int(available * SYSTEM_SHARE), MAX_SYSTEM_BYTES)
