"""What the watchdog concludes, tick by tick, on beats that the test writes."""

import os
import signal
import socket
import sys
import time

import pytest

from nybble.server.engine.ipc import watchdog
from nybble.server.engine.ipc.spawn import ChildProcess, describe_exit
from nybble.server.engine.ipc.watchdog import BEAT, Watchdog
from nybble.server.limits import UNHEALTHY_SECONDS
from nybble.server.orphans import kill_group

TICKS = round(1 / watchdog.BEAT_SECONDS)  # in a second


class Watched:
    def __init__(self, ours, theirs):
        self.activity = lambda: "still"
        self.watchdog, self.child = Watchdog(ours, lambda: self.activity()), theirs

    @property
    def unresponsive(self):
        return self.watchdog.silent_seconds >= UNHEALTHY_SECONDS

    def run(self, seconds, beat=lambda: None):
        """The hang and the whole seconds until it came, or None."""
        for tick in range(1, seconds * TICKS + 1):
            if fields := beat():
                self.child.sendall(BEAT.pack(*fields))
            if hang := self.watchdog.tick():
                return hang, tick // TICKS
        return None


@pytest.fixture
def watched():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield Watched(ours, theirs)


def test_silence_fails_health_and_then_is_a_hang_even_before_the_first_beat(watched):
    assert watched.run(2) is None and not watched.unresponsive
    assert watched.run(2) is None and watched.unresponsive
    assert watched.run(1, lambda: (True, 0, 600)) is None and not watched.unresponsive
    assert watched.run(60) == ("gave no sign of life for 10 s", 10)


@pytest.mark.parametrize(
    ("loading", "words"), [(False, "a step within 60 s"), (True, "no work for 60 s during start-up")]
)
def test_slow_progress_may_take_for_ever_and_none_may_not(watched, loading, words):
    for mark in range(20):
        assert watched.run(59, lambda mark=mark: (loading, mark, 60)) is None
    hang, seconds = watched.run(600, lambda: (loading, 20, 60))
    assert words in hang and seconds == 60


def test_a_call_that_holds_the_gil_has_a_whole_steps_time(watched):
    watched.activity = object
    watched.run(1, lambda: (False, time.monotonic(), 60))
    assert watched.run(59) is None and not watched.unresponsive
    assert "--step-timeout" in watched.run(2)[0]


def test_a_child_that_works_without_beating_is_not_silent(watched):
    watched.activity = iter([1, 2, 3, 3]).__next__
    silences = [watched.watchdog.tick() or watched.watchdog.silent_seconds for _ in range(4)]
    assert silences[1:] == [0, 0, watchdog.BEAT_SECONDS]


def test_a_beat_may_arrive_in_parts_as_it_can_over_tcp(watched):
    data = b"".join(BEAT.pack(False, progress, 60) for progress in (1, 2, 3))
    watched.child.sendall(data[:-5])
    assert [watched.watchdog.read(), watched.watchdog.read()] == [(False, 2, 60), None]
    watched.child.sendall(data[-5:])
    assert watched.watchdog.read() == (False, 3, 60)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_activity_changes_while_a_process_works_and_not_once_it_is_stopped(tmp_path):
    (tmp_path / "spin.py").write_text("while True: pass")
    spinner = ChildProcess("spin", [], {"PYTHONPATH": str(tmp_path)})
    try:
        before = spinner.activity()
        time.sleep(0.05)
        assert spinner.activity() != before
        os.kill(spinner.pid, signal.SIGSTOP)
        os.waitpid(spinner.pid, os.WUNTRACED)
        before = spinner.activity()
        time.sleep(0.05)
        assert spinner.activity() == before is not None
    finally:
        kill_group(spinner.pid)
    assert spinner.wait() == -signal.SIGKILL and spinner.activity() is None


def test_a_signal_with_no_name_is_given_by_number():
    assert describe_exit(-40) == "was ended by signal 40"
