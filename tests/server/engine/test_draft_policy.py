"""How many drafts steps get, on a toy model whose costs are given and so can be added up."""

import random
from dataclasses import replace

import pytest

from nybble.gpu.spans import VERIFY_ROWS, DrafterCosts, Limits
from nybble.server.engine.ipc.messages import Generate
from nybble.server.engine.loop import StepLoop
from support.draining import drain
from support.fake_runner import END, PIECES, VOCAB, FakeRunner, solo

ROWS = range(VERIFY_ROWS + 1)
GPU = DrafterCosts(False, tuple(1000 + 5 * rows for rows in ROWS), (150,) * len(ROWS), 1)
CPU = DrafterCosts(
    False, tuple(max(950 + 50 * n, 220 * n) for n in ROWS), tuple(max(100, 18 * n) for n in ROWS), 16
)
PROMPT = random.Random(0).choices(range(VOCAB), k=200)


def right_at(rate):
    return lambda position: random.Random(position).random() >= rate


def start(costs, slips, **limits):
    limits = replace(Limits(32, 1024, 128, 128, 64, drafts=7, drafter=costs), **limits)
    runner = FakeRunner(limits, slips)
    return runner, StepLoop(runner, pieces=PIECES)


def speedup(runner, loop):
    """Of one stream, after its prompt."""
    costs, steps = runner.limits.drafter, [span for (span,) in runner.steps if span.start]
    micros = sum(costs.step_micros[span.stop - span.start] for span in steps)
    for (span,) in runner.drafter.passes:
        micros += costs.pass_micros[1] + (span.stop - span.start - 1) * costs.row_micros
    return (len(steps) + loop.stats.accepted) * costs.step_micros[1] / micros


@pytest.mark.parametrize("costs", [GPU, CPU], ids=["gpu", "cpu"])
def test_drafts_follow_their_acceptance_and_poor_ones_lose_under_5_percent(costs):
    drafts, speedups = [], []
    for rate in (0, 0.1, 0.6, 0.95):
        runner, loop = start(costs, right_at(rate))
        drain(loop, Generate(0, PROMPT[:20], 250))
        drafts.append(loop.stats.drafted / len(runner.steps))
        speedups.append(speedup(runner, loop))
        assert all(runner.ahead[1:]), "the host waited for a step"
    assert min(speedups) > 0.95 and speedups[2] > 1.25 and speedups[3] > 2.2, speedups
    assert 0 < drafts[0] < 0.2 and 1 < drafts[2] < 3 < drafts[3], drafts


@pytest.mark.parametrize(
    ("costs", "requests", "drafts"), [(GPU, 12, 1), (GPU, 25, 0), (CPU, 2, 1), (CPU, 12, 0)]
)
def test_drafts_follow_the_load_and_an_idle_drafter_computes_nothing(costs, requests, drafts):
    runner, loop = start(costs, right_at(0.8))
    drain(loop, *(Generate(id, [id], 30) for id in range(requests)))
    assert loop.stats.drafted > 10 * requests if drafts else runner.drafter.rows <= 4  # the first probe


def test_the_drafter_reads_no_prompt_whose_answer_is_too_short_for_a_draft():
    runner, loop = start(GPU, right_at(1))
    drain(loop, Generate(0, PROMPT[:40], 3))
    assert not runner.drafter.rows
    drain(loop, Generate(1, PROMPT[:40], 4))
    assert loop.stats.accepted == 1


@pytest.mark.parametrize("is_layer", [False, True])
def test_probes_find_that_drafts_have_become_good_and_the_drafter_catches_up(is_layer):
    runner, loop = start(GPU._replace(is_layer=is_layer), lambda position: position < 300)
    drain(loop, Generate(0, PROMPT, 400))
    assert loop.stats.accepted > 180
    assert sum(not span.samples for (span,) in runner.drafter.passes) > 1  # its prompt, and later


@pytest.mark.parametrize("is_layer", [False, True])
def test_the_drafter_skips_the_cached_pages_that_it_has_filled(is_layer):
    runner, loop = start(GPU._replace(is_layer=is_layer), right_at(1))
    drain(loop, Generate(0, PROMPT, 12))
    first = len(runner.drafter.passes)
    drain(loop, Generate(1, [*PROMPT[:192], PROMPT[192] ^ 1, *PROMPT[:20]], 12))
    assert runner.drafter.passes[first][0].start == 192 - is_layer
    assert not runner.drafter.shared_rows


def test_a_grammar_gains_from_drafts_and_the_host_stays_ahead():
    runner, loop = start(GPU, right_at(1))
    grammar = "start: /[a-z0-9+*-]{99}/"  # it allows what `min_tokens` does, which the drafter knows of
    request = Generate(0, [0], 60, stop_ids=frozenset([END]), min_tokens=60, grammar=grammar)
    answer = [token for output in drain(loop, request)[0] for token in output.tokens]
    assert answer == solo(request, 1024, lambda _: range(END))[1]
    assert len(runner.steps) < 30 and all(runner.ahead[1:])


def test_an_answer_keeps_its_rolling_snapshots_whatever_is_rejected():
    for rate in (0.5, 0.9):
        _, loop = start(GPU._replace(is_layer=True), right_at(rate), recurrent=True, snapshots=4)
        answer = [token.id for output in drain(loop, Generate(0, [1], 300))[0] for token in output.tokens]
        assert drain(loop, Generate(1, [1, *answer], 1))[1][0].cached_tokens == 256
        assert loop.stats.accepted > 50
