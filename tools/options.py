"""The flags of every command that starts an engine."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import click
import msgspec

from .. import NybbleError
from ..gpu.driver import SHARED_BYTES
from ..gpu.spans import MAX_DRAFTS
from ..server.adapters import named_adapters
from ..server.engine.ipc.messages import (
    EngineOptions,
)

_Command = TypeVar("_Command", bound=Callable[..., None])
_TYPES, _DEFAULTS = get_type_hints(EngineOptions), EngineOptions(folder="")


class _Positive(click.FloatRange):
    """click's own range lets NaN through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number", param, ctx)
        return number


POSITIVE = _Positive(0, 1e6, min_open=True)


def _cards(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    if not re.fullmatch(r"\s*\d{1,4}(\s*,\s*\d{1,4}){0,63}\s*", text, re.ASCII):
        raise click.BadParameter(f"{text!r} is not a list of GPU numbers, such as 0,1")
    return tuple(map(int, text.split(",")))


def json_object(ctx: click.Context, param: click.Parameter, text: str | None) -> dict[str, Any] | None:
    try:
        return None if text is None else msgspec.json.decode(text, type=dict[str, Any]) or None
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f'expected a JSON object, such as {{"key": 1}}: {error}') from None


def _adapters(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, str] | None:
    try:
        return named_adapters(pair for value in values for pair in _names_and_paths(value))
    except NybbleError as error:
        raise click.BadParameter(str(error)) from None


def _names_and_paths(text: str) -> Iterator[tuple[str, str]]:
    """A bare path is named as LMDeploy names it. That of a folder that exists may hold = and commas."""
    is_folder = os.path.isdir  # Path's raises if the text is too long for a path
    for item in [text] if is_folder(text) or is_folder(text.partition("=")[2]) else text.split(","):
        name, named, path = item.partition("=")
        if named and not is_folder(item):
            yield name.strip(), path
        elif item.strip() or not text:  # and not what a stray comma leaves
            yield "default", item


def _ranks(ctx: click.Context, param: click.Parameter, count: int | None) -> int:
    return count or len(ctx.params.get("devices") or [0])


def _flag(name: str, text: str, most: float = 0, **settings: Any) -> Callable[[_Command], _Command]:
    """The flag of a field of `EngineOptions`, with that field's type and default. `most` bounds a number."""
    field = name.partition("/")[0].removeprefix("--").replace("-", "_")
    kind, default = _TYPES[field], getattr(_DEFAULTS, field)
    usual: dict[str, Any] = {"default": default}
    if kind is bool:
        usual["is_flag"] = True
    elif get_origin(kind) is Literal:
        usual["type"] = click.Choice(get_args(kind))
    elif kind in (int, int | None):  # the device's tables are int32
        usual |= {"type": click.IntRange(1, int(most) or 2**31 - 1), "metavar": "N"}
    elif kind in (float, float | None):
        metavar = "SECONDS" if field.endswith("_timeout") else "X"
        usual |= {"type": _Positive(0, most or 1e6, min_open=True), "metavar": metavar}
    return click.option(name, help=text, **usual | settings)


device_flag = _flag("--device", "auto takes cuda where there is an NVIDIA card, and otherwise cpu.")
dtype_flag = _flag(
    "--dtype",
    "Precision of activations. auto follows the checkpoint. float32 is the CPU's slow reference path.",
)
speculate_flag = _flag(
    "--speculate",
    "Guess tokens from the request's text (ngram), with --draft-model (draft), or with the checkpoint's "
    "own draft layer (mtp). It changes only rounding.",
)
draft_model_flag = _flag(
    "--draft-model", "A small model with the same vocabulary: a folder or a hub id.", metavar="MODEL"
)
draft_tokens_flag = _flag(
    "--draft-tokens", "Most tokens to guess in a step. Fewer are, as acceptance falls.", MAX_DRAFTS
)
threads_flag = _flag(
    "--threads", "For --device cpu, over all ranks. By default, the cores that the process may use.", 1024
)
kv_cache_flag = _flag(
    "--kv-cache", "int8 and int4 hold about 1.9 and 3.6 times as many tokens. auto is the activations' type."
)
kv_tokens_flag = _flag(
    "--kv-tokens",
    "Tokens in the KV pool. By default, what the batch can use, up to a GPU's memory or else 1 GiB.",
)
pdl_flag = _flag(
    "--pdl/--no-pdl",
    "Start a kernel while the one before it ends (programmatic dependent launch, sm_90 and later).",
)
tune_flag = _flag(
    "--tune/--no-tune",
    "Time the kernels at a model's first start on a GPU, for up to 3 s, and use the fastest.",
)
model_format_flag = _flag(
    "--model-format", "Such as awq. It is checked against the files, and never needed.", metavar="NAME"
)
random_weights_flag = _flag(
    "--random-weights", "For benchmarks: make up the weights, and read or fetch none."
)
_ENGINE_FLAGS = (
    _flag("--task", "embed serves /v1/embeddings. auto takes it if sentence-transformers' files are there."),
    _flag("--pooling", "For embeddings. auto follows those files, or else takes the last token."),
    device_flag,
    click.option(
        "--arch",
        type=click.Choice([f"sm_{arch}" for arch in SHARED_BYTES], case_sensitive=False),
        callback=lambda _context, _flag, name: int(name[3:]) if name else None,
        help="Run this architecture's kernels, on the emulator or on a newer card.",
    ),
    dtype_flag,
    threads_flag,
    kv_cache_flag,
    _flag(
        "--session-len",
        "Most tokens in a prompt and its answer. By default, the model's context, if it fits.",
    ),
    _flag("--max-batch-size", "Most requests that run at once."),
    kv_tokens_flag,
    _flag("--prefix-cache/--no-prefix-cache", "Reuse the KV cache of a prefix that was computed before."),
    _flag(
        "--snapshots",
        "Recurrent states that a hybrid model's prefix cache keeps. 0 turns that cache off.",
        type=click.IntRange(0, 1 << 16),
    ),
    _flag(
        "--max-image-tokens",
        "For Qwen3.5: a larger image is scaled down to this. By default 2048, and 0 serves only text.",
        type=click.IntRange(0, 1 << 14),
    ),
    speculate_flag,
    draft_model_flag,
    draft_tokens_flag,
    _flag(
        "--adapters",
        "LoRA adapters, each a folder or a hub id. A request chooses one by giving its NAME as `model`.",
        multiple=True,
        default=(),
        callback=_adapters,
        metavar="NAME=PATH,...",
    ),
    _flag(
        "--adapter-slots",
        "Most adapters on the device at once; the rest wait on the host. By default, as memory allows.",
    ),
    _flag(
        "--batch-invariant",
        "Give a request the same bits whatever else is running, cached or preempted. On a GPU it is slower.",
    ),
    pdl_flag,
    tune_flag,
    _flag(
        "--tp",
        "Split the model over N GPUs. By default, as many as --devices names, or one.",
        64,
        default=None,
        callback=_ranks,
    ),
    _flag(
        "--devices",
        "The GPU of each rank. By default, the first N.",
        callback=_cards,
        is_eager=True,  # for --tp to count
        metavar="0,1",
    ),
    _flag("--gpu-memory-gib", "Most memory for each rank, overhead included. By default, what is free."),
    _flag("--gpu-memory-share", "The same, as a share of the card's whole memory.", 1),
    _flag(
        "--kv-share",
        "KV and recurrent states take at most this share of what weights and workspace leave.",
        1,
    ),
    _flag(
        "--all-reduce-dtype", "bfloat16 halves what a long prompt sends between ranks, which helps over PCIe."
    ),
    _flag(
        "--step-timeout",
        "The engine has hung if a step takes longer. By default, 60 on GPUs and 600 elsewhere.",
    ),
    _flag("--executor", "ray places the ranks on a Ray cluster's GPUs, across its nodes if need be."),
    _flag(
        "--ray-address",
        "The cluster's head, or auto. By default, a Ray is started on this machine.",
        metavar="HOST:PORT",
    ),
    _flag("--ray-timeout", "How long to wait for the cluster to answer, and then for it to have room."),
    _flag("--hf-overrides", "Settings that replace config.json's.", callback=json_object, metavar="JSON"),
    model_format_flag,
    random_weights_flag,
)


def engine_flags(command: _Command) -> _Command:
    """The command gets each as a keyword that names a field of `EngineOptions`."""
    for flag in reversed(_ENGINE_FLAGS):
        command = flag(command)
    return command
