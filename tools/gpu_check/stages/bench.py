"""The `bench` stage: the benchmarks on Llama-3-8B AWQ's shapes, and the table of targets.

No figure is too slow to pass. What the table needs comes first, in case the stage runs out of time.
"""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

import msgspec

from ....gpu.cuda import cublas
from ....gpu.formats.base import WeightFormat
from ...bench.decode_rows import DecodeRow, breakdown_table
from ...bench.kernel_rows import KernelRow
from ...bench.load_report import LoadReport, format_table
from ...bench.report import BenchReport, warning_for
from ...bench.server_process import NYBBLE, running_server
from ...bench.start import StartReport
from ..check import Check, CheckSkipped, Target, require_clean_exit
from ..shapes import QUANTIZED_INPUT_FORMATS, large_mixture, large_model, long_model
from ..targets import Measured, target_table

T = TypeVar("T")

DRY_RUN = "This is a dry run: the model and every size are tiny, and the CPU stands in for cuBLAS."
LARGE_TOKENS = (2048, 72)  # on a GPU, and on the emulator
IDS = "--api completions --vocab-size 4000 --seed 0"
# A benchmark with its flags on a GPU, and on the emulator. None needs more than 18 GB.
RUNS = {
    "decode": (
        "decode --batch 1 --context 1024 --steps 128 --breakdown --no-peers",
        "decode --batch 1 --context 8 --steps 2 --breakdown --no-peers",
    ),
    "matmuls": (
        "kernels --only layer --tokens 1,8,16,64,256,2048",
        "kernels --only layer --tokens 1,8,16,64,72",
    ),
    "prefill": ("kernels --only prefill --tokens 16384", "kernels --only prefill --tokens 16 --context 16"),
    "turn": (
        "decode --batch 1 --context 32768 --turn 64 --steps 4 --no-peers",
        "decode --batch 1 --context 64 --turn 2 --steps 1 --no-peers",
    ),
    "experts": (
        "decode --batch 1 --context 1024 --steps 128 --breakdown --no-peers",
        "decode --batch 1 --context 8 --steps 2 --breakdown --no-peers",
    ),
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
    "invariant": (  # its start-up also checks invariance, on these shapes
        "decode --batch-invariant --batch 1,16,64 --context 1024 --steps 32 --no-peers",
        "decode --batch-invariant --batch 2 --context 8 --steps 2 --no-peers",
    ),
    "kernels": ("kernels --tokens 1,16,64,256,2048 --context 1024", "kernels --tokens 1,16 --context 70"),
    "KV formats": (
        "kernels --only attention --tokens 64 --context 4096 --no-peers",
        "kernels --only attention --tokens 2 --context 70 --no-peers",
    ),
}
MODELS = {"turn": long_model, "experts": large_mixture}
# The default install is measured by hiding cuBLAS, so that one machine gives both.
DEFAULT, WITH_CUBLAS = "", " with cuBLAS"


def checks(target: Target) -> Iterator[Check]:
    yield Check("decode", _decode, target, "decode")
    for install in (DEFAULT, WITH_CUBLAS):  # the server tunes at its start, and the kernels then use that
        yield Check(f"serve{install}", _serve, target, install)
        yield Check(f"matmuls{install}", _kernels, target, "matmuls", install)
    yield Check("turn", _decode, target, "turn")
    yield Check("prefill", _kernels, target, "prefill", DEFAULT)
    yield Check("experts", _decode, target, "experts")
    yield Check("start", lambda: _titled(target, _measure(target, StartReport, "start").table()))
    yield Check("targets", _targets, target)
    for format in QUANTIZED_INPUT_FORMATS:
        yield Check(str(format), _bench, target, str(format), format=format)
    yield Check("--batch-invariant", _bench, target, "invariant")
    for name in ("batches", "kernels"):
        plot = ("--plot", str(target.out / f"{name}.png")) if find_spec("matplotlib") else ()
        yield Check(name, _bench, target, name, *plot)
    yield Check("KV formats", _bench, target, "KV formats")


def _decode(target: Target, name: str) -> str:
    report = _measure(target, BenchReport[DecodeRow], name)
    return report.table() + breakdown_table(report)


def _kernels(target: Target, name: str, install: str) -> str:
    return _measure(target, BenchReport[KernelRow], name, install).table()


def _serve(target: Target, install: str) -> str:
    with running_server(_flags(target, large_model(target)), _environment(target, install)) as server:
        report = _measure(target, LoadReport, "serve", install, server.url)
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
        )
        for install in (DEFAULT, WITH_CUBLAS)
    )
    table = target_table(default, with_cublas, LARGE_TOKENS[not target.on_gpu], judged=target.on_gpu)
    notes = [] if target.on_gpu else [DRY_RUN]
    notes += default.matmuls.notes if default.matmuls else []
    return _titled(target, "\n".join([*notes, "", table]))


def _environment(target: Target, install: str) -> dict[str, str]:
    if install == WITH_CUBLAS and not target.on_gpu:
        raise CheckSkipped("cuBLAS needs a real GPU")
    if install == WITH_CUBLAS and not cublas.installed():
        raise CheckSkipped("cuBLAS is not installed: add nybble's cublas12 or cublas13 extra")
    return {"NYBBLE_CUBLAS": "1" if install == WITH_CUBLAS else "0"}


def _titled(target: Target, text: str) -> str:
    return "\n".join(filter(None, [target.driver.card.name, warning_for(target.new_backend()), text]))


def _flags(target: Target, model: Path) -> tuple[str, ...]:
    return str(model), "--random-weights", "--device", target.device


def _measure(target: Target, kind: type[T], name: str, install: str = DEFAULT, url: str = "") -> T:
    """Saves the report, for `_targets`."""
    arguments = [url] if url else _flags(target, MODELS.get(name, large_model)(target))
    text = _run(target, name, [*arguments, "--json"], _environment(target, install))
    (target.scratch / f"{name}{install}.json").write_text(text, "utf-8")
    return msgspec.json.decode(text, type=kind)


def _bench(target: Target, name: str, *flags: str, format: WeightFormat | None = None) -> str:
    return _run(target, name, [*_flags(target, large_model(target, format)), *flags], {})


def _run(target: Target, name: str, arguments: list[str], environment: dict[str, str]) -> str:
    """As a user runs it: in its own process, and so with all of the GPU's memory."""
    command = [*NYBBLE, "bench", *RUNS[name][not target.on_gpu].split(), *arguments]
    run = subprocess.run(command, capture_output=True, text=True, check=False, env=os.environ | environment)
    require_clean_exit(run.returncode, run.stdout + run.stderr)
    return run.stdout.strip()
