"""Sliding-window layers free their pages: what the prefix cache keeps, and whole requests on a real model."""

import random
from dataclasses import replace

import numpy as np
import pytest

from nybble.gpu.sampling import Sampling
from nybble.gpu.spans import PAGE_TOKENS, Limits, Span
from nybble.server.engine.ipc.messages import Generate
from nybble.server.engine.loop import StepLoop
from nybble.tools.dev.synthetic.decoder import GEMMA4_WHOLE, write_checkpoint
from support import oracle
from support.draining import drain, plain_loop
from support.fake_runner import VOCAB, FakeRunner, solo
from support.ranks import BACKENDS, on_ranks

exhaustive = pytest.mark.exhaustive

# A window is 4 pages, and the pool has 40.
LIMITS = Limits(4, 16384, 2048, step_tokens=512, step_samples=4, window=256, window_pages=40)


def text(seed, length, ids=range(VOCAB)):
    return random.Random(seed).choices(ids, k=length)


def ask(loop, prompt, max_tokens=1):
    """The tokens that it hit, and its answer, which is checked."""
    outputs = drain(loop, request := Generate(0, prompt, max_tokens))[0]
    tokens = [token for output in outputs for token in output.tokens]
    assert tokens == solo(request, LIMITS.session_len)[1]
    return outputs[-1].cached_tokens, [token.id for token in tokens]


@pytest.mark.parametrize("keeps_the_answer", [True, False])
def test_a_chat_hits_at_every_turn_though_prompts_larger_than_the_pool_come_between(keeps_the_answer):
    loop, history, old = StepLoop(FakeRunner(LIMITS)), text(0, 1000), 0
    for turn in range(1, 5):
        prompt = [*history, *text(turn, 150), 1, 2]  # the last two open a thought
        hit, answer = ask(loop, prompt, 700)
        assert hit == max(old - keeps_the_answer, 0) // PAGE_TOKENS * PAGE_TOKENS
        history = prompt + answer if keeps_the_answer else [*prompt[:-2], 3, *answer[-5:]]
        old = len(history) if keeps_the_answer else len(prompt) - 2
        ask(loop, text(-turn - 10, 3000))


@pytest.mark.parametrize(("own_tokens", "hits"), [(200, [0, 3200, 3200]), (3000, [0, 0, 3200])])
def test_a_system_prompt_hits_from_its_second_request_or_before_long_messages_its_third(own_tokens, hits):
    loop, system = StepLoop(FakeRunner(LIMITS)), text(0, 3210)
    assert [ask(loop, system + text(seed, own_tokens), 100)[0] for seed in (1, 2, 3)] == hits


def test_with_room_in_the_pool_a_hit_may_end_anywhere():
    loop, prompt = StepLoop(FakeRunner(LIMITS)), text(0, 2000)
    ask(loop, prompt)
    assert ask(loop, prompt[:700])[0] == 640


def test_the_choices_of_a_prompt_share_its_last_window():
    loop = StepLoop(FakeRunner(replace(LIMITS, window_pages=12)))
    outputs = drain(loop, Generate(0, text(0, 2000), 10, n=4))[0]
    assert [each.cached_tokens for each in outputs if each.finish] == [0, 1984, 1984, 1984]
    assert loop.preemptions == 0


def test_decodes_that_fill_the_window_pool_go_on_with_no_preemption_and_the_metric_shows_it():
    loop = StepLoop(runner := FakeRunner(replace(LIMITS, window_pages=20)))
    for id in range(4):
        loop.add(Generate(id, text(id, 257 + 9 * id), 500))
    for _ in range(400):
        loop.step()
    assert (loop.stats.kv_usage, loop.preemptions) == (1, 0)
    assert all(len(step) == 4 for step in runner.steps[4:])


def test_short_requests_that_grow_do_not_make_a_long_one_start_again():
    loop = StepLoop(runner := FakeRunner(replace(LIMITS, window_pages=15, step_tokens=64)))
    drain(loop, *(Generate(id, text(id, 20), 300) for id in (1, 2, 3)), Generate(0, text(0, 4000), 300))
    assert loop.preemptions
    assert sum(span.stop - span.start for step in runner.steps for span in step) < 4000 + 2000


def test_a_chunk_takes_the_whole_budget_or_else_the_free_pages():
    for pages, lengths in ((132, [8192, 8192 - 1]), (104, [6656, 6400, 3327])):
        runner = FakeRunner(replace(LIMITS, step_tokens=8192, window_pages=pages))
        ask(StepLoop(runner), text(0, LIMITS.session_len - 1))
        assert [span.stop - span.start for (span,) in runner.steps] == lengths


WINDOW, TIGHT_PAGES = 70, 3
FAMILIES = {"mistral": {}, "qwen2": {"use_sliding_window": True, "max_window_layers": 1}}
FAMILIES["gemma4_text"] = GEMMA4_WHOLE  # its last layers read the caches of earlier ones
OPTIONS = {"session_len": 384, "kv_tokens": 1024, "step_tokens": 160, "speculate": "ngram"}
BOUNDS = {"numpy": 1e-4, "cpu": 0.015, "emulator": 0.03}  # in nats, against the oracle
IDS = range(8, 300)
# Its answer passes a page. It is mostly of 5s, so that drafts are accepted wholly, in part, and not at all.
PROMPT = [*text(0, 306, IDS), *[5] * 7]
SUBJECT = Generate(0, PROMPT, 14, Sampling(temperature=20, seed=3), logit_bias={5: 400.0, 6: 385.0})


def poison(runner):
    """From now on, a new window page starts as NaN, and so is what the table has behind a span's window."""
    write, submit, unused = runner.decoder.device.write, runner.submit, runner.limits.window_pages - 1
    pools = [state.cache.pool for state in runner._states if state and state.cache.window]

    def poisoned(spans):
        for span in spans:
            behind = runner._tables.window_pages[span.slot][: max(span.start + 1 - WINDOW, 0) // PAGE_TOKENS]
            write(behind, np.full(len(behind), unused, np.int32))
            for page in (unused, *span.new_window_pages):
                for pool in pools:
                    write(pool[page], np.full(pool.shape[1:], 0xFF, np.uint8))
        return submit(spans)

    runner.submit = poisoned


def answer(loop, *others):
    outputs = drain(loop, *others, SUBJECT)[SUBJECT.id]
    assert outputs[-1].finish == "length" and loop.stats.kv_usage == 0
    return [token for output in outputs for token in output.tokens]


def with_every_page_kept(runner):
    return answer(plain_loop(runner, window_pages=6))


def in_the_smallest_pool(runner):
    return answer(plain_loop(runner, window_pages=TIGHT_PAGES))


def from_the_cache(runner):
    loop = plain_loop(runner, window_pages=TIGHT_PAGES)
    drain(loop, Generate(1, PROMPT[:260], 1))
    tokens = answer(loop)
    assert loop.stats.cache_hits == 256
    return tokens


def after_preemption(runner):
    loop = plain_loop(runner, window_pages=8)
    tokens = answer(loop, *(Generate(id, text(id, 58, IDS), 12, priority=-1) for id in (1, 2, 3)))
    assert loop.preemptions
    return tokens


def after_refused_drafts(runner):
    loop = StepLoop(runner, replace(runner.limits, window_pages=TIGHT_PAGES + 1))
    tokens = answer(loop)
    assert loop.stats.drafted > loop.stats.accepted > 0
    return tokens


WAYS = (with_every_page_kept, in_the_smallest_pool, from_the_cache, after_preemption, after_refused_drafts)


def error(folder, prompt, tokens):
    ids = [token.id for token in tokens]
    wanted = oracle.logprobs(folder, prompt + ids)[len(prompt) - 1 + np.arange(len(ids)), ids]
    return np.abs(wanted - [token.logprob for token in tokens]).max()


def write(folder, family):
    settings = {"sliding_window": WINDOW, "max_position_embeddings": 2048, **FAMILIES[family]}
    return write_checkpoint(folder, model_type=family, **settings)


@pytest.mark.parametrize(
    ("family", "backend", "kv_cache", "tp"),
    [
        ("mistral", "numpy", "auto", 1),
        ("gemma4_text", "numpy", "auto", 1),
        ("qwen2", "cpu", "auto", 1),
        ("qwen2", "cpu", "int8", 1),
        pytest.param("qwen2", "numpy", "int4", 1, marks=exhaustive),
        pytest.param("qwen2", "cpu", "auto", 2, marks=exhaustive),
        pytest.param("qwen2", "emulator", "auto", 1, marks=exhaustive),
        pytest.param("mistral", "emulator", "int4", 1, marks=exhaustive),
    ],
)
def test_every_way_of_running_gives_the_same(tmp_path, family, backend, kv_cache, tp):
    folder, invariant = write(tmp_path, family), backend != "numpy" or kv_cache != "auto"
    options = BACKENDS[backend] | OPTIONS | {"kv_cache": kv_cache, "batch_invariant": invariant}
    with on_ranks(folder, tp, **options) as (runner, ready):
        assert f"for sliding windows of {WINDOW}" in ready.summary
        if tp == 1:
            poison(runner)
        answers = {way.__name__: way(runner) for way in WAYS}
    for name, tokens in answers.items():
        assert tokens == answers["with_every_page_kept"] or not invariant, name
        assert kv_cache != "auto" or error(folder, PROMPT, tokens) < BOUNDS[backend], name


def test_a_prompt_longer_than_the_window_pool_is_scored_with_the_scheduler_and_without(tmp_path):
    """Without it, as `nybble eval` and the start-up checks run, the pages are taken in a ring."""
    folder = write(tmp_path, "qwen2")
    options = BACKENDS["numpy"] | {"session_len": 2048, "step_tokens": 64, "max_batch_size": 1}
    with on_ranks(folder, 1, **options) as (runner, _):
        limits = runner.limits
        prompt = text(0, (limits.window_pages + 2) * PAGE_TOKENS, IDS)
        outputs = drain(StepLoop(runner), Generate(0, prompt, 0, score_prompt=True))[0]
        scores = [token for output in outputs for token in output.prompt_tokens]
        runner.admit(0, prompt, len(prompt), (), Sampling())
        spans = (Span(0, 64 * page, 64 * page + 64, 64, (page,)) for page in range(limits.window_pages + 1))
        alone = np.concatenate([runner.submit([span]).result()["logprob"] for span in spans])
    assert len(scores) == len(prompt) - 1 and error(folder, prompt[:1], scores) < BOUNDS["numpy"]
    np.testing.assert_allclose(alone, [token.logprob for token in scores[: len(alone)]], atol=1e-5)
