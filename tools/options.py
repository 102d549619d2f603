"""The flags of every command that starts an engine."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any, TypedDict, TypeVar, get_args

import click

from ..gpu.driver import SHARED_BYTES
from ..server.engine.ipc.messages import (
    DeviceName,
    DtypeName,
    ExecutorName,
    KvCacheName,
    SpeculateName,
    SumDtypeName,
)

_Command = TypeVar("_Command", bound=Callable[..., None])
_COUNT = click.IntRange(1, 2**31 - 1)  # the device's tables are int32

device_flag = click.option(
    "--device",
    type=click.Choice(get_args(DeviceName)),
    default="auto",
    help="auto takes cuda where there is an NVIDIA card, and otherwise cpu.",
)
arch_flag = click.option(
    "--arch",
    type=click.Choice([f"sm_{arch}" for arch in SHARED_BYTES], case_sensitive=False),
    callback=lambda _context, _flag, name: int(name[3:]) if name else None,
    help="Run this architecture's kernels, on the emulator or on a newer card.",
)
dtype_flag = click.option(
    "--dtype",
    type=click.Choice(get_args(DtypeName)),
    default="auto",
    help="Precision of activations. auto follows the checkpoint. float32 is the CPU's slow reference path.",
)
threads_flag = click.option(
    "--threads",
    type=click.IntRange(1, 1024),
    metavar="N",
    help="For --device cpu, over all ranks. By default, the cores that the process may use.",
)
kv_cache_flag = click.option(
    "--kv-cache",
    type=click.Choice(get_args(KvCacheName)),
    default="auto",
    help="int8 and int4 hold about 1.9 and 3.6 times as many tokens. auto is the activations' type.",
)
session_len_flag = click.option(
    "--session-len",
    type=_COUNT,
    metavar="N",
    help="Most tokens in a prompt and its answer. By default, the model's context, if it fits.",
)
max_batch_size_flag = click.option(
    "--max-batch-size", type=_COUNT, metavar="N", help="Most requests that run at once."
)
kv_tokens_flag = click.option(
    "--kv-tokens",
    type=_COUNT,
    metavar="N",
    help="Tokens in the KV pool. By default, what the batch can use, up to a GPU's memory or else 1 GiB.",
)
speculate_flag = click.option(
    "--speculate",
    type=click.Choice(get_args(SpeculateName)),
    default="off",
    help="ngram guesses tokens from a request's own text. It speeds up editing, and changes no answer.",
)
batch_invariant_flag = click.option(
    "--batch-invariant",
    is_flag=True,
    help="Give a request the same bits whatever else is running, cached or preempted. On a GPU it is slower.",
)
pdl_flag = click.option(
    "--pdl/--no-pdl",
    default=True,
    help="Start a kernel while the one before it ends (programmatic dependent launch, sm_90 and later).",
)
model_format_flag = click.option(
    "--model-format", metavar="NAME", help="Such as awq. It is checked against the files, and never needed."
)
random_weights_flag = click.option(
    "--random-weights", is_flag=True, help="For benchmarks: make up the weights, and read or fetch none."
)


class _Positive(click.FloatRange):
    """click's own range lets NaN through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number", param, ctx)
        return number


def _cards(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    if not re.fullmatch(r"\s*\d{1,4}(\s*,\s*\d{1,4}){0,63}\s*", text, re.ASCII):
        raise click.BadParameter(f"{text!r} is not a list of GPU numbers, such as 0,1")
    return tuple(map(int, text.split(",")))


def _ranks(ctx: click.Context, param: click.Parameter, count: int | None) -> int:
    return count or len(ctx.params.get("devices") or [0])


_RANK_FLAGS = (
    click.option(
        "--tp",
        type=click.IntRange(1, 64),
        callback=_ranks,
        metavar="N",
        help="Split the model over N GPUs. By default, as many as --devices names, or one.",
    ),
    click.option(
        "--devices",
        callback=_cards,
        is_eager=True,  # for --tp to count
        metavar="0,1",
        help="The GPU of each rank. By default, the first N.",
    ),
    click.option(
        "--gpu-memory-gib",
        type=_Positive(0, 1e6, min_open=True),
        metavar="X",
        help="Most memory for each rank, overhead included. By default, what is free.",
    ),
    click.option(
        "--kv-share",
        type=_Positive(0, 1, min_open=True),
        metavar="X",
        help="The KV pool takes at most this share of what the weights and the workspace leave.",
    ),
    click.option(
        "--all-reduce-dtype",
        type=click.Choice(get_args(SumDtypeName)),
        default="float32",
        help="bfloat16 halves what a long prompt sends between ranks, which helps over PCIe.",
    ),
    click.option(
        "--step-timeout",
        type=_Positive(0, 1e6, min_open=True),
        metavar="SECONDS",
        help="The engine has hung if a step takes longer. By default, 60 on GPUs and 600 elsewhere.",
    ),
    click.option(
        "--executor",
        type=click.Choice(get_args(ExecutorName)),
        default="local",
        help="ray places the ranks on a Ray cluster's GPUs, across its nodes if need be.",
    ),
    click.option(
        "--ray-address",
        metavar="HOST:PORT",
        help="The cluster's head, or auto. By default, a Ray is started on this machine.",
    ),
    click.option(
        "--ray-timeout",
        type=_Positive(0, 1e6, min_open=True),
        default=60.0,
        metavar="SECONDS",
        help="How long to wait for the cluster to answer, and then for it to have room.",
    ),
)


class EngineFlags(TypedDict):
    """What `engine_flags` passes to a command. Each is a field of `EngineOptions`."""

    device: DeviceName
    arch: int | None
    dtype: DtypeName
    threads: int | None
    kv_cache: KvCacheName
    session_len: int | None
    max_batch_size: int | None
    kv_tokens: int | None
    speculate: SpeculateName
    batch_invariant: bool
    pdl: bool
    model_format: str | None
    random_weights: bool
    tp: int
    devices: tuple[int, ...] | None
    gpu_memory_gib: float | None
    kv_share: float | None
    all_reduce_dtype: SumDtypeName
    step_timeout: float | None
    executor: ExecutorName
    ray_address: str | None
    ray_timeout: float


def engine_flags(command: _Command) -> _Command:
    flags = (
        device_flag,
        arch_flag,
        dtype_flag,
        threads_flag,
        kv_cache_flag,
        session_len_flag,
        max_batch_size_flag,
        kv_tokens_flag,
        speculate_flag,
        batch_invariant_flag,
        pdl_flag,
        *_RANK_FLAGS,
        model_format_flag,
        random_weights_flag,
    )
    for flag in reversed(flags):
        command = flag(command)
    return command
