"""The Ray actor that holds one GPU. It starts the usual rank process there, and takes no part in any step."""

from __future__ import annotations

import os
import socket
import subprocess

import ray

from ..... import NybbleError, __version__
from .....gpu.cpu.gate import Pass
from .....gpu.cuda import cublas
from ...ipc.watchdog import activity
from ..local import blas_threads, spawn
from .copies import Original
from .layout import RankPlacement, Setting


class WorkerActor:
    """Ray ends it when the engine ends, and the kernel then ends the rank.

    It needs two threads, as `wait` keeps one.
    """

    _process: subprocess.Popen[bytes]

    def place(self) -> RankPlacement:
        node, gpus = ray.get_runtime_context().get_node_id(), tuple(map(str, ray.get_gpu_ids()))
        host = ray.util.get_node_ip_address()
        return RankPlacement(node, socket.gethostname(), host, gpus, __version__, cublas.installed())

    def find(self, model: Original) -> str:
        return str(model.find_here())

    def start(self, engine: Pass, rank: int, setting: Setting) -> None:
        try:
            sockets = [engine.dial(2 * rank), engine.dial(2 * rank + 1)]
        except OSError as error:
            raise NybbleError(
                f"cannot reach the engine at {engine.host}, port {engine.port}: {error}. "
                "The nodes must be able to reach each other on any port"
            ) from None
        threads = blas_threads(setting.ranks_here)
        self._process = spawn(sockets, {**threads, **setting.defaults, **os.environ, **setting.overrides})

    def activity(self) -> object:
        return activity(self._process.pid)

    def wait(self) -> int:
        return self._process.wait()
