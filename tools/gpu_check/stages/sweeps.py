"""The `sweeps` stage: the benchmarks outside the table of targets: formats, batch sizes, kernels, drafts."""

from __future__ import annotations

from collections.abc import Iterator
from importlib.util import find_spec

from ...bench.report import warning_for
from ...bench.speculate import POOR_DRAFTS
from ..benchmarks import printed
from ..check import Check, Target
from ..shapes import QUANTIZED_INPUT_FORMATS, draft_model


def checks(target: Target) -> Iterator[Check]:
    for format in QUANTIZED_INPUT_FORMATS:
        yield Check(str(format), printed, target, str(format), format=format)
    yield Check("--batch-invariant", printed, target, "invariant")
    for name in ("batches", "kernels"):
        plot = ("--plot", str(target.out / f"{name}.png")) if find_spec("matplotlib") else ()
        yield Check(name, printed, target, name, *plot)
    yield Check("KV formats", printed, target, "KV formats")
    yield Check("speculation", _speculation, target)


def _speculation(target: Target) -> str:
    """Random weights draft badly, so this times what that loses, and what drafting costs."""
    table = printed(target, "speculation", f"--draft-model={draft_model(target)}", f"--task={POOR_DRAFTS}")
    lines = [warning_for(target.new_backend()), table, "The target is 0.95 times as fast."]
    return "\n".join(filter(None, lines))
