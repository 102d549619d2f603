"""On a model with recurrent states, no way of scheduling a request changes its log-probabilities."""

import random

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from nybble.gpu.sampling import Sampling
from nybble.models.config import read_config
from nybble.server.engine.ipc.messages import Generate
from nybble.server.engine.loop import StepLoop
from nybble.server.engine.startup.kv_choice import KvChoice, describe
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support import oracle
from support.draining import drain, plain_loop
from support.ranks import BACKENDS, on_ranks

OPTIONS = {"session_len": 192, "max_batch_size": 4, "kv_tokens": 768, "step_tokens": 160, "snapshots": 3}
BOUNDS = {"numpy": 1e-4, "cpu": 0.01, "emulator": 0.03}  # in nats, against the oracle


def text(seed, length):
    return random.Random(seed).choices(range(8, 300), k=length)


# Its answer passes a page. It is mostly of 5s, so that drafts are accepted wholly, in part, and not at all.
PROMPT = [*text(0, 114), *[5] * 7]
SUBJECT = Generate(0, PROMPT, 14, Sampling(temperature=20, seed=3), logit_bias={5: 400.0, 6: 385.0})


def answer(loop, *requests):
    outputs = drain(loop, *requests)[SUBJECT.id]
    assert outputs[-1].finish == "length"
    return [token for output in outputs for token in output.tokens]


def alone(runner):
    return answer(plain_loop(runner), SUBJECT)


def in_a_crowd(runner):
    """It takes a slot that another has left, and so finds that one's state in it."""
    others = [Generate(id, text(id, 5 * id), [1, 9, 5, 12][id - 1], Sampling(seed=id)) for id in range(1, 5)]
    return answer(plain_loop(runner), *others, SUBJECT)


def in_chunks(runner):
    return answer(plain_loop(runner, step_tokens=37, step_samples=4), SUBJECT)


def from_the_cache(runner):
    """The snapshot was taken in the middle of another prompt's span, in another slot."""
    loop = plain_loop(runner)
    drain(loop, Generate(1, [9], 1), Generate(2, PROMPT[:80] + text(1, 17), 1))
    loop.add(Generate(3, [9], 2))
    tokens = answer(loop, SUBJECT)
    assert loop.stats.cache_hits == 64
    return tokens


def after_preemption(runner):
    loop = plain_loop(runner, pages=3)
    tokens = answer(loop, Generate(1, text(1, 60), 6), SUBJECT)
    assert loop.preemptions == 1
    return tokens


def after_refused_drafts(runner):
    loop, spans, submit = StepLoop(runner), [], runner.submit
    runner.submit = lambda step: spans.extend(step) or submit(step)
    tokens = answer(loop, SUBJECT)
    del runner.submit
    assert loop.stats.drafted > loop.stats.accepted > 0
    assert any(span.drafts and span.stop - span.start > span.samples for span in spans)
    return tokens


WAYS = (alone, in_a_crowd, in_chunks, from_the_cache, after_preemption, after_refused_drafts)


def error(folder, prompt, tokens):
    ids = [token.id for token in tokens]
    wanted = oracle.logprobs(folder, prompt + ids)[len(prompt) - 1 + np.arange(len(ids)), ids]
    return np.abs(wanted - [token.logprob for token in tokens]).max()


def check_every_way(folder, backend, invariant, tp=1):
    options = BACKENDS[backend] | OPTIONS | {"speculate": "ngram", "batch_invariant": invariant}
    with on_ranks(folder, tp, **options) as (runner, _):
        answers = {way.__name__: way(runner) for way in WAYS}
    for name, tokens in answers.items():
        assert [token.id for token in tokens] == [token.id for token in answers["alone"]], name
        assert error(folder, PROMPT, tokens) < BOUNDS[backend], name
        assert tokens == answers["alone"] or not invariant, name


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    settings = {"model_type": "qwen3_5_text", "max_position_embeddings": 2048}
    return write_checkpoint(tmp_path_factory.mktemp("model"), **settings)


@pytest.mark.parametrize(
    ("backend", "invariant"),
    [
        ("numpy", False),
        ("cpu", True),
        ("emulator", True),
        *(pytest.param(*each, marks=pytest.mark.exhaustive) for each in [("numpy", True), ("cpu", False)]),
        pytest.param("emulator", False, marks=pytest.mark.exhaustive),
    ],
)
def test_every_way_of_running_gives_the_same(folder, backend, invariant):
    check_every_way(folder, backend, invariant)


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["cpu", "emulator"])
def test_so_it_does_with_experts_on_two_ranks(tmp_path, backend):
    check_every_way(write_checkpoint(tmp_path, model_type="qwen3_5_moe_text"), backend, True, tp=2)


@pytest.fixture(scope="module")
def runner(folder):
    with on_ranks(folder, 1, **BACKENDS["cpu"], snapshots=4, speculate="ngram") as started:
        yield started[0]


@pytest.mark.exhaustive
@pytest.mark.parametrize("keeps_the_answer", [True, False])
def test_each_of_ten_turns_recomputes_at_most_256_tokens_that_are_not_new(folder, runner, keeps_the_answer):
    loop, history, old = StepLoop(runner), [], 0
    for turn in range(10):
        prompt = [*history, *text(turn, 45), 1, 2]  # the last two open a thought
        outputs = drain(loop, Generate(0, prompt, 300 if turn in (0, 5) else 9, Sampling(seed=turn)))[0]
        tokens = [token for output in outputs for token in output.tokens]
        assert old - 256 <= outputs[-1].cached_tokens <= old
        said = [token.id for token in tokens]
        history = prompt + said if keeps_the_answer else [*prompt[:-2], 3, *said[-5:]]
        old = len(history) if keeps_the_answer else len(prompt) - 2
    assert error(folder, prompt, tokens) < BOUNDS["cpu"]


def test_a_prompt_scored_in_chunks_and_across_preemption_matches_the_oracle(folder, runner):
    loop = plain_loop(runner, pages=5, session_len=256, step_samples=8)
    prompt = text(0, 180)
    outputs = drain(loop, Generate(1, text(1, 115), 20), Generate(0, prompt, 0, score_prompt=True))[0]
    scores = [token for output in outputs for token in output.prompt_tokens]
    assert (loop.preemptions, len(scores)) == (1, 179)
    assert error(folder, prompt[:1], scores) < BOUNDS["cpu"]


def test_a_state_that_is_not_finite_harms_no_later_request(tmp_path):
    file = write_checkpoint(tmp_path, model_type="qwen3_5_text") / "model.safetensors"
    tensors = load_file(file)
    tensors[next(name for name in tensors if "embed_tokens" in name)][319] = np.nan
    save_file(tensors, file)
    with on_ranks(tmp_path, 1, **BACKENDS["cpu"] | OPTIONS | {"max_batch_size": 1}) as (runner, _):
        expected, loop = alone(runner), StepLoop(runner)
        assert drain(loop, Generate(1, [319, *PROMPT], 5))[1][-1].finish == "error"
        assert answer(loop, SUBJECT) == expected


def test_a_layer_that_keeps_more_bits_is_named_by_its_place_among_all_the_layers(tmp_path):
    config = read_config(write_checkpoint(tmp_path, model_type="qwen3_5_text", num_hidden_layers=4))
    assert describe("int4", KvChoice(config, [4, 8]), "float16").startswith("int4 but for layer 3 in int8")
