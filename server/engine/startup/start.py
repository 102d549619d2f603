"""From options to a runner that has been proved on its device. Every rank of a split model runs all of it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from .... import NybbleError
from ....gpu.choice import open_driver
from ....gpu.cpu.collective import EnqueuedCollective
from ....gpu.cpu.device import CpuDevice
from ....gpu.cpu.native.device import NativeDevice
from ....gpu.cuda.arena import Arena
from ....gpu.cuda.device import KernelDevice
from ....gpu.cuda.driver import CudaDriver
from ....gpu.device import Capacity, Device
from ....gpu.driver import Driver
from ....gpu.selfcheck.kernels import check_kernels
from ....gpu.selfcheck.native import check_native
from ....gpu.selfcheck.result_cache import SelfCheckResult
from ....models.checkpoint.random_weights import RandomWeights
from ....models.checkpoint.reader import open_weights
from ....models.config import ModelConfig
from ....models.decoder import Decoder, LoadedModel, capacity_of
from ....models.matmul_uses import matmul_uses
from ....models.tensor_parallel import Rank
from ....models.weights import ModelWeights
from ..distributed.link import check_link, connect
from ..distributed.process_group import ProcessGroup
from ..ipc.messages import EngineOptions, Ready
from ..runner import Runner
from .checkpoint import config_of
from .cpu import open_cpu, open_cpu_kernels
from .graph_check import capture_checked_graphs, capture_graphs
from .invariance_check import check_invariance
from .kv_choice import choose_kv, describe
from .milestones import finished
from .overlap_check import overlap_is_safe
from .plan.device_info import is_gpu
from .plan.planner import ASKED_BITS, MemoryPlan, Planner, activation_type
from .plan.remedies import gib, shortfall
from .plan.reservation import reserve
from .sources import possible_bits, rank_sources

if TYPE_CHECKING:
    from ..images import ImageEmbedder

log = logging.getLogger(__name__)

HANG_SECONDS = 120.0  # for one wait for a GPU. A hung kernel keeps the CPU spinning, which looks like work.

# Gives what takes the place of `EngineOptions.known_tokens`. It may wait, so it is called as late as can be.
KnownTokens = Callable[[], int | None]


def start_runner(
    options: EngineOptions,
    driver: Driver | None = None,
    process_group: ProcessGroup | None = None,
    known_tokens: KnownTokens = lambda: None,
) -> tuple[Runner, Ready]:
    """One rank, in this process. `driver` stands in for the one that the options name."""
    finished("engine's imports")
    process_group = process_group or ProcessGroup()
    if options.tp != process_group.size:
        raise NybbleError(f"--tp is {options.tp}, and this command runs on one device: leave --tp out")
    config = config_of(options)
    weights = RandomWeights(config) if options.random_weights else open_weights(Path(options.folder), config)
    driver = driver or open_driver(options.device, options.cards[process_group.rank], options.arch)
    seconds = max(HANG_SECONDS, options.step_timeout or 0)
    with driver.deadline(seconds) if isinstance(driver, CudaDriver) else nullcontext():
        return _start_on(driver, options, config, weights, process_group, known_tokens)


def _start_on(
    driver: Driver | None,
    options: EngineOptions,
    config: ModelConfig,
    weights: ModelWeights,
    process_group: ProcessGroup,
    known_tokens: KnownTokens,
) -> tuple[Runner, Ready]:
    collective = connect(driver, process_group) if process_group.size > 1 else None
    library = None if driver else open_cpu_kernels(options.dtype)
    if not driver and not process_group.all(library is not None):  # the ranks must all start the same way
        library = None
    finished("device")

    planner, plan, arena = reserve(
        driver, options, config, weights.metadata(), process_group, native=bool(library)
    )
    finished("plan")
    start, limits, shard = (
        _Start(planner, plan, process_group, known_tokens),
        plan.limits,
        planner.shards[process_group.rank],
    )
    sizes = (limits.step_tokens, limits.slots, limits.step_samples)
    capacity = capacity_of(shard.config, *sizes, batch_invariant=options.batch_invariant)
    device = start.open_card(driver, capacity, arena) if driver else open_cpu(library, capacity, options)
    finished("kernels")

    rank = None
    if collective:
        collective = EnqueuedCollective(device, collective) if isinstance(device, CpuDevice) else collective
        seconds = check_link(device, collective, process_group, capacity)
        log.info(
            "%d ranks are linked: an all-reduce of one token takes %.0f µs", process_group.size, seconds * 1e6
        )
        rank = Rank(process_group.size, collective, options.all_reduce_dtype == "bfloat16")
    loaded = LoadedModel(device, weights, shard, embedding_on_host=plan.embedding_on_host)
    images = _load_encoder(device, config, weights)
    decoder = Decoder(device, loaded, rank)
    finished("weights")

    if isinstance(device, KernelDevice):
        runner = start.proved_runner(device, decoder, images, weights)
        if images:
            images.encoder.capture(checked=is_gpu(driver))
        finished("graphs")
    elif isinstance(device, NativeDevice):
        runner = start.proved_native_runner(device, decoder, images, weights)
    else:
        runner = start.runner(decoder, images)
    if options.batch_invariant:
        check_invariance(runner, process_group, on_gpu=is_gpu(driver))
    return runner, Ready(runner.limits.session_len, config.vocab_size, _summary(runner, options, plan))


@dataclass(frozen=True, slots=True)
class _Start:
    """The stages that follow a plan."""

    planner: Planner
    plan: MemoryPlan
    process_group: ProcessGroup
    known_tokens: KnownTokens

    def open_card(self, driver: Driver, capacity: Capacity, arena: Arena | None) -> Device:
        planner, rank = self.planner, self.process_group.rank
        if planner.dtype != activation_type(planner.options.dtype, planner.config, planner.metadata):
            log.info(
                "%s has no bfloat16, so the model runs in float16. "
                "An overflow ends its request with an error",
                driver.card.name,
            )
        memory = self.plan.ranks[rank]
        device = KernelDevice(driver, planner.dtype, capacity, arena)
        room = memory.allocated - memory.weights - device.memory.used_bytes
        device.repacker.staging_bytes = min(device.repacker.staging_bytes, room)
        device.matmuls.start(driver, planner.formats(rank))
        device.kernels.load(rank_sources(planner, rank))
        return device

    def proved_runner(
        self, device: KernelDevice, decoder: Decoder, images: ImageEmbedder | None, weights: ModelWeights
    ) -> Runner:
        options, process_group, embedding = self.planner.options, self.process_group, decoder.loaded.embedding
        uses, smallest_only = matmul_uses(decoder, weights), not is_gpu(device.driver)
        encoder_uses = images.encoder.matmul_uses() if images else []
        result, kv_bits = SelfCheckResult(device, [*uses, *encoder_uses]), possible_bits(options)

        def choose_overlap() -> None:
            device.kernels.overlap = process_group.all(
                options.pdl and overlap_is_safe(device, decoder, kv_bits)
            )

        if process_group.all(result.passed_before()):
            choose_overlap()
            runner = self.runner(decoder, images)
            capture_graphs(runner, process_group)
            return runner

        # The kernels are checked before the pool takes the memory that the check needs.
        source = weights.embedding(decoder.loaded.shard)
        clean = check_kernels(
            device,
            uses,
            embedding,
            source,
            kv_bits,
            head_size=decoder.config.attention_blocks[0].head_size,
            windowed=any(block.window for block in decoder.config.attention_blocks),
            split=process_group.size > 1,
            smallest_only=smallest_only,
        )
        if images:
            from ....gpu.selfcheck.vision import check_encoder

            sizes = images.encoder.config.head_sizes
            clean &= check_encoder(device, encoder_uses, sizes, smallest_only=smallest_only)
        choose_overlap()
        finished("self-check")
        runner = self.runner(decoder, images)
        if capture_checked_graphs(runner, process_group, smallest_only=smallest_only) and clean:
            result.record_pass()
        return runner

    def proved_native_runner(
        self, device: NativeDevice, decoder: Decoder, images: ImageEmbedder | None, weights: ModelWeights
    ) -> Runner:
        uses = [*matmul_uses(decoder, weights), *(images.encoder.matmul_uses() if images else [])]
        config, kv_bits = decoder.config, possible_bits(self.planner.options)
        result = SelfCheckResult(device, uses, f"kernels with {kv_bits}")
        if self.process_group.all(result.passed_before()):
            runner = self.runner(decoder, images)
            capture_graphs(runner, self.process_group)
            return runner
        source = weights.embedding(decoder.loaded.shard)
        check_native(
            device, uses, decoder.loaded.embedding, source, kv_bits, config.attention_blocks[0].head_size
        )
        finished("self-check")
        runner = self.runner(decoder, images)
        if capture_checked_graphs(runner, self.process_group, smallest_only=True):
            result.record_pass()
        return runner

    def runner(self, decoder: Decoder, images: ImageEmbedder | None) -> Runner:
        options, config = self.planner.options, self.planner.config
        kv = choose_kv(decoder, options, self.planner.shards, self.process_group)
        as_planned = set(kv.bits) == {ASKED_BITS[options.kv_cache]}
        limits = (self.plan if as_planned else self._plan_again(decoder.device, kv.bits)).limits
        if not options.session_len and limits.session_len < config.context:
            log.info(
                "Sessions are limited to the KV pool's %d tokens; the model allows %d",
                limits.session_len,
                config.context,
            )
        known = min(self.known_tokens() or options.known_tokens or config.vocab_size, config.vocab_size)
        runner = Runner(decoder, limits, known, kv.formats(limits.session_len), images)
        finished("KV pool")
        return runner

    def _plan_again(self, device: Device, kv_bits: list[int]) -> MemoryPlan:
        """For a KV cache of which some layers need more bits than were asked for."""
        plan = self.planner.with_bits(self.plan, kv_bits)
        if not plan.fits:
            cache = describe(self.planner.options.kv_cache, kv_bits, device.kv_dtype.name)
            raise NybbleError(
                f"the KV cache is {cache}, so {shortfall(plan)}. Lower --session-len or --kv-tokens to "
                f"{plan.kv_tokens}"
            )
        if isinstance(device, KernelDevice) and isinstance(arena := device.memory.allocator, Arena):
            arena.overflow = device.driver
        return plan


def _load_encoder(device: Device, config: ModelConfig, weights: ModelWeights) -> ImageEmbedder | None:
    if not config.vision:
        return None
    from ..images import ImageEmbedder  # a text model imports nothing of vision

    return ImageEmbedder(device, config, weights)


def _summary(runner: Runner, options: EngineOptions, plan: MemoryPlan) -> str:
    decoder, limits, dtype = runner.decoder, runner.limits, runner.decoder.device.dtype.name
    pool = gib(limits.pages * decoder.page_bytes(runner.kv_bits))
    stored = f"{decoder.config.quantization}, " if decoder.config.quantization else ""
    ranks, each = (f"{options.tp} x ", " on rank 0") if options.tp > 1 else ("", "")
    economies = f", steps of {limits.step_tokens} tokens to save memory" if plan.tight else ""
    return (
        f"{ranks}{decoder.device.description}, {stored}{dtype}, "
        f"KV pool of {limits.pool_tokens} tokens ({pool}{each}) "
        f"in {describe(options.kv_cache, runner.kv_bits, decoder.device.kv_dtype.name)}; "
        f"sessions of {limits.session_len}, batches of {limits.slots}{economies}"
        f"{', embedding on the host' if plan.embedding_on_host else ''}"
        f"{'; batch-invariant' if options.batch_invariant else ''}"
    )
