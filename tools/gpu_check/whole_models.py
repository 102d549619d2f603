"""Checks on a small checkpoint, started as the server starts it. `settings` are for `write_checkpoint`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from ...models.config import read_config
from ...server.engine.ipc.messages import KvCacheName
from ...server.engine.runner import Runner
from ...server.engine.startup.start import start_runner
from ..dev.synthetic.decoder import write_checkpoint
from . import scoring
from .batching import BatchingResult, check_batching
from .check import Target, require
from .scoring import TOLERANCE, self_check_must_pass


def model_against_cpu(target: Target, settings: dict[str, Any], **flags: int) -> str:
    folder = write_checkpoint(target.new_folder(), **settings)
    return scoring.against_cpu(start_untuned(target, folder, **flags), folder, flags.get("session_len"))


def quantized_kv(target: Target, settings: dict[str, Any], kv_cache: KvCacheName) -> str:
    """Rounding changes some codes, so the device and the CPU can only be held to errors of like size."""
    folder = write_checkpoint(target.new_folder(), **settings)
    prompts = scoring.prompts_for(folder)[:2]
    exact = np.array(scoring.prompt_logprobs(scoring.reference(folder), prompts))
    runners = scoring.reference(folder, kv_cache=kv_cache), start_untuned(target, folder, kv_cache=kv_cache)
    theirs, ours = (np.abs(scoring.prompt_logprobs(each, prompts) - exact).mean() for each in runners)
    found = f"log-probabilities move by {ours:.2g} on average, and on the CPU by {theirs:.2g}"
    require(ours <= 1.3 * theirs, found)
    return found


def batching(target: Target, settings: dict[str, Any]) -> str:
    folder = write_checkpoint(target.new_folder(), **settings)
    config = read_config(folder)
    result = _batched(start_untuned(target, folder), folder)
    found = (
        f"{result.tokens} tokens are within {result.worst_error:.2g} of their solo runs, with "
        f"{result.prefix_hits} prefix hits, {result.preemptions} preemptions, "
        f"{result.cancellations} cancellations and {result.leaked_pages} pages leaked"
    )
    eventful = result.prefix_hits and result.preemptions and result.cancellations
    require(result.worst_error <= TOLERANCE[config.dtype] and eventful and not result.leaked_pages, found)
    return found


def batch_invariance(target: Target, settings: dict[str, Any], kv_cache: KvCacheName) -> str:
    folder = write_checkpoint(target.new_folder(), **settings)
    runner = start_untuned(target, folder, kv_cache=kv_cache, batch_invariant=True)
    result = _batched(runner, folder)
    require(result.worst_error == 0, f"a log-probability is {result.worst_error:.2g} from its solo run's")
    return f"{result.tokens} tokens have the bits of their solo runs"


def _batched(runner: Runner, folder: Path) -> BatchingResult:
    """A GPU that computes nothing agrees with itself. On one that works, nearly every value differs."""
    result = check_batching(runner, read_config(folder).vocab_size)
    require(
        2 * result.distinct > result.tokens,
        f"only {result.distinct} of {result.tokens} log-probabilities differ, so agreement shows nothing",
    )
    return result


def start_untuned(target: Target, folder: Path, **flags: Any) -> Runner:
    """Untuned, for time's sake. The real server tunes."""
    options = scoring.engine_options(folder, target.device, tune=False, **flags)
    with self_check_must_pass(target):
        backend = None if options.arch else target.new_backend()  # --arch needs a new driver
        return start_runner(options, backend)[0]
