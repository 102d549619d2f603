"""Ranks on this machine."""

from __future__ import annotations

import os
import socket
from collections.abc import Mapping, Sequence

from ....gpu.cpu.gate import LOOPBACK
from ....gpu.cuda import nccl
from ...orphans import kill_group
from ..ipc.messages import EngineOptions
from ..ipc.spawn import ChildProcess, describe_exit
from .process_group import RankConfig
from .supervisor import KILL_SECONDS, RankProcess

RANK_MODULE = f"{__package__}.process"


class LocalRank(ChildProcess):
    """Implements `RankProcess`. It lives only as long as the thread that made it."""

    sockets: Sequence[socket.socket]

    def __init__(self, options: EngineOptions, rank: int, overrides: Mapping[str, str]) -> None:
        self.config, self.where = RankConfig(options, rank, LOOPBACK), ""
        self.sockets, theirs = zip(socket.socketpair(), socket.socketpair(), strict=True)
        super().__init__(RANK_MODULE, theirs, {**_environment(options, rank), **overrides})

    def exit_reason(self) -> str | None:
        return None if (status := self.returncode) is None else describe_exit(status)

    def kill(self) -> None:
        kill_group(self.pid)

    def release(self) -> None:
        self.wait(KILL_SECONDS)


def spawn_local_ranks(options: EngineOptions, overrides: Mapping[str, str]) -> list[RankProcess]:
    return [LocalRank(options, rank, overrides) for rank in range(options.tp)]


def _environment(options: EngineOptions, rank: int) -> dict[str, str]:
    shared = nccl.on_a_shared_card(rank) if len(set(options.cards)) < options.tp else {}
    return {**blas_threads(options.tp), **nccl.DEFAULTS, **nccl.ON_ONE_MACHINE, **os.environ, **shared}


def blas_threads(local_ranks: int) -> dict[str, str]:
    return {"OPENBLAS_NUM_THREADS": str(max(len(os.sched_getaffinity(0)) // local_ranks, 1))}
