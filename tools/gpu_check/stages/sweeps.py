"""The `sweeps` stage: the benchmarks that have no target, over formats, batch sizes and kernels."""

from __future__ import annotations

from collections.abc import Iterator
from importlib.util import find_spec

from ..benchmarks import printed
from ..check import Check, Target
from ..shapes import QUANTIZED_INPUT_FORMATS


def checks(target: Target) -> Iterator[Check]:
    for format in QUANTIZED_INPUT_FORMATS:
        yield Check(str(format), printed, target, str(format), format=format)
    yield Check("--batch-invariant", printed, target, "invariant")
    for name in ("batches", "kernels"):
        plot = ("--plot", str(target.out / f"{name}.png")) if find_spec("matplotlib") else ()
        yield Check(name, printed, target, name, *plot)
    yield Check("KV formats", printed, target, "KV formats")
