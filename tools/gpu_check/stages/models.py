"""The `models` stage: whole checkpoints, started as the server starts them, against the `cpu` device."""

from __future__ import annotations

import json
import os
import tempfile
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from ....gpu.cache import cache_folder
from ....gpu.sampling import Sampling
from ....models.config import read_config
from ....models.synthetic import write_checkpoint
from ....server.engine.loop import StepLoop
from ....server.engine.messages import EngineOptions, Generate, KvCacheName, Token
from ....server.engine.runner import Runner
from ....server.engine.startup import start_runner
from ..batching import check_batching
from ..check import Check, Target, require
from ..server import serving

# In a log-probability. The emulator comes within 0.015 and 0.2.
TOLERANCE = {"float16": 0.05, "bfloat16": 0.5}
KV_TOKENS = 2048
PROMPT_TOKENS, ANSWER_TOKENS = (150, 70, 1), 6

_WIDE: dict[str, Any] = {"hidden_size": 256, "head_dim": 128}
_QWEN: dict[str, Any] = {"model_type": "qwen2", "vocab_size": 333}
MODELS: dict[str, dict[str, Any]] = {
    "llama, float16": {},
    "llama, AWQ 128, bfloat16": {"group_size": 128, "dtype": "bfloat16", **_WIDE},
    "llama, AWQ 64, float16": {"group_size": 64, "intermediate_size": 1088, "shards": 2},
    "qwen2, bfloat16": {"dtype": "bfloat16", "tie_word_embeddings": True, **_QWEN},
    "qwen2, AWQ 32, float16": {"group_size": 32, "intermediate_size": 224, **_QWEN, **_WIDE},
}


def checks(target: Target) -> Iterator[Check]:
    for name in MODELS:
        yield Check(name, partial(_against_cpu, target, name))
    for kv_cache in ("int8", "int4"):
        yield Check(f"--kv-cache {kv_cache}", partial(_packed, target, kv_cache))
    yield Check("nybble serve", partial(_served, target, "llama, AWQ 64, float16"))
    for name in ("llama, AWQ 64, float16", "qwen2, bfloat16"):
        yield Check(f"batching of {name}", partial(_batching, target, name))


def _against_cpu(target: Target, name: str) -> str:
    """The CPU scores the tokens that the device chose, so a near tie cannot send the two apart."""
    folder = _write(target, name)
    prompts = _prompts(folder)
    samplings = (Sampling(temperature=0), Sampling(temperature=0.8, top_p=0.9, seed=1), Sampling(seed=2))
    scored = _score(_start(target, folder), prompts, ANSWER_TOKENS, samplings)
    texts = [
        [prompt[0], *(token.id for token in tokens)] for prompt, tokens in zip(prompts, scored, strict=True)
    ]
    return _compare(folder, texts, [token.logprob for tokens in scored for token in tokens])


def _packed(target: Target, kv_cache: KvCacheName) -> str:
    """Rounding changes some codes, so the device and the CPU must lose about as much, and not the same."""
    folder = _write(target, "qwen2, AWQ 32, float16")
    prompts, options = (
        _prompts(folder)[:2],
        EngineOptions(folder=str(folder), device="cpu", kv_tokens=KV_TOKENS),
    )
    runners = [start_runner(each)[0] for each in (options, replace(options, kv_cache=kv_cache))]
    exact, *packed = (
        np.array(
            [token.logprob for tokens in _score(runner, prompts, 0, [Sampling()] * 2) for token in tokens]
        )
        for runner in (*runners, _start(target, folder, kv_cache))
    )
    theirs, ours = (np.abs(each - exact).mean() for each in packed)
    found = f"log-probabilities move by {ours:.2g} on average, and on the CPU by {theirs:.2g}"
    require(ours <= 1.3 * theirs, found)
    return found


def _served(target: Target, name: str) -> str:
    folder = _write(target, name)
    prompt = _prompts(folder)[1]
    body = {"prompt": prompt, "max_tokens": ANSWER_TOKENS, "seed": 0, "logprobs": 0}
    body |= dict.fromkeys(("echo", "ignore_eos", "return_token_ids"), True)
    with _self_check_must_pass(target), serving(target, folder, "--kv-tokens", str(KV_TOKENS)) as url:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            (choice,) = json.load(response)["choices"]
    require(len(choice["token_ids"]) == ANSWER_TOKENS, f"the answer is {choice['token_ids']}")
    return _compare(folder, [prompt + choice["token_ids"]], choice["logprobs"]["token_logprobs"][1:])


def _batching(target: Target, name: str) -> str:
    folder = _write(target, name)
    config = read_config(folder)
    result = check_batching(_start(target, folder), config.vocab_size)
    found = (
        f"{result.tokens} tokens are within {result.worst_error:.2g} of their solo runs, with "
        f"{result.prefix_hits} prefix hits, {result.preemptions} preemptions, "
        f"{result.cancellations} cancellations and {result.leaked_pages} pages leaked"
    )
    eventful = result.prefix_hits and result.preemptions and result.cancellations
    require(result.worst_error <= TOLERANCE[config.dtype] and eventful and not result.leaked_pages, found)
    return found


def _write(target: Target, name: str) -> Path:
    return write_checkpoint(Path(tempfile.mkdtemp(dir=target.scratch)), **MODELS[name])


def _prompts(folder: Path) -> list[list[int]]:
    rng, vocab_size = np.random.default_rng(0), read_config(folder).vocab_size
    return [rng.integers(vocab_size, size=length).tolist() for length in PROMPT_TOKENS]


def _start(target: Target, folder: Path, kv_cache: KvCacheName = "auto") -> Runner:
    with _self_check_must_pass(target):
        options = EngineOptions(
            folder=str(folder), device=target.device, kv_cache=kv_cache, kv_tokens=KV_TOKENS
        )
        return start_runner(options, target.driver)[0]


@contextmanager
def _self_check_must_pass(target: Target) -> Iterator[None]:
    """Lend a cache with compiled code but no verdicts. One appears only after a check with no fallback."""
    cache, lent = cache_folder(""), Path(tempfile.mkdtemp(dir=target.scratch))
    for name in ("kernels", "emulator"):
        (lent / name).symlink_to(cache_folder(name).resolve())
    os.environ["NYBBLE_CACHE_DIR"] = str(lent)
    try:
        yield
    finally:
        os.environ["NYBBLE_CACHE_DIR"] = str(cache)
    require(any(lent.glob("verdicts/*")), "the start-up self-check did not pass cleanly")


def _score(
    runner: Runner, prompts: Sequence[list[int]], max_tokens: int, samplings: Sequence[Sampling]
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


def _compare(folder: Path, texts: Sequence[list[int]], logprobs: Sequence[float]) -> str:
    cpu, _ = start_runner(EngineOptions(folder=str(folder), device="cpu", kv_tokens=KV_TOKENS))
    wanted = [
        token.logprob for tokens in _score(cpu, texts, 0, [Sampling()] * len(texts)) for token in tokens
    ]
    error, allowed = np.abs(np.subtract(logprobs, wanted)).max(), TOLERANCE[read_config(folder).dtype]
    found = f"{len(wanted)} log-probabilities are within {error:.2g} of the CPU's, and {allowed} is allowed"
    require(error <= allowed, found)
    return found
