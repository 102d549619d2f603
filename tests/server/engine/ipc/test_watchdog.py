"""The front's verdicts, tick by tick, on beats that the test writes."""

import os
import signal
import subprocess
import sys
import time

import pytest

from nybble.server.engine.ipc import watchdog
from nybble.server.engine.ipc.watchdog import BEAT, Watchdog, activity

TICKS = round(1 / watchdog.BEAT_SECONDS)  # in a second


class Watched:
    def __init__(self, ours, theirs):
        self.watchdog, self._pipe = Watchdog(ours, 0), theirs

    def run(self, seconds, beat=lambda: None):
        """The verdict and the whole seconds until it came, or None."""
        for tick in range(1, seconds * TICKS + 1):
            if fields := beat():
                os.write(self._pipe, BEAT.pack(*fields))
            if verdict := self.watchdog.tick():
                return verdict, tick // TICKS
        return None


@pytest.fixture
def watched(monkeypatch):
    monkeypatch.setattr(watchdog, "activity", lambda pid: "still")
    pipe = os.pipe()
    yield Watched(*pipe)
    for end in pipe:
        os.close(end)


def test_silence_is_doubted_and_then_ended_even_before_the_first_beat(watched):
    assert watched.run(2) is None and not watched.watchdog.doubt
    assert watched.run(2) is None and watched.watchdog.doubt
    assert watched.run(1, lambda: (True, 0, 600)) is None and not watched.watchdog.doubt
    assert watched.run(60) == ("the engine process gave no sign of life for 10 s", 10)


@pytest.mark.parametrize(
    ("loading", "words"), [(False, "a step within 60 s"), (True, "start-up did no work")]
)
def test_slow_progress_may_take_for_ever_and_none_may_not(watched, loading, words):
    for mark in range(20):
        assert watched.run(59, lambda mark=mark: (loading, mark, 60)) is None
    verdict, seconds = watched.run(600, lambda: (loading, 20, 60))
    assert words in verdict and seconds == 60


def test_a_call_that_holds_the_lock_has_a_whole_steps_time(watched, monkeypatch):
    monkeypatch.setattr(watchdog, "activity", lambda pid: object())
    watched.run(1, lambda: (False, time.monotonic(), 60))
    assert watched.run(59) is None and not watched.watchdog.doubt
    assert "--step-timeout" in watched.run(2)[0]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_activity_changes_while_a_process_works_and_not_once_it_is_stopped():
    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as spinner:
        try:
            before = activity(spinner.pid)
            time.sleep(0.05)
            assert activity(spinner.pid) != before
            spinner.send_signal(signal.SIGSTOP)
            os.waitpid(spinner.pid, os.WUNTRACED)
            before = activity(spinner.pid)
            time.sleep(0.05)
            assert activity(spinner.pid) == before is not None
        finally:
            spinner.kill()
    assert activity(spinner.pid) is None
