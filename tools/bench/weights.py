"""`nybble bench weights`: a cold load of a checkpoint, beside `dd` on the same files."""

from __future__ import annotations

import os
import statistics
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import click

from ... import NybbleError
from ...gpu.choice import open_backend
from ...models.checkpoint.reader import open_weights
from ...models.checkpoint.source import resolve_model
from ...models.checkpoint.tensor_files import map_tensors
from ...models.config import read_config
from ...models.decoder import LoadedModel
from ...models.sharding import whole
from ...server.engine.ipc.messages import DeviceName, DtypeName
from ..options import device_flag, dtype_flag
from .flags import json_flag
from .kernels import open_device
from .tables import columns, json_text

DD = "dd, cold"


@click.command()
@click.argument("model")
@device_flag
@dtype_flag
@click.option("--rounds", type=click.IntRange(1, 100), default=3, help="Figures are their medians.")
@json_flag
def weights(model: str, device: DeviceName, dtype: DtypeName, rounds: int, as_json: bool) -> None:
    """Time loading the weights of MODEL from disk onto the device, beside `dd`.

    Its files are dropped from the page cache before each cold run, so no server should be using them.
    """
    folder = resolve_model(model, tokenizer=False)
    if read_config(folder).vision:
        raise NybbleError(f"{model} has a vision encoder, which this would not load: give a text model")
    files = sorted({tensor.path for tensor in map_tensors(folder).values()})
    load = partial(_in_new_process, _load_seconds, folder, device, dtype)
    runs: dict[str, Callable[[], float]] = {
        DD: partial(_dd_seconds, files),
        "load with no read-ahead, cold": partial(load, files, False),
        "load, cold": partial(load, files, True),
        "load, cached": partial(load, [], True),
    }
    timed = [[run() for run in runs.values()] for _ in range(rounds)]
    size = sum(file.stat().st_size for file in files)
    rates = {name: size / statistics.median(each) for name, *each in zip(runs, *timed, strict=True)}
    rows = [
        {"": name, "GB/s": f"{x / 1e9:.2f}", "of dd": f"{x / rates[DD]:.0%}"} for name, x in rates.items()
    ]
    click.echo(json_text({"bytes": size, "bytes_per_second": rates}) if as_json else columns(rows))


def _uncache(files: list[Path]) -> None:
    """Just before each timing. A virtual machine soon returns free memory, and is slow to get it back."""
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())  # a dirty page cannot be dropped
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _dd_seconds(files: list[Path]) -> float:
    _uncache(files)
    began = time.perf_counter()
    for path in files:
        subprocess.run(["dd", f"if={path}", f"of={os.devnull}", "bs=16M", "status=none"], check=True)
    return time.perf_counter() - began


def _in_new_process(task: Callable[..., float], *arguments: object) -> float:
    """So that no mapping keeps pages in the cache, and the device is empty."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(task, *arguments).result()


def _load_seconds(
    folder: Path, name: DeviceName, dtype: DtypeName, cold: list[Path], read_ahead: bool
) -> float:
    config = read_config(folder)
    stored = open_weights(folder, config)
    device = open_device(open_backend(name, dtype=dtype), config, stored, dtype, rows=1)
    _uncache(cold)
    began = time.perf_counter()
    with stored.read_ahead() if read_ahead else nullcontext():
        device.read(LoadedModel(device, stored, whole(config)).final_norm.gain)  # which waits for the device
    return time.perf_counter() - began
