"""A whole model's log-probabilities against those of the `cpu` device."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ...gpu.cache import cache_folder
from ...gpu.sampling import Sampling
from ...models.config import read_config
from ...server.engine.ipc.messages import DeviceName, EngineOptions, Generate, Token
from ...server.engine.loop import StepLoop, StepRunner
from ...server.engine.startup.start import start_runner
from .check import Target, require

# In a log-probability. The emulator comes within 0.015 and 0.2.
TOLERANCE = {"float16": 0.05, "bfloat16": 0.5}
QUANTIZED_INPUT_TOLERANCE = 0.6  # a tiny difference in an input can change its INT8 code by one
KV_TOKENS = 2048
PROMPT_TOKENS, ANSWER_TOKENS = (150, 70, 1), 6


def against_cpu(runner: StepRunner, folder: Path, session_len: int | None = None) -> str:
    """The CPU scores the device's tokens (teacher forcing), so a near tie cannot make the two diverge."""
    prompts = prompts_for(folder)
    samplings = (Sampling(temperature=0), Sampling(temperature=0.8, top_p=0.9, seed=1), Sampling(seed=2))
    scored = score(runner, prompts, ANSWER_TOKENS, samplings)
    texts = [[prompt[0], *(token.id for token in row)] for prompt, row in zip(prompts, scored, strict=True)]
    return compare(folder, texts, [token.logprob for row in scored for token in row], session_len)


def engine_options(folder: Path, device: DeviceName, **flags: Any) -> EngineOptions:
    return EngineOptions(folder=str(folder), device=device, kv_tokens=KV_TOKENS, **flags)


def reference(folder: Path, **flags: Any) -> StepRunner:
    """The model in NumPy and float32."""
    return start_runner(engine_options(folder, "cpu", dtype="float32", **flags))[0]


def prompts_for(folder: Path) -> list[list[int]]:
    rng, vocab_size = np.random.default_rng(0), read_config(folder).vocab_size
    return [rng.integers(vocab_size, size=length).tolist() for length in PROMPT_TOKENS]


@contextmanager
def self_check_must_pass(target: Target) -> Iterator[None]:
    """Use a cache with compiled code but no self-check results. Only a clean pass stores one."""
    cache, temporary = cache_folder(""), target.new_folder()
    for name in ("kernels", "emulator"):
        (temporary / name).symlink_to(cache_folder(name).resolve())
    os.environ["NYBBLE_CACHE_DIR"] = str(temporary)
    try:
        yield
    finally:
        os.environ["NYBBLE_CACHE_DIR"] = str(cache)
    require(any(temporary.glob("self-checks/*")), "the start-up self-check did not pass cleanly")


def score(
    runner: StepRunner, prompts: Sequence[list[int]], max_tokens: int, samplings: Sequence[Sampling]
) -> list[list[Token]]:
    """Run the prompts together. Returns each one's tokens after the first, and its answer's."""
    loop, scored = StepLoop(runner), [list[Token]() for _ in prompts]
    for id, (prompt, sampling) in enumerate(zip(prompts, samplings, strict=True)):
        loop.add(Generate(id, prompt, max_tokens, sampling, score_prompt=True))
    while loop.busy:
        for output in loop.step():
            require(not output.error, f"a request failed: {output.error}")
            scored[output.id] += [*output.prompt_tokens, *output.tokens]
    return scored


def prompt_logprobs(runner: StepRunner, prompts: Sequence[list[int]]) -> list[float]:
    return [token.logprob for row in score(runner, prompts, 0, [Sampling()] * len(prompts)) for token in row]


def compare(
    folder: Path, texts: Sequence[list[int]], logprobs: Sequence[float], session_len: int | None = None
) -> str:
    wanted = prompt_logprobs(reference(folder, session_len=session_len), texts)
    error, config = np.abs(np.subtract(logprobs, wanted)).max(), read_config(folder)
    allowed = QUANTIZED_INPUT_TOLERANCE if config.quantizes_input else TOLERANCE[config.dtype]
    found = f"{len(wanted)} log-probabilities are within {error:.2g} of the CPU's, and {allowed} is allowed"
    require(error <= allowed, found)
    return found
