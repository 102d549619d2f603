"""From options to a runner that has been proved on its device."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

import numpy as np

from ... import NybbleError
from ...gpu.choice import open_driver
from ...gpu.cpu.device import CpuDevice
from ...gpu.cuda.device import KernelDevice
from ...gpu.device import Capacity, Device
from ...gpu.driver import Driver
from ...gpu.emulator.driver import EmulatedDriver
from ...gpu.sampling import Sampling
from ...gpu.selfcheck.kernels import check_kernels
from ...gpu.selfcheck.verdict import Verdict
from ...gpu.spans import PAGE_TOKENS, Limits, Span
from ...models.config import DTYPES, ModelConfig, read_config
from ...models.decoder import Decoder, weight_bytes
from ...models.memory import gib, size_pool
from ...models.random_weights import RandomWeights
from ...models.weights import ModelWeights, open_weights
from .messages import EngineOptions, Ready
from .runner import Runner

log = logging.getLogger(__name__)

# Requests at once, and positions in a step. A step should be short enough that running streams keep flowing.
GPU_SLOTS, GPU_STEP_TOKENS = 256, 2048
HOST_SLOTS, HOST_STEP_TOKENS = 32, 256
MAX_SLOTS = 4096
MIN_STEP_PICKS = 64  # a prompt is scored this many positions at a time, however few the slots


def start_runner(options: EngineOptions, driver: Driver | None = None) -> tuple[Runner, Ready]:
    """`driver` stands in for the one that `options.device` names."""
    folder = Path(options.folder)
    config = read_config(folder)
    weights = RandomWeights(config) if options.random_weights else open_weights(folder, config)
    if options.session_len and not 2 <= options.session_len <= config.context:
        raise NybbleError(
            f"--session-len is {options.session_len}, and this model takes 2 to {config.context}"
        )

    driver = driver or open_driver(options.device)
    on_gpu = driver is not None and not isinstance(driver, EmulatedDriver)
    capacity = _capacity(options, config, on_gpu)
    device = _open_device(driver, options, config, weights, capacity)
    decoder = Decoder(device, config, weights, capacity)

    # The kernels are checked before the pool is sized, while there is memory to check them in.
    unproved: Verdict | None = None
    clean = True
    if isinstance(device, KernelDevice):
        uses = list(decoder.matmul_uses(weights))
        if not (verdict := Verdict(device, uses)).passed_before():
            unproved = verdict
            clean = check_kernels(
                device, uses, decoder.embedding, weights.embedding(), smallest_only=not on_gpu
            )

    pages, session_len = size_pool(
        decoder, capacity.slots, options.session_len, options.kv_tokens, on_gpu=on_gpu
    )
    limits = Limits(capacity.slots, session_len, pages, capacity.rows, capacity.picks)
    runner = Runner(decoder, limits, min(options.known_tokens or config.vocab_size, config.vocab_size))
    if unproved:
        if _capture_and_check_graphs(runner) and clean:
            unproved.record_pass()
    elif driver:
        runner.capture_graphs()

    stored = f"AWQ 4-bit in groups of {config.group_size}, " if config.group_size else ""
    summary = (
        f"{device.description}, {stored}{device.dtype.name}, "
        f"KV pool of {pages * PAGE_TOKENS} tokens ({gib(pages * decoder.page_bytes())}), "
        f"sessions of {session_len}, batches of {limits.slots}"
    )
    return runner, Ready(session_len, config.vocab_size, summary)


def _capacity(options: EngineOptions, config: ModelConfig, on_gpu: bool) -> Capacity:
    slots = options.max_batch_size or (GPU_SLOTS if on_gpu else HOST_SLOTS)
    if slots > MAX_SLOTS:
        raise NybbleError(f"--max-batch-size is {slots}, and at most {MAX_SLOTS} requests can run at once")
    rows = max(options.step_tokens or (GPU_STEP_TOKENS if on_gpu else HOST_STEP_TOKENS), slots, 2)
    picks = max(slots, min(MIN_STEP_PICKS, rows))
    return Capacity(
        rows, slots, picks, config.hidden, config.heads, config.kv_heads, config.head_size, config.vocab_size
    )


def _open_device(
    driver: Driver | None,
    options: EngineOptions,
    config: ModelConfig,
    weights: ModelWeights,
    capacity: Capacity,
) -> Device:
    device: Device
    if driver is None:
        if options.dtype != "auto":
            log.info("The CPU computes in float32, whatever --dtype says")
        device = CpuDevice(capacity)
    else:
        device = KernelDevice(driver, _activation_type(options, config, weights), capacity)
    if (needed := weight_bytes(device, config)) > device.free_bytes():
        hint = " in float32" if driver is None else ""
        raise NybbleError(
            f"the weights take {gib(needed)}{hint}, and {device.description} has {gib(device.free_bytes())} "
            "free: serve a smaller or quantized model, or use a card with more free memory"
        )
    if isinstance(device, KernelDevice):
        device.load_kernels({0, config.group_size or 0})
    return device


def _activation_type(options: EngineOptions, config: ModelConfig, weights: ModelWeights) -> np.dtype[Any]:
    """A model that may need bfloat16's range keeps it. For the rest, float16 is eight times as precise."""
    if options.dtype != "auto":
        return np.dtype(DTYPES[options.dtype])
    needs_range = "bfloat16" in (config.dtype, weights.embedding().values.dtype.name)
    return np.dtype(DTYPES["bfloat16" if needs_range else "float16"])


def _capture_and_check_graphs(runner: Runner) -> bool:
    """Replays must give the bits of eager steps. If they do not, serve without graphs."""
    eager = _trial_steps(runner)
    runner.capture_graphs()
    if _trial_steps(runner) == eager:
        return True
    log.warning(
        "WARNING: a graph replay disagrees with the eager step on %s. "
        "Serving without graphs, which is slower. Please report this.",
        runner.decoder.device.description,
    )
    runner.drop_graphs()
    return False


def _trial_steps(runner: Runner) -> list[bytes]:
    """Every kind of graph. Each step overwrites the other's buffers, so stale results cannot pass."""
    results = []
    for prompt, sampling in (([1, 0], Sampling(temperature=0)), ([2], Sampling(top_k=5, top_p=0.9))):
        runner.admit(0, prompt, len(prompt), (), sampling)
        picks = runner.submit([Span(0, 0, len(prompt), picks=1, new_pages=(0,))]).result()
        results.append(picks["token"].tobytes() + picks["logprob"].tobytes())
    return results
