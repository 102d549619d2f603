"""The `models` stage: whole checkpoints, started as the server starts them, against the `cpu` device."""

from __future__ import annotations

import json
import tempfile
import urllib.request
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from ....gpu.sampling import Sampling
from ....models.config import read_config
from ....server.engine.ipc.messages import EngineOptions, KvCacheName
from ....server.engine.runner import Runner
from ....server.engine.startup.start import start_runner
from ...dev.synthetic.decoder import write_checkpoint
from ...dev.synthetic.formats import FORMATS
from ..batching import BatchingResult, check_batching
from ..check import Check, Target, require
from ..encoders import ENCODERS, encoder_against_cpu
from ..scoring import (
    ANSWER_TOKENS,
    KV_TOKENS,
    TOLERANCE,
    against_cpu,
    compare,
    prompts_for,
    reference,
    score,
    self_check_must_pass,
)
from ..server import serving
from ..shapes import QUANTIZED_INPUT_FORMATS, older_archs

_WIDE: dict[str, Any] = {"hidden_size": 256, "head_dim": 128}
_QWEN: dict[str, Any] = {"model_type": "qwen2", "vocab_size": 333}
MODELS: dict[str, dict[str, Any]] = {
    "llama, float16": {},
    "llama, AWQ 128, bfloat16": {"group_size": 128, "dtype": "bfloat16", **_WIDE},
    "llama, AWQ 64, float16": {"group_size": 64, "intermediate_size": 1088, "shards": 2},
    "qwen2, bfloat16": {"dtype": "bfloat16", "tie_word_embeddings": True, **_QWEN},
    "qwen2, AWQ 32, float16": {"group_size": 32, "intermediate_size": 224, **_QWEN, **_WIDE},
    # Top-k takes every expert, so that no near tie in the router can make it differ from the CPU.
    "mixtral, AWQ 64, float16": {"model_type": "mixtral", "group_size": 64, "num_experts_per_tok": 4},
    "mistral, a window, heads of 80, act-order": {
        "model_type": "mistral",
        "sliding_window": 40,
        "head_dim": 80,
        "num_attention_heads": 8,
        "quantization_config": FORMATS["gptq-act-order"],
    },
    **{
        f"llama, {format}, float16": {"quantization_config": FORMATS[format.name]}
        for format in QUANTIZED_INPUT_FORMATS
    },
}
INVARIANT: dict[str, KvCacheName] = {"llama, AWQ 64, float16": "auto", "mixtral, AWQ 64, float16": "int4"}


def checks(target: Target) -> Iterator[Check]:
    for name in MODELS:
        yield Check(name, partial(_against_cpu, target, name))
    for arch in older_archs(target.driver.card) if target.on_gpu else ():  # tests run these on the emulator
        yield Check(f"--arch sm_{arch}", partial(_as_older, target, "qwen2, AWQ 32, float16", arch))
    yield Check("dynamic RoPE", partial(_dynamic_rope, target))
    for name in ENCODERS:
        yield Check(f"the encoder of {name}", partial(encoder_against_cpu, target, name))
    for kv_cache in ("int8", "int4"):
        yield Check(f"--kv-cache {kv_cache}", partial(_packed, target, kv_cache))
    yield Check("nybble serve", partial(_served, target, "llama, AWQ 64, float16"))
    for name in ("llama, AWQ 64, float16", "qwen2, bfloat16"):
        yield Check(f"batching of {name}", partial(_batching, target, name))
    for name, kv_cache in INVARIANT.items():
        yield Check(f"--batch-invariant on {name}", partial(_invariant, target, name, kv_cache))


def _against_cpu(target: Target, name: str) -> str:
    folder = _write(target, name)
    return against_cpu(_start(target, folder), folder)


def _as_older(target: Target, name: str, arch: int) -> str:
    folder = _write(target, name)
    options = EngineOptions(folder=str(folder), device=target.device, arch=arch, kv_tokens=KV_TOKENS)
    with self_check_must_pass(target):
        return against_cpu(start_runner(options)[0], folder)


def _dynamic_rope(target: Target) -> str:
    """One prompt is over the trained length and two are under it, so a step's slots read both tables."""
    trained, session_len, scaling = 100, 256, {"type": "dynamic", "factor": 4}
    folder = Path(tempfile.mkdtemp(dir=target.scratch))
    write_checkpoint(folder, max_position_embeddings=trained, rope_scaling=scaling)
    return against_cpu(_start(target, folder, session_len=session_len), folder, session_len)


def _packed(target: Target, kv_cache: KvCacheName) -> str:
    """Rounding changes some codes, so the device and the CPU must lose about as much, and not the same."""
    folder = _write(target, "qwen2, AWQ 32, float16")
    prompts = prompts_for(folder)[:2]
    runners = [reference(folder), reference(folder, kv_cache)]
    exact, *packed = (
        np.array(
            [token.logprob for tokens in score(runner, prompts, 0, [Sampling()] * 2) for token in tokens]
        )
        for runner in (*runners, _start(target, folder, kv_cache))
    )
    theirs, ours = (np.abs(each - exact).mean() for each in packed)
    found = f"log-probabilities move by {ours:.2g} on average, and on the CPU by {theirs:.2g}"
    require(ours <= 1.3 * theirs, found)
    return found


def _served(target: Target, name: str) -> str:
    folder = _write(target, name)
    prompt = prompts_for(folder)[1]
    body = {"prompt": prompt, "max_tokens": ANSWER_TOKENS, "seed": 0, "logprobs": 0}
    body |= dict.fromkeys(("echo", "ignore_eos", "return_token_ids"), True)
    with self_check_must_pass(target), serving(target, folder, "--kv-tokens", str(KV_TOKENS)) as url:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            (choice,) = json.load(response)["choices"]
    require(len(choice["token_ids"]) == ANSWER_TOKENS, f"the answer is {choice['token_ids']}")
    return compare(folder, [prompt + choice["token_ids"]], choice["logprobs"]["token_logprobs"][1:])


def _batching(target: Target, name: str) -> str:
    folder = _write(target, name)
    config = read_config(folder)
    result = _batched(_start(target, folder), folder)
    found = (
        f"{result.tokens} tokens are within {result.worst_error:.2g} of their solo runs, with "
        f"{result.prefix_hits} prefix hits, {result.preemptions} preemptions, "
        f"{result.cancellations} cancellations and {result.leaked_pages} pages leaked"
    )
    eventful = result.prefix_hits and result.preemptions and result.cancellations
    require(result.worst_error <= TOLERANCE[config.dtype] and eventful and not result.leaked_pages, found)
    return found


def _invariant(target: Target, name: str, kv_cache: KvCacheName) -> str:
    folder = _write(target, name)
    runner = _start(target, folder, kv_cache, batch_invariant=True)
    result = _batched(runner, folder)
    require(result.worst_error == 0, f"a log-probability is {result.worst_error:.2g} from its solo run's")
    return f"{result.tokens} tokens have the bits of their solo runs"


def _batched(runner: Runner, folder: Path) -> BatchingResult:
    """A card that computes nothing agrees with itself. On one that works, nearly every value differs."""
    result = check_batching(runner, read_config(folder).vocab_size)
    require(
        2 * result.distinct > result.tokens,
        f"only {result.distinct} of {result.tokens} log-probabilities differ, so agreement shows nothing",
    )
    return result


def _write(target: Target, name: str) -> Path:
    return write_checkpoint(Path(tempfile.mkdtemp(dir=target.scratch)), **MODELS[name])


def _start(target: Target, folder: Path, kv_cache: KvCacheName = "auto", **flags: Any) -> Runner:
    with self_check_must_pass(target):
        options = EngineOptions(
            folder=str(folder), device=target.device, kv_cache=kv_cache, kv_tokens=KV_TOKENS
        )
        return start_runner(replace(options, **flags), target.driver)[0]
