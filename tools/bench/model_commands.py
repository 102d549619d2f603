"""The flags of the two benchmarks that run a model in this process."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from ...models.checkpoint.source import resolve_model
from ...server.engine.ipc.messages import EngineOptions
from ...server.engine.startup.start import backend_for
from ..options import (
    device_flag,
    dtype_flag,
    kv_cache_flag,
    kv_tokens_flag,
    pdl_flag,
    random_weights_flag,
    threads_flag,
)
from .decode import bench_decode
from .decode_rows import breakdown_table, decode_panels
from .flags import context_flag, counts, invariant_flag, json_flag, peer_python_flag, peers_flag, plot_flag
from .kernel_rows import kernel_panels
from .kernels import bench_kernels
from .peer_process import Peers
from .plot import draw
from .report import BenchSetup
from .tables import json_text
from .timing import is_gpu


@click.command()
@click.argument("model")
@random_weights_flag
@device_flag
@dtype_flag
@pdl_flag
@click.option(
    "--tokens",
    type=counts,
    metavar="N,N,...",
    help="Tokens in a step. Default: 1,8,16,64,256,2048 on a GPU, and 1,16 elsewhere.",
)
@context_flag
@click.option("--only", default="", metavar="TEXT", help="Time only the rows with this in their name.")
@peers_flag
@peer_python_flag
@plot_flag
@json_flag
def kernels(
    model: str, tokens: list[int] | None, only: str, plot: Path | None, as_json: bool, **flags: Any
) -> None:
    """Time each operation of a step on its own, at the shapes of MODEL.

    MODEL is a folder or a Hugging Face id. With --random-weights it may be just a config.json.
    """
    setup = _setup(model, **flags)
    default = [1, 8, 16, 64, 256, 2048] if is_gpu(setup.backend) else [1, 16]
    report = bench_kernels(setup, tokens or default, only)
    click.echo(json_text(report) if as_json else report.table())
    if plot:
        draw(plot, [report.title, report.warning], kernel_panels(report))


@click.command()
@click.argument("model")
@random_weights_flag
@device_flag
@dtype_flag
@threads_flag
@pdl_flag
@click.option(
    "--batch",
    type=counts,
    metavar="N,N,...",
    help="Requests at once. Default: 1,16,64 on a GPU, and 1,16 elsewhere.",
)
@context_flag
@click.option("--steps", type=click.IntRange(min=1), metavar="N", default=32, help="Steps to time.")
@click.option("--breakdown", is_flag=True, help="Also divide a step's time among its kernels.")
@invariant_flag
@kv_cache_flag
@kv_tokens_flag
@peers_flag
@peer_python_flag
@plot_flag
@json_flag
def decode(
    model: str,
    batch: list[int] | None,
    steps: int,
    breakdown: bool,
    plot: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Time prefill and steady decoding of MODEL in the engine's step loop.

    MODEL is a folder or a Hugging Face id. With --random-weights it may be just a config.json.
    """
    setup = _setup(model, **flags)
    default = [1, 16, 64] if is_gpu(setup.backend) else [1, 16]
    report = bench_decode(setup, batch or default, steps, breakdown)
    click.echo(json_text(report) if as_json else report.table() + breakdown_table(report))
    if plot:
        draw(plot, [report.title, report.warning], decode_panels(report))


def _setup(model: str, context: int | None, peers: bool, peer_python: str | None, **flags: Any) -> BenchSetup:
    folder = resolve_model(model, weights=not flags["random_weights"], tokenizer=False)
    backend = backend_for(options := EngineOptions(folder=str(folder), **flags))
    context = context or (1024 if is_gpu(backend) else 128)
    return BenchSetup(backend, options, context, Peers(backend, wanted=peers, python=peer_python))
