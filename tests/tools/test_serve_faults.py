"""Each process of a server is killed or frozen, and the engine is made to hang. Linux only."""

import json
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support.ranks import is_alive
from support.served import downloading, launched, served, wait_for_all_to_end

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds the processes in /proc")

FLAGS = ("--device", "cpu", "--kv-tokens", "65536")
ENDLESS = {"prompt": "X", "max_tokens": 30_000, "ignore_eos": True}
KILL, STOP = signal.SIGKILL, signal.SIGSTOP
MODULES = {"engine": "engine.ipc.process", "rank": "distributed.process", "grammar": "grammar.worker"}
SLOW = [pytest.mark.exhaustive, pytest.mark.faults]

# From docs/reliability.md: a kill is handled in 5 s, and a freeze in 10 s of silence and 10 more.
SILENCE, MARGINS = 10, {KILL: 5, STOP: 10}
SHORT_SILENCE = 3


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=32768)


@pytest.fixture
def silence(request, tmp_path_factory, monkeypatch):
    """The server's limit on silence. The further cases shorten it, which saves them most of their time."""
    if not request.node.get_closest_marker("exhaustive"):
        return SILENCE
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(
        f"import nybble.server.limits as it\nit.UNHEALTHY_SECONDS, it.SILENCE_SECONDS = 1, {SHORT_SILENCE}"
    )
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    return SHORT_SILENCE


def slowdown():
    """How many times longer work takes at this moment than it would on an idle machine."""
    wall, cpu = time.monotonic(), time.thread_time()
    while time.thread_time() < cpu + 0.1:
        pass
    return (time.monotonic() - wall) / 0.1


def assert_on_time(number, since, silence=SILENCE):
    """A timer is the same on a busy machine. Only the margin, in which processes work and exit, stretches."""
    taken, timer = time.monotonic() - since, silence if number == STOP else 0
    print(f"{taken:.1f} s")
    assert timer - 1 < taken, "it was ended early"
    assert taken < timer + MARGINS[number] or taken < timer + MARGINS[number] * slowdown()


def cause(number, silence):
    """What the error must say, which shows that this timer, and no other, has fired."""
    return "was ended by SIGKILL" if number == KILL else f"gave no sign of life for {silence} s"


def cases(*rows, by_default=()):
    return [
        pytest.param(
            *row,
            id="-".join(getattr(part, "name", part) for part in row),
            marks=() if row in by_default else SLOW,
        )
        for row in rows
    ]


def find(server, target, count=1):
    """The last of so many such processes, as soon as they exist."""

    def found():
        return [pid for pid, command in server.family().items() if MODULES[target] in command]

    server.wait_until(lambda: len(found()) >= count)
    return found()[-1]


def begin_stream(server):
    stream = server.open("/v1/completions", ENDLESS | {"stream": True})
    stream.readline()
    return stream


def last_error(stream):
    with stream:
        *_, event, done = filter(bytes.strip, stream)
    assert done == b"data: [DONE]\n"
    return json.loads(event.removeprefix(b"data: "))["error"]["message"]


def matching(pattern):
    return {"prompt": "X", "response_format": {"type": "regex_schema", "regex_schema": pattern}}


@pytest.mark.parametrize(
    ("target", "number", "moment"),
    cases(
        *[
            (target, number, moment)
            for target in ("engine", "engine of ranks", "rank")
            for number in (KILL, STOP)
            for moment in ("start", "idle", "step")
        ],
        by_default=[("engine", STOP, "step")],
    ),
)
def test_a_lost_process_ends_the_requests_and_the_server(model, silence, target, number, moment):
    with launched(model, *FLAGS, "--tp", "1" if target == "engine" else "2") as server:
        pid = find(server, "engine") if target == "engine" else find(server, "rank", 2)
        pid = find(server, "engine") if target == "engine of ranks" else pid
        if moment != "start":
            server.wait_until(lambda: server.health() == 200)
        stream = begin_stream(server) if moment == "step" else None
        family, began = server.family(), time.monotonic()
        os.kill(pid, number)

        if number == STOP and target != "rank" and moment != "start":
            server.wait_until(lambda: server.health() == server.health("/ready") == 503)
        error = stream and last_error(stream)
        assert server.exit_status() == 1
        wait_for_all_to_end(family)
        assert_on_time(number, began, silence)
        reason = server.log.splitlines()[-1]
        name = "rank 1" if target == "rank" else "the engine process"
        assert reason.startswith(f"Error: {name} {cause(number, silence)}")
        assert reason.endswith(error or "") and "Traceback" not in server.log


@pytest.mark.parametrize("number", [KILL, pytest.param(STOP, marks=SLOW)])
def test_an_engine_lost_during_a_download_does_not_wait_for_it(tmp_path, monkeypatch, silence, number):
    with downloading(tmp_path, monkeypatch) as server:
        engine, began = find(server, "engine"), time.monotonic()
        os.kill(engine, number)
        assert server.exit_status() == 1
        assert_on_time(number, began, silence)
        assert server.log.startswith(f"Error: the engine process {cause(number, silence)}")
        assert not is_alive(engine)


@pytest.mark.parametrize(
    ("others", "moment"),
    cases(
        *[(others, moment) for others in ("running", "frozen") for moment in ("start", "idle", "step")],
        by_default=[("frozen", "idle")],
    ),
)
def test_nothing_outlives_a_killed_front(model, others, moment):
    with launched(model, *FLAGS, "--tp", "2" if moment != "idle" else "1") as server:
        if moment == "start":
            server.wait_until(lambda: "ranks are linked" in server.log)
        else:
            server.wait_until(lambda: server.health() == 200)
            server.post("/v1/completions", **matching("a"))
        stream = begin_stream(server) if moment == "step" else None
        family, began = server.family(), time.monotonic()
        assert len(family) == {"start": 3, "idle": 2, "step": 4}[moment]
        for pid in family if others == "frozen" else ():
            os.kill(pid, STOP)
        server.process.kill()
        wait_for_all_to_end(family)
        assert_on_time(KILL, began)
        if stream:
            stream.close()


@pytest.mark.parametrize("moment", cases(("start",), ("idle",), ("step",)))
def test_a_frozen_front_goes_on_when_it_is_woken(model, silence, moment):
    """For longer than the engine may be silent. It must not blame the engine for the time that has passed."""
    with launched(model, *FLAGS, "--step-timeout", str(silence)) as server:
        find(server, "engine")
        if moment != "start":
            server.wait_until(lambda: server.health() == 200)
        stream = begin_stream(server) if moment == "step" else None
        server.process.send_signal(STOP)
        time.sleep(silence + 2)
        server.process.send_signal(signal.SIGCONT)
        server.wait_until(lambda: server.health() == 200)
        if stream:
            with stream:
                assert all(b'"error"' not in stream.readline() for _ in range(2000))
        time.sleep(1)
        assert server.post("/v1/completions", prompt="X")["choices"]


@pytest.mark.parametrize(
    ("number", "moment"),
    cases(*[(number, moment) for number in (KILL, STOP) for moment in ("start", "idle", "trial")]),
)
def test_a_lost_grammar_checker_is_replaced(model, number, moment):
    with served(model, *FLAGS) as server, ThreadPoolExecutor() as threads:
        if moment != "start":
            server.post("/v1/completions", **matching("a"))
        if moment == "idle":
            os.kill(checker := find(server, "grammar"), number)
        pattern = "a?" * 30_000 if moment == "trial" else "b"  # the first uses up its CPU time
        asked = threads.submit(server.open, "/v1/completions", matching(pattern))
        if moment != "idle":
            # A long trial is the child of the second queue's process.
            os.kill(checker := find(server, "grammar", 3 if moment == "trial" else 1), number)
        began = time.monotonic()
        with asked.result() as response:
            reply = json.load(response)
        assert_on_time(number, began)
        if moment == "trial":
            assert "too complex" in reply["error"]["message"]
        else:
            assert reply["choices"][0]["text"] == "b"
        assert not is_alive(checker) and server.health() == 200 and "Traceback" not in server.log


FREEZING_TRIAL = """
import os, pathlib, signal, sys
def freeze():
    if not (note := pathlib.Path({note!r})).exists():
        note.write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGSTOP)
if "nybble.server.text.grammar.worker" in sys.orig_argv:
    os.register_at_fork(after_in_child=freeze)
"""


@pytest.mark.exhaustive
@pytest.mark.faults
def test_so_is_a_trial_that_freezes_before_it_is_tied_to_its_parent(model, tmp_path, monkeypatch):
    """It holds the checker's pipes, so the checker's end alone would show nothing."""
    note = tmp_path / "frozen"
    (tmp_path / "sitecustomize.py").write_text(FREEZING_TRIAL.format(note=str(note)))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with served(model, *FLAGS) as server:
        assert server.post("/v1/completions", **matching("b"))["choices"][0]["text"] == "b"
        wait_for_all_to_end([int(note.read_text())])


FAULTY_ENGINE = """
import sys, time
if "nybble.server.engine.ipc.process" in sys.orig_argv:
    from nybble.gpu.driver import DeviceError
    from nybble.server.engine.runner import Runner
    from nybble.server.engine.scheduler import Scheduler

    submit, plan, steps = Runner.submit, Scheduler.plan, []

    def slow_and_then_faulty(self, spans):
        steps.append(time.sleep(0.5))
        if len(steps) == 8:
            {fault}
        return submit(self, spans)

    Runner.submit = slow_and_then_faulty
"""
TIMED_OUT = "the engine process did not finish a step within 2 s (see --step-timeout)"


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        pytest.param("time.sleep(600)", TIMED_OUT, id="waits"),
        pytest.param("raise DeviceError('an illegal address')", "an illegal address", id="device error"),
        pytest.param("sum(range(10**12))", TIMED_OUT, id="holds the GIL", marks=SLOW),
        pytest.param(
            "Scheduler.plan = lambda self, *_: plan(Scheduler(self._limits))",
            TIMED_OUT,
            id="plans nothing",
            marks=SLOW,
        ),
    ],
)
def test_a_busy_engine_is_healthy_and_a_stuck_one_is_ended(model, tmp_path, monkeypatch, fault, reason):
    """Its steps are slow, and all of one prompt: no token comes for longer than the timeout."""
    (tmp_path / "sitecustomize.py").write_text(FAULTY_ENGINE.format(fault=fault))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with served(model, *FLAGS, "--step-timeout", "2") as server:
        family, began = server.family(), time.monotonic()
        stream = server.open("/v1/completions", {"prompt": [1] * 4000, "stream": True})
        while time.monotonic() < began + 2.5:
            assert server.health() == 200
            time.sleep(0.1)
        assert reason == last_error(stream)
        assert time.monotonic() > began + 4, "it was ended before the fault"
        assert server.exit_status() == 1
        assert server.log.endswith(f"Error: {reason}\n") and not any(map(is_alive, family))
