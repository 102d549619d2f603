"""From options to a runner that has been proved on its device."""

from __future__ import annotations

import logging
from collections.abc import Callable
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
from ...gpu.kv_cache import KV_BITS
from ...gpu.selfcheck.kernels import check_kernels
from ...gpu.selfcheck.verdict import Verdict
from ...gpu.spans import PAGE_TOKENS, Limits
from ...models.config import DTYPES, ModelConfig, read_config
from ...models.decoder import Decoder
from ...models.memory import gib, require_room_for_weights, size_pool
from ...models.random_weights import RandomWeights
from ...models.weights import ModelWeights, open_weights
from .graph_check import capture_checked_graphs, capture_graphs
from .kv_choice import ASKED_BITS, choose_kv, describe
from .messages import DtypeName, EngineOptions, KvCacheName, Ready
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
    gpu = None if driver is None or isinstance(driver, EmulatedDriver) else driver.card
    capacity = _capacity(options, config, on_gpu=gpu is not None)
    device: Device
    if driver:
        device = KernelDevice(driver, activation_type(options.dtype, config, weights), capacity)
    else:
        device = CpuDevice(capacity)
        if options.dtype != "auto":
            log.info("The CPU computes in float32, whatever --dtype says")
    require_room_for_weights(device, config, gpu)

    def make_runner(decoder: Decoder) -> Runner:
        kv = choose_kv(decoder, options)
        pages, session_len = size_pool(
            decoder, kv.bits, capacity.slots, options.session_len, options.kv_tokens, gpu
        )
        limits = Limits(capacity.slots, session_len, pages, capacity.rows, capacity.picks)
        known_tokens = min(options.known_tokens or config.vocab_size, config.vocab_size)
        return Runner(decoder, limits, known_tokens, kv.formats(session_len))

    if isinstance(device, KernelDevice):
        runner = _start_on_kernels(
            device, config, weights, options.kv_cache, make_runner, smallest_only=gpu is None
        )
    else:
        runner = make_runner(Decoder(device, config, weights, capacity))
    return runner, Ready(runner.limits.session_len, config.vocab_size, _summary(runner, options.kv_cache))


def _start_on_kernels(
    device: KernelDevice,
    config: ModelConfig,
    weights: ModelWeights,
    kv_cache: KvCacheName,
    make_runner: Callable[[Decoder], Runner],
    *,
    smallest_only: bool,
) -> Runner:
    # A layer may keep more bits than were asked for.
    kv_bits = [bits for bits in KV_BITS if bits >= ASKED_BITS[kv_cache]]
    device.load_kernels({0, config.group_size or 0}, kv_bits)
    decoder = Decoder(device, config, weights, device.capacity)
    uses = list(decoder.matmul_uses(weights))
    verdict = Verdict(device, uses)
    if verdict.passed_before():
        runner = make_runner(decoder)
        capture_graphs(runner)
        return runner

    # The kernels are checked before the pool takes the memory that the check needs.
    clean = check_kernels(
        device, uses, decoder.embedding, weights.embedding(), kv_bits, smallest_only=smallest_only
    )
    runner = make_runner(decoder)
    if capture_checked_graphs(runner, smallest_only=smallest_only) and clean:
        verdict.record_pass()
    return runner


def _summary(runner: Runner, kv_cache: KvCacheName) -> str:
    decoder, limits = runner.decoder, runner.limits
    pool = gib(limits.pages * decoder.page_bytes(runner.kv_bits))
    stored = f"AWQ 4-bit in groups of {decoder.config.group_size}, " if decoder.config.group_size else ""
    return (
        f"{decoder.device.description}, {stored}{decoder.device.dtype.name}, "
        f"KV pool of {limits.pages * PAGE_TOKENS} tokens ({pool}) "
        f"in {describe(kv_cache, runner.kv_bits, decoder.device.dtype.name)}; "
        f"sessions of {limits.session_len}, batches of {limits.slots}"
    )


def _capacity(options: EngineOptions, config: ModelConfig, *, on_gpu: bool) -> Capacity:
    slots = options.max_batch_size or (GPU_SLOTS if on_gpu else HOST_SLOTS)
    if slots > MAX_SLOTS:
        raise NybbleError(f"--max-batch-size is {slots}, and at most {MAX_SLOTS} requests can run at once")
    rows = max(options.step_tokens or (GPU_STEP_TOKENS if on_gpu else HOST_STEP_TOKENS), slots, 2)
    picks = max(slots, min(MIN_STEP_PICKS, rows))
    return Capacity(
        rows, slots, picks, config.hidden, config.heads, config.kv_heads, config.head_size, config.vocab_size
    )


def activation_type(asked: DtypeName, config: ModelConfig, weights: ModelWeights) -> np.dtype[Any]:
    """A model that may need bfloat16's range keeps it. For the rest, float16 is eight times as precise."""
    if asked != "auto":
        return np.dtype(DTYPES[asked])
    needs_range = "bfloat16" in (config.dtype, weights.embedding().values.dtype.name)
    return np.dtype(DTYPES["bfloat16" if needs_range else "float16"])
