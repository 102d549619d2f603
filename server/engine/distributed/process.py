"""One rank's process. Its arguments are two sockets' descriptors: for orders, and for the heartbeat.

Down the first come its `RankConfig`, what the ranks share, then lists of calls to make on the runner. Both
ends are ours, so messages are pickled. The second answers from a thread, which shows that the process lives.
"""

from __future__ import annotations

import logging
import os
import sys
import threading
import traceback
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, NoReturn

from .... import NybbleError
from ...orphans import die_with_parent
from ..ipc.messages import Failed
from .process_group import ProcessGroup, RankConfig, Share

if TYPE_CHECKING:
    from ..runner import Pending, Runner

Call = tuple[str, tuple[Any, ...]]  # a method of the runner, or "result" for the oldest step's samples


class RankServer:
    def __init__(self, orders: Connection[Any, Any]) -> None:
        self._orders = orders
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
            self._orders.send(Failed(reason))
            while True:  # an exit would break the others' links, and hide who failed first
                self._orders.recv()

    def _start(self) -> Runner:
        from ..startup.start import (
            start_runner,  # here, so that the engine hears of a library that fails to load
        )

        rank_config: RankConfig = self._orders.recv()
        options, rank = rank_config.options, rank_config.rank
        logging.basicConfig(format=f"nybble: {f'rank {rank}: ' if rank else ''}%(message)s")
        logging.getLogger("nybble").setLevel(logging.WARNING if rank else logging.INFO)
        runner, ready = start_runner(
            options, process_group=ProcessGroup(rank, options.tp, self._meet, rank_config.host)
        )
        self._orders.send((runner.limits, ready))
        return runner

    def _meet(self, share: Share) -> list[Any]:
        self._orders.send(share)
        values: list[Any] = self._orders.recv()
        return values

    def _serve(self, runner: Runner) -> NoReturn:
        pending: deque[Pending] = deque()
        while True:
            for name, arguments in self._orders.recv():
                self.calls_begun += 1
                if name == "result":
                    self._orders.send(pending.popleft().result())
                elif name in ("submit", "sample"):
                    pending.append(getattr(runner, name)(*arguments))
                elif name == "read_logits":
                    self._orders.send(runner.read_logits(*arguments))
                else:
                    getattr(runner, name)(*arguments)


def main() -> NoReturn:
    die_with_parent()
    for descriptor in sys.argv[1:]:
        os.set_inheritable(int(descriptor), False)
    server = RankServer(Connection(int(sys.argv[1])))
    threading.Thread(target=_answer, args=(Connection(int(sys.argv[2])), server), daemon=True).start()
    server.run()
    os._exit(0)  # tearing NCCL down can hang


def _answer(heartbeat: Connection[Any, Any], server: RankServer) -> NoReturn:
    with suppress(EOFError, OSError):
        while True:
            heartbeat.recv()
            heartbeat.send(server.calls_begun)
    os._exit(0)


if __name__ == "__main__":
    main()
