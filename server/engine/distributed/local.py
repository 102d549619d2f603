"""A rank's process on this machine. On a cluster, each node starts its ranks in the same way."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

from ....gpu.cpu.gate import LOOPBACK
from ....gpu.cuda import nccl
from ..ipc.child import STDERR
from ..ipc.messages import EngineOptions
from ..ipc.watchdog import activity
from .children import RankProcess
from .process_group import RankConfig

KILL_SECONDS = 5.0


class LocalRank:
    """Implements `RankProcess`. It lasts only as long as the thread that made it."""

    def __init__(self, options: EngineOptions, rank: int, environment: Mapping[str, str]) -> None:
        self.rank_config, self.where = RankConfig(options, rank, LOOPBACK), ""
        pairs = [socket.socketpair(), socket.socketpair()]
        self.sockets: Sequence[socket.socket] = [ours for ours, _ in pairs]
        self.process = spawn([theirs for _, theirs in pairs], environment)

    def ending(self) -> str | None:
        return None if (status := self.process.poll()) is None else ending_of(status)

    def activity(self) -> object:
        return activity(self.process.pid)

    def kill(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)  # with any compiler that it has started

    def release(self) -> None:
        with suppress(subprocess.TimeoutExpired):  # the driver of a hung card may not let go
            self.process.wait(KILL_SECONDS)


def start_here(options: EngineOptions, overrides: Mapping[str, str]) -> list[RankProcess]:
    return [
        LocalRank(options, rank, {**_environment(options, rank), **overrides}) for rank in range(options.tp)
    ]


def _environment(options: EngineOptions, rank: int) -> dict[str, str]:
    shared = nccl.on_a_shared_card(rank) if len(set(options.cards)) < options.tp else {}
    return {**blas_threads(options.tp), **nccl.DEFAULTS, **nccl.ON_ONE_MACHINE, **os.environ, **shared}


def blas_threads(ranks_here: int) -> dict[str, str]:
    return {"OPENBLAS_NUM_THREADS": str(max(len(os.sched_getaffinity(0)) // ranks_here, 1))}


def spawn(sockets: Sequence[socket.socket], environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """The process takes the sockets over: that of its orders, and that of its heartbeat."""
    descriptors = [each.fileno() for each in sockets]
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", f"{__package__}.process", *map(str, descriptors)],
        stdin=subprocess.DEVNULL,
        stdout=STDERR,
        pass_fds=descriptors,
        env=environment,
        start_new_session=True,  # the terminal's Ctrl-C is for the front alone
    )
    for each in sockets:
        each.close()
    return process


def ending_of(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = " (the machine may have run out of memory)" if -status == signal.SIGKILL else ""
    names = {each.value: each.name for each in signal.Signals}  # most real-time signals have none
    return f"was ended by {names.get(-status, f'signal {-status}')}{hint}"
