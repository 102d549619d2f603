"""The flags of every command that starts an engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypedDict, TypeVar, get_args

import click

from ..server.engine.messages import DeviceName, DtypeName, KvCacheName

_Command = TypeVar("_Command", bound=Callable[..., None])
_COUNT = click.IntRange(1, 2**31 - 1)  # the device's tables are int32

device_flag = click.option(
    "--device",
    type=click.Choice(get_args(DeviceName)),
    default="auto",
    help="auto takes cuda where there is an NVIDIA card, and otherwise cpu.",
)
dtype_flag = click.option(
    "--dtype",
    type=click.Choice(get_args(DtypeName)),
    default="auto",
    help="Precision of activations. auto follows the checkpoint.",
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
    help="Tokens in the KV pool. By default, a GPU's free memory, and at most 1 GiB elsewhere.",
)
random_weights_flag = click.option(
    "--random-weights", is_flag=True, help="For benchmarks: make up the weights, and read or fetch none."
)


class EngineFlags(TypedDict):
    """What `engine_flags` passes to a command. Each is a field of `EngineOptions`."""

    device: DeviceName
    dtype: DtypeName
    kv_cache: KvCacheName
    session_len: int | None
    max_batch_size: int | None
    kv_tokens: int | None
    random_weights: bool


def engine_flags(command: _Command) -> _Command:
    flags = (
        device_flag,
        dtype_flag,
        kv_cache_flag,
        session_len_flag,
        max_batch_size_flag,
        kv_tokens_flag,
        random_weights_flag,
    )
    for flag in reversed(flags):
        command = flag(command)
    return command
