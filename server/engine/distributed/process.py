"""One rank's process. It inherits two sockets from the engine process: for messages, and for heartbeats.

It receives its `RankConfig`, then the results of start-up's all-gathers, and then lists of calls to make on
its runner. Both ends are ours, so messages are pickled.
"""

from __future__ import annotations

import logging
import os
import traceback
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, NoReturn

from .... import NybbleError
from ...log import start_log
from ..ipc.messages import Failed
from ..ipc.spawn import attach_to_parent
from ..ipc.watchdog import Heartbeat
from .process_group import Contribution, ProcessGroup, RankConfig

if TYPE_CHECKING:
    from ..runner import Pending, Runner

Call = tuple[str, tuple[Any, ...]]  # a method of the runner, or "result" for the oldest step's samples


class RankWorker:
    def __init__(self, engine: Connection[Any, Any]) -> None:
        self._engine = engine
        self.calls_begun = 0

    def run(self) -> None:
        try:
            self._serve(self._start())
        except (EOFError, ConnectionError):  # the engine has gone
            return
        except NybbleError as error:
            self._fail(str(error))
        except Exception as error:
            traceback.print_exc()
            self._fail(f"{type(error).__name__}: {error}")

    def _fail(self, reason: str) -> None:
        """Call it while the exception is alive, since its frames keep this rank's links open."""
        with suppress(EOFError, OSError):
            self._engine.send(Failed(reason))
            while True:  # an exit would break the others' links, and hide which rank failed first
                self._engine.recv()

    def _start(self) -> Runner:
        # Imported here, so that a library that fails to load is reported to the engine.
        from ..startup.start import start_runner

        config: RankConfig = self._engine.recv()
        options, rank = config.options, config.rank
        start_log(
            options.log_format, f"rank {rank}: " if rank else "", logging.WARNING if rank else logging.INFO
        )
        group = ProcessGroup(rank, options.tp, self._all_gather, config.host)
        runner, ready = start_runner(options, group=group)
        self._engine.send((runner.limits, ready))
        return runner

    def _all_gather(self, contribution: Contribution) -> list[Any]:
        self._engine.send(contribution)
        values: list[Any] = self._engine.recv()
        return values

    def _serve(self, runner: Runner) -> NoReturn:
        pending: deque[Pending] = deque()
        while True:
            for name, arguments in self._engine.recv():
                self.calls_begun += 1
                if name == "result":
                    self._engine.send(pending.popleft().result())
                elif name in ("submit", "sample", "embed", "forward_and_read"):
                    pending.append(getattr(runner, name)(*arguments))
                elif name == "read_logits":
                    self._engine.send(runner.read_logits(*arguments))
                else:
                    getattr(runner, name)(*arguments)


def main() -> NoReturn:
    messages, heartbeats = attach_to_parent()
    worker = RankWorker(Connection(messages.detach()))
    Heartbeat(heartbeats).track(lambda: worker.calls_begun)  # the engine times the steps itself
    worker.run()
    os._exit(0)  # tearing NCCL down can hang


if __name__ == "__main__":
    main()
