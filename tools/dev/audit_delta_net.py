"""The gated delta net's rows of `nybble bench audit`. Its state stands for the weights of the other rows."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ...gpu.attention import AttentionShape
from ...gpu.cuda.compiler import Compiler, Source, usage
from ...gpu.cuda.delta_net import SCAN, SCAN_SHARED_BYTES, delta_net_sources
from ...gpu.cuda.device import KernelDevice
from ...gpu.delta_net import DELTA_HEAD
from ...gpu.device import Capacity
from ...gpu.emulator.counters import Counts
from ...gpu.emulator.driver import EmulatedDriver
from ..bench import workloads
from .audit_targets import SLOTS_PER_BYTE, AuditRow, access_width
from .disassembly import LOADS, disassemble, loops, main_loop

KEY_HEADS, VALUE_HEADS = 16, 48  # of Qwen3.6-27B
MATRIX_BYTES = 4 * DELTA_HEAD**2
SM_REGISTERS = 1 << 16


class DeltaNetAuditor:
    def __init__(self, driver: EmulatedDriver, rows: int) -> None:
        least = Capacity(rows, rows, 1, hidden=128, attention=(AttentionShape(1, 1, 128),), vocab_size=2)
        capacity = replace(least, delta_key_heads=KEY_HEADS, delta_value_heads=VALUE_HEADS)
        self._driver, self._device = driver, KernelDevice(driver, np.float16, capacity)
        self._compiler = Compiler(driver.card.arch)
        self._recurrent, *self._chunked = delta_net_sources(self._device.dtype)

    def decode(self, requests: int) -> AuditRow:
        """A request at position 0 reads no state, so the state's loads are what one at position 1 adds."""
        kernel, blocks = self._device.kernels[self._recurrent], requests * VALUE_HEADS
        fresh, lines = self._run(1, 0, 1)[kernel.entry], self._run(requests, 1, 2)[kernel.entry]
        read = _by_width((line, each.bytes_read) for line, each in lines.items() if line not in fresh)
        written = _by_width((line, each.bytes_written) for line, each in lines.items())
        ((width, fetched),) = read.most_common(1)
        row = self._row("delta net decode", requests, f"{blocks} blocks", [self._recurrent], width, lines)
        row.reads, row.writes = fetched / (blocks * MATRIX_BYTES), written[width] / (blocks * MATRIX_BYTES)

        code, sms = disassemble(self._compiler.compile(self._recurrent)), self._driver.card.sms
        within_an_item = sorted(loops(code), key=len)[:-1]
        looped = {id(each) for loop in within_an_item for each in loop}
        ahead = sum(access_width(each) for each in code if each.name in LOADS and id(each) not in looped)
        waves, resident = -(-blocks // sms), SM_REGISTERS // (row.registers * kernel.threads)
        row.in_flight = row.with_inputs = min(waves, resident) * min(ahead * kernel.threads, MATRIX_BYTES)
        row.busy, row.indivisible = blocks / (waves * sms), True
        # For one token no loop repeats, so a warp runs at most every instruction once.
        row.slots, row.budget = len(code) * kernel.threads // 32, SLOTS_PER_BYTE * 2 * MATRIX_BYTES
        return row

    def prefill(self, tokens: int) -> AuditRow:
        """The width and the shared memory are of the scan, which has the main loop."""
        ran = self._run(1, 64, 64 + tokens)
        lines = {f"{entry} {line}": each for entry, own in ran.items() for line, each in own.items()}
        loop = main_loop(disassemble(self._compiler.compile(SCAN)))
        width = min(access_width(each) for each in loop if each.name in LOADS)
        return self._row("delta net prefill", tokens, f"{len(ran)} kernels", self._chunked, width, lines)

    def _run(self, requests: int, start: int, stop: int) -> dict[str, dict[str, Counts]]:
        """By kernel, and then by line."""
        driver = self._driver
        with self._device.scratch():
            work = workloads.delta_net(self._device, requests, start, stop, lambda _: 1)
            driver.record().wait()
            driver.counters.reset()
            work.launches[0]()
            driver.record().wait()
        return {entry: driver.counters.by_line(entry) for entry in driver.counters.by_kernel()}

    def _row(
        self, name: str, tokens: int, plan: str, sources: list[Source], width: int, lines: dict[str, Counts]
    ) -> AuditRow:
        used = [each for source in sources for each in usage(self._compiler.compile(source)).values()]
        conflicts = sum(each.bank_conflicts for each in lines.values())
        registers = max(each.registers for each in used)
        spills = sum(each.spill_bytes + each.stack_bytes for each in used)
        shared = SCAN_SHARED_BYTES if SCAN in sources else used[0].static_shared_bytes
        return AuditRow(name, tokens, plan, width, conflicts, registers, spills, shared)


def _by_width(traffic: Iterable[tuple[str, int]]) -> Counter[int]:
    """The bytes of some lines of PTX, by the width of their accesses."""
    widths = Counter[int]()
    for line, nbytes in traffic:
        if nbytes and (access := re.search(r"(?:\.v(\d))?\.[bfsu](\d+)\s", line)):
            widths[int(access[1] or 1) * int(access[2]) // 8] += nbytes
    return widths
