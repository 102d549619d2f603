"""A whole model's log-probabilities against those of the `cpu` device."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from ...gpu.cache import cache_folder
from ...gpu.sampling import Sampling
from ...models.config import read_config
from ...server.engine.ipc.messages import EngineOptions, Generate, KvCacheName, Token
from ...server.engine.loop import StepLoop, StepRunner
from ...server.engine.startup.start import start_runner
from .check import Target, require

# In a log-probability. The emulator comes within 0.015 and 0.2.
TOLERANCE = {"float16": 0.05, "bfloat16": 0.5}
QUANTIZED_INPUT_TOLERANCE = 0.6  # the least difference in an input can move its code by a whole step
KV_TOKENS = 2048
PROMPT_TOKENS, ANSWER_TOKENS = (150, 70, 1), 6


def against_cpu(runner: StepRunner, folder: Path, session_len: int | None = None) -> str:
    """The CPU scores the tokens that the device chose, so a near tie cannot send the two apart."""
    prompts = prompts_for(folder)
    samplings = (Sampling(temperature=0), Sampling(temperature=0.8, top_p=0.9, seed=1), Sampling(seed=2))
    scored = score(runner, prompts, ANSWER_TOKENS, samplings)
    texts = [
        [prompt[0], *(token.id for token in tokens)] for prompt, tokens in zip(prompts, scored, strict=True)
    ]
    return compare(folder, texts, [token.logprob for tokens in scored for token in tokens], session_len)


def reference(folder: Path, kv_cache: KvCacheName = "auto", session_len: int | None = None) -> StepRunner:
    """The model in NumPy and float32."""
    options = EngineOptions(folder=str(folder), device="cpu", dtype="float32", kv_tokens=KV_TOKENS)
    return start_runner(replace(options, kv_cache=kv_cache, session_len=session_len))[0]


def prompts_for(folder: Path) -> list[list[int]]:
    rng, vocab_size = np.random.default_rng(0), read_config(folder).vocab_size
    return [rng.integers(vocab_size, size=length).tolist() for length in PROMPT_TOKENS]


@contextmanager
def self_check_must_pass(target: Target) -> Iterator[None]:
    """Lend a cache with compiled code but no self-check results. Only a clean pass leaves one."""
    cache, lent = cache_folder(""), Path(tempfile.mkdtemp(dir=target.scratch))
    for name in ("kernels", "emulator"):
        (lent / name).symlink_to(cache_folder(name).resolve())
    os.environ["NYBBLE_CACHE_DIR"] = str(lent)
    try:
        yield
    finally:
        os.environ["NYBBLE_CACHE_DIR"] = str(cache)
    require(any(lent.glob("self-checks/*")), "the start-up self-check did not pass cleanly")


def score(
    runner: StepRunner, prompts: Sequence[list[int]], max_tokens: int, samplings: Sequence[Sampling]
) -> list[list[Token]]:
    """Run the prompts together. For each, every token after its first, those of the answer among them."""
    loop, scored = StepLoop(runner), [list[Token]() for _ in prompts]
    for id, (prompt, sampling) in enumerate(zip(prompts, samplings, strict=True)):
        loop.add(Generate(id, prompt, max_tokens, sampling, score_prompt=True))
    while loop.busy:
        for output in loop.step():
            require(not output.error, f"a request failed: {output.error}")
            scored[output.id] += [*output.prompt_tokens, *output.tokens]
    return scored


def compare(
    folder: Path, texts: Sequence[list[int]], logprobs: Sequence[float], session_len: int | None = None
) -> str:
    cpu = reference(folder, session_len=session_len)
    wanted = [token.logprob for tokens in score(cpu, texts, 0, [Sampling()] * len(texts)) for token in tokens]
    error, config = np.abs(np.subtract(logprobs, wanted)).max(), read_config(folder)
    allowed = QUANTIZED_INPUT_TOLERANCE if config.weight_format.quantizes_input else TOLERANCE[config.dtype]
    found = f"{len(wanted)} log-probabilities are within {error:.2g} of the CPU's, and {allowed} is allowed"
    require(error <= allowed, found)
    return found
