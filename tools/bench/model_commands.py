"""The flags of the two benchmarks that run a model in this process."""

from __future__ import annotations

from pathlib import Path

import click

from ...gpu.choice import open_driver
from ...models.checkpoint.random_weights import RandomWeights
from ...models.checkpoint.reader import open_weights
from ...models.checkpoint.source import resolve_model
from ...models.config import read_config
from ...server.engine.ipc.messages import DeviceName, DtypeName, EngineOptions, KvCacheName
from ...server.engine.startup.plan.device_info import is_gpu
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
from .tables import json_text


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
    model: str,
    random_weights: bool,
    device: DeviceName,
    dtype: DtypeName,
    pdl: bool,
    tokens: list[int] | None,
    context: int | None,
    only: str,
    peers: bool,
    peer_python: str | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Time each operation of a step on its own, at the shapes of MODEL.

    MODEL is a folder or a Hugging Face id. With --random-weights it may be just a config.json.
    """
    folder = resolve_model(model, weights=not random_weights, tokenizer=False)
    config = read_config(folder)
    weights = RandomWeights(config) if random_weights else open_weights(folder, config)
    driver = open_driver(device)
    tokens = tokens or ([1, 8, 16, 64, 256, 2048] if is_gpu(driver) else [1, 16])
    context = context or (1024 if is_gpu(driver) else 128)
    others = Peers(driver, wanted=peers, python=peer_python)
    report = bench_kernels(driver, config, weights, dtype, tokens, context, only, others, pdl=pdl)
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
    random_weights: bool,
    device: DeviceName,
    dtype: DtypeName,
    threads: int | None,
    pdl: bool,
    batch: list[int] | None,
    context: int | None,
    steps: int,
    breakdown: bool,
    batch_invariant: bool,
    kv_cache: KvCacheName,
    kv_tokens: int | None,
    peers: bool,
    peer_python: str | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Time prefill and steady decoding of MODEL in the engine's step loop.

    MODEL is a folder or a Hugging Face id. With --random-weights it may be just a config.json.
    """
    folder = resolve_model(model, weights=not random_weights, tokenizer=False)
    driver = open_driver(device)
    options = EngineOptions(
        folder=str(folder),
        random_weights=random_weights,
        device=device if driver else "cpu",
        dtype=dtype,
        threads=threads,
        pdl=pdl,
        batch_invariant=batch_invariant,
        kv_cache=kv_cache,
        kv_tokens=kv_tokens,
    )
    batch = batch or ([1, 16, 64] if is_gpu(driver) else [1, 16])
    context = context or (1024 if is_gpu(driver) else 128)
    others = Peers(driver, wanted=peers, python=peer_python)
    report = bench_decode(driver, options, batch, context, steps, others, breakdown=breakdown)
    click.echo(json_text(report) if as_json else report.table() + breakdown_table(report))
    if plot:
        draw(plot, [report.title, report.warning], decode_panels(report))
