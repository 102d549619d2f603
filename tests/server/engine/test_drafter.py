"""A draft model or layer changes no answer. A wrong one would only be slow, so its drafts are checked too."""

from dataclasses import replace

import numpy as np
import pytest

from nybble.gpu.sampling import Sampling
from nybble.gpu.spans import VERIFY_ROWS, DrafterCosts
from nybble.server.engine import draft_costs
from nybble.server.engine.ipc.messages import EngineOptions, Generate
from nybble.server.engine.loop import StepLoop
from nybble.server.engine.startup.start import start_runner
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support import oracle
from support.oracle_draft import draft_logprobs
from support.ranks import BACKENDS, NUMPY, on_ranks
from support.speculation import FEW, PIECES, assert_same_answers, requests, run

SIZES = {"session_len": 192, "max_batch_size": 4, "kv_tokens": 512, "step_tokens": 64}
GREEDY = Sampling(temperature=0)
PROMPT = np.random.default_rng(0).integers(250, size=150).tolist()


def free(runner):
    """Costs at which it always drafts as many as it may."""
    return DrafterCosts(runner.limits.drafter.is_layer, pass_micros=(0,) * (VERIFY_ROWS + 1))


def loop_of(runner, **limits):
    return StepLoop(runner, replace(runner.limits, drafter=free(runner), **limits), PIECES)


def open_runner(folder, backend, draft=None, **options):
    kind = {"speculate": "draft", "draft_model": str(draft)} if draft else {"speculate": "mtp"}
    return start_runner(EngineOptions(folder=str(folder), **BACKENDS[backend], **kind, **SIZES | options))[0]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("other"), seed=5, num_hidden_layers=1)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("hybrid"), model_type="qwen3_5", draft_layer=True)


def test_biases_bans_penalties_and_a_grammar_come_out_the_same_across_preemption(model, other):
    runner = open_runner(model, "numpy", other, draft_tokens=3)
    _, loop = assert_same_answers(runner, requests(70), 1e-4, pages=5, drafter=free(runner))
    assert loop.preemptions


def test_a_request_may_name_tokens_that_the_draft_model_lacks(model, tmp_path):
    runner = open_runner(model, "numpy", write_checkpoint(tmp_path, vocab_size=192, num_hidden_layers=1))
    asked = Generate(
        0, [5, 310] * 4, 20, Sampling(1.1, 0.1, 0.1), {311}, min_tokens=20, logit_bias={5: 30, 312: 30}
    )
    plain, _ = assert_same_answers(runner, [asked], 1e-4, drafter=free(runner))
    assert 312 in [token.id for token in plain[0][0]]


def test_a_slot_that_is_reassigned_with_drafts_in_flight_is_not_rewound(model, other):
    runner = open_runner(model, "numpy", other, draft_tokens=3)
    loop, late = loop_of(runner, slots=2), Generate(2, PROMPT[:70], 2, GREEDY)
    wanted, _ = run(loop_of(runner), late)[2]
    for id in (0, 1):
        loop.add(Generate(id, [id], 6, GREEDY))
    while not loop._in_flight or not all(span.drafts for span in loop._in_flight[0].spans):
        loop.step()
    loop.cancel(0)
    got, _ = run(loop, late)[2]
    assert loop.stats.drafted > 0 == loop.stats.accepted
    assert [each.logprob for each in got] == pytest.approx([each.logprob for each in wanted], abs=1e-4)


def test_on_the_cpus_kernels_no_bit_changes(model, other, hybrid):
    for runner in (open_runner(model, "cpu", other), open_runner(hybrid, "cpu", draft_tokens=3)):
        assert_same_answers(runner, requests(14), 0, drafter=free(runner))


@pytest.mark.exhaustive
def test_on_the_kernels_with_a_packed_cache(model, other):
    runner = open_runner(model, "emulator", other, kv_cache="int8", draft_tokens=3)
    assert_same_answers(runner, requests(12)[:3], 0.05, drafter=free(runner))


@pytest.mark.parametrize("kind", ["model", pytest.param("layer", marks=pytest.mark.exhaustive)])
def test_on_two_ranks(kind, model, other, hybrid):
    flags = {"speculate": "draft", "draft_model": str(other)} if kind == "model" else {"speculate": "mtp"}
    with on_ranks(model if kind == "model" else hybrid, 2, **flags, draft_tokens=3, **NUMPY) as (runner, _):
        assert_same_answers(runner, requests(12), 1e-4, drafter=free(runner))


LONGROPE = {
    "max_position_embeddings": 256,
    "original_max_position_embeddings": 128,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 32, "long_factor": [4.0] * 32},
}


@pytest.mark.parametrize(
    "overrides",
    [{}, {"model_type": "mistral", "sliding_window": 24}, {"model_type": "phi3", **LONGROPE}],
    ids=["plain", "window", "longrope"],
)
def test_a_model_as_its_own_draft_is_always_right(overrides, tmp_path):
    """Through chunks, hits and preemption. Sampled drafts are right since they have the target's noise."""
    folder = write_checkpoint(tmp_path, **overrides)
    loop = loop_of(open_runner(folder, "numpy", folder), pages=4, step_tokens=32, step_samples=32)
    sampled = Sampling(1.3, 0.5, 0.2, temperature=0.9, top_k=40, top_p=0.9, seed=4)
    run(loop, Generate(0, PROMPT[:120], 45, GREEDY), Generate(1, PROMPT[100:], 85, sampled))
    run(loop, Generate(2, PROMPT[:70], 12, sampled, n=2))
    assert loop.preemptions and loop.stats.cache_hits >= 64
    assert loop.stats.accepted == loop.stats.drafted > 70


def record_passes(runner):
    """Each draft as it is made: its slot's tokens up to it, how many of those are drafts, and its sample."""
    drafter, read, seen = runner._drafter, runner.decoder.device.read, []
    plain_run, depth = drafter._run_pass, {}

    def recording(spans, *, first, plain):
        plain_run(spans, first=first, plain=plain)
        tokens, rejected, samples = (
            read(runner._tables.tokens),
            read(drafter._rejected),
            read(drafter._samples),
        )
        for span, sample in zip([each for each in spans if each.samples], samples, strict=False):
            depth[span.slot] = 0 if first else depth[span.slot] + 1
            text = tokens[span.slot, : span.stop - rejected[span.slot] + 1].tolist()
            seen.append((text, depth[span.slot], sample.copy()))

    drafter._run_pass = recording
    return seen


@pytest.mark.parametrize(
    ("family", "backend", "atol"),
    [
        ("qwen3_5", "numpy", 2e-4),
        ("glm4_moe", "numpy", 2e-4),
        pytest.param("qwen3_5", "emulator", 0.05, marks=pytest.mark.exhaustive),
        pytest.param("deepseek_v3", "emulator", 0.05, marks=pytest.mark.exhaustive),
    ],
)
def test_a_layers_drafts_are_the_oracles(family, backend, atol, tmp_path):
    """The second prompt hits a page, and goes on with another token than its last row had read."""
    folder = write_checkpoint(tmp_path, model_type=family, draft_layer=True)
    runner = open_runner(folder, backend, draft_tokens=3)
    loop, seen = loop_of(runner), record_passes(runner)
    for id, prompt in enumerate([PROMPT[:122], PROMPT[:64] + PROMPT[100:140]]):
        first = len(seen)
        run(loop, Generate(id, prompt, 14, GREEDY, logit_bias={5: 30.0, 6: 30.0}))
        chains = [index for index in range(first, len(seen)) if seen[index][1] == 2]
        for last in (chains[0], *chains[-2:]):
            text = seen[last][0]
            wanted = draft_logprobs(folder, text[:-2], text[-2:])[-3:]
            for row, (_, _, sample) in zip(wanted, seen[last - 2 : last + 1], strict=True):
                assert sample["logprob"] == pytest.approx(row[sample["token"]], abs=atol)
                assert row[sample["token"]] >= row[list(FEW)].max() - 2 * atol
    assert loop.stats.cache_hits == 64 and 0 < loop.stats.accepted < loop.stats.drafted


@pytest.mark.parametrize(
    ("backend", "atol"),
    [("numpy", 2e-4), ("cpu", 0.05), pytest.param("emulator", 0.05, marks=pytest.mark.exhaustive)],
)
def test_a_recurrent_models_drafts_are_the_oracles(backend, atol, hybrid, tmp_path):
    """After rejected drafts, which its state must not have taken, and after a hit, which it cannot use."""
    draft = write_checkpoint(tmp_path, model_type="qwen3_5", seed=3)
    runner = open_runner(hybrid, backend, draft, draft_tokens=3)
    loop, seen = loop_of(runner), record_passes(runner)
    for id, prompt in enumerate([PROMPT[:122], PROMPT[:100]]):
        run(loop, Generate(id, prompt, 14, GREEDY, logit_bias={5: 30.0, 6: 30.0}))
        last = max(index for index, (_, depth, _) in enumerate(seen) if depth == 2)
        wanted = oracle.logprobs(draft, seen[last][0][:-1])[-3:]
        for row, (_, _, sample) in zip(wanted, seen[last - 2 : last + 1], strict=True):
            assert sample["logprob"] == pytest.approx(row[sample["token"]], abs=atol)
    assert loop.stats.cache_hits == 64 and 0 < loop.stats.accepted < loop.stats.drafted


def test_steps_smaller_than_the_drafters_lag_still_let_it_catch_up(model):
    loop = loop_of(open_runner(model, "numpy", model), slots=1, step_tokens=4, step_samples=4)
    run(loop, Generate(0, PROMPT[:9], 24, GREEDY))
    assert loop.stats.accepted == loop.stats.drafted > 8


def test_costs_are_measured_at_start_up_and_grow_with_the_rows(model, other):
    costs = open_runner(model, "numpy", other).limits.drafter
    assert costs != DrafterCosts(False) and not costs.is_layer
    for table in (costs.step_micros, costs.pass_micros):
        assert len(table) == VERIFY_ROWS + 1 and table[0] > 0 and list(table) == sorted(table)


@pytest.mark.parametrize(("busy_rounds", "rounds"), [(0, 3), (4, 6), (99, draft_costs.MAX_ROUNDS)])
def test_costs_are_timed_again_until_they_repeat(busy_rounds, rounds, model, other, monkeypatch, caplog):
    done = []  # a round ends with a pass that has no samples

    def micros(run, spans):
        quiet = {"step": 1000, "draft": 100}[run.__name__] + sum(span.samples for span in spans)
        noise = 5000 * 1.2 ** len(done) * (len(done) < busy_rounds)
        done.extend(span for span in spans if not span.samples)
        return quiet + noise

    monkeypatch.setattr(draft_costs, "_micros", micros)
    with caplog.at_level("INFO"):
        costs = open_runner(model, "numpy", other).limits.drafter
    assert len(done) == rounds
    assert ("was busy" in caplog.text) == (busy_rounds > rounds)
    assert busy_rounds > rounds or (costs.step_micros[8], costs.pass_micros[1]) == (1008, 101)
