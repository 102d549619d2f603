"""The rows of `nybble bench audit` for attention over heads of 512 and over the latent."""

from __future__ import annotations

import re

import numpy as np

from ...gpu.attention import AttentionShape
from ...gpu.cuda.compiler import Compiler, usage
from ...gpu.cuda.device import KernelDevice
from ...gpu.cuda.wide_attention import WARPS, WIDE_SHARED_BYTES, wide_record_type, wide_sources
from ...gpu.device import Capacity
from ...gpu.emulator.driver import EmulatedDriver
from ...gpu.kv_cache import PLAIN
from ...gpu.spans import PAGE_TOKENS, Span
from ..bench import workloads
from .audit_busy import Balance
from .audit_targets import SLOTS_PER_BYTE, AuditRow, access_width
from .disassembly import disassemble, main_loop

# Of Gemma 4 31B's global layers, and of GLM-4.7-Flash.
WIDE_SHAPES = {"heads of 512": AttentionShape(32, 4, 512), "latent": AttentionShape(20, 1, 576, latent=512)}
RECORDS = 256  # that a decode step reads in all, which is about two for each SM
STAGES_IN_A_PAGE = 4


class WideAuditor:
    def __init__(self, driver: EmulatedDriver, rows: int, name: str) -> None:
        self._driver, self._name, self._shape = driver, name, WIDE_SHAPES[name]
        capacity = Capacity(rows, rows, 1, hidden=128, attention=(self._shape,), vocab_size=2)
        self._device = KernelDevice(driver, np.float16, capacity)
        _, source, _ = wide_sources(self._device.dtype, [PLAIN], [bool(self._shape.latent)])
        self._binary = Compiler(driver.card.arch).compile(source)
        self._loop = main_loop(disassemble(self._binary))

    def decode(self, requests: int) -> AuditRow:
        kv_heads, work = self._shape.kv_heads, self._device.attention_work.shapes[0]
        pages = max(RECORDS // (requests * kv_heads), 1)
        context = pages * PAGE_TOKENS
        items = work.decode_items([(slot, Span(slot, context - 1, context, 0)) for slot in range(requests)])
        row, fetched = self._run("decode", requests, context - 1, context)
        record_bytes = wide_record_type(self._shape, PLAIN, self._device.dtype).itemsize
        row.plan = f"{len(items) * kv_heads} blocks, contexts of {context}"
        row.reads = fetched / (requests * pages * kv_heads * record_bytes)
        (ahead,) = re.findall(r"cp\.async\.wait_group (\d+)", self._binary.ptx)
        row.in_flight = row.with_inputs = min(int(ahead), STAGES_IN_A_PAGE) * record_bytes // STAGES_IN_A_PAGE
        row.busy = (
            Balance(work, kv_heads, self._driver.card.sms, 1, 1).of_decodes([context - 1] * requests).busy
        )
        # Every branch is counted, so this is for 64 queries, of which a decode has fewer.
        row.slots, row.budget = len(self._loop) * WARPS * STAGES_IN_A_PAGE, SLOTS_PER_BYTE * record_bytes
        return row

    def prefill(self, tokens: int) -> AuditRow:
        return self._run("prefill", 1, PAGE_TOKENS, PAGE_TOKENS + tokens)[0]

    def _run(self, phase: str, requests: int, start: int, stop: int) -> tuple[AuditRow, int]:
        """A row, and the bytes of pages that were fetched. Conflicts are of all three kernels."""
        driver = self._driver
        with self._device.scratch():
            work = workloads.attention(self._device, PLAIN, requests, start, stop, lambda _: 1)
            driver.record().wait()
            driver.counters.reset()
            work.launches[0]()
            driver.record().wait()
        ((entry, used),) = usage(self._binary).items()
        fetched = sum(
            it.bytes_read for line, it in driver.counters.by_line(entry).items() if "cp.async" in line
        )
        width = min(access_width(each) for each in self._loop if each.name == "LDGSTS")
        conflicts, spills = driver.counters.total().bank_conflicts, used.spill_bytes + used.stack_bytes
        name, tokens = f"{self._name} {phase}", requests * (stop - start)
        return AuditRow(
            name, tokens, "", width, conflicts, used.registers, spills, WIDE_SHARED_BYTES
        ), fetched
