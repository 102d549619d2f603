"""The benchmarks of the `bench` and `sweeps` stages, and how each is run."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path
from typing import TypeVar

import msgspec

from ...gpu.cuda import cublas
from ...gpu.formats.base import WeightFormat
from ..bench.server_process import NYBBLE
from .check import CheckSkipped, Target, require_clean_exit
from .shapes import QUANTIZED_INPUT_FORMATS, large_hybrid, large_mixture, large_model, long_model

T = TypeVar("T")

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
    "formats": (
        "kernels --only layer --formats all --tokens 1,8,16 --no-peers",
        "kernels --only layer --formats fp8 --tokens 1,8,16 --no-peers",
    ),
    "delta net": (
        "kernels --only delta --tokens 1,16,64,2048 --no-peers",
        "kernels --only delta --tokens 64 --no-peers",
    ),
    "lora": (
        "lora --batch 16 --adapters 4 --rank 16 --context 1024 --steps 64 --rounds 5",
        "lora --batch 2 --adapters 2 --rank 16 --context 8 --steps 1 --rounds 1",
    ),
    **{
        str(format): ("kernels --only layer --tokens 1,16,64,256,2048", "kernels --only qkv --tokens 1")
        for format in QUANTIZED_INPUT_FORMATS
    },
    "serve": (
        f"serve {IDS} --requests 1000 --concurrency 1000 --prompt-tokens 200 --output-tokens 180",
        f"serve {IDS} --requests 3 --concurrency 3 --prompt-tokens 8 --output-tokens 2",
    ),
    "speculation": ("speculate --max-tokens 512", "speculate --max-tokens 3"),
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
MODELS = {"turn": long_model, "experts": large_mixture, "delta net": large_hybrid}
# The default install is measured by hiding cuBLAS, so that one machine gives both.
DEFAULT, WITH_CUBLAS = "", " with cuBLAS"


def environment_for(target: Target, install: str) -> dict[str, str]:
    if install == WITH_CUBLAS and not target.on_gpu:
        raise CheckSkipped("cuBLAS needs a real GPU")
    if install == WITH_CUBLAS and not cublas.installed():
        raise CheckSkipped("cuBLAS is not installed: add nybble's cublas12 or cublas13 extra")
    return {"NYBBLE_CUBLAS": "1" if install == WITH_CUBLAS else "0"}


def model_flags(target: Target, model: Path) -> tuple[str, ...]:
    return str(model), "--random-weights", "--device", target.device


def measure(target: Target, kind: type[T], name: str, install: str = DEFAULT, url: str = "") -> T:
    """Saves the report, for the table of targets."""
    arguments = [url] if url else model_flags(target, MODELS.get(name, large_model)(target))
    text = _run(target, name, [*arguments, "--json"], environment_for(target, install))
    (target.scratch / f"{name}{install}.json").write_text(text, "utf-8")
    return msgspec.json.decode(text, type=kind)


def printed(target: Target, name: str, *flags: str, format: WeightFormat | None = None) -> str:
    return _run(target, name, [*model_flags(target, large_model(target, format)), *flags], {})


def _run(target: Target, name: str, arguments: list[str], environment: dict[str, str]) -> str:
    """As a user runs it: in its own process, and so with all of the GPU's memory."""
    command = [*NYBBLE, "bench", *RUNS[name][not target.on_gpu].split(), *arguments]
    run = subprocess.run(command, capture_output=True, text=True, check=False, env=os.environ | environment)
    require_clean_exit(run.returncode, run.stdout + run.stderr)
    return run.stdout.strip()
