"""The rows of `nybble bench audit`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np

from ...gpu.attention import AttentionShape
from ...gpu.cuda import tiling
from ...gpu.cuda.attention import DECODE_BLOCKS, attention_build, resident_prefill_blocks
from ...gpu.cuda.compiler import Compiler, Source, usage
from ...gpu.cuda.device import KernelDevice
from ...gpu.cuda.records import MatrixShape, PackedMatrix
from ...gpu.cuda.variants import Gemm
from ...gpu.device import Capacity, Epilogue, MatmulUse
from ...gpu.emulator.counters import Counts
from ...gpu.emulator.driver import EmulatedDriver
from ...gpu.formats.base import STRIP
from ...gpu.formats.dense import DENSE
from ...gpu.formats.int4 import Int4Format
from ...gpu.kv_cache import PLAIN, record_type
from ...gpu.spans import Span, pages_for
from ..bench import workloads
from ..bench.formats import SCALED
from .audit_busy import Balance, BusyRow, busy_rows
from .audit_delta_net import DeltaNetAuditor
from .audit_lora import LORA_USES, LoraAuditor, LoraRow
from .audit_targets import SLOTS_PER_BYTE, SLOTS_PER_MMA, AuditRow, access_width
from .audit_wide import WIDE_SHAPES, WideAuditor
from .disassembly import LOADS, disassemble, loops, main_loop

ARCH, SMS, CONTEXT = 90, 132, 1024
ROW_PARALLEL = (Epilogue.RESIDUAL, Epilogue.PARTIAL)
MATMULS = {  # the shape, the epilogues, and whether the input is normed
    "qkv": (MatrixShape(6144, 4096, Int4Format(128)), (Epilogue.ACTIVATION,), True),
    "o": (MatrixShape(4096, 4096, Int4Format(128)), ROW_PARALLEL, False),
    "gate_up": (MatrixShape(28672, 4096, Int4Format(128)), (Epilogue.SWIGLU,), True),
    "down": (MatrixShape(4096, 14336, Int4Format(128)), ROW_PARALLEL, False),
    "head": (MatrixShape(128256, 4096, DENSE), (Epilogue.FLOAT,), True),
}
# Each other format runs at the shapes of qkv and down, for as many tokens as its speed has a target for.
SCALED_SHAPES, SCALED_TOKENS = ("qkv", "down"), 16


def audit_rows(token_counts: Sequence[int], only: str) -> Iterator[AuditRow | LoraRow | BusyRow]:
    """The LM head, which is a gigabyte, runs only at the fewest tokens, and prefill only once."""
    rows = max(*token_counts, 64)
    capacity = Capacity(rows, rows, rows, 4096, attention=(AttentionShape(32, 8, 128),), vocab_size=128256)
    driver = EmulatedDriver(arch=ARCH, sms=SMS)
    auditor, delta_net = Auditor(driver, capacity), cache(lambda: DeltaNetAuditor(driver, rows))
    wide = cache(lambda name: WideAuditor(driver, rows, name))
    lora = cache(lambda: LoraAuditor(driver, rows))
    for tokens in token_counts:
        for name in MATMULS:
            if only in name and (name != "head" or tokens == token_counts[0]):
                yield auditor.matmul(name, tokens, *MATMULS[name])
        for (label, format), projection in product(SCALED.items(), SCALED_SHAPES):
            shape, epilogues, normed = MATMULS[projection]
            if only in (name := f"{label} {shape.outputs}x{shape.inputs}") and tokens <= SCALED_TOKENS:
                yield auditor.matmul(name, tokens, replace(shape, format=format), epilogues, normed)
        if only in "attention decode" and tokens <= tiling.DECODE_TOKENS:
            yield auditor.decode(tokens)
        if only in "delta net decode" and tokens <= tiling.DECODE_TOKENS:
            yield delta_net().decode(tokens)
        for name in WIDE_SHAPES:
            if only in f"{name} decode" and tokens <= tiling.DECODE_TOKENS:
                yield wide(name).decode(tokens)
        yield from (lora().row(name, use, tokens) for name, use in LORA_USES.items() if only in name)
    yield from (wide(name).prefill(64) for name in WIDE_SHAPES if only in f"{name} prefill")
    if only in "attention prefill":
        yield auditor.prefill(64)
    if only in "delta net prefill":
        yield delta_net().prefill(64)
    yield from busy_rows(auditor.balance, only)


class Auditor:
    def __init__(self, driver: EmulatedDriver, capacity: Capacity) -> None:
        self._driver, self._device = driver, KernelDevice(driver, np.float16, capacity)
        self._compiler = Compiler(driver.card.arch)
        self._code = cache(lambda source: disassemble(self._compiler.compile(source)))
        self._attention = attention_build(
            self._device.dtype, capacity.attention[0].head_size, PLAIN, driver.card.shared_bytes
        )
        resident = DECODE_BLOCKS, resident_prefill_blocks(driver.card, self._attention)
        self.balance = Balance(
            self._device.attention_work.shapes[0], capacity.attention[0].kv_heads, driver.card.sms, *resident
        )

    def matmul(
        self, name: str, tokens: int, shape: MatrixShape, epilogues: tuple[Epilogue, ...], normed: bool
    ) -> AuditRow:
        device, card, scaled = self._device, self._driver.card, shape.format.has_channel_scales
        plan = device.matmuls.plan(tokens, shape, normed)
        variant, source = plan.variant, plan.variant.source(device.dtype)
        with device.scratch():
            records = device.memory.zeros((shape.strips, shape.records, shape.format.record_bytes), np.uint8)
            scales = device.memory.zeros((shape.strips, STRIP), np.float32) if scaled else None
            matrix = PackedMatrix(shape, records, None, scales)
            use = MatmulUse(matrix, (), epilogues, tokens, normed, name=name)
            work = workloads.matmul(device, use, [use.matrix], shape.nbytes, tokens)
            row, lines = self._run(name, tokens, str(plan), source, plan.shared_bytes, work)

        # Inputs are copied in the form that can write zeros, which has one more operand.
        fetched = _bytes_read(lines, r"cp\.async.*\], 16;")
        row.reads = fetched / records.nbytes
        row.busy = tiling.busy_share(plan, tiling.MatmulProblem.of(tokens, shape, normed), card)
        row.in_flight = row.with_inputs = tiling.weights_in_flight(plan, card)
        fragments, mmas, warps = shape.format.record_inputs // 16, 1, 1
        row.budget = SLOTS_PER_BYTE * shape.format.record_bytes / fragments
        if isinstance(variant, Gemm):
            row.with_inputs = (
                row.in_flight * variant.stage_bytes // (variant.strips * shape.format.record_bytes)
            )
            fragments, mmas, warps = fragments * variant.warp_strips, variant.warp_tiles, variant.token_warps
            if variant.tokens > tiling.DECODE_TOKENS:
                row.budget = max(row.budget, SLOTS_PER_MMA * mmas * warps)
        row.slots = self._instructions(source, fragments * mmas) * warps / fragments
        return row

    def decode(self, requests: int) -> AuditRow:
        device, build, sizes = self._device, self._attention, self._device.capacity.attention[0]
        spans = [(slot, Span(slot, CONTEXT - 1, CONTEXT, 0)) for slot in range(requests)]
        items = self.balance.work.decode_items(spans)
        runs = [stop_page - first_page for _, _, _, first_page, stop_page, *_ in items] * sizes.kv_heads
        with device.scratch():
            work = workloads.attention(device, PLAIN, requests, CONTEXT - 1, CONTEXT, lambda _: 1)
            plan = f"{len(runs)} blocks, runs of {max(runs)}"
            row, lines = self._run(
                "attention decode", requests, plan, build.decode, build.decode_shared_bytes, work
            )
        page_bytes = record_type(PLAIN, sizes.head_size, device.dtype).itemsize
        fetched = _bytes_read(lines, r"cp\.async.*\], 16, ")  # partial results are copied in the other form
        row.reads = fetched / (requests * pages_for(CONTEXT) * sizes.kv_heads * page_bytes)
        sms = self._driver.card.sms
        waves, stages = -(-len(runs) // sms), int(dict(build.decode.defines)["STAGES"])
        row.in_flight = row.with_inputs = min(waves, DECODE_BLOCKS) * min(stages - 1, *runs) * page_bytes
        row.busy = self.balance.of_decodes([CONTEXT - 1] * requests).busy
        row.slots, row.budget = 4 * len(main_loop(self._code(build.decode))), SLOTS_PER_BYTE * page_bytes
        return row

    def prefill(self, tokens: int) -> AuditRow:
        device, kernel = self._device, (self._attention.prefill, self._attention.prefill_shared_bytes)
        with device.scratch():
            work = workloads.attention(device, PLAIN, 1, 128, 128 + tokens, lambda _: 1)
            return self._run("attention prefill", tokens, "", *kernel, work)[0]

    def _run(
        self, name: str, tokens: int, plan: str, source: Source, shared_bytes: int, work: workloads.Workload
    ) -> tuple[AuditRow, dict[str, Counts]]:
        self._driver.record().wait()
        self._driver.counters.reset()
        work.launches[0]()
        self._driver.record().wait()
        binary = self._compiler.compile(source)
        ((entry, used),) = usage(binary).items()
        lines, looped = self._driver.counters.by_line(entry), _lines_in_loops(binary.ptx)
        conflicts = sum(counts.bank_conflicts for line, counts in lines.items() if _number(line) in looped)
        # A load of 4 bytes in attention's loop is a page's id.
        loads = [each for each in main_loop(self._code(source)) if each.name in LOADS]
        fetches = [each for each in loads if each.name == "LDGSTS" or "attention" not in entry]
        width = min(map(access_width, fetches))
        spills = used.spill_bytes + used.stack_bytes
        return AuditRow(name, tokens, plan, width, conflicts, used.registers, spills, shared_bytes), lines

    def _instructions(self, source: Source, mmas: int) -> int:
        """In one pass of the main loop with every branch counted. A loop within it may make the `mmas`."""
        code = self._code(source)
        inner = min((loop for loop in loops(code) if any(each.name == "HMMA" for each in loop)), key=len)
        return len(main_loop(code)) + (mmas // sum(each.name == "HMMA" for each in inner) - 1) * len(inner)


def _bytes_read(lines: dict[str, Counts], pattern: str) -> int:
    return sum(counts.bytes_read for line, counts in lines.items() if re.search(pattern, line))


def _number(quoted: str) -> int:
    return int(re.findall(r"\d+", quoted)[0])


def _lines_in_loops(ptx: str) -> set[int]:
    """Of every loop that holds an mma."""
    lines, found = ptx.splitlines(), set[int]()
    labels = {line.rstrip(":"): index for index, line in enumerate(lines) if line.endswith(":")}
    for index, line in enumerate(lines):
        if branch := re.search(r"\bbra(?:\.uni)?\s+(\S+);", line):
            start = labels[branch[1]]
            if any("mma.sync" in each for each in lines[start:index]):
                found.update(range(start + 1, index + 2))
    assert found, "the kernel has no main loop"
    return found
