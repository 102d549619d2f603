"""The speed targets, which are for an H100 and mostly for Llama-3-8B AWQ, beside this GPU's figures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from ..bench.decode_rows import DecodeRow
from ..bench.formats import SCALED
from ..bench.kernel_rows import KernelRow
from ..bench.load_report import LoadReport
from ..bench.lora import LoraSpeed
from ..bench.report import BenchReport
from ..bench.start import StartReport
from ..bench.tables import columns, figure

SMALL_TOKENS, MIDDLE_TOKENS, BATCH_TOKENS = (1, 8, 16), 64, 256


@dataclass(frozen=True, slots=True)
class Measured:
    """With or without cuBLAS. None means not measured."""

    decode: BenchReport[DecodeRow] | None = None
    matmuls: BenchReport[KernelRow] | None = None
    serve: LoadReport | None = None
    start: StartReport | None = None
    prefill: BenchReport[KernelRow] | None = None  # of attention alone
    turn: BenchReport[DecodeRow] | None = None
    experts: BenchReport[DecodeRow] | None = None
    formats: BenchReport[KernelRow] | None = None
    delta_net: BenchReport[KernelRow] | None = None
    lora: LoraSpeed | None = None


@dataclass(frozen=True, slots=True)
class TargetRow:
    row: int  # of the table in docs/performance.md
    work: str
    target: float
    unit: str
    value: float | None
    rule: str = "at least"  # or "over", or "at most"
    uses_cublas: bool = False

    def shown(self, *, judged: bool) -> str:
        if self.value is None:
            return "not measured"
        value, target = self.value, self.target
        met = {"at least": value >= target, "over": value > target, "at most": value <= target}[self.rule]
        return f"{figure(value)}{self.unit}" + ("" if not judged else "    met" if met else " MISSED")


def target_table(default: Measured, with_cublas: Measured, large_tokens: int, *, judged: bool) -> str:
    """Only two rows depend on cuBLAS, so the others leave its column empty.

    `large_tokens` is the size of the largest GEMMs, which is smaller on the emulator.
    """
    rows = [
        {
            "": str(ours.row),
            "work": ours.work,
            "H100 target": f"{ours.rule} {ours.target:g}{ours.unit}",
            "default install": ours.shown(judged=judged),
            "with cuBLAS": theirs.shown(judged=judged) if ours.uses_cublas else "",
        }
        for ours, theirs in zip(_rows(default, large_tokens), _rows(with_cublas, large_tokens), strict=True)
    ]
    return columns(rows, left=3)


def _rows(measured: Measured, large_tokens: int) -> list[TargetRow]:
    alone = next(row for row in measured.decode.rows if row.batch == 1) if measured.decode else None
    speed, share = (alone.tokens_per_s, 100 * alone.floor_share) if alone else (None, None)
    rate = measured.serve.requests_per_s if measured.serve else None
    start = measured.start.runs[-1].seconds if measured.start else None
    turn = measured.turn.rows[0].turn_ms if measured.turn else None
    experts = measured.experts.rows[0].tokens_per_s if measured.experts else None
    prefills = measured.prefill.rows if measured.prefill else ()
    prefill = next((row for row in prefills if row.kernel == "attention prefill"), None)
    tflops = prefill.flops / prefill.microseconds / 1e6 if prefill else None
    lead = prefill.peers["attention"] / prefill.microseconds if prefill and prefill.peers else None

    def gemms(tokens: Sequence[int], peer: str) -> float | None:
        """The smallest speed-up at these sizes, if there is one for each."""
        rows = [row for row in (measured.matmuls.rows if measured.matmuls else ()) if row.kernel == "layer"]
        ratios = [
            row.peers[peer] / row.microseconds for row in rows if row.tokens in tokens and peer in row.peers
        ]
        return min(ratios) if len(ratios) == len(tokens) else None

    small, large = partial(gemms, SMALL_TOKENS), gemms([large_tokens], "dense")
    formats = {name: _floor_share(measured.formats, f"layer {name}", SMALL_TOKENS) for name in SCALED}
    delta_net = _floor_share(measured.delta_net, "delta net decode", [MIDDLE_TOKENS])
    adapted = 100 * measured.lora.share if measured.lora else None
    return [
        TargetRow(1, "Batch-1 decode at 1,024 tokens of context", 500, " tok/s", speed),
        TargetRow(1, "  as a share of the bandwidth floor", 80, "%", share),
        TargetRow(2, "A layer's GEMMs up to 16 tokens, over cuBLAS fp16", 3, "x", small("dense")),
        TargetRow(2, "  over torch's int4", 1, "x", small("int4"), "over"),
        TargetRow(3, "The same at 64 tokens, over cuBLAS fp16", 1.5, "x", gemms([MIDDLE_TOKENS], "dense")),
        TargetRow(3, "  at 2,048 tokens, over cuBLAS fp16", 0.85, "x", large, uses_cublas=True),
        TargetRow(4, "1,000 requests at once, 200 in and 180 out, by SSE", 70, "/s", rate, uses_cublas=True),
        TargetRow(5, "From the command to the first token", 5, " s", start, "at most"),
        TargetRow(
            6, "A layer's GEMMs at 256 tokens, over cuBLAS fp16", 1, "x", gemms([BATCH_TOKENS], "dense")
        ),
        TargetRow(6, "  at 2,048 tokens, with no cuBLAS installed", 0.85, "x", large),
        TargetRow(7, "Prefill attention at 16,384 tokens", 530, " TFLOPS", tflops),
        TargetRow(7, "  over torch's fused attention", 1, "x", lead, "over"),
        TargetRow(8, "64 new tokens on a cached prefix of 32,768", 8, " ms", turn, "at most"),
        TargetRow(9, "Qwen3-30B-A3B in 4 bits, batch 1", 550, " tok/s", experts),
        *(
            TargetRow(10, f"{name} GEMMs up to 16 tokens, of the bandwidth floor", 85, "%", value)
            for name, value in formats.items()
        ),
        TargetRow(11, "Delta net decode at batch 64, of the bandwidth floor", 85, "%", delta_net),
        TargetRow(12, "Batch 16 with four LoRA adapters, of the base's speed", 85, "%", adapted),
    ]


def _floor_share(report: BenchReport[KernelRow] | None, kernel: str, tokens: Sequence[int]) -> float | None:
    """The smallest at these sizes, in percent, if there is one for each."""
    rows = [row for row in (report.rows if report else ()) if row.kernel == kernel and row.tokens in tokens]
    if not report or len(rows) < len(tokens):
        return None
    return min(1e8 * report.ceilings.floor(row.bytes, flops=0) / row.microseconds for row in rows)
