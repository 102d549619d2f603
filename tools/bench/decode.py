"""`nybble bench decode`: the engine's own step loop, with no HTTP and no tokenizer in front of it."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from ... import NybbleError
from ...gpu.driver import Driver
from ...gpu.sampling import Sampling
from ...gpu.spans import PAGE_TOKENS, pages_for
from ...models.config import read_config
from ...models.memory import weight_bytes
from ...server.engine.loop import StepLoop
from ...server.engine.messages import EngineOptions, Generate
from ...server.engine.runner import Runner
from ...server.engine.startup import GPU_STEP_TOKENS, HOST_STEP_TOKENS, start_runner
from .report import Report, figure, warning_for
from .timing import is_gpu, measure_bandwidth

WARM_UP_STEPS = 3
# The first requests decode while the last are admitted. Each of those computes at most a page, and they have
# half of a step or more between them, so that takes at most a step for each token of a page.
SPARE_TOKENS = PAGE_TOKENS + WARM_UP_STEPS + 4


class DecodeRow(msgspec.Struct):
    batch: int
    mean_context: float  # over the timed steps
    step_bytes: int  # of weights and KV that a step must read
    step_ms: float
    tokens_per_s: float
    floor_ms: float  # for reading `step_bytes`
    floor_share: float
    prefill_tokens_per_s: float

    def cells(self) -> dict[str, str]:
        return {
            "batch": str(self.batch),
            "ms a step": figure(self.step_ms),
            "tok/s": figure(self.tokens_per_s),
            "floor, ms": figure(self.floor_ms),
            "of the floor": f"{self.floor_share:.0%}",
            "prefill tok/s": figure(self.prefill_tokens_per_s),
        }


def bench_decode(
    driver: Driver | None, options: EngineOptions, batches: Sequence[int], context: int, steps: int
) -> Report:
    session_len, most = context + steps + SPARE_TOKENS, max(batches)
    if session_len > (allowed := read_config(Path(options.folder)).context):
        raise NybbleError(
            f"a context of {context}, {steps} steps and {SPARE_TOKENS} spare tokens make {session_len}, "
            f"and this model takes {allowed}: lower --context or --steps"
        )
    bandwidth = measure_bandwidth(driver)  # before the KV pool takes the memory
    step_tokens = max(GPU_STEP_TOKENS if is_gpu(driver) else HOST_STEP_TOKENS, 2 * most)
    options = replace(options, session_len=session_len, max_batch_size=most, step_tokens=step_tokens)
    runner, _ = start_runner(options, driver)
    if (pages := most * pages_for(session_len)) > runner.limits.pages:
        raise NybbleError(
            f"a batch of {most} needs {pages * PAGE_TOKENS} tokens of KV, and the pool holds "
            f"{runner.limits.pages * PAGE_TOKENS}: lower --batch or --context, or raise --kv-tokens"
        )

    _prefill(StepLoop(runner), _requests(runner, 1, context))  # a warm-up
    rows = [_measure(runner, batch, context, steps, bandwidth) for batch in batches]
    device = runner.decoder.device
    return Report(device.description, device.dtype.name, warning_for(driver), context, bandwidth / 1e9, rows)


def _measure(runner: Runner, batch: int, context: int, steps: int, bandwidth: float) -> DecodeRow:
    """The prompts run twice. The second time they hit the prefix cache, so all start nearly together."""
    loop, requests = StepLoop(runner), _requests(runner, batch, context)
    prefill_seconds = _prefill(loop, requests)

    made = Counter[int]()
    for request in requests:
        loop.add(replace(request, max_tokens=runner.limits.session_len - context))
    while len(made) < batch:
        made.update(_step(loop))
    for _ in range(WARM_UP_STEPS):
        made.update(_step(loop))

    start = time.perf_counter()
    tokens = sum(len(_step(loop)) for _ in range(steps))
    seconds = (time.perf_counter() - start) / steps
    for request in requests:
        loop.cancel(request.id)
    while loop.busy:
        loop.step()

    mean_context = context + made.total() / batch + (steps - 1) / 2
    nbytes = _step_bytes(runner, batch * mean_context)
    floor = nbytes / bandwidth
    return DecodeRow(
        batch=batch,
        mean_context=mean_context,
        step_bytes=nbytes,
        step_ms=seconds * 1e3,
        tokens_per_s=tokens / steps / seconds,
        floor_ms=floor * 1e3,
        floor_share=floor / seconds,
        prefill_tokens_per_s=batch * context / prefill_seconds,
    )


def _requests(runner: Runner, batch: int, context: int) -> list[Generate]:
    prompts = np.random.default_rng(0).integers(runner.decoder.config.vocab_size, size=(batch, context))
    return [Generate(id, prompt.tolist(), 1, Sampling(temperature=0)) for id, prompt in enumerate(prompts)]


def _prefill(loop: StepLoop, requests: Sequence[Generate]) -> float:
    """Seconds until every request has its first token."""
    start = time.perf_counter()
    for request in requests:
        loop.add(request)
    while loop.busy:
        _step(loop)
    return time.perf_counter() - start


def _step(loop: StepLoop) -> list[int]:
    """The requests that got a token."""
    outputs = loop.step()
    for output in outputs:
        if output.error:
            raise NybbleError(f"a request of the benchmark failed: {output.error}")
    return [output.id for output in outputs]


def _step_bytes(runner: Runner, kv_tokens: float) -> int:
    """A step reads each layer and the head once. Of the embedding it reads only a few rows."""
    decoder = runner.decoder
    weights = weight_bytes(decoder.device, decoder.config, tables=1)
    return weights + round(kv_tokens * decoder.page_bytes(runner.kv_bits) / PAGE_TOKENS)
