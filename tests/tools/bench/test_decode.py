"""`bench decode` on a clock that counts steps, so that its figures can be worked out by hand."""

import json
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from nybble.models.synthetic import CONFIG
from nybble.server.engine.runner import Runner
from nybble.tools.bench import decode
from nybble.tools.cli import nybble


@pytest.fixture
def bench(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    monkeypatch.setattr(decode, "measure_bandwidth", lambda driver: 1e9)
    command = ["bench", "decode", str(tmp_path), "--random-weights"]
    return lambda flags: CliRunner().invoke(nybble, [*command, *flags.split()])


def test_the_timed_steps_are_whole_batches_of_single_tokens(bench, monkeypatch):
    steps, readings, submit = [], [], Runner.submit

    def clock():
        readings.append(len(steps))
        return len(steps) / 100

    monkeypatch.setattr(Runner, "submit", lambda self, spans: steps.append(spans) or submit(self, spans))
    monkeypatch.setattr(decode, "time", SimpleNamespace(perf_counter=clock))
    report = json.loads(bench("--device cpu --batch 1,20 --context 128 --steps 5 --json").stdout)
    assert report["device"] == "cpu" and report["warning"] is None

    timed = [span for step in steps[readings[-2] : readings[-1]] for span in step]
    assert [span.stop - span.start for span in timed] == [1] * 100
    one, twenty = report["rows"]
    assert (one["step_ms"], one["tokens_per_s"], twenty["tokens_per_s"]) == pytest.approx((10, 100, 2000))
    assert twenty["prefill_tokens_per_s"] == pytest.approx(256 * 100)  # full steps, so no prefix hits
    assert twenty["mean_context"] == pytest.approx(sum(span.stop for span in timed) / 100, abs=1)

    weights, kv_token = 2 * 128 * (256 + 128 + 3 * 256) + 320 * 128, 2 * 2 * 64
    assert twenty["step_bytes"] == round(4 * (weights + kv_token * 20 * twenty["mean_context"]))
    assert twenty["floor_share"] == pytest.approx(twenty["step_bytes"] / 1e9 / 0.01)


def test_the_emulator_says_that_its_times_mean_nothing(bench):
    lines = bench("--device emulator --batch 2 --context 5 --steps 1").stdout.splitlines()
    assert lines[0].startswith("Emulated sm_90") and "nothing about a GPU" in lines[1]
    assert "ms a step" in lines[3] and lines[4].startswith("2 ")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--context 1000", "this model takes 1024: lower --context"),
        ("--batch 8 --kv-tokens 512", "a batch of 8 needs 2048 tokens of KV, and the pool holds 512"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_remedy(bench, flags, words):
    result = bench(f"--device cpu {flags}")
    assert result.exit_code == 1 and words in result.output
