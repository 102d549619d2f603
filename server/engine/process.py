"""The engine's process: `python -P -m nybble.server.engine.process SOCKET_DESCRIPTOR`.

The step loop has an interpreter to itself, so that HTTP and tokenizing never hold up a step.
"""

from __future__ import annotations

import logging
import os
import select
import socket
import sys
import threading
import traceback
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING, NoReturn

import msgspec

from ... import NybbleError
from .messages import EngineOptions, Failed, Generate, News, Pieces, Stats
from .wire import Channel, Command, FrontGone

if TYPE_CHECKING:
    from .loop import StepLoop

_COMMANDS: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)


def main() -> None:
    front = socket.socket(fileno=int(sys.argv[1]))
    front.set_inheritable(False)  # a compiler that outlives us must not hide our exit from the front
    threading.Thread(target=_exit_with, args=(front,), daemon=True).start()
    logging.basicConfig(format="nybble: %(message)s")
    logging.getLogger("nybble").setLevel(logging.INFO)

    channel = Channel(front)
    with suppress(FrontGone):
        try:
            serve(channel, _start(channel))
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
    """Take every command that has come, run a step, and send what is new. Sleep when there is no work."""
    while body := channel.poll() if loop.busy or loop.stats != told else channel.receive():
        command = _COMMANDS.decode(body)
        if isinstance(command, Generate):
            loop.add(command)
        else:
            loop.cancel(command.id)
    outputs, stats = loop.step() if loop.busy else [], loop.stats
    if outputs or stats != told:
        channel.send(News(outputs, stats))
    return stats


def _start(channel: Channel) -> StepLoop:
    # Here, so that the front hears of a library that fails to load.
    from .loop import StepLoop
    from .ranks.group import RankGroup
    from .ranks.launch import start_model

    options = msgspec.msgpack.decode(channel.receive(), type=EngineOptions)
    pieces = cache(lambda: msgspec.msgpack.decode(channel.receive(), type=Pieces | None))
    runner, ready = start_model(options, lambda: sent.known_tokens if (sent := pieces()) else None)
    if isinstance(runner, RankGroup):  # an idle rank has nothing to say but that it has ended
        for rank, orders in enumerate(runner.children.orders):
            channel.watch(orders.fileno(), partial(runner.children.receive, rank))
    channel.send(msgspec.structs.replace(ready, pages=runner.limits.pages))
    return StepLoop(runner, pieces=pieces())


def _exit_with(front: socket.socket) -> NoReturn:
    """End the process when the front closes its socket or dies, even in mid-load or in a stuck step."""
    poll = select.poll()
    poll.register(front, select.POLLHUP)
    poll.poll()
    os._exit(0)


if __name__ == "__main__":
    main()
