"""Drafts change how many tokens a step yields, and nothing else."""

import json
import random

import numpy as np
import pytest

from nybble.gpu.sampling import Sampling
from nybble.gpu.spans import Limits
from nybble.server.engine.ipc.messages import EngineOptions, Generate
from nybble.server.engine.loop import StepLoop
from nybble.server.engine.speculation import WINDOW_TOKENS, NgramProposer
from nybble.server.engine.startup.start import start_runner
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support import oracle
from support.fake_runner import VOCAB, FakeRunner
from support.ranks import BACKENDS, NUMPY, on_ranks
from support.speculation import FEW, PIECES, assert_same_answers, requests, run

REPEATS = Sampling(top_k=10**9)  # on the toy model


def toy(*requests):
    runner = FakeRunner(Limits(16, 1024, 256, 256, 64, drafts=7))
    loop = StepLoop(runner)
    run(loop, *requests)
    return runner, loop.stats


@pytest.mark.parametrize(
    ("tokens", "in_flight", "drafts"),
    [
        ([1, 2, 3, 4, 3], 0, ()),
        ([1, 2, 3, 4, 5, 6, 1, 2], 0, (3, 4, 5)),
        ([1, 2, 3, 4, 5, 6, 1, 2], 1, (4, 5, 6)),
        ([1, 2, 7, 1, 2, 8, 9, 1, 2], 0, (8, 9, 1)),  # the latest of equal matches
        ([0, 1, 2, 7, 1, 2, 8, 0, 1, 2], 0, (7, 1, 2, 8, 0)),  # a longer match comes before a later one
        ([0xD800, 2**20 - 1] * 3, 0, (0xD800, 2**20 - 1) * 3 + (0xD800,)),
        ([1, 2, 3, *range(9, 9 + WINDOW_TOKENS), 1, 2], 0, ()),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_drafted(tokens, in_flight, drafts):
    piecemeal = NgramProposer()
    piecemeal.propose(tokens[:3], 0, 7)
    assert NgramProposer().propose(tokens, in_flight, 7) == piecemeal.propose(tokens, in_flight, 7) == drafts


def test_a_text_that_repeats_comes_eight_tokens_a_step():
    runner, stats = toy(Generate(0, [0], 800, REPEATS))
    assert len(runner.steps) < 110
    assert stats.accepted == stats.drafted == 800 - len(runner.steps)


def test_it_backs_off_when_drafts_miss_and_the_host_stays_a_step_ahead():
    runner, stats = toy(Generate(0, random.Random(0).choices(range(VOCAB), k=400), 600))
    drafted = [any(span.drafts for span in step) for step in runner.steps]
    assert stats.drafted
    assert sum(drafted) < len(drafted) / 10  # a third of the steps have a match
    assert runner.ahead[1:] == [not each for each in drafted[:-1]]


@pytest.mark.parametrize(("requests", "drafts"), [(8, True), (9, False)])
def test_it_backs_off_under_load(requests, drafts):
    assert bool(toy(*(Generate(id, [id], 60, REPEATS) for id in range(requests)))[1].drafted) == drafts


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


def open_runner(folder, backend, **options):
    sizes = {"session_len": 192, "max_batch_size": 4, "kv_tokens": 512, "step_tokens": 64}
    return start_runner(
        EngineOptions(folder=str(folder), **BACKENDS[backend], speculate="ngram", **sizes, **options)
    )[0]


def test_biases_bans_penalties_and_a_grammar_come_out_the_same_across_preemption(folder):
    asked = requests(80)
    plain, loop = assert_same_answers(open_runner(folder, "numpy"), asked, 1e-4, pages=5)
    assert loop.preemptions
    ids = {id: [token.id for token in tokens] for id, (tokens, _) in plain.items()}
    assert set(ids[0] + ids[1]) == set(FEW)
    assert (ids[2], plain[2][1]) == ([5] * 77 + [7], "stop")
    items = json.loads(b"".join(PIECES.pieces[id] for id in ids[3]))
    assert (len(items), set(items)) == (9, {"abab", "ba"})

    # The next turn reads the pages in which drafts were rejected.
    prompt = asked[1].prompt + ids[1]
    run(loop, asked[1])
    hits = loop.stats.cache_hits
    (token,), _ = run(loop, Generate(9, prompt, 1))[9]
    assert loop.stats.cache_hits - hits == 64
    np.testing.assert_allclose(token.logprob, oracle.logprobs(folder, prompt)[-1, token.id], atol=1e-4)


def test_on_the_cpus_kernels_no_bit_changes(folder):
    assert_same_answers(open_runner(folder, "cpu"), requests(20), 0)


def test_on_the_kernels_with_a_packed_cache(folder):
    assert_same_answers(open_runner(folder, "emulator", kv_cache="int8"), requests(12), 0.05)


def test_on_two_ranks(folder):
    with on_ranks(folder, 2, speculate="ngram", **NUMPY) as (runner, _):
        split, _ = assert_same_answers(runner, requests(20), 1e-4)
    whole = run(StepLoop(open_runner(folder, "numpy"), pieces=PIECES), *requests(20))
    assert all([t.id for t in split[id][0]] == [t.id for t in whole[id][0]] for id in whole)
