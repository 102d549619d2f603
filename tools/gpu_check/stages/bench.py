"""The `bench` stage: the three benchmarks, on Llama-3-8B AWQ's shapes. No figure is too slow to pass."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from ...bench.report import warning_for
from ..check import Check, Target, require
from ..server import serving
from ..shapes import large_model

# The flags on a GPU, and on the emulator. The most that any needs is 10 GB of KV beside 6 GB of weights.
FLAGS = {
    "decode": ("--batch 1,16,64 --context 1024 --steps 64", "--batch 1,2 --context 70 --steps 2"),
    "kernels": ("--tokens 1,8,16,64,256,2048 --context 1024", "--tokens 1,16 --context 70"),
    "kv": ("--only attention --tokens 64 --context 4096", "--only attention --tokens 2 --context 70"),
    "serve": (
        "--requests 512 --concurrency 256 --prompt-tokens 200 --output-tokens 180",
        "--requests 4 --concurrency 2 --prompt-tokens 20 --output-tokens 3",
    ),
}


def checks(target: Target) -> Iterator[Check]:
    yield Check("decode", partial(_on_device, target, "decode", "decode"))
    yield Check("kernels", partial(_on_device, target, "kernels", "kernels"))
    yield Check("KV formats", partial(_on_device, target, "kernels", "kv"))
    yield Check("serve", partial(_served, target))


def _on_device(target: Target, command: str, flags: str) -> str:
    model = str(large_model(target))
    return _bench(target, command, flags, model, "--random-weights", "--device", target.device)


def _served(target: Target) -> str:
    with serving(target, large_model(target), "--random-weights") as url:
        table = _bench(
            target, "serve", "serve", url, "--api", "completions", "--vocab-size", "4000", "--seed", "0"
        )
    return "\n".join(filter(None, [target.driver.card.name, warning_for(target.driver), table]))


def _bench(target: Target, name: str, case: str, *arguments: str) -> str:
    """As a user runs it. Each has a process to itself, and so all of the card's memory."""
    flags = FLAGS[case][0 if target.on_gpu else 1].split()
    command = [sys.executable, "-P", "-m", "nybble", "bench", name, *arguments, *flags]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    said = f"{run.stdout}{run.stderr}".strip()
    require(run.returncode == 0 and "WARNING" not in said, f"exit status {run.returncode}:\n{said}")
    return said
