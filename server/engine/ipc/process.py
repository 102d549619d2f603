"""The engine process. It inherits two sockets from the front process: for messages, and for heartbeats.

The step loop has an interpreter to itself, so that HTTP and tokenizing never delay a step.
"""

from __future__ import annotations

import time
import traceback
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, NoReturn

import msgspec

from .... import NybbleError
from ...limits import LOAD_STALL_SECONDS
from ...log import start_log
from .messages import EngineOptions, Failed, Generate, Stats, StepOutputs, TokenBytes
from .spawn import attach_to_parent
from .watchdog import Heartbeat
from .wire import Channel, Command, FrontDisconnected

if TYPE_CHECKING:
    from ..loop import StepLoop

_COMMANDS: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)


def main() -> None:
    messages, heartbeats = attach_to_parent()
    channel = Channel(messages)
    heartbeat = Heartbeat(heartbeats, lambda: channel.waiting)
    start_log("plain")  # until the options come

    with suppress(FrontDisconnected):
        try:
            serve(channel, _start(channel, heartbeat))
        except NybbleError as error:
            channel.send(Failed(str(error)))
        except Exception as error:
            traceback.print_exc()
            channel.send(Failed(f"the engine failed with {type(error).__name__}: {error}"))
        while True:  # until the front process has read the reason, and disconnected
            channel.receive()


def serve(channel: Channel, loop: StepLoop) -> NoReturn:
    reported = loop.stats
    while True:
        reported = run_iteration(channel, loop, reported)


def run_iteration(channel: Channel, loop: StepLoop, reported: Stats) -> Stats:
    """Apply every command that has arrived, run a step, and send its outputs. Sleep when there is no work.

    `reported` and the result are the stats that were last sent to the front process.
    """
    while body := (channel.poll() if loop.busy or loop.stats != reported else channel.receive()):
        command = _COMMANDS.decode(body)
        if isinstance(command, Generate):
            loop.add(command)
        else:
            loop.cancel(command.id, command.choice)
    outputs = loop.step() if loop.busy else []
    stats = loop.stats
    if outputs or stats != reported:
        channel.send(StepOutputs(outputs, stats))
    return stats


def _start(channel: Channel, heartbeat: Heartbeat) -> StepLoop:
    heartbeat.track(_cpu_seconds, LOAD_STALL_SECONDS, loading=True)
    # Imported here, so that a library that fails to load is reported to the front process.
    from ..distributed.group import RankGroup
    from ..executor import is_distributed, start_model
    from ..loop import StepLoop

    options = msgspec.msgpack.decode(channel.receive(), type=EngineOptions)
    start_log(options.log_format)
    if is_distributed(options):  # the ranks do the work, and have watchdogs of their own
        heartbeat.track(_cpu_seconds, loading=True)
    pieces = cache(lambda: msgspec.msgpack.decode(channel.receive(), type=TokenBytes | None))
    runner, ready = start_model(options, lambda: sent.known_tokens if (sent := pieces()) else None)
    if isinstance(runner, RankGroup):
        channel.while_idle = runner.supervisor.check
    loop = StepLoop(runner, pieces=pieces(), prefix_cache=ready.prefix_cache)
    heartbeat.track(lambda: loop.steps, ready.step_seconds)
    channel.send(ready)
    return loop


def _cpu_seconds() -> float:
    """Of all threads but the heartbeat's. Loading that is only slow uses some, and a hang uses none."""
    return round(time.process_time() - time.thread_time(), 2)


if __name__ == "__main__":
    main()
