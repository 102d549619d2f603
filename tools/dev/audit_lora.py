"""LoRA's rows of `nybble bench audit`: a projection's two launches, with the rows dealt to four adapters."""

from __future__ import annotations

import re
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...gpu.attention import AttentionShape
from ...gpu.cuda.compiler import Compiler, usage
from ...gpu.cuda.device import KernelDevice
from ...gpu.cuda.lora import GROUP_RANKS, lora_sources
from ...gpu.device import Capacity, Epilogue
from ...gpu.emulator.counters import Counts
from ...gpu.emulator.driver import EmulatedDriver
from ...gpu.lora import COLUMN_STEP, MAX_RANK, RANK_STEP, SEGMENT_ROWS, LoraCapacity, padded
from ...gpu.selfcheck.lora import LoraUse
from ..bench import workloads
from .audit_busy import MIN_BUSY

LORA_HEADING = """LoRA on the same shapes. Up to four adapters of rank 16 are in use, and one of 128 is not.
reads: bytes of A, and of B, fetched over those of the adapters in use.
MB: all that both kernels read and write, before any cache. shrink blocks: those that have work.
"""
LORA_USES = {  # of qkv, o, gate_up and down
    "lora 6144x4096": LoraUse(4096, (4096, 1024, 1024), Epilogue.ACTIVATION),
    "lora 4096x4096": LoraUse(4096, (4096,), Epilogue.PARTIAL),
    "lora 28672x4096": LoraUse(4096, (14336, 14336), Epilogue.SWIGLU),
    "lora 4096x14336": LoraUse(14336, (4096,), Epilogue.PARTIAL),
}
RANKS = np.array([[16] * 4] * 4 + [[MAX_RANK] * 4])  # of each slot and part
# Inputs are read with .cg, and sums 16 bytes at a time. What else matches is a table.
WEIGHT_LOADS = {
    "lora_shrink": r"ld\.global\.(v4\.\w32|v2\.\w64)",
    "lora_expand": r"ld\.global\.(v2\.)?[ub]32",
}


class LoraRow(msgspec.Struct):
    name: str
    tokens: int
    adapters: int
    a_reads: float
    b_reads: float
    moved_bytes: int
    shrink_blocks: int
    sms: int
    registers: list[int]
    spill_bytes: int

    @property
    def label(self) -> str:
        return f"{self.name} at {self.tokens}"

    def misses(self) -> list[str]:
        one_segment_each = self.tokens <= self.adapters * SEGMENT_ROWS
        failed = {
            "reading once": one_segment_each and (self.a_reads, self.b_reads) != (1, 1),
            "no spills": self.spill_bytes > 0,
            "90% of the SMs busy": self.adapters > 3 and self.shrink_blocks < MIN_BUSY * self.sms,
        }
        return [target for target, missed in failed.items() if missed]

    def cells(self) -> dict[str, str]:
        return {
            "kernels": self.name,
            "reads": f"{self.a_reads:.3f}, {self.b_reads:.3f}",
            "tokens": str(self.tokens),
            "MB": f"{self.moved_bytes / 1e6:.1f}",
            "shrink blocks": str(self.shrink_blocks),
            "registers": ", ".join(map(str, self.registers)),
            "spills": str(self.spill_bytes),
            "targets": "MISSED" if self.misses() else "met",
        }


class LoraAuditor:
    def __init__(self, driver: EmulatedDriver, rows: int) -> None:
        shapes, room = (AttentionShape(1, 1, 128),), LoraCapacity(len(RANKS), MAX_RANK)
        capacity = Capacity(rows, 1, 1, hidden=128, attention=shapes, vocab_size=2, lora=room)
        self._driver, self._device = driver, KernelDevice(driver, np.float16, capacity)
        binaries = Compiler(driver.card.arch).compile_all(lora_sources(self._device.dtype))
        self._used = [each for binary in binaries for each in usage(binary).values()]

    def row(self, name: str, use: LoraUse, tokens: int, ranks: NDArray[Any] = RANKS) -> LoraRow:
        """The last slot is idle. The weights' loads are those that the same step with ranks of 0 lacks."""
        ranks, adapters = ranks[:, : len(use.widths)], min(tokens, len(ranks) - 1)
        slot_of, idle = np.arange(tokens) % adapters, ranks * (np.arange(len(ranks)) >= adapters)[:, None]
        (tables, _), (loaded, ran) = (self._run(use, each, slot_of) for each in (idle, ranks))
        stored = -(-ranks[:adapters] // RANK_STEP) * RANK_STEP * self._device.dtype.itemsize
        a_bytes = stored.sum() * padded(use.inputs, COLUMN_STEP)
        b_bytes = stored.sum(axis=0) @ [padded(width, COLUMN_STEP) for width in use.widths]
        a_reads, b_reads = (loaded - tables) / (a_bytes, b_bytes)
        own_ranks = stored.sum(axis=1) / self._device.dtype.itemsize
        splits = ran["lora_shrink"].bytes_written / (4 * own_ranks[slot_of].sum())
        groups = np.ceil(own_ranks / GROUP_RANKS) @ np.ceil(np.bincount(slot_of) / SEGMENT_ROWS)
        return LoraRow(
            name,
            tokens,
            adapters,
            float(a_reads),
            float(b_reads),
            sum(32 * (each.sectors_read + each.sectors_written) for each in ran.values()),
            round(splits * groups),
            self._driver.card.sms,
            [each.registers for each in self._used],
            sum(each.spill_bytes + each.stack_bytes for each in self._used),
        )

    def _run(
        self, use: LoraUse, ranks: NDArray[Any], slot_of: NDArray[Any]
    ) -> tuple[NDArray[Any], dict[str, Counts]]:
        driver = self._driver
        with self._device.scratch():
            work = workloads.lora(self._device, use, ranks, slot_of)
            driver.record().wait()
            driver.counters.reset()
            work.launches[0]()
            driver.record().wait()
        loaded = [
            sum(
                each.bytes_read
                for line, each in driver.counters.by_line(kernel).items()
                if re.search(load, line)
            )
            for kernel, load in WEIGHT_LOADS.items()
        ]
        return np.array(loaded), driver.counters.by_kernel()
