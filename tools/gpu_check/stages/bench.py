"""The `bench` stage: the benchmarks that have a target, and their table. No figure is too slow to pass."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median
from typing import TypeVar

import msgspec

from ...bench.decode_rows import DecodeRow, breakdown_table
from ...bench.kernel_rows import KernelRow
from ...bench.load_report import LoadReport, format_table
from ...bench.lora import LoraSpeed
from ...bench.report import BenchReport, warning_for
from ...bench.server_process import running_server
from ...bench.start import StartReport
from ...bench.tables import figure
from ..benchmarks import DEFAULT, WITH_CUBLAS, environment_for, measure, model_flags
from ..check import Check, Target, require_clean_exit
from ..shapes import large_model
from ..targets import Measured, target_table

T = TypeVar("T")

DRY_RUN = "This is a dry run: the model and every size are tiny, and the CPU stands in for cuBLAS."
LARGE_TOKENS = (2048, 72)  # on a GPU, and on the emulator


def checks(target: Target) -> Iterator[Check]:
    yield Check("decode", _decode, target, "decode")
    for install in (DEFAULT, WITH_CUBLAS):  # the server tunes at its start, and the kernels then use that
        yield Check(f"serve{install}", _serve, target, install)
        yield Check(f"matmuls{install}", _kernels, target, "matmuls", install)
    yield Check("turn", _decode, target, "turn")
    yield Check("prefill", _kernels, target, "prefill", DEFAULT)
    yield Check("experts", _decode, target, "experts")
    for name in ("formats", "delta net"):
        yield Check(name, _kernels, target, name, DEFAULT)
    yield Check("lora", _lora, target)
    yield Check("start", lambda: _titled(target, measure(target, StartReport, "start").table()))
    yield Check("targets", _targets, target)


def _decode(target: Target, name: str) -> str:
    report = measure(target, BenchReport[DecodeRow], name)
    return report.table() + breakdown_table(report)


def _kernels(target: Target, name: str, install: str) -> str:
    return measure(target, BenchReport[KernelRow], name, install).table()


def _lora(target: Target) -> str:
    speed = measure(target, LoraSpeed, "lora")
    rates = f"{figure(median(speed.base))} tok/s, and {figure(median(speed.adapted))} with adapters"
    return _titled(target, f"{rates}: {speed.share:.0%}")


def _serve(target: Target, install: str) -> str:
    with running_server(model_flags(target, large_model(target)), environment_for(target, install)) as server:
        report = measure(target, LoadReport, "serve", install, server.url)
    require_clean_exit(server.status, server.log)
    return _titled(target, format_table(report))


def _targets(target: Target) -> str:
    """From the reports that earlier checks saved. The rows of one that failed are shown as not measured."""

    def saved(kind: type[T], name: str) -> T | None:
        file = target.scratch / f"{name}.json"
        return msgspec.json.decode(file.read_bytes(), type=kind) if file.exists() else None

    default, with_cublas = (
        Measured(
            saved(BenchReport[DecodeRow], f"decode{install}"),
            saved(BenchReport[KernelRow], f"matmuls{install}"),
            saved(LoadReport, f"serve{install}"),
            saved(StartReport, f"start{install}"),
            saved(BenchReport[KernelRow], f"prefill{install}"),
            saved(BenchReport[DecodeRow], f"turn{install}"),
            saved(BenchReport[DecodeRow], f"experts{install}"),
            saved(BenchReport[KernelRow], f"formats{install}"),
            saved(BenchReport[KernelRow], f"delta net{install}"),
            saved(LoraSpeed, f"lora{install}"),
        )
        for install in (DEFAULT, WITH_CUBLAS)
    )
    table = target_table(default, with_cublas, LARGE_TOKENS[not target.on_gpu], judged=target.on_gpu)
    notes = [] if target.on_gpu else [DRY_RUN]
    notes += default.matmuls.notes if default.matmuls else []
    return _titled(target, "\n".join([*notes, "", table]))


def _titled(target: Target, text: str) -> str:
    return "\n".join(filter(None, [target.driver.card.name, warning_for(target.new_backend()), text]))
