"""The flags of `nybble quantize` and `nybble calibrate`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

import click

from ...gpu.backend import GPU, HOST
from ...quant.weights.layerwise import Method
from ...quant.weights.work_dir import PARTIAL
from ...server.engine.ipc.messages import KvCacheName
from ..options import POSITIVE, device_flag
from ..plan import CARD_FLAGS, USUAL_SESSION
from . import job
from .budget import MixedBudget
from .built_in import BUILT_IN_WINDOWS
from .corpus import NAMED
from .windows import MIN_LENGTH

_COUNT = click.IntRange(1, 1 << 20)
_SHARED = (
    click.argument("model"),
    click.option(
        "--work-dir",
        required=True,
        type=click.Path(path_type=Path),
        metavar="DIR",
        help="A new or empty folder, for the output.",
    ),
    click.option(
        "--calib-dataset",
        metavar="NAME_OR_FILE",
        help=f"A .txt, .json, .jsonl or .parquet file; what `calibrate` saved; or {', '.join(NAMED)}. "
        "By default, built-in prose, code and chat.",
    ),
    click.option(
        "--calib-samples",
        type=_COUNT,
        metavar="N",
        help=f"Windows to calibrate on. By default, {GPU.calibration_windows} on a GPU, "
        f"or else {BUILT_IN_WINDOWS} of the built-in text or {HOST.calibration_windows} of another.",
    ),
    click.option(
        "--calib-seqlen",
        type=click.IntRange(MIN_LENGTH, 1 << 20),
        metavar="N",
        help=f"Tokens in a window. By default, {job.LENGTH}.",
    ),
    click.option(
        "--eval-samples",
        type=_COUNT,
        metavar="N",
        help=f"Other windows, for the report. By default, {job.HELD_OUT}.",
    ),
    click.option(
        "--batch-size",
        type=_COUNT,
        metavar="N",
        help="Windows that run at once. It changes only speed and memory.",
    ),
    device_flag,
)


_SERVED = "With --gpu-memory-gib: as it will be served."
_TOKENS = click.IntRange(1, 2**31 - 1)
_MIXED = (
    click.option(
        "--size-gb",
        type=POSITIVE,
        metavar="X",
        help="For mixed: the most that the safetensors files may take. By default, what awq's would.",
    ),
    click.option(
        "--gpu-memory-gib",
        type=POSITIVE,
        metavar="X",
        help="For mixed, in place of --size-gb: fit a card of this size, as `nybble plan` counts.",
    ),
    click.option("--session-len", type=_TOKENS, metavar="N", help=f"{_SERVED} By default, {USUAL_SESSION}."),
    click.option("--kv-tokens", type=_TOKENS, metavar="N", help=_SERVED),
    click.option("--kv-cache", type=click.Choice(get_args(KvCacheName)), help=_SERVED),
    click.option("--max-batch-size", type=_TOKENS, metavar="N", help=_SERVED),
    click.option("--tp", type=click.IntRange(1, 64), metavar="N", help=_SERVED),
    click.option(
        "--keep-embedding",
        is_flag=True,
        help="For mixed: leave the embedding in floats, as other servers need.",
    ),
    click.option(
        "--sensitivities",
        type=click.Path(exists=True, path_type=Path),
        metavar="DIR",
        help="For mixed: an earlier output for this model, or its report, so that it is not measured again.",
    ),
)


def _flags(flags: Sequence[Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return decorate


@click.command()
@_flags(_SHARED)
@click.option(
    "--method",
    type=click.Choice(get_args(Method), case_sensitive=False),
    default="awq",
    help="awq and rtn (round to nearest) give 4-bit weights, and smooth (SmoothQuant) gives W8A8. "
    "mixed gives each matrix 4 or 8 bits, to be the most accurate within a budget.",
)
@click.option(
    "--group-size",
    type=int,
    metavar="N",
    help="128, 64 or 32. By default, the largest that divides the model's widths.",
)
@click.option(
    "--eval-text",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Make the report on this file. By default, on calibration text that was held out.",
)
@_flags(_MIXED)
def quantize(
    model: str, work_dir: Path, method: Method, group_size: int | None, eval_text: Path | None, **flags: Any
) -> None:
    """Quantize a model, and report what that cost in accuracy."""
    card = {name: value for name in CARD_FLAGS if (value := flags.pop(name)) is not None}
    budget = MixedBudget(
        card=card, **{name: flags.pop(name) for name in ("size_gb", "keep_embedding", "sensitivities")}
    )
    with _resumable(work_dir):
        options = job.Options(**flags)
        report = job.quantize(
            model, work_dir, options, method=method, group_size=group_size, eval_text=eval_text, budget=budget
        )
    done = click.format_filename(f"{model} is quantized, in {work_dir}\n")
    click.echo("\n".join([done, *report.lines()]))


@click.command()
@_flags(_SHARED)
def calibrate(model: str, work_dir: Path, **flags: Any) -> None:
    """Save calibration text and each channel's statistics, for `quantize` to reuse."""
    with _resumable(work_dir):
        path = click.format_filename(job.calibrate(model, work_dir, job.Options(**flags)))
    click.echo(
        f"Saved {path}. Give it to `nybble quantize` as --calib-dataset, or quantize into the same folder."
    )


@contextmanager
def _resumable(work_dir: Path) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if (work_dir / PARTIAL).exists():
            click.echo("\nnybble: interrupted. The same command will resume.", err=True)
        raise SystemExit(130) from None
