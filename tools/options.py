"""The flags of every command that starts an engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypedDict, TypeVar, get_args

import click

from ..server.engine.messages import DeviceName, DtypeName

_Command = TypeVar("_Command", bound=Callable[..., None])


class EngineFlags(TypedDict):
    """What `engine_flags` passes to a command. Each is a field of `EngineOptions`."""

    device: DeviceName
    dtype: DtypeName
    session_len: int | None
    max_batch_size: int | None
    kv_tokens: int | None


def engine_flags(command: _Command) -> _Command:
    count = click.IntRange(1, 2**31 - 1)  # the device's tables are int32
    options = [
        click.option(
            "--device",
            type=click.Choice(get_args(DeviceName)),
            default="auto",
            help="auto takes cuda where there is an NVIDIA card, and otherwise cpu.",
        ),
        click.option(
            "--dtype",
            type=click.Choice(get_args(DtypeName)),
            default="auto",
            help="Precision of activations and the KV cache. auto follows the checkpoint.",
        ),
        click.option(
            "--session-len",
            type=count,
            metavar="N",
            help="Most tokens in a prompt and its answer. By default, the model's context, if it fits.",
        ),
        click.option("--max-batch-size", type=count, metavar="N", help="Most requests that run at once."),
        click.option(
            "--kv-tokens",
            type=count,
            metavar="N",
            help="Tokens in the KV pool. By default, a GPU's free memory, and at most 1 GiB elsewhere.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command
