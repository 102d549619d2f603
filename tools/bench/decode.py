"""`nybble bench decode`: the engine's own step loop, with no HTTP and no tokenizer in front of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import click
import numpy as np
from msgspec.structs import replace

from ... import NybbleError
from ...gpu.backend import Backend
from ...gpu.cuda.backend import KernelBackend
from ...gpu.sampling import Sampling
from ...gpu.spans import PAGE_TOKENS, Limits, pages_for
from ...models.config import read_config
from ...server.engine.ipc.messages import Generate
from ...server.engine.loop import StepLoop
from ...server.engine.runner import Runner
from ...server.engine.startup.plan.states import SNAPSHOTS_PER_SLOT
from ...server.engine.startup.start import start_runner
from ...server.engine.windows import chat_pages
from ..options import kv_cache_flag, kv_tokens_flag, threads_flag
from .ceilings import Ceilings, measure_ceilings
from .decode_rows import DecodeRow, breakdown_table, decode_panels
from .flags import counts
from .plot import draw
from .report import BenchReport, BenchSetup, model_flags
from .step_parts import min_work, record_step
from .tables import json_text
from .timing import host_seconds, is_gpu, seconds_each

WARM_UP_STEPS, TURNS = 3, 5
# The first requests decode while the last are admitted. Each of those computes at most a page, and they have
# half of a step or more between them, so that takes at most a step for each token of a page.
SPARE_TOKENS = PAGE_TOKENS + WARM_UP_STEPS + 6


@click.command()
@model_flags
@threads_flag
@click.option(
    "--batch",
    type=counts,
    metavar="N,N,...",
    help="Requests at once. Default: 1,16,64 on a GPU, and 1,16 elsewhere.",
)
@click.option("--steps", type=click.IntRange(min=1), metavar="N", default=32, help="Steps to time.")
@click.option(
    "--turn",
    type=click.IntRange(min=0),
    metavar="N",
    default=0,
    help="Also time N new tokens of each request on its cached context, as an agent's next turn is.",
)
@click.option("--breakdown", is_flag=True, help="Also divide a step's time among its kernels.")
@click.option(
    "--batch-invariant",
    is_flag=True,
    help="Time that mode too, and show its speed as a share of the default's.",
)
@kv_cache_flag
@kv_tokens_flag
def decode(
    batch: list[int] | None,
    steps: int,
    turn: int,
    breakdown: bool,
    plot: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Time prefill and steady decoding of MODEL in the engine's step loop.

    MODEL is a folder or a Hugging Face id. With --random-weights it may be just a config.json.
    """
    setup = BenchSetup.of(**flags)
    batches = batch or ([1, 16, 64] if is_gpu(setup.backend) else [1, 16])
    report = _run(setup, batches, steps, turn, breakdown)
    click.echo(json_text(report) if as_json else report.table() + breakdown_table(report))
    if plot:
        draw(plot, [report.title, report.warning], decode_panels(report))


def _run(
    setup: BenchSetup, batches: Sequence[int], steps: int, turn: int, breakdown: bool
) -> BenchReport[DecodeRow]:
    """If the options ask for batch invariance, each row has that mode beside the default."""
    backend, options, context = setup.backend, setup.options, setup.context
    config, most, spare = read_config(Path(options.folder)), max(batches), SPARE_TOKENS
    step_tokens = max(backend.profile.step_tokens, 2 * most)
    if config.is_recurrent:  # its prefix cache costs whole states, so only turns use it
        spare += -(-(most - 1) * context // (step_tokens // 2))
        options = replace(options, snapshots=SNAPSHOTS_PER_SLOT * most if turn else 0)
    if (session_len := context + max(steps, turn) + spare) > (allowed := config.context):
        raise NybbleError(
            f"a context of {context}, {max(steps, turn)} more and {spare} spare make {session_len}, "
            f"and this model takes {allowed}: lower --context or --{'turn' if turn > steps else 'steps'}"
        )
    # These two come before the KV pool takes the memory.
    ceilings = measure_ceilings(backend)
    case = {"peer": "transformers", "folder": options.folder, "context": context, "steps": steps}
    peer_seconds = setup.peers.seconds("decoding.py", [case | {"batch": batch} for batch in batches])

    options = replace(options, session_len=session_len, max_batch_size=most, step_tokens=step_tokens)

    def run(batch_invariant: bool) -> BenchReport[DecodeRow]:
        runner, _ = start_runner(replace(options, batch_invariant=batch_invariant), backend)
        require_room(runner.limits, most)
        best = ceilings.of(runner.decoder.device, runner.decoder.config)
        _prefill(StepLoop(runner), _requests(runner, 1, context))  # a warm-up
        rows = [_measure(setup, runner, batch, steps, best, breakdown) for batch in batches]
        for row, seconds in zip(rows, peer_seconds, strict=True):
            row.turn_ms = 1e3 * _turn_seconds(runner, row.batch, context, turn) if turn else None
            row.peers = {"transformers": row.batch / seconds} if seconds and not batch_invariant else {}
        backend.release()  # the next runner needs the card's memory
        return setup.report(runner.decoder.device, best, rows)

    report = run(batch_invariant=False)
    if options.batch_invariant:
        for row, invariant in zip(report.rows, run(batch_invariant=True).rows, strict=True):
            row.invariant = invariant
    return report


def require_room(limits: Limits, batch: int) -> None:
    """The whole batch must run at once, and resume from the prefix cache."""
    session = pages_for(limits.session_len)
    pools = {"KV": (session, limits.pages)}
    if limits.window:
        pools["sliding windows"] = (min(chat_pages(limits.window), session), limits.window_pages)
    for name, (each, pages) in reversed(pools.items()):
        if batch * each > pages:
            raise NybbleError(
                f"a batch of {batch} needs {batch * each * PAGE_TOKENS} tokens of {name}, and the pool holds "
                f"{pages * PAGE_TOKENS}: lower --batch or --context, or raise --kv-tokens"
            )


def _measure(
    setup: BenchSetup, runner: Runner, batch: int, steps: int, best: Ceilings, breakdown: bool
) -> DecodeRow:
    backend, context = setup.backend, setup.context
    loop, requests = StepLoop(runner), _requests(runner, batch, context)
    prefill_seconds = _prefill(loop, requests)
    made = start_decoding(loop, requests, runner.limits.session_len - context)
    if isinstance(backend, KernelBackend):  # the host runs a step ahead, so only the whole has a time
        seconds = host_seconds(lambda: [step(loop) for _ in range(steps)]) / steps
    else:
        seconds = median(host_seconds(partial(step, loop)) for _ in range(steps))
    kernel_ms = _kernel_ms(backend, runner, loop) if breakdown else {}
    for request in requests:
        loop.cancel(request.id)
    while loop.busy:
        loop.step()

    mean_context = context + made / batch + (steps + 1) / 2  # the loop submits a step ahead
    nbytes, flops = min_work(runner.decoder, runner.kv_bits, batch, mean_context)
    floor = best.floor(nbytes, flops)
    return DecodeRow(
        batch=batch,
        mean_context=mean_context,
        step_bytes=nbytes,
        step_flops=flops,
        step_ms=seconds * 1e3,
        tokens_per_s=batch / seconds,
        floor_ms=floor * 1e3,
        floor_share=floor / seconds,
        prefill_tokens_per_s=batch * context / prefill_seconds,
        kernel_ms=kernel_ms,
    )


def _turn_seconds(runner: Runner, batch: int, context: int, turn: int) -> float:
    """The median of several turns, each different, after the whole pages of the context."""
    loop, rng = StepLoop(runner), np.random.default_rng(1)
    _prefill(loop, requests := _requests(runner, batch, context))

    def continued(request: Generate) -> Generate:
        new = rng.integers(runner.decoder.config.vocab_size, size=turn).tolist()
        return replace(request, prompt=[*request.prompt[: context - context % PAGE_TOKENS], *new])

    return median(_prefill(loop, list(map(continued, requests))) for _ in range(TURNS))


def start_decoding(loop: StepLoop, requests: Sequence[Generate], max_tokens: int) -> int:
    """The tokens so far. With a prefix cache all start nearly together, as the prompts have run before."""
    made = Counter[int]()
    for request in requests:
        loop.add(replace(request, max_tokens=max_tokens))
    while len(made) < len(requests):
        made.update(step(loop))
    for _ in range(WARM_UP_STEPS):
        made.update(step(loop))
    return made.total()


def _kernel_ms(backend: Backend, runner: Runner, loop: StepLoop) -> dict[str, float]:
    """A kernel's launches from all the layers run back to back, each on its own weights as in a step."""
    runner.drop_graphs()
    calls = record_step(runner, partial(step, loop))
    times = {name: seconds_each(backend, launches) * len(launches) * 1e3 for name, launches in calls.items()}
    runner.capture_graphs()
    return times


def _requests(runner: Runner, batch: int, context: int) -> list[Generate]:
    prompts = np.random.default_rng(0).integers(runner.decoder.config.vocab_size, size=(batch, context))
    return [Generate(id, prompt.tolist(), 1, Sampling(temperature=0)) for id, prompt in enumerate(prompts)]


def _prefill(loop: StepLoop, requests: Sequence[Generate]) -> float:
    """Seconds until every request has its first token."""

    def run() -> None:
        for request in requests:
            loop.add(request)
        while loop.busy:
            step(loop)

    return host_seconds(run)


def step(loop: StepLoop) -> list[int]:
    """The requests that got a token."""
    outputs = loop.step()
    for output in outputs:
        if output.error:
            raise NybbleError(f"a request of the benchmark failed: {output.error}")
    return [output.id for output in outputs]
