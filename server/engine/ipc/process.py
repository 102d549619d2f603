"""The engine's process: `python -P -m nybble.server.engine.ipc.process SOCKET BEATS`, two descriptors.

The step loop has an interpreter to itself, so that HTTP and tokenizing never hold up a step.
"""

from __future__ import annotations

import logging
import math
import os
import select
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, NoReturn

import msgspec

from .... import NybbleError
from ...limits import LOAD_STALL_SECONDS
from ...orphans import die_with_parent
from .messages import EngineOptions, Failed, Generate, News, Pieces, Stats
from .watchdog import BEAT, BEAT_SECONDS
from .wire import Channel, Command, FrontGone

if TYPE_CHECKING:
    from ..distributed.group import RankGroup
    from ..loop import StepLoop
    from ..runner import Runner

_COMMANDS: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)
_NAMING_SECONDS = 30.0  # for the ranks' own watch to come first, as it can say which of them has hung


class Heartbeat:
    """The engine's side of the watchdog. Its thread also ends the process when the front hangs up."""

    def __init__(self, channel: Channel, front: socket.socket, pipe: int) -> None:
        os.set_blocking(pipe, False)
        self._channel, self._front, self._pipe = channel, front, pipe
        self.expect(_work_done, LOAD_STALL_SECONDS, loading=True)
        threading.Thread(target=self._run, daemon=True).start()

    def expect(self, progress: Callable[[], float], seconds: float, *, loading: bool = False) -> None:
        """From now on `progress` must change so often, except while the engine waits for the front."""
        self._promise = loading, progress, seconds

    def _run(self) -> NoReturn:
        hang_up = select.poll()
        hang_up.register(self._front, select.POLLHUP)
        while not hang_up.poll(BEAT_SECONDS * 1000):
            loading, progress, seconds = self._promise
            mark = time.monotonic() if self._channel.waiting else progress()
            with suppress(BlockingIOError, BrokenPipeError):  # the front is frozen, or has stopped watching
                os.write(self._pipe, BEAT.pack(loading, mark, seconds))
        os._exit(0)  # even in mid-load or in a stuck step


def _work_done() -> float:
    """The other threads' CPU time. A load that is only slow uses some, and one that has hung uses none."""
    return round(time.process_time() - time.thread_time(), 2)


def main() -> None:
    die_with_parent()
    front, beats = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])
    for descriptor in (front.fileno(), beats):
        os.set_inheritable(descriptor, False)  # a compiler that outlives us must not hide our exit
    channel = Channel(front)
    heartbeat = Heartbeat(channel, front, beats)
    logging.basicConfig(format="nybble: %(message)s")
    logging.getLogger("nybble").setLevel(logging.INFO)

    with suppress(FrontGone):
        try:
            serve(channel, _start(channel, heartbeat))
        except NybbleError as error:
            channel.send(Failed(str(error)))
        except Exception as error:
            traceback.print_exc()
            channel.send(Failed(f"the engine failed with {type(error).__name__}: {error}"))
        while True:  # until the front has read why, and hung up
            channel.receive()


def serve(channel: Channel, loop: StepLoop) -> NoReturn:
    told = loop.stats
    while True:
        told = take_turn(channel, loop, told)


def take_turn(channel: Channel, loop: StepLoop, told: Stats) -> Stats:
    """Take every command that has come, run a step, and send what is new. Sleep when there is no work.

    `told` and the result are the stats that the front has last been sent.
    """
    while body := (channel.poll() if loop.busy or loop.stats != told else channel.receive()):
        command = _COMMANDS.decode(body)
        if isinstance(command, Generate):
            loop.add(command)
        else:
            loop.cancel(command.id, command.choice)
    outputs = loop.step() if loop.busy else []
    stats = loop.stats
    if outputs or stats != told:
        channel.send(News(outputs, stats))
    return stats


def _start(channel: Channel, heartbeat: Heartbeat) -> StepLoop:
    # Here, so that the front hears of a library that fails to load.
    from ..distributed.group import RankGroup
    from ..distributed.launch import start_model
    from ..loop import StepLoop

    options = msgspec.msgpack.decode(channel.receive(), type=EngineOptions)
    if options.tp > 1 or options.executor != "local":  # the work is in other processes, which are watched
        heartbeat.expect(_work_done, math.inf, loading=True)
    pieces = cache(lambda: msgspec.msgpack.decode(channel.receive(), type=Pieces | None))
    runner, ready = start_model(options, lambda: sent.known_tokens if (sent := pieces()) else None)
    if isinstance(runner, RankGroup):
        channel.while_idle = runner.children.check
    loop = StepLoop(runner, pieces=pieces())
    heartbeat.expect(lambda: loop.steps, _step_seconds(options, runner))
    channel.send(msgspec.structs.replace(ready, pages=runner.limits.pages))
    return loop


def _step_seconds(options: EngineOptions, runner: Runner | RankGroup) -> float:
    from ....gpu.cuda.device import KernelDevice
    from ..distributed.group import RankGroup
    from ..distributed.launch import step_seconds
    from ..startup.plan.device_info import is_gpu

    if isinstance(runner, RankGroup):
        return step_seconds(options, on_gpu=False) + _NAMING_SECONDS
    device = runner.decoder.device
    on_gpu = isinstance(device, KernelDevice) and is_gpu(device.driver)
    return step_seconds(options, on_gpu=on_gpu)


if __name__ == "__main__":
    main()
