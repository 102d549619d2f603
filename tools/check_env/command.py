"""The report: lines of `key: value`, printed as they are found, in case a later step hangs."""

from __future__ import annotations

import json
import logging
import os
import platform
import sys
import tempfile
from collections.abc import Iterator
from logging.handlers import BufferingHandler
from pathlib import Path

import click

from ... import NybbleError, __version__
from ...server.engine.ipc.messages import DeviceName, EngineOptions
from ...server.engine.startup.start import start_runner
from ..dev.synthetic.decoder import write_checkpoint
from .conflicts import conflicts
from .facts import Facts, Version, gather

VARIABLES = ("CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH")  # and NCCL's


@click.command("check_env")
@click.option(
    "--device",
    type=click.Choice(["cuda", "emulator"]),
    default="cuda",
    help="Where to check the kernels: on each card, or in the emulator.",
)
@click.option(
    "--dump-file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write the report here, as JSON, which YAML readers take too.",
)
def check_env(device: DeviceName, dump_file: Path | None) -> None:
    """Show the cards and libraries, their conflicts, and whether the kernels pass their check.

    The exit status is 1 if anything is wrong.
    """
    if dump_file and dump_file.suffix.lower() not in (".json", ".yml", ".yaml"):
        raise click.BadParameter("it must end in .json, .yml or .yaml", param_hint="--dump-file")
    facts, report = gather(), {}

    def emit(key: str, value: str) -> None:
        report[key] = value
        click.echo(f"{key}: {value}".replace(" \n", "\n").replace("\n", "\n  "))

    for key, value in _lines(facts):
        emit(key, value)
    found = list(conflicts(facts))
    emit("conflicts", "".join(f"\n- {conflict}" for conflict in found) or "none")
    targets = ["the emulator"] if device == "emulator" else [f"GPU {n}" for n in range(len(facts.gpus))]
    for index, target in enumerate(targets):
        errors = _self_check(device, index)
        emit(f"self-check on {target}", f"FAILED: {' '.join(errors)}" if errors else "passed")
        found += errors
    if not targets:
        emit("self-check", "not run, as there is no card to run it on; --device emulator needs none")
    if dump_file:
        try:
            dump_file.write_text(json.dumps(report, indent=2) + "\n")
        except OSError as error:
            raise NybbleError(f"cannot write {dump_file}: {error.strerror}") from None
    if found:
        raise SystemExit(1)


def _lines(facts: Facts) -> Iterator[tuple[str, str]]:
    yield "nybble", __version__
    yield "platform", f"{platform.platform()}, {os.cpu_count()} CPUs"
    yield "Python", f"{platform.python_version()} ({sys.executable})"
    yield "GPUs", str(len(facts.gpus) or f"none: {facts.no_gpu or 'the driver shows no card'}")
    for index, gpu in enumerate(facts.gpus):
        yield f"GPU {index}", f"{gpu.name}, sm_{gpu.arch}, {gpu.memory_bytes / 2**30:.2f} GiB"
    yield "driver", f"{facts.driver}, up to CUDA {_dotted(facts.cuda)}" if facts.cuda else "not loaded"
    yield "NVRTC", _dotted(facts.nvrtc)
    yield "CuPy", f"{facts.cupy}, for CUDA {facts.cupy_cuda}" if facts.cupy else "not loaded"
    yield "NCCL", _dotted(facts.nccl)
    if len(facts.gpus) > 1:
        pairs = ", ".join(f"{a} to {b}" for a, b in facts.no_peer_access)
        yield "peer access", f"none from {pairs}, so --tp goes through the host" if pairs else "between all"
    yield "topology", f"\n{facts.topology}" if facts.topology else "unknown, as nvidia-smi gave none"
    yield "packages", ", ".join(f"{name} {version}" for name, version in facts.packages.items())
    yield "cache", facts.cache or "none"
    for name, value in sorted(os.environ.items()):
        if name in VARIABLES or name.startswith("NCCL_"):
            yield name, value


def _dotted(version: Version | None) -> str:
    return ".".join(map(str, version)) if version else "not loaded"


def _self_check(device: DeviceName, index: int) -> list[str]:
    """What goes wrong when a tiny 4-bit model starts. A fallback kernel shows only as a warning."""
    warnings, logger = BufferingHandler(sys.maxsize), logging.getLogger("nybble")
    warnings.setLevel(logging.WARNING)
    logger.addHandler(warnings)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            folder = str(write_checkpoint(Path(scratch), group_size=64))
            start_runner(
                EngineOptions(
                    folder=folder,
                    device=device,
                    devices=(index,),
                    kv_tokens=1024,
                    max_batch_size=4,
                    tune=False,
                )
            )
    except NybbleError as error:
        return [str(error)]
    finally:
        logger.removeHandler(warnings)
    return [record.getMessage() for record in warnings.buffer]
