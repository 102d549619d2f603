"""Ranks that die, hang or cannot be linked, and servers that end."""

import json
import os
import signal
import time
from pathlib import Path

import msgspec
import numpy as np
import pytest

from nybble import NybbleError
from nybble.gpu.cpu.device import CpuDevice
from nybble.gpu.driver import DeviceError
from nybble.gpu.sampling import Sampling
from nybble.gpu.spans import Span
from nybble.server.engine.distributed import launcher, supervisor
from nybble.server.engine.distributed.link import check_link
from nybble.server.engine.distributed.local import spawn_local_ranks
from nybble.server.engine.distributed.process_group import ProcessGroup, RankConfig
from nybble.server.engine.executor import start_model
from nybble.server.engine.ipc import watchdog
from nybble.server.engine.ipc.messages import EngineOptions
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support.devices import CAPACITY
from support.ranks import is_alive, on_ranks
from support.served import served


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=65536)


def ranks_of(server):
    (engine,) = server.children()
    return engine, [int(pid) for pid in Path(f"/proc/{engine}/task/{engine}/children").read_text().split()]


def assert_all_end(pids):
    deadline = time.monotonic() + 60
    while any(map(is_alive, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("busy", [False, True])
def test_a_dead_rank_ends_the_requests_and_the_server_and_is_named(folder, busy):
    with served(folder, "--device", "cpu", "--tp", "2") as server:
        _, ranks = ranks_of(server)
        if busy:
            body = {"prompt": [1], "max_tokens": 60000, "ignore_eos": True, "stream": True}
            stream = server.open("/v1/completions", body)
            stream.readline()
        os.kill(ranks[1], signal.SIGKILL)
        if busy:
            last = [line for line in stream if line.startswith(b"data: {")][-1]
            assert "rank 1 was ended by SIGKILL" in json.loads(last[6:])["error"]["message"]
        assert server.exit_status() == 1
        assert "Error: rank 1 was ended by SIGKILL" in server.log
        assert not any(map(is_alive, ranks))


def test_even_a_stopped_rank_does_not_outlive_a_killed_server(folder):
    with served(folder, "--device", "cpu", "--tp", "2") as server:
        engine, ranks = ranks_of(server)
        os.kill(ranks[0], signal.SIGSTOP)
        server.process.kill()
        assert_all_end([engine, *ranks])


def test_a_frozen_rank_is_named_though_all_are_waiting(folder, monkeypatch):
    monkeypatch.setattr(supervisor, "RESPONSE_SECONDS", 2)
    with on_ranks(folder, 2, step_timeout=0.5) as (runner, _):
        pids = [each.pid for each in runner.supervisor.processes]
        os.kill(pids[1], signal.SIGSTOP)
        runner.admit(0, [1, 2], 2, [0], Sampling())
        with pytest.raises(
            NybbleError, match=r"^rank 1 did not finish a step .* 0\.5 s, .* does not respond"
        ):
            runner.submit([Span(0, 0, 2, 1)]).result()
        assert_all_end(pids)


@pytest.mark.parametrize(
    "busy", [False, pytest.param(True, marks=[pytest.mark.exhaustive, pytest.mark.faults])]
)
def test_a_frozen_rank_is_named_long_before_the_step_times_out(folder, monkeypatch, busy):
    with on_ranks(folder, 2) as (runner, _):
        monkeypatch.setattr(watchdog, "SILENCE_SECONDS", 1)
        os.kill(runner.supervisor.processes[1].pid, signal.SIGSTOP)
        runner.admit(0, [1, 2], 2, [0], Sampling())
        with pytest.raises(NybbleError, match=r"^rank 1 gave no sign of life for 1 s"):
            if busy:
                runner.submit([Span(0, 0, 2, 1)]).result()
            for _ in range(600):
                runner.supervisor.check()
                time.sleep(watchdog.BEAT_SECONDS)


def test_a_rank_that_hangs_in_a_step_is_named_as_the_one_furthest_behind(folder):
    """Both still send heartbeats. Rank 0 has gone further, into an all-reduce that rank 1 never joins."""
    with on_ranks(folder, 2, step_timeout=3) as (runner, _):
        runner.admit(0, [1, 2], 2, [0], Sampling())
        step = [*runner._calls, ("submit", ([Span(0, 0, 2, 1)],)), ("result", ())]
        runner.supervisor.send(0, step)
        with pytest.raises(NybbleError, match=r"^rank 1 did not finish a step within 3 s$"):
            runner.supervisor.gather(3, "a step")


def test_ranks_that_plan_differently_do_not_serve(folder, monkeypatch):
    def start(options, overrides):
        processes = spawn_local_ranks(options, overrides)
        processes[1].config = RankConfig(msgspec.structs.replace(options, kv_tokens=2048), 1, "127.0.0.1")
        return processes

    monkeypatch.setattr(launcher, "spawn_local_ranks", start)
    with (
        pytest.raises(NybbleError, match=r"^rank 1 planned .*pages=32,.* rank 0 planned .*pages=64,"),
        on_ranks(folder, 2, kv_tokens=4096, session_len=1024),
    ):
        pass


FAULTY_RANKS = """
import os, time
from nybble.gpu.cpu.backend import CpuBackend
from nybble.gpu.cpu.collective import SocketCollective
from nybble.server.engine.startup import start

start.open_backend = lambda *_: CpuBackend()
all_reduce = SocketCollective.all_reduce

def faulty(self, array):
    all_reduce(self, array)
    if self._rank == 1 and (FAULT == "always" or not os.environ.get("NCCL_P2P_DISABLE")):
        time.sleep(600 * (FAULT == "hangs"))
        array[-1] += 1

SocketCollective.all_reduce = faulty
"""


@pytest.mark.parametrize("fault", ["corrupts", "hangs", "always"])
def test_a_bad_link_is_tried_again_without_p2p(folder, tmp_path, monkeypatch, caplog, fault):
    """The ranks believe that they are on GPUs, and run on the CPU over a link that is bad with P2P."""
    (tmp_path / "sitecustomize.py").write_text(f"FAULT = {fault!r}\n{FAULTY_RANKS}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(launcher, "count_gpus", lambda: 2)
    monkeypatch.setattr(launcher, "LINK_SECONDS", 4 if fault == "hangs" else 60)
    if fault == "always":
        with pytest.raises(NybbleError, match=r"rank 1: 1 of the .* were wrong, even without .* --shm-size"):
            start_model(EngineOptions(folder=str(folder), device="cuda", tp=2))
        return
    with on_ranks(folder, 2, device="cuda") as (_, ready):
        assert ready.summary.startswith("2 x ")
    assert ("were wrong" if fault == "corrupts" else "did not finish the link test") in caplog.text
    assert "again without peer-to-peer" in caplog.text


@pytest.mark.parametrize("broken", ["all_reduce", "all_gather", "broadcast"])
def test_the_link_test_checks_each_collective(broken):
    class SecondOfTwo:
        def all_reduce(self, array):
            array *= 1.5 if array.dtype == np.float32 else 1

        def all_gather(self, own, out):
            out[:] = np.concatenate([own / 2, own])

        def broadcast(self, array):
            array /= 2

    link, process_group = SecondOfTwo(), ProcessGroup(1, 2)
    assert check_link(CpuDevice(CAPACITY), link, process_group) > 0
    setattr(link, broken, lambda *arrays: arrays[-1].fill(7))
    with pytest.raises(DeviceError, match=broken.replace("_", "-")):
        check_link(CpuDevice(CAPACITY), link, process_group)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 9, "device": "cpu"}, r"--tp is 9, and the model has only \d query heads"),
        ({"tp": 2, "device": "cuda"}, "--tp is 2, and the driver sees 1 GPU, .* use --tp 1"),
        ({"tp": 2, "devices": (0, 5), "device": "cuda"}, "--devices names GPU 5, and the driver sees 1"),
        ({"tp": 2, "devices": (0,)}, "--devices names 1, and --tp is 2"),
        ({"tp": 2, "devices": (0, 1), "executor": "ray"}, "Ray chooses the cards"),
        ({"ray_address": "auto"}, "--ray-address needs --executor ray"),
    ],
)
def test_too_many_ranks_are_refused_before_any_starts(folder, monkeypatch, options, message):
    monkeypatch.setattr(launcher, "count_gpus", lambda: 1)
    monkeypatch.setattr(launcher, "spawn_local_ranks", None)
    with pytest.raises(NybbleError, match=message):
        start_model(EngineOptions(folder=str(folder), **options))
