"""The `bench` stage: the benchmarks on Llama-3-8B AWQ's shapes, and the table of targets.

No figure is too slow to pass. What the table needs comes first, in case the stage runs out of time.
"""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from typing import TypeVar

import msgspec

from ....gpu.cuda import cublas
from ....gpu.formats.base import WeightFormat
from ...bench.decode_rows import DecodeRow, breakdown_table
from ...bench.kernel_rows import KernelRow
from ...bench.load_report import LoadReport, format_table
from ...bench.report import BenchReport, warning_for
from ...bench.server_process import running_server
from ...bench.start import StartReport
from ..check import NYBBLE, Check, CheckSkipped, Target, require
from ..shapes import QUANTIZED_INPUT_FORMATS, large_model
from ..targets import Measured, target_table

T = TypeVar("T")

REHEARSAL = "This is a rehearsal: the model and every size are tiny, and the CPU stands in for cuBLAS."
LARGE_TOKENS = (2048, 72)  # on a GPU, and on the emulator
IDS = "--api completions --vocab-size 4000 --seed 0"
# A benchmark with its flags on a GPU, and on the emulator. At most, 10 GB of KV lie beside 6 GB of weights.
RUNS = {
    "decode": (
        "decode --batch 1 --context 1024 --steps 128 --breakdown --no-peers",
        "decode --batch 1 --context 8 --steps 2 --breakdown --no-peers",
    ),
    "matmuls": tuple(f"kernels --only layer --tokens 1,8,16,64,{large}" for large in LARGE_TOKENS),
    **{
        str(format): ("kernels --only layer --tokens 1,16,64,256,2048", "kernels --only qkv --tokens 1")
        for format in QUANTIZED_INPUT_FORMATS
    },
    "serve": (
        f"serve {IDS} --requests 1000 --concurrency 1000 --prompt-tokens 200 --output-tokens 180",
        f"serve {IDS} --requests 3 --concurrency 3 --prompt-tokens 8 --output-tokens 2",
    ),
    "start": ("start --runs 2", "start --runs 1"),
    "batches": (
        "decode --batch 1,4,16,64 --context 1024 --steps 32 --breakdown",
        "decode --batch 1,2 --context 70 --steps 2 --breakdown",
    ),
    "invariant": (  # its start-up also proves the bits, on these shapes
        "decode --batch-invariant --batch 1,16,64 --context 1024 --steps 32 --no-peers",
        "decode --batch-invariant --batch 2 --context 8 --steps 2 --no-peers",
    ),
    "kernels": ("kernels --tokens 1,16,64,256,2048 --context 1024", "kernels --tokens 1,16 --context 70"),
    "KV formats": (
        "kernels --only attention --tokens 64 --context 4096 --no-peers",
        "kernels --only attention --tokens 2 --context 70 --no-peers",
    ),
}
# The default install is measured by hiding cuBLAS, so that one machine gives both.
DEFAULT, WITH_CUBLAS = "", " with cuBLAS"
ENVIRONMENTS = {DEFAULT: {"NYBBLE_CUBLAS": "0"}, WITH_CUBLAS: {"NYBBLE_CUBLAS": "1"}}


def checks(target: Target) -> Iterator[Check]:
    yield Check("decode", partial(_decode, target))
    for name, run in (("matmuls", _matmuls), ("serve", _serve)):
        for install in (DEFAULT, WITH_CUBLAS):
            yield Check(name + install, partial(run, target, install))
    yield Check("start", partial(_start, target))
    yield Check("targets", partial(_targets, target))
    for format in QUANTIZED_INPUT_FORMATS:
        yield Check(str(format), partial(_in_format, target, format))
    yield Check("--batch-invariant", lambda: _bench(target, "invariant", *_model(target)))
    yield Check("batches", partial(_plotted, target, "batches"))
    yield Check("kernels", partial(_plotted, target, "kernels"))
    yield Check("KV formats", lambda: _bench(target, "KV formats", *_model(target)))


def _decode(target: Target) -> str:
    report = _measure(target, BenchReport[DecodeRow], "decode", DEFAULT, *_model(target))
    return report.table() + breakdown_table(report)


def _matmuls(target: Target, install: str) -> str:
    _need(target, install)
    return _measure(target, BenchReport[KernelRow], "matmuls", install, *_model(target)).table()


def _serve(target: Target, install: str) -> str:
    _need(target, install)
    with running_server(_model(target), ENVIRONMENTS[install]) as server:
        report = _measure(target, LoadReport, "serve", install, server.url)
    require("WARNING" not in server.log and not server.status, f"exit status {server.status}:\n{server.log}")
    return _titled(target, format_table(report))


def _start(target: Target) -> str:
    return _titled(target, _measure(target, StartReport, "start", DEFAULT, *_model(target)).table())


def _plotted(target: Target, name: str) -> str:
    plot = ("--plot", str(target.out / f"{name}.png")) if find_spec("matplotlib") else ()
    return _bench(target, name, *_model(target), *plot)


def _targets(target: Target) -> str:
    """From what the checks before it kept. Where one failed, its lines say that they were not measured."""

    def kept(kind: type[T], name: str) -> T | None:
        file = target.scratch / f"{name}.json"
        return msgspec.json.decode(file.read_bytes(), type=kind) if file.exists() else None

    default, with_cublas = (
        Measured(
            kept(BenchReport[DecodeRow], f"decode{install}"),
            kept(BenchReport[KernelRow], f"matmuls{install}"),
            kept(LoadReport, f"serve{install}"),
            kept(StartReport, f"start{install}"),
        )
        for install in (DEFAULT, WITH_CUBLAS)
    )
    table = target_table(default, with_cublas, LARGE_TOKENS[not target.on_gpu], judged=target.on_gpu)
    notes = [] if target.on_gpu else [REHEARSAL]
    notes += default.matmuls.notes if default.matmuls else []
    return _titled(target, "\n".join([*notes, "", table]))


def _need(target: Target, install: str) -> None:
    if install == WITH_CUBLAS and not target.on_gpu:
        raise CheckSkipped("cuBLAS needs a real card")
    if install == WITH_CUBLAS and not cublas.installed():
        raise CheckSkipped("cuBLAS is not installed: add nybble's cublas12 or cublas13 extra")


def _titled(target: Target, text: str) -> str:
    return "\n".join(filter(None, [target.driver.card.name, warning_for(target.driver), text]))


def _in_format(target: Target, format: WeightFormat) -> str:
    return _bench(target, str(format), *_model(target, format))


def _model(target: Target, format: WeightFormat | None = None) -> tuple[str, ...]:
    return str(large_model(target, format)), "--random-weights", "--device", target.device


def _measure(target: Target, kind: type[T], name: str, install: str, *arguments: str) -> T:
    text = _bench(target, name, *arguments, "--json", environment=ENVIRONMENTS[install])
    (target.scratch / f"{name}{install}.json").write_text(text, "utf-8")
    return msgspec.json.decode(text, type=kind)


def _bench(target: Target, name: str, *arguments: str, environment: Mapping[str, str] = {}) -> str:
    """As a user runs it. Each has a process to itself, and so all of the card's memory."""
    command = [*NYBBLE, "bench", *RUNS[name][not target.on_gpu].split(), *arguments]
    run = subprocess.run(
        command, capture_output=True, text=True, check=False, env={**os.environ, **environment}
    )
    said = f"{run.stdout}{run.stderr}".strip()
    require(run.returncode == 0 and "WARNING" not in said, f"exit status {run.returncode}:\n{said}")
    return run.stdout.strip()
