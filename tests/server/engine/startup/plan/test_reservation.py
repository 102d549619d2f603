"""How much of a card a server takes: with unified memory, with a display, and when the card refuses."""

import json
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from threading import Barrier

import pytest

from nybble import NybbleError
from nybble.gpu.cuda import backend
from nybble.gpu.driver import Card, DeviceError
from nybble.server.engine.distributed.process_group import ONE_RANK, ProcessGroup
from nybble.server.engine.ipc.messages import EngineOptions
from nybble.server.engine.startup.checkpoint import config_of, metadata_of
from nybble.server.engine.startup.plan.reservation import reserve
from nybble.tools.gpu_check.shapes import LLAMA_3_8B

GIB, MIB = 1 << 30, 1 << 20
RTX_4090 = Card("RTX 4090", 89, 128, 99 << 10, "", graph_launch_bytes=10 << 10)
SPARK = Card("GB10", 121, 48, 99 << 10, "", graph_launch_bytes=10 << 10, integrated=True)


class Counted:
    """A card's memory, in pages of 2 MiB. The last `withheld` bytes are called free, and never given."""

    def __init__(self, card, free, withheld=0):
        self.card, self.free, self.withheld, self.held = card, free, withheld, {}

    def free_bytes(self):
        return self.free - sum(self.held.values())

    def allocate(self, nbytes):
        nbytes += -nbytes % (2 * MIB)
        if nbytes > self.free_bytes() - self.withheld:
            raise DeviceError("out of device memory")
        self.held[address := max(self.held, default=0) + (1 << 40)] = nbytes
        return address

    def release(self, address):
        del self.held[address]


@pytest.fixture
def reserved(tmp_path):
    awq = {
        "model_type": "llama",
        "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128},
    }
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_8B | awq))

    def run(driver, group=ONE_RANK, **flags):
        options = EngineOptions(folder=str(tmp_path), **flags)
        config = config_of(options)
        return reserve(backend.CudaBackend(driver), options, config, metadata_of(options, config), group)

    return run


def machine(root, available, limit=None):
    (root / "proc").mkdir()
    (root / "proc/meminfo").write_text(f"MemFree:  1000 kB\nMemAvailable:   {available >> 10} kB\n")
    if limit:
        (root / "sys/fs/cgroup").mkdir(parents=True)
        (root / "sys/fs/cgroup/memory.max").write_text(str(limit))
    return root


@pytest.fixture
def large_machine(monkeypatch):
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 128 * GIB >> 12, "SC_PAGE_SIZE": 4096}.get)


@pytest.mark.parametrize(("available", "limit", "usable"), [(110, 0, 102), (6, 0, 4.5), (110, 16, 12)])
def test_unified_memory_is_what_the_system_can_spare(tmp_path, large_machine, available, limit, usable):
    """The driver's figure is low here, as it is once a download has filled the page cache."""
    root = machine(tmp_path, available * GIB, limit * GIB)
    assert backend.usable_bytes(Counted(SPARK, 3 * GIB), root) == usable * GIB
    assert backend.usable_bytes(Counted(RTX_4090, 3 * GIB), root) == 3 * GIB


@pytest.mark.parametrize("flags", [{}, {"gpu_memory_gib": 500}])
def test_a_server_leaves_8_gib_of_unified_memory(tmp_path, large_machine, monkeypatch, reserved, flags):
    monkeypatch.setattr(
        backend, "usable_bytes", partial(backend.usable_bytes, root=machine(tmp_path, 110 * GIB))
    )
    reserved(spark := Counted(replace(SPARK, drives_display=True), 110 * GIB), **flags)
    assert 8 * GIB < spark.free_bytes() < 9 * GIB


def test_the_embedding_does_not_move_within_unified_memory(monkeypatch, reserved):
    monkeypatch.setattr(backend, "usable_bytes", Counted.free_bytes)
    moved = [reserved(Counted(card, 6400 * MIB))[1].embedding_on_host for card in (RTX_4090, SPARK)]
    assert moved == [True, False]


def test_a_display_keeps_a_twentieth_unless_a_size_is_given(reserved):
    def left(card, **flags):
        reserved(driver := Counted(card, 20 * GIB), **flags)
        return driver.free_bytes()

    desktop = replace(RTX_4090, drives_display=True)
    assert left(desktop) - left(RTX_4090) == pytest.approx(GIB, abs=10 * MIB)
    assert left(desktop, gpu_memory_gib=24) == left(RTX_4090)


def test_the_pool_stops_at_what_the_slots_can_use(reserved):
    def pool(**flags):
        return reserved(Counted(RTX_4090, 22 * GIB), max_batch_size=4, **flags)[1].limits.pool_tokens

    assert (pool(), pool(session_len=1000), pool(kv_tokens=64_000)) == (4 * 8192, 4 * 1024, 64_000)


def test_a_pool_that_stopped_short_grows_for_layers_that_need_more_bits(reserved):
    planner, plan = reserved(Counted(RTX_4090, 22 * GIB), max_batch_size=1, kv_cache="int4")
    assert planner.with_bits(plan, [16] * 8 + [4] * 24).limits.session_len == 8192
    planner, plan = reserved(Counted(RTX_4090, 22 * GIB), kv_cache="int4")
    assert planner.with_bits(plan, [16] * 8 + [4] * 24).ranks[0].allocated <= plan.ranks[0].allocated


@pytest.mark.parametrize(("withheld", "tries"), [(0, 0), (200 * MIB, 1), (3 * GIB, 5)])
def test_a_plan_that_the_card_refuses_is_made_again(reserved, caplog, withheld, tries):
    caplog.set_level(logging.INFO)
    _, plan = reserved(driver := Counted(RTX_4090, 22 * GIB, withheld))
    assert len(driver.held) == 1 and caplog.text.count("made again") == tries
    later = plan.ranks[0].overhead - backend.CONTEXT_BYTES - backend.SPARE_BYTES  # for graphs and cuBLAS
    assert later + 128 * MIB <= driver.free_bytes() - withheld < later + 300 * MIB + withheld / 2


@pytest.mark.parametrize(("withheld", "flags"), [(22, {}), (4, {"kv_tokens": 120_000})])
def test_what_cannot_be_had_is_refused_with_suggestions(reserved, withheld, flags):
    with pytest.raises(NybbleError, match=r"the model needs .* It would fit with"):
        reserved(driver := Counted(RTX_4090, 22 * GIB, withheld * GIB), **flags)
    assert not driver.held


def test_all_ranks_plan_again_if_one_is_refused(reserved):
    barrier, given = Barrier(2, timeout=30), [None, None]

    def meet(rank, share):
        given[rank] = share.value
        barrier.wait()
        values = list(given)
        barrier.wait()
        return values

    cards = [Counted(RTX_4090, 22 * GIB), Counted(RTX_4090, 22 * GIB, GIB)]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(
            lambda n: reserved(cards[n], ProcessGroup(n, 2, partial(meet, n)), tp=2), (0, 1)
        )
    assert first[1] == second[1]
    assert all(len(card.held) == 1 and card.free_bytes() > GIB for card in cards)
