"""From options to a runner that has passed its self-check. Every rank runs all of it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from .... import NybbleError
from ....gpu.backend import Backend
from ....gpu.choice import open_backend
from ....gpu.collective import Collective
from ....gpu.device import Device
from ....gpu.spans import PAGE_TOKENS
from ....models.checkpoint.random_weights import RandomWeights
from ....models.checkpoint.reader import open_weights
from ....models.config import ModelConfig
from ....models.decoder import Decoder, LoadedModel
from ....models.weights import ModelWeights
from ..distributed.link import check_link, connect
from ..distributed.process_group import ONE_RANK, ProcessGroup
from ..draft_costs import measure_costs
from ..drafter import Draft
from ..ipc.messages import EngineOptions, Ready
from ..runner import Runner
from .adapters import load_adapters, open_adapters
from .checkpoint import config_of
from .draft import about_the_draft, draft_source
from .invariance_check import check_invariance
from .kv_choice import choose_kv, describe
from .milestones import finished
from .plan.advice import gib
from .plan.planner import MemoryPlan, Planner, needs_range
from .plan.reservation import pool_limits, reserve
from .self_check import SelfCheck
from .tune import choose_kernels

if TYPE_CHECKING:
    from ..images import ImageEmbedder

log = logging.getLogger(__name__)

HANG_SECONDS = 120.0  # for one wait for a GPU. A hung kernel keeps the CPU spinning, which looks like work.

# Gives what takes the place of `EngineOptions.known_tokens`. It may wait, so it is called as late as can be.
KnownTokens = Callable[[], int | None]


def start_runner(
    options: EngineOptions,
    backend: Backend | None = None,
    group: ProcessGroup = ONE_RANK,
    known_tokens: KnownTokens = lambda: None,
) -> tuple[Runner, Ready]:
    """One rank, in this process. `backend` stands in for the one that the options name."""
    finished("engine's imports")
    if options.tp != group.size:
        raise NybbleError(f"--tp is {options.tp}, and this command runs on one device: leave --tp out")
    config = config_of(options)
    adapters = open_adapters(options, config)
    weights, source = _open(options, config), draft_source(options, config)
    with about_the_draft(options):
        draft_weights = _open(*source) if source else None
    backend = backend or backend_for(options, options.cards[group.rank])

    with backend.deadline(max(HANG_SECONDS, options.step_timeout or 0)), weights.read_ahead():
        collective = connect(backend, group)
        finished("device")

        draft_metadata = draft_weights.metadata() if draft_weights else None
        planner, plan = reserve(backend, options, config, weights.metadata(), group, draft_metadata, adapters)
        finished("plan")

        needs, memory = planner.needs(group.rank, plan.limits), plan.ranks[group.rank]
        device = backend.open_device(needs, memory.workspace + memory.pools)
        if device.dtype == np.float16 and options.dtype == "auto" and needs_range(config, planner.metadata):
            risk = "An overflow ends its request with an error"
            log.info("%s has no bfloat16, so the model runs in float16. %s", device.description, risk)
        finished("kernels")

        if collective:
            micros = 1e6 * check_link(device, collective, group)
            log.info("%d ranks are linked: an all-reduce of one token takes %.0f µs", group.size, micros)
        shard = planner.shards[group.rank]
        loaded = LoadedModel(device, weights, shard, embedding_on_host=plan.embedding_on_host)
        images = _load_encoder(device, config, weights)
        decoder = Decoder(device, loaded, planner.tensor_parallel(collective))
        resident = load_adapters(decoder, weights, adapters, plan.limits)
        finished("weights")

        # The kernels are checked and tuned before the pool takes the memory that this needs.
        self_check = SelfCheck(backend, group)
        self_check.check_kernels(decoder, weights, needs, images.encoder.matmul_uses if images else list)
        finished("self-check")
        choose_kernels(backend, options, decoder, needs, group, resident.pool if resident else None)

        kv = choose_kv(decoder, options, planner.shards, group)
        cache = describe(options.kv_cache, kv, device.kv_dtype.name)
        draft, draft_kv = None, None
        if source and draft_weights:
            draft = _start_draft(
                backend, source.options, draft_weights, planner, plan, loaded, collective, group
            )
            draft_kv = choose_kv(draft, source.options, planner.draft_shards, group)
            finished("draft")
        limits = pool_limits(backend, planner, plan, kv.bits + (draft_kv.bits if draft_kv else []), cache)
        known = min(known_tokens() or options.known_tokens or config.vocab_size, config.vocab_size)
        is_layer = not options.draft_model
        drafts = Draft(draft, draft_kv.formats(limits.session_len), is_layer) if draft and draft_kv else None
        runner = Runner(
            decoder, limits, known, kv.formats(limits.session_len), images, resident, draft=drafts
        )
        finished("KV pool")

        self_check.capture_graphs(runner)
        if images and backend.captures_vision:
            images.encoder.capture(checked=backend.profile.thorough)
        finished("graphs")

        check_invariance(runner, group, backend.profile.thorough)
        if drafts and backend.keeps_time:
            runner.limits = replace(runner.limits, drafter=group.share(measure_costs(runner, group.all))[0])

    summary = _summary(runner, options, plan, cache)
    seconds = options.step_timeout or backend.profile.step_seconds
    pages, caches = limits.pool_tokens // PAGE_TOKENS, options.prefix_cache and config.pooling != "mean"
    has = bool(images), caches, limits.adapter_slots
    return runner, Ready(limits.session_len, config.vocab_size, summary, pages, seconds, *has)


def backend_for(options: EngineOptions, index: int = 0) -> Backend:
    return open_backend(options.device, index, options.arch, options.dtype, options.threads)


def _open(options: EngineOptions, config: ModelConfig) -> ModelWeights:
    return RandomWeights(config) if options.random_weights else open_weights(Path(options.folder), config)


def _start_draft(
    backend: Backend,
    options: EngineOptions,
    weights: ModelWeights,
    planner: Planner,
    plan: MemoryPlan,
    target: LoadedModel,
    collective: Collective | None,
    group: ProcessGroup,
) -> Decoder:
    """Loaded, checked and tuned as the model was. `options` are its own."""
    needs, memory = planner.draft_needs(group.rank, plan.limits), plan.ranks[group.rank]
    device = backend.open_device(needs, memory.allocated - memory.draft, second=True)
    with weights.read_ahead():
        loaded = LoadedModel(device, weights, planner.draft_shards[group.rank], target=target)
    decoder = Decoder(device, loaded, planner.tensor_parallel(collective))
    SelfCheck(backend, group).check_kernels_alone(decoder, weights, needs)
    choose_kernels(backend, options, decoder, needs, group)
    return decoder


def _load_encoder(device: Device, config: ModelConfig, weights: ModelWeights) -> ImageEmbedder | None:
    if not config.vision:
        return None
    from ..images import ImageEmbedder  # a text model imports nothing of vision

    return ImageEmbedder(device, config, weights)


def _summary(runner: Runner, options: EngineOptions, plan: MemoryPlan, cache: str) -> str:
    decoder, limits, device = runner.decoder, runner.limits, runner.decoder.device
    pool = gib(limits.kv_bytes(decoder.page_bytes(runner.kv_bits), decoder.window_page_bytes(runner.kv_bits)))
    stored = f"{decoder.config.quantization}, " if decoder.config.quantization else ""
    ranks, each = (f"{options.tp} x ", " on rank 0") if options.tp > 1 else ("", "")
    reduced = f", steps of {limits.step_tokens} tokens to save memory" if plan.reduced else ""
    windows = states = ""
    if limits.window:
        own = "" if limits.all_windowed else f", and {limits.window_pages * PAGE_TOKENS}"
        windows = f"{own} for sliding windows of {limits.window}"
    drafter = "draft model" if options.draft_model else "draft layer"
    drafts = f"; a {drafter} of {gib(plan.ranks[0].draft)}{each}" if plan.ranks[0].draft else ""
    if limits.recurrent:
        size = gib(plan.ranks[0].states + plan.ranks[0].snapshots)
        states = f"{limits.slots} recurrent states and {limits.snapshots} snapshots ({size}{each}); "
    adapters = ""
    if count := limits.adapters:
        size = gib(plan.ranks[0].adapters)
        adapters = f"; {count} adapter{'s' * (count > 1)}, {limits.adapter_slots} at once ({size}{each})"
    return (
        f"{ranks}{device.description}, {stored}{device.dtype.name}, "
        f"KV pool of {limits.pool_tokens} tokens{windows} ({pool}{each}) in {cache}; {states}"
        f"sessions of {limits.session_len}, batches of {limits.slots}{reduced}"
        f"{', embedding on the host' if plan.embedding_on_host else ''}{drafts}"
        f"{f'; embeddings by {decoder.config.pooling} pooling' if decoder.config.pooling else ''}"
        f"{adapters}{'; batch-invariant' if options.batch_invariant else ''}"
    )
