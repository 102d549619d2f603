"""Every comparison of `nybble gpu-check` fails on a card that computes nothing, and for that reason alone.

Start-up trusts the card, or its own refusal would hide the comparisons that come after it.
"""

import json
import os
import re

import pytest

from nybble.tools.gpu_check.command import STAGES

exhaustive = pytest.mark.exhaustive

EVERY_CASE = r"^(\d+) of \1 cases are wrong"
LOGPROBS = r"^\d+ log-probabilities are within \S+ of the CPU's"
REPEATS = r"^two different inputs gave the same output"
MODELS = rf"{LOGPROBS}|^embeddings are within|^log-probabilities move by|^only 1 of \d+ log-prob"
FINDINGS = {
    "driver": r"came back|the kernel saw|before the copy|capturing ran|wrong sums",
    "ptx": r"^\d+ of \d+ values differ",
    "kernels": rf"{EVERY_CASE}|{REPEATS}",
    "heads256": rf"{EVERY_CASE}|{REPEATS}|{MODELS}",
    "wide": rf"{EVERY_CASE}|{REPEATS}|{MODELS}",
    "formats": rf"{EVERY_CASE}|{LOGPROBS}",
    "hybrid": rf"{EVERY_CASE}|{REPEATS}|{MODELS}",
    "models": MODELS,
    "ranks": LOGPROBS,
    # CuPy's arrays need CUDA's runtime, so a warning would fail these whatever the comparison said.
    "quantize": r"^KL is 0 after",
    "sanitizer": rf"Failed: {EVERY_CASE[1:]}",
}
BENCHMARKS = ("bench", "sweeps")
NO_COMPARISON = {"allocation", "compile"}
NO_KERNEL = {"copies and fills", "events"}
SLOW = ("kernels", "formats", "heads256", "wide", "models", "hybrid")  # .ci/run has these too, on the H100
CARDS = {
    "H100": {},
    "H100-that-keeps-copies": {"STUB_KEEPS": "1"},
    "T4": {"STUB_ARCH": "75", "STUB_SMS": "40", "STUB_SHARED": str(64 << 10), "STUB_MIB": "15000"},
    "RTX-4090": {"STUB_ARCH": "89", "STUB_SMS": "128", "STUB_SHARED": str(99 << 10), "STUB_MIB": "23000"},
}
TOO_OLD = {("T4", "heads256"), ("T4", "wide"), ("T4", "hybrid")}


@pytest.fixture
def gpu_check(nybble, tmp_path):
    """Its compute-sanitizer runs the program, and finds no fault of its own."""
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text(
        '#!/bin/bash\nwhile [[ $1 == --* ]]; do shift 2; done\necho "ERROR SUMMARY: 0 errors"\n"$@"\n'
    )
    sanitizer.chmod(0o755)

    def run(stage, **variables):
        path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
        done = nybble("gpu-check", stage, "--patience=20", "--out", tmp_path / "out", PATH=path, **variables)
        _machine, *results = map(json.loads, (tmp_path / "out/results.jsonl").read_text().splitlines())
        assert results, done.stdout
        return done.returncode, results

    return run


def test_only_the_benchmarks_compare_nothing():
    assert {stage.name for stage in STAGES} == {*FINDINGS, *BENCHMARKS}


@pytest.mark.parametrize(
    "stage", [pytest.param(it, marks=exhaustive if it in SLOW else ()) for it in FINDINGS]
)
@pytest.mark.parametrize("card", [pytest.param(it, marks=() if it == "H100" else exhaustive) for it in CARDS])
def test_every_comparison_fails(gpu_check, tmp_path, card, stage):
    status, results = gpu_check(stage, **CARDS[card])
    if (card, stage) in TOO_OLD:
        assert [result["status"] for result in results] == ["skip"] and status == 0
        return
    passing = NO_COMPARISON | (NO_KERNEL if "STUB_KEEPS" in CARDS[card] else set())
    for result in results:
        if result["check"] in passing:
            assert result["status"] == "pass", result
        else:
            assert result["status"] == "fail", result
            assert stage == "sanitizer" or re.search(FINDINGS[stage], result["detail"], re.MULTILINE), result
    if stage == "sanitizer":  # whose reports are cut short
        assert len(re.findall(FINDINGS[stage], (tmp_path / "out/workers.log").read_text())) == len(results)
    assert status == 1


@exhaustive
@pytest.mark.parametrize("stage", BENCHMARKS)
def test_every_benchmark_runs(gpu_check, stage):
    status, results = gpu_check(stage)
    assert [result for result in results if result["status"] != "pass"] == [] and status == 0
