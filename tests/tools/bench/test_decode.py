"""`bench decode` on a clock that counts steps, so that its figures can be worked out by hand."""

import json
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from nybble.server.engine.runner import Runner
from nybble.tools.bench import decode, timing
from nybble.tools.bench.ceilings import Ceilings
from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.decoder import CONFIG


@pytest.fixture
def bench(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    monkeypatch.setattr(decode, "measure_ceilings", lambda backend: Ceilings(1.0, 0.5, 0.005))
    command = ["bench", "decode", str(tmp_path), "--random-weights", "--no-peers"]
    return lambda flags: CliRunner().invoke(nybble, [*command, *flags.split()])


def test_the_timed_steps_are_whole_batches_of_single_tokens(bench, monkeypatch):
    """A step takes 10 ms."""
    steps, readings, submit = [], [], Runner.submit

    def clock():
        readings.append(len(steps))
        return len(steps) / 100

    monkeypatch.setattr(Runner, "submit", lambda self, spans: steps.append(spans) or submit(self, spans))
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=clock))
    report = json.loads(bench("--device cpu --batch 1,20 --context 128 --steps 5 --json").stdout)
    assert report["device"].startswith("cpu (") and report["warning"] is None

    timed = [span for step in steps[readings[-10] : readings[-1]] for span in step]
    assert [span.stop - span.start for span in timed] == [1] * 100
    one, twenty = report["rows"]
    assert (one["step_ms"], one["tokens_per_s"], twenty["tokens_per_s"]) == pytest.approx((10, 100, 2000))
    assert twenty["prefill_tokens_per_s"] == pytest.approx(256 * 100)  # full steps, so no prefix hits
    assert twenty["mean_context"] == pytest.approx(sum(span.stop for span in timed) / 100)

    weights, kv_token = 2 * 128 * (256 + 128 + 3 * 256) + 320 * 128, 2 * 2 * 64
    assert twenty["step_bytes"] == round(4 * weights + 2 * kv_token * 20 * twenty["mean_context"])
    assert twenty["step_flops"] == round(2 * 20 * (weights + 2 * kv_token * twenty["mean_context"]))
    assert one["floor_share"] == pytest.approx(one["step_bytes"] / 1e9 / 0.01)
    assert twenty["floor_share"] == pytest.approx(max(twenty["step_bytes"], twenty["step_flops"] / 5) / 1e7)


def test_the_breakdown_has_every_launch_of_a_step(bench, monkeypatch):
    monkeypatch.setattr(decode, "seconds_each", lambda backend, launches: 1e-3)
    flags = "--device cpu --batch 1,9 --context 4 --steps 1 --breakdown"
    one, nine = json.loads(bench(f"{flags} --json").stdout)["rows"]
    fused = dict.fromkeys(["qkv", "attend", "o", "gate_up", "down"], 2) | {
        "gather": 1,
        "head": 1,
        "sample": 1,
    }
    assert one["kernel_ms"] == fused
    assert nine["kernel_ms"] == fused | {"add_norm": 3}
    *_, norms, rest = bench(flags).stdout.splitlines()
    assert norms.split()[:3] == ["add_norm", "-", "3.00"] and rest.startswith("the rest")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--context 1000", "this model takes 1024: lower --context"),
        ("--context 64 --turn 1000", "this model takes 1024: lower --context or --turn"),
        ("--batch 8 --kv-tokens 512", "a batch of 8 needs 2048 tokens of KV, and the pool holds 512"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_remedy(bench, flags, words):
    result = bench(f"--device cpu {flags}")
    assert result.exit_code == 1 and words in result.output


def test_several_ranks_are_refused(bench):
    result = bench("--tp 2")
    assert result.exit_code == 2 and "--tp" in result.output


def test_the_floor_counts_only_chosen_experts_and_keys_within_the_window(bench, tmp_path):
    mixture = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 3}
    (tmp_path / "config.json").write_text(json.dumps({**CONFIG, **mixture, "sliding_window": 10}))
    (row,) = json.loads(bench("--device cpu --batch 2 --context 20 --steps 1 --breakdown --json").stdout)[
        "rows"
    ]
    weights = 2 * 128 * (256 + 128 + 32 + 3 * 3 * 256) + 320 * 128  # the router fills a strip
    assert row["step_bytes"] == 4 * weights + 2 * 2 * 2 * 64 * 2 * 10
    assert {"router", "route", "gate_up", "down", "combine"} < set(row["kernel_ms"])


def test_batch_invariance_is_timed_beside_the_default(bench, monkeypatch):
    """A step takes 10 ms, or 40 in that mode."""
    seconds, submit = [], Runner.submit

    def timed(self, spans):
        seconds.append(0.04 if self.decoder.capacity.batch_invariant else 0.01)
        return submit(self, spans)

    monkeypatch.setattr(Runner, "submit", timed)
    clocks = SimpleNamespace(perf_counter=lambda: sum(seconds))
    monkeypatch.setattr(timing, "time", clocks)
    flags = "--device cpu --batch 2 --context 4 --steps 1"
    heading, row = bench(f"{flags} --batch-invariant").stdout.splitlines()[-2:]
    assert heading.split()[-4:] == ["invariant", "tok/s", "invariant", "prefill"]
    assert (row.split()[2], *row.split()[-4:]) == ("200", "50.0", "(25%)", "200", "(25%)")
    assert "invariant" not in bench(flags).stdout


def test_a_turn_computes_only_its_new_tokens(bench, monkeypatch):
    """A token takes 1 ms."""
    spans, submit = [], Runner.submit
    monkeypatch.setattr(Runner, "submit", lambda self, step: spans.extend(step) or submit(self, step))
    clock = SimpleNamespace(perf_counter=lambda: sum(span.stop - span.start for span in spans) / 1000)
    monkeypatch.setattr(timing, "time", clock)
    report = json.loads(bench("--device cpu --batch 2 --context 130 --steps 1 --turn 9 --json").stdout)
    assert report["rows"][0]["turn_ms"] == pytest.approx(2 * 9)
    assert {(span.start, span.stop) for span in spans[-10:]} == {(128, 137)}


def test_a_hybrids_steps_are_whole_batches_and_its_floor_counts_each_state_twice(
    bench, tmp_path, monkeypatch
):
    """Its prompts take several steps, and have no prefix cache."""
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "head_dim": 64}
    hybrid = {"model_type": "qwen3_5_text", "full_attention_interval": 2, **heads}
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | hybrid))
    steps, submit = [], Runner.submit
    monkeypatch.setattr(Runner, "submit", lambda self, spans: steps.append(spans) or submit(self, spans))
    (row,) = json.loads(bench("--device cpu --batch 6 --context 130 --steps 2 --breakdown --json").stdout)[
        "rows"
    ]
    assert all([span.stop - span.start for span in step] == [1] * 6 for step in steps[-4:])
    assert {"qkvz", "ab", "delta_net", "delta_out", "attend"} < set(row["kernel_ms"])

    mixers, mlp = 128 * (768 + 32 + 256) + 128 * (384 + 128), 3 * 128 * 256  # a and b fill a strip
    state, kv_token = 2 * 4 * (128 * 128 + 9 * 128), 2 * 2 * 64
    wanted = 4 * (mixers + 2 * mlp + 320 * 128) + 6 * (2 * state + kv_token * row["mean_context"])
    assert row["step_bytes"] == round(wanted)

    steps.clear()
    assert bench("--device cpu --batch 2 --context 200 --steps 1 --turn 9").exit_code == 0
    assert {(span.start, span.stop) for step in steps[-2:] for span in step} == {(128, 201)}
