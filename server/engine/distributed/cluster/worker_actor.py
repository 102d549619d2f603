"""The Ray actor that holds one GPU. It starts the usual rank process there, and takes no part in any step."""

from __future__ import annotations

import os
import socket

import ray

from ..... import NybbleError, __version__
from .....gpu.cpu.gate import Pass
from .....gpu.cuda import cublas
from ...ipc.spawn import ChildProcess
from ..local import RANK_MODULE, blas_threads
from .fingerprint import ModelFingerprint
from .layout import RankEnvironment, RankPlacement


class WorkerActor:
    """Ray ends it when the engine ends, and Linux then ends the rank.

    It needs two threads, as `wait` blocks one.
    """

    _process: ChildProcess

    def placement(self) -> RankPlacement:
        node, gpus = ray.get_runtime_context().get_node_id(), tuple(map(str, ray.get_gpu_ids()))
        host = ray.util.get_node_ip_address()
        return RankPlacement(node, socket.gethostname(), host, gpus, __version__, cublas.installed())

    def locate_model(self, model: ModelFingerprint) -> str:
        return str(model.locate())

    def start(self, engine: Pass, rank: int, environment: RankEnvironment) -> None:
        try:
            sockets = [engine.dial(2 * rank), engine.dial(2 * rank + 1)]
        except OSError as error:
            raise NybbleError(
                f"cannot reach the engine at {engine.host}, port {engine.port}: {error}. "
                "The nodes must be able to reach each other on any port"
            ) from None
        defaults = blas_threads(environment.local_ranks) | environment.defaults
        self._process = ChildProcess(
            RANK_MODULE, sockets, {**defaults, **os.environ, **environment.overrides}
        )

    def activity(self) -> object:
        return self._process.activity()

    def wait(self) -> int | None:
        return self._process.wait()
