"""`nybble compile`: a model's cubins, or the CPU's kernels, ahead of time, with no GPU and no weights."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import click

from .. import NybbleError
from ..gpu.cache import BAKED_VARIABLE, require_writable
from ..gpu.cpu.native.build import bake
from ..gpu.cuda.backend import CardInfo, GpuInfo
from ..gpu.cuda.compiler import Compiler, Source
from ..gpu.driver import OVERLAP_ARCH, SHARED_BYTES, Card
from ..gpu.spans import Limits
from ..server.adapters import resolve_served
from ..server.engine.ipc.messages import EngineOptions
from ..server.engine.startup.checkpoint import config_of, metadata_of
from ..server.engine.startup.plan.planner import Planner
from .options import engine_flags


@click.command("compile")
@click.argument("model", required=False)
@click.option(
    "--arch",
    "archs",
    type=click.Choice([f"sm_{arch}" for arch in SHARED_BYTES], case_sensitive=False),
    callback=lambda _context, _flag, names: [int(name[3:]) for name in dict.fromkeys(names)],
    multiple=True,
    help="The card that will serve: sm_80 is an A100, sm_89 an L4 or RTX 40, sm_90 an H100. May be repeated.",
)
@click.option(
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="FOLDER",
    help=f"Also write them here. A server reads, and never writes, the folder that {BAKED_VARIABLE} names.",
)
@engine_flags
def compile_kernels(model: str | None, archs: list[int], output: Path | None, **flags: Any) -> None:
    """Build the kernels that `serve` would build at start-up with the same flags.

    It needs a CUDA extra, but no GPU, and of a hub model it fetches only the config.
    With --device cpu it needs only a C++ compiler: those kernels serve any model.
    """
    if flags["device"] == "cpu":
        if archs:
            raise click.UsageError("--arch chooses CUDA kernels, and the CPU runs none: leave --device out.")
        folder = _writable(output) if output else require_writable("kernels")
        click.echo(f"cpu: {', '.join(isa.name for isa in bake(folder))} kernels in {folder}")
        return
    if model is None or not archs:
        raise click.UsageError("Give MODEL and --arch, or --device cpu.")
    options = resolve_served(EngineOptions(folder=model, **flags), weights=False, tokenizer=False)
    jobs = [(Compiler(arch), _sources(options, arch)) for arch in archs]  # refusals come before any build
    folder = _writable(output) if output else require_writable("kernels")
    for compiler, sources in jobs:
        compiler.bake(sources, folder)
        click.echo(f"sm_{compiler.arch}: {len(sources)} kernels in {folder}")


# The engine's own --arch names one architecture to stand in for, and ours takes its place.
compile_kernels.params = [parameter for parameter in compile_kernels.params if parameter.name != "arch"]


def _sources(options: EngineOptions, arch: int) -> list[Source]:
    """Of every rank. Kernels take their sizes as arguments, so neither limits nor the card's size matter."""
    card = Card(f"sm_{arch}", arch, 1, SHARED_BYTES[arch], "", overlaps=arch >= OVERLAP_ARCH)
    config = config_of(options)
    info = (CardInfo if options.device == "emulator" else GpuInfo)(card.name, 0, card)
    planner = Planner(options, config, metadata_of(options, config), [info] * options.tp)
    askers = [planner.needs, *([planner.draft_needs] if planner.draft else [])]
    needs = (ask(rank, Limits(1, 2, 1, 1, 1)) for rank in range(options.tp) for ask in askers)
    each = (info.sources(own) + (info.tuning_sources(own) if options.tune else []) for own in needs)
    return list(dict.fromkeys(source for sources in each for source in sources))


def _writable(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise NybbleError(f"cannot write to {folder}: {error.strerror}. Choose another --output.") from None
    return folder
