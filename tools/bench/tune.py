"""`nybble bench tune`: the tuning of a server's first start, with no limit on its time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import click
import msgspec

from ... import NybbleError
from ...gpu.cuda import tuned
from ...gpu.cuda.stopwatch import Stopwatch
from ...gpu.cuda.tuned import Findings
from ...gpu.cuda.tuner import Tuner
from ...gpu.spans import Limits
from ...models.checkpoint.random_weights import RandomWeights
from ...models.checkpoint.source import resolve_model
from ...models.decoder import Decoder, LoadedModel
from ...server.engine.ipc.messages import EngineOptions
from ...server.engine.startup.checkpoint import config_of
from ...server.engine.startup.plan.planner import Planner
from ...server.engine.startup.start import HANG_SECONDS, backend_for
from ...server.engine.startup.trial_steps import TrialSteps
from ...server.engine.startup.tune import SIZES, sizes_up_to, tune_size
from ..options import device_flag, dtype_flag, kv_cache_flag, pdl_flag
from .flags import counts, json_flag
from .report import warning_for
from .tables import columns, figure, json_text
from .timing import is_gpu

LAYERS = 16  # enough to keep L2 cold
ROUNDS = 20


class TuneRow(msgspec.Struct):
    name: str
    tokens: int  # 0 for a choice that serves every size
    winner: str
    tried: int
    default_us: float
    winner_us: float

    def cells(self) -> dict[str, str]:
        return {
            "problem": self.name,
            "winner": self.winner,
            "tokens": str(self.tokens or "any"),
            "candidates": str(self.tried),
            "default µs": figure(self.default_us),
            "winner µs": figure(self.winner_us),
        }


@click.command()
@click.argument("model")
@device_flag
@dtype_flag
@kv_cache_flag
@pdl_flag
@click.option(
    "--tp", type=click.IntRange(1, 64), default=1, metavar="N", help="Tune the shards of N ranks, on one GPU."
)
@click.option(
    "--tokens",
    type=counts,
    metavar="N,N,...",
    help="Tokens in a step. Default: all of the server's sizes on a GPU, and 1,16 elsewhere.",
)
@json_flag
def tune(model: str, tokens: list[int] | None, as_json: bool, **flags: Any) -> None:
    """Find the fastest way to run each operation of MODEL on this card. The server then uses it.

    MODEL is a folder or a Hugging Face id. Only its config.json is read.
    """
    options = EngineOptions(folder=str(resolve_model(model, weights=False, tokenizer=False)), **flags)
    backend, config = backend_for(options), config_of(options)
    sizes = tokens or (sizes_up_to(max(SIZES)) if is_gpu(backend) else [1, 16])
    weights = RandomWeights(replace(config, layers=config.layers[:LAYERS], vision=None))
    planner = Planner(options, weights.config, weights.metadata(), [backend.describe()] * options.tp)
    slots = min(max(sizes), backend.profile.slots)
    found, rows = Findings(), list[TuneRow]()
    for rank, shard in enumerate(planner.shards):
        needs = planner.needs(rank, Limits(slots, 2, 1, max(sizes), slots))
        device = backend.open_device(needs)
        if not (tuner := backend.tuner(needs)):
            raise NybbleError(
                "there is nothing to tune on the CPU, or with NYBBLE_WGMMA=1: run this on a GPU"
            )
        with backend.deadline(HANG_SECONDS), device.scratch():
            decoder = Decoder(device, LoadedModel(device, weights, shard), planner.tensor_parallel(None))
            device.set_overlap(options.pdl)
            # A refusal stands: the fault may show only in another model, which would take these winners too.
            tuner.start(found := found | Findings(refused=tuned.read(tuner.name).refused))
            rows += _tune(
                tuner, TrialSteps(decoder, min(needs.kv_bits)), sizes, ROUNDS if is_gpu(backend) else 1
            )
        found |= tuner.found
        notes = [warning_for(backend), f"The winners are in {tuned.path_of(tuner.name)}"]
        notes += [f"Refused until that file is deleted: {each}" for each in sorted(found.refused)]
    table = [columns([row.cells() for row in rows], left=2), ""] if rows else ["Nothing could be tuned."]
    click.echo(json_text(rows) if as_json else "\n".join([*table, *filter(None, notes)]))


def _tune(tuner: Tuner, steps: TrialSteps, sizes: Sequence[int], rounds: int) -> Iterator[TuneRow]:
    """Each size is stored at once, so that an interruption loses little, and a fault is remembered."""
    steps.fill_pool()
    for size in sizes:
        done = len(tuner.outcomes)
        try:
            tune_size(tuner, steps, size, Stopwatch(tuner.device.driver, rounds=rounds))
        finally:
            tuned.add(tuner.name, tuner.found)
        for each in tuner.outcomes[done:]:
            times = 1e6 * each.default_seconds, 1e6 * each.winner_seconds
            yield TuneRow(each.problem, size, each.winner, each.tried, *times)
