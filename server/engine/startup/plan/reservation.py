"""A plan, and on a GPU the memory for it.

The driver does not promise that what it calls free can be allocated, and another process may come first. So a
plan that the card refuses is made again, for less.
"""

from __future__ import annotations

import logging
from dataclasses import replace
from itertools import count

from .....gpu.cuda.arena import Arena
from .....gpu.driver import DeviceError, Driver
from .....models.config import ModelConfig
from .....models.weights import ModelWeights
from ...distributed.process_group import ProcessGroup
from ...ipc.messages import EngineOptions
from .device_info import SPARE_BYTES, find_device_info, held_bytes, is_gpu
from .estimate import RankMemory
from .planner import MemoryPlan, Planner
from .remedies import gib, require_fit

log = logging.getLogger(__name__)

FIRST_CUT_BYTES = 128 << 20  # it doubles at each refusal, so the tries end with a plan that does not fit


def reserve(
    driver: Driver | None,
    options: EngineOptions,
    config: ModelConfig,
    metadata: ModelWeights,
    process_group: ProcessGroup,
    *,
    native: bool = False,
) -> tuple[Planner, MemoryPlan, Arena | None]:
    """Only a GPU gets an arena: the emulator checks the bounds of each allocation, which one would hide."""
    device_info = find_device_info(driver, options, process_group.rank, native=native)
    cuts = (FIRST_CUT_BYTES << tries for tries in count())
    while True:
        planner = Planner(options, config, metadata, process_group.share(device_info))
        plan = planner.plan()
        require_fit(planner, plan)
        if driver is None or not is_gpu(driver):
            return planner, plan, None
        memory = plan.ranks[process_group.rank]
        arena = _allocate(driver, memory, process_group.size)
        if process_group.all(arena is not None):
            return planner, plan, arena

        most = device_info.memory_bytes
        if arena:
            driver.release(arena.address)
        else:
            log.info("%s refused %s, so the plan is made again", driver.card.name, gib(memory.allocated))
            most = max(memory.allocated + memory.overhead - next(cuts), 0)
        process_group.share(None)  # ranks that share a card have all let go before any measures it
        device_info = replace(
            device_info,
            memory_bytes=min(most, find_device_info(driver, options, process_group.rank).memory_bytes),
        )


def _allocate(driver: Driver, memory: RankMemory, ranks: int) -> Arena | None:
    """None unless the card also has what graphs and cuBLAS will ask of it later, and half of the reserve."""
    try:
        address = driver.allocate(memory.allocated)
    except DeviceError:
        return None
    try:
        driver.release(driver.allocate(memory.overhead - held_bytes(ranks) - SPARE_BYTES // 2))
    except DeviceError:
        driver.release(address)
        return None
    return Arena(address, memory.allocated)
