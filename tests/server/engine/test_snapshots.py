"""What a recurrent model's prefix cache hits, on the toy device, which checks each state that it is given."""

import random
from dataclasses import replace

import pytest

from nybble.gpu.sampling import Sampling
from nybble.gpu.spans import Limits
from nybble.server.engine.ipc.messages import Generate, Token
from nybble.server.engine.loop import StepLoop
from nybble.server.engine.scheduler import Scheduler
from support.draining import drain
from support.fake_runner import POISON, VOCAB, FakeRunner, solo

LIMITS = Limits(4, 8192, 512, step_tokens=512, step_samples=64, recurrent=True, snapshots=8)
THINK = [38, 39, 38, 39]  # with which a prompt ends, and which a template may drop from earlier turns


def text(seed, length):
    return random.Random(seed).choices(range(VOCAB - 2), k=length)


def start(**limits):
    runner = FakeRunner(replace(LIMITS, **limits))
    return runner, StepLoop(runner)


def ask(loop, prompt, max_tokens=1, **fields):
    """The tokens that it hit, and its answer."""
    outputs = drain(loop, request := Generate(0, prompt, max_tokens, **fields))[0]
    answer = [token for output in outputs for token in output.tokens]
    assert answer == solo(request, LIMITS.session_len)[1]
    return outputs[-1].cached_tokens, [token.id for token in answer]


def hit(loop, prompt, **fields):
    return ask(loop, prompt, **fields)[0]


def rows_computed(runner):
    return sum(span.stop - span.start for step in runner.steps for span in step)


HISTORIES = {  # what the next prompt keeps of a turn
    "holds the answer": lambda prompt, answer: prompt + answer,
    "trims the answer": lambda prompt, answer: prompt + answer[:-20],
    "drops the thought": lambda prompt, answer: prompt[: -len(THINK)] + answer[-30:],
}


@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize(
    ("chats", "snapshots", "drafts"), [(1, 4, 7), pytest.param(2, 8, 0, marks=pytest.mark.exhaustive)]
)
def test_each_of_ten_turns_recomputes_only_what_is_new(history, chats, snapshots, drafts):
    """Some prompts and answers end just past a page, where a snapshot would be of no use to the next turn."""
    _, loop = start(snapshots=snapshots, drafts=drafts)
    rng, known = random.Random(0), [text(-1 - chat, 600) for chat in range(chats)]
    seen = [[] for _ in range(chats)]
    for turn in range(10):
        for chat in range(chats):
            length = rng.choice([5, 40, 320 - (len(known[chat]) + 2) % 64])
            prompt = known[chat] + text(turn, length) + THINK
            max_tokens = rng.choice([35, 150, 322 - len(prompt) % 64, 386 - len(prompt) % 64])
            cached, answer = ask(loop, prompt, max_tokens, sampling=Sampling(seed=turn, top_k=30))
            old = next((at for at, token in enumerate(seen[chat]) if token != prompt[at]), len(seen[chat]))
            assert old - 160 <= cached <= old
            known[chat], seen[chat] = HISTORIES[history](prompt, answer), prompt + answer
    assert bool(drafts) == (0 < loop.stats.accepted < loop.stats.drafted)


@pytest.mark.parametrize("question", [10, 100, 900])
def test_a_system_prompt_is_hit_from_the_third_request_and_outlives_their_own_snapshots(question):
    _, loop = start(snapshots=3, step_tokens=4096)
    system, hits = text(0, 1000), []
    for id in range(1, 12):
        hits.append(hit(loop, system + text(id, question)))
        hit(loop, text(100 + id, 100))
    assert hits == [0, 960 if question == 10 else 0, *[960] * 9]


def test_a_request_that_branches_still_gets_the_snapshot_for_its_next_turn():
    _, loop = start(step_tokens=4096)
    hit(loop, text(0, 1000) + text(1, 900))
    prompt = text(0, 1000) + text(2, 900)
    outputs = drain(loop, Generate(0, prompt, 1), Generate(1, text(0, 1000) + text(3, 900), 1))
    assert outputs[1][-1].cached_tokens == 960  # it has waited a step for that snapshot
    assert hit(loop, prompt + text(3, 50)) == 1856


def test_a_burst_with_one_system_prompt_computes_it_only_a_few_times():
    runner, loop = start()
    drain(loop, *(Generate(id, text(0, 2000) + text(id, 200), 2) for id in range(1, 21)))
    assert rows_computed(runner) < 2 * 2000 + 20 * 220


@pytest.mark.parametrize("length", [641, 700])
def test_the_choices_of_a_prompt_share_its_prefill(length):
    runner, loop = start()
    outputs = drain(loop, Generate(0, text(0, length), 1, n=4))[0]
    shared = 576 if length == 641 else 640
    assert [output.cached_tokens for output in outputs] == [0, *[shared] * 3]
    assert rows_computed(runner) == length + 3 * (length - shared)
    assert len(runner.steps[-1]) >= 3


def test_snapshots_are_evicted_in_lru_order():
    _, loop = start(snapshots=3)
    a, b, c, d = (text(seed, 100) for seed in range(4))
    assert [hit(loop, each) for each in (a, b, c, a, d, a, c, d, b)] == [0, 0, 0, 64, 0, 64, 64, 64, 0]


def chat(loop, prompt, turns, max_tokens=1):
    """Each turn's prompt."""
    prompts = []
    for turn in range(turns):
        prompts.append(prompt := prompt + text(turn, 100))
        prompt = prompt + ask(loop, prompt, max_tokens)[1]
    return prompts


@pytest.mark.parametrize("max_tokens", [1, 130])
def test_a_busy_chat_does_not_evict_a_quiet_one(max_tokens):
    _, loop = start(snapshots=5)
    hit(loop, quiet := text(-1, 100))
    chat(loop, [], 6, max_tokens)
    assert hit(loop, quiet) == 64


def test_answers_that_no_turn_holds_are_evicted_before_a_quiet_chat():
    _, loop = start(snapshots=4)
    hit(loop, quiet := text(-1, 100))
    for turn in range(1, 7):
        ask(loop, text(0, 100 * turn), 130)
    assert hit(loop, quiet) == 64


def test_chats_that_ended_long_ago_make_way_for_an_edit_of_the_last_message():
    _, loop = start(snapshots=5)
    for seed in range(5):
        hit(loop, text(-1 - seed, 100))
    *_, before, _, _ = chat(loop, [], 24)
    assert hit(loop, before + text(-1, 100)) == (len(before) - 32) // 64 * 64


def test_a_snapshot_is_not_evicted_in_the_step_that_restores_it():
    runner, loop = start(snapshots=1)
    hit(loop, text(0, 100))
    drain(loop, Generate(0, text(0, 100), 1), Generate(1, text(1, 100), 1))
    assert [(span.restore, span.snapshot) for span in runner.steps[-1]] == [(LIMITS.slots, -1), (-1, -1)]


def test_long_answers_do_not_evict_the_snapshots_of_waiting_chats():
    _, loop = start(snapshots=12)
    waiting = [text(seed, 100) for seed in range(2)]
    assert [hit(loop, each) for each in waiting] == [0, 0]
    drain(loop, *(Generate(id, text(10 + id, 100), 900) for id in range(4)))
    assert [hit(loop, each) for each in waiting] == [64, 64]


def test_a_hit_ends_at_the_last_snapshot_whose_pages_are_all_cached():
    _, loop = start(pages=8, session_len=512)
    first = text(0, 100)
    second = first + text(1, 200)
    assert [hit(loop, each) for each in (first, second, second)] == [0, 64, 256]
    hit(loop, text(2, 5 * 64))  # which leaves three of their pages
    assert hit(loop, second) == 64


def test_pages_computed_again_past_a_snapshot_last_as_long_as_those_after_them():
    _, loop = start(pages=8, session_len=512)
    prompt = text(0, 130)  # its second page is past its snapshot
    hit(loop, prompt)
    assert hit(loop, longer := prompt + text(1, 190)) == 64
    hit(loop, text(2, 4 * 64))
    assert hit(loop, longer) == 256


@pytest.mark.parametrize("other", [{"caller": b"other"}, {"cache_salt": b"other"}])
def test_a_snapshot_is_private_to_its_cache_scope(other):
    runner, loop = start()
    prompt = text(0, 300)
    assert [hit(loop, prompt), hit(loop, prompt, **other), hit(loop, prompt, **other)] == [0, 0, 256]
    (own,), (others,), (restoring,) = runner.steps
    assert own.snapshot != others.snapshot == restoring.restore


@pytest.mark.parametrize("scored", [False, True], ids=["at its end", "with a snapshot in flight"])
def test_logits_that_are_not_finite_evict_snapshots_as_well_as_pages(scored):
    _, loop = start()
    hit(loop, healthy := text(0, 100))
    assert hit(loop, text(1, 100)) == 0
    poisoned = Generate(1, [*healthy, POISON, *text(2, 130)], 5, score_prompt=scored)
    assert drain(loop, poisoned)[1][-1].finish == "error"
    hit(loop, [0])
    assert len(loop._scheduler.kv.snapshots._entry_of) == 1
    assert [hit(loop, healthy), hit(loop, text(1, 100))] == [0, 64]


def test_a_preempted_answer_resumes_at_its_last_snapshot():
    runner, loop = start(pages=14, session_len=512)
    drain(loop, Generate(0, text(0, 60), 400), Generate(1, text(1, 10), 480), Generate(2, text(2, 10), 290))
    resumed = [span for step in runner.steps for span in step if span.restore >= 0]
    assert loop.preemptions and resumed
    assert all(span.start >= 128 for span in resumed)


def test_with_no_snapshots_nothing_is_hit_and_no_choice_waits_for_another():
    runner, loop = start(snapshots=0)
    drain(loop, Generate(0, text(0, 100), 1, n=4))
    assert (hit(loop, text(0, 100)), len(runner.steps[0])) == (0, 4)


def repeating(*lengths, **limits):
    """A scheduler alone, whose requests are all of 5s and take turns at one grammar mask."""
    scheduler = Scheduler(replace(LIMITS, drafts=7, **limits))
    for id, length in enumerate(lengths):
        scheduler.add(Generate(id, [5] * length, 60, grammar=""))
    return scheduler


def run_step(scheduler, max_masks=None):
    step = scheduler.plan(max_masks)
    scheduler.commit(step, (Token(5, 0.0),) * sum(span.samples for span in step.spans))
    return step.spans


@pytest.mark.parametrize("rival", ["decode", "prefill"])
def test_recomputed_drafts_may_crowd_other_spans_out_but_keep_to_the_budget(rival):
    scheduler = repeating(6, 6, step_tokens=12, mixed_tokens=8)
    run_step(scheduler)
    assert [len(span.drafts) for span in run_step(scheduler, 1)] == [7]
    if rival == "prefill":
        scheduler.add(Generate(2, [5] * 100, 1))
        assert [span.stop - span.start for span in run_step(scheduler, 1)] == [1, 7]
    spans = run_step(scheduler, 1 if rival == "prefill" else None)
    assert [(span.start, span.stop) for span in spans] == [(7, 15)]


def test_a_page_is_not_shared_while_its_drafts_are_to_be_recomputed():
    scheduler = repeating(60)
    run_step(scheduler)
    (span,) = run_step(scheduler)
    assert (span.start, span.stop) == (60, 68)
    assert run_step(scheduler)[0].start == 61 and not scheduler.kv.pool._page_of
    assert run_step(scheduler)[0].start == 69 and scheduler.kv.pool._page_of


def test_a_choice_that_is_preempted_after_drafts_recomputes_from_its_hit():
    scheduler, spans = repeating(57, 30, pages=2, session_len=128), []
    while scheduler.busy:
        spans += run_step(scheduler)
    assert scheduler.preemptions == 1
    assert [span.start for span in spans if span.stop - span.start >= 30] == [0, 0, 0]
