"""`nybble bench`, and the flags of the two benchmarks that run a model in this process."""

from __future__ import annotations

import re

import click

from ...gpu.choice import open_driver
from ...models.config import read_config
from ...models.random_weights import RandomWeights
from ...models.source import resolve_model
from ...models.weights import open_weights
from ...server.engine.messages import DeviceName, DtypeName, EngineOptions, KvCacheName
from ..options import device_flag, dtype_flag, kv_cache_flag, kv_tokens_flag, random_weights_flag
from .decode import bench_decode
from .kernels import bench_kernels
from .serve import serve
from .timing import is_gpu

MOST_TOKENS = 16384  # in one step; the kernels' grids end not far beyond

_json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
_context_flag = click.option(
    "--context",
    type=click.IntRange(1, 1 << 20),
    metavar="N",
    help="Tokens that each request already has. Default: 1024 on a GPU, and 128 elsewhere.",
)


def _counts(text: str) -> list[int]:
    if re.fullmatch(r"\d+(,\d+)*", text):
        counts = sorted(set(map(int, text.split(","))))
        if counts[0] > 0 and counts[-1] <= MOST_TOKENS:
            return counts
    raise ValueError(f"{text!r} is not a list such as 1,16,64, of numbers from 1 to {MOST_TOKENS}")


@click.group(commands=[serve])
def bench() -> None:
    """Time the kernels, the step loop or a running server."""


@bench.command()
@click.argument("model")
@random_weights_flag
@device_flag
@dtype_flag
@click.option(
    "--tokens",
    type=_counts,
    metavar="N,N,...",
    help="Tokens in a step. Default: 1,8,16,64,256,2048 on a GPU, and 1,16 elsewhere.",
)
@_context_flag
@click.option("--only", default="", metavar="TEXT", help="Time only the rows with this in their name.")
@_json_flag
def kernels(
    model: str,
    random_weights: bool,
    device: DeviceName,
    dtype: DtypeName,
    tokens: list[int] | None,
    context: int | None,
    only: str,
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
    report = bench_kernels(
        driver, config, weights, dtype, tokens, context or (1024 if is_gpu(driver) else 128), only
    )
    click.echo(report.json() if as_json else report.table())


@bench.command()
@click.argument("model")
@random_weights_flag
@device_flag
@dtype_flag
@click.option(
    "--batch",
    type=_counts,
    metavar="N,N,...",
    help="Requests at once. Default: 1,16,64 on a GPU, and 1,16 elsewhere.",
)
@_context_flag
@click.option("--steps", type=click.IntRange(min=1), metavar="N", default=32, help="Steps to time.")
@kv_cache_flag
@kv_tokens_flag
@_json_flag
def decode(
    model: str,
    random_weights: bool,
    device: DeviceName,
    dtype: DtypeName,
    batch: list[int] | None,
    context: int | None,
    steps: int,
    kv_cache: KvCacheName,
    kv_tokens: int | None,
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
        kv_cache=kv_cache,
        kv_tokens=kv_tokens,
    )
    batch = batch or ([1, 16, 64] if is_gpu(driver) else [1, 16])
    report = bench_decode(driver, options, batch, context or (1024 if is_gpu(driver) else 128), steps)
    click.echo(report.json() if as_json else report.table())
