"""Stages with planted failures, crashes and hangs, run in real workers."""

import json
import os
import pkgutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from nybble import NybbleError
from nybble.tools.gpu_check import stages
from nybble.tools.gpu_check.command import STAGES
from nybble.tools.gpu_check.results import Results
from nybble.tools.gpu_check.supervisor import Stage, run_stages

PRELUDE = """
import logging, os, signal, subprocess, time
from nybble.gpu.driver import DeviceError
from nybble.tools.gpu_check.check import Check, CheckSkipped, require

def fine(target): return str(os.getpid())
def wrong(target): require(False, "2 is not 3")
def sticky(target): raise DeviceError("CUDA_ERROR_ILLEGAL_ADDRESS")
def absent(target): raise CheckSkipped("install it")
def falls_back(target): return logging.getLogger("nybble.gpu").warning("WARNING: slower") or "right"
def crash(target): os.kill(os.getpid(), signal.SIGSEGV)
def reads_results(target): return (target.out / "report.txt").read_text()
def hang(target):
    (target.out / "draft").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
    (target.out / "draft").rename(target.out / "child")
    time.sleep(600)
"""
PATIENT = 300


@pytest.fixture
def stage(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    def write(name, checks, seconds=PATIENT, check_seconds=PATIENT):
        listed = ", ".join(f"Check({check!r}, lambda: {check}(target))" for check in checks.split())
        (tmp_path / f"stage_{name}.py").write_text(f"{PRELUDE}\ndef checks(target): return [{listed}]\n")
        return Stage(name, f"stage_{name}", seconds, check_seconds)

    return write


def run(folder, *stages):
    results = Results(folder)
    run_stages(stages, "emulator", results)
    results.summarize(0)
    machine, *rows = map(json.loads, (folder / "results.jsonl").read_text().splitlines())
    assert {"card", "driver", "NVRTC", "CuPy"} <= set(machine["machine"])
    assert bool(results.failed) == any(row["status"] == "fail" for row in rows)
    return rows


def wait_until(condition):
    deadline = time.monotonic() + PATIENT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] == "Z"
    except OSError:
        return True


def test_no_fault_hides_a_later_check_or_stage(stage, tmp_path, capsys):
    rows = run(
        tmp_path,
        stage("a", "fine wrong falls_back absent fine sticky fine crash hang fine", check_seconds=2),
        Stage("missing", "no_such_stage", PATIENT, PATIENT),
        stage("b", "reads_results"),
    )
    assert [row["status"] for row in rows] == [
        "pass",
        "fail",
        "fail",
        "skip",
        "pass",
        "fail",
        "pass",
        "fail",
        "fail",
        "pass",
        "fail",
        "pass",
    ]
    first, wrong, fallback, absent, second, sticky, third, crash, hang, _, missing, last = (
        row["detail"] for row in rows
    )
    assert first == second != third  # a wrong answer keeps the process, and a device's error does not
    assert (wrong, absent, sticky) == ("2 is not 3", "install it", "CUDA_ERROR_ILLEGAL_ADDRESS")
    assert "slower" in fallback and "Segmentation fault" in crash and "no result in 2 s" in hang
    assert "no_such_stage" in missing
    assert "FAIL" in last and "missing: start" in last  # on disk before the run was over
    assert "in hang" in (tmp_path / "workers.log").read_text()
    wait_until(lambda: has_ended((tmp_path / "child").read_text()))

    printed = capsys.readouterr().out
    assert printed == (tmp_path / "report.txt").read_text()
    assert "5 passed, 6 failed, 1 skipped" in printed


def test_a_stage_out_of_time_fails_what_it_did_not_reach(stage, tmp_path):
    rows = run(tmp_path, stage("a", "hang fine", seconds=3), stage("b", "fine"))
    outcomes = [(row["stage"], row["status"]) for row in rows]
    assert outcomes[-1] == ("b", "pass") and set(outcomes[:-1]) == {("a", "fail")}


def test_every_stage_is_listed_and_ends_within_four_minutes():
    assert {stage.name for stage in STAGES} == {
        module.name for module in pkgutil.iter_modules(stages.__path__)
    }
    assert max(stage.seconds for stage in STAGES) + 10 < 4 * 60


def test_stopping_the_command_stops_its_workers(stage, tmp_path):
    stage("a", "hang")
    script = (
        "from nybble.tools.gpu_check import command as c;"
        "c.STAGES[:] = [c.Stage('a', 'stage_a', 600, 600)]; c.gpu_check()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, "--device", "emulator", "--out", tmp_path]
    ) as command:
        try:
            wait_until((tmp_path / "child").exists)
        finally:
            command.terminate()
    assert command.returncode == 128 + signal.SIGTERM
    wait_until(lambda: has_ended((tmp_path / "child").read_text()))


def gpu_check(*arguments):
    command = [sys.executable, "-m", "nybble", "gpu-check", *arguments]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=PATIENT)


def test_the_command_runs_the_stages_named_and_a_skip_is_not_a_pass(tmp_path):
    result = gpu_check("sanitizer", "driver", "--device", "emulator", "--out", tmp_path)
    assert result.returncode == 0
    assert "\n6 passed, 0 failed, 3 skipped" in result.stdout and "use --device cuda" in result.stdout


def test_with_no_card_the_command_fails_and_says_why(tmp_path):
    result = gpu_check("driver", "--out", tmp_path)
    assert result.returncode == 1 and "driver: start" in result.stdout
    assert "Traceback" not in result.stdout + result.stderr


def test_a_folder_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    result = gpu_check("--out", tmp_path / "file")
    assert result.returncode == 1 and "give another --out" in result.stderr


@pytest.mark.parametrize("name", ["report.txt", "results.jsonl", "workers.log", "kernels.png"])
def test_a_file_that_is_not_an_earlier_runs_is_kept(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(NybbleError, match=f"{name} is not an earlier check's.*--out"):
        Results(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    Results(tmp_path / "new").summarize(0)
    Results(tmp_path / "new")
    assert (tmp_path / "new/report.txt").read_text() == ""
