"""`nybble gpu-check`: the stages, their deadlines and the flags."""

from __future__ import annotations

import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

import click

from .results import Results
from .supervisor import Stage, run_stages

# Seconds for the stage and for one check, on an H100 with 16 cores and a cold cache.
STAGES = [
    Stage(name, f"{__package__}.stages.{name}", seconds, check_seconds)
    for name, seconds, check_seconds in (
        ("driver", 40, 15),  # the first import of CuPy
        ("ptx", 60, 50),  # builds the emulator
        ("kernels", 225, 60),  # builds every kernel
        ("formats", 200, 60),
        ("heads256", 120, 60),
        ("wide", 120, 60),
        ("models", 140, 40),
        ("hybrid", 150, 60),
        ("ranks", 150, 100),  # ranks on one GPU are time-sliced, so a collective takes milliseconds
        ("quantize", 120, 90),  # CuPy compiles each of its kernels at first use
        ("sanitizer", 90, 45),
        ("bench", 225, 120),
        ("sweeps", 155, 90),
    )
]
EMULATOR_PATIENCE = 10


@click.command("gpu-check")
@click.argument("stages", nargs=-1, type=click.Choice([stage.name for stage in STAGES]), metavar="[STAGE]...")
@click.option(
    "--device",
    type=click.Choice(["cuda", "emulator"]),
    default="cuda",
    help="emulator is a dry run with no GPU.",
)
@click.option("--out", type=click.Path(path_type=Path), default="gpu-check", help="Folder for the results.")
@click.option(
    "--patience",
    type=click.IntRange(1, 1000),
    metavar="N",
    help=f"Multiply the deadlines, for a slow machine. Default: 1, or {EMULATOR_PATIENCE} on the emulator.",
)
def gpu_check(stages: tuple[str, ...], device: str, out: Path, patience: int | None) -> None:
    """Test the driver, the kernels and whole models on this machine's GPU.

    The stages are driver, ptx, kernels, formats, heads256, wide, models, hybrid, ranks, quantize, sanitizer,
    bench and sweeps. All run unless some are named. One alone ends within 4 minutes, and all within 30. The
    exit status is 1 if any check fails.
    """
    factor = patience or (1 if device == "cuda" else EMULATOR_PATIENCE)
    chosen = [
        replace(stage, seconds=factor * stage.seconds, check_seconds=factor * stage.check_seconds)
        for stage in STAGES
        if stage.name in stages or not stages
    ]
    for number in (signal.SIGTERM, signal.SIGHUP):  # unwind, to kill the worker's process group
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    results, start = Results(out), time.monotonic()
    run_stages(chosen, device, results)
    results.summarize(time.monotonic() - start)
    if results.failed:
        raise SystemExit(1)
