"""Round-robin by caller and by request, priority, and what choices and callers share or do not."""

import random
import threading
from array import array
from dataclasses import replace
from types import SimpleNamespace

import pytest

from nybble.gpu.spans import Limits
from nybble.server.engine import grammar, matchers
from nybble.server.engine.fair_queue import MAX_BYPASSES
from nybble.server.engine.ipc.messages import Generate, PackedPrompt
from nybble.server.engine.loop import StepLoop
from support.draining import drain
from support.fake_runner import END, PIECES, POISON, VOCAB, FakeRunner, make_tile


def start(slots=4, pages=64, step_tokens=100):
    runner = FakeRunner(Limits(slots, 512, pages, step_tokens, max(slots, 50)))
    return runner, StepLoop(runner, pieces=PIECES)


def text(seed, length):
    return random.Random(seed).choices(range(VOCAB), k=length)


def batch(id, prompts, length, max_tokens, **fields):
    more = [
        PackedPrompt(array("i", text((id << 16) + n, length)).tobytes(), max_tokens)
        for n in range(1, prompts)
    ]
    return Generate(id, text(id << 16, length), max_tokens, more_prompts=tuple(more), **fields)


def order_of_ends(loop, *requests):
    for request in requests:
        loop.add(request)
    ends = []
    while loop.busy:
        ends += [output.id for output in loop.step() if output.finish]
    return ends


def steps_until_answered(loop, request):
    loop.add(request)
    return next(n for n in range(1, 9999) if any(output.id == request.id for output in loop.step()))


def computed(runner):
    return sum(span.stop - span.start for step in runner.steps for span in step)


def test_callers_take_turns_and_then_their_requests():
    _, loop = start(slots=1)
    requests = [
        batch(0, 3, 5, 1, caller=b"a"),
        batch(1, 2, 5, 1, caller=b"a"),
        batch(2, 3, 5, 1, caller=b"b"),
    ]
    assert order_of_ends(loop, *requests) == [0, 2, 1, 2, 0, 2, 1, 0]


def test_priority_orders_a_callers_own_requests_and_no_others():
    _, loop = start(slots=1)
    own = [Generate(id, [1], 1, caller=b"a", priority=p) for id, p in enumerate([5, 0, -9, 0])]
    others = [Generate(id, [1], 1, caller=b"b", priority=99) for id in (7, 8)]
    assert order_of_ends(loop, *own, *others) == [2, 7, 1, 8, 3, 0]


def test_a_low_priority_is_bypassed_only_so_often():
    _, loop = start(slots=1)
    urgent = [Generate(id, [1], 1) for id in range(1, 100)]
    assert order_of_ends(loop, Generate(0, [1], 1, priority=1), *urgent).index(0) == MAX_BYPASSES


@pytest.mark.parametrize("caller", [b"", b"another"])
@pytest.mark.parametrize(
    ("limits", "hog"),
    [
        pytest.param({}, Generate(0, text(0, 9), 500, n=128), id="choices hold every slot"),
        pytest.param({}, Generate(0, text(0, 9), 500, n=4), id="and none waits"),
        pytest.param({}, batch(0, 512, 9, 500), id="prompts hold every slot"),
        pytest.param({"slots": 64, "pages": 8}, batch(0, 99, 70, 400), id="every page"),
        pytest.param({"slots": 64, "step_tokens": 64}, batch(0, 99, 500, 1), id="every step's budget"),
    ],
)
def test_a_newcomer_is_answered_at_once_beside_a_hog(limits, hog, caller):
    _, loop = start(**limits)
    loop.add(hog)
    for id in range(1, 20):
        for _ in range(id):
            loop.step()
        assert steps_until_answered(loop, Generate(id, [1, 2], 1, caller=caller)) <= 3


def test_a_hog_that_many_have_bypassed_does_not_hold_up_the_next():
    _, loop = start(slots=64, pages=8)
    loop.add(batch(0, 99, 200, 300))
    for id in range(1, 2 * MAX_BYPASSES):
        assert steps_until_answered(loop, Generate(id, [1, 2], 1)) <= 4


def test_a_key_makes_room_among_anothers_requests_and_takes_only_its_share():
    _, loop = start(slots=32)
    for id in range(32):
        loop.add(Generate(id, [id], 500, caller=b"a"))
    loop.step()
    loop.add(Generate(99, [1], 500, n=128, caller=b"b"))
    for _ in range(20):
        outputs = loop.step()
    assert sorted(output.id for output in outputs) == [*range(28), *[99] * 4]
    assert loop.preemptions == 4


def test_a_keys_own_single_requests_are_not_preempted_for_each_other():
    _, loop = start()
    assert order_of_ends(loop, *(Generate(id, [id], 20) for id in range(12))) == list(range(12))
    assert loop.preemptions == 0


def test_when_pages_run_out_the_hog_is_preempted_and_not_the_newest():
    _, loop = start(slots=8, pages=9)
    loop.add(Generate(0, text(0, 40), 400, n=7))
    loop.step()
    loop.add(Generate(1, [1], 100))
    heard = [any(output.id == 1 for output in loop.step()) for _ in range(101)]
    assert all(heard[1:]) and loop.preemptions


@pytest.mark.parametrize("slots", [1, 4, 16])
@pytest.mark.parametrize("step_tokens", [100, 2000])
def test_the_choices_of_a_prompt_compute_its_full_pages_once(slots, step_tokens):
    runner, loop = start(slots, pages=2 * 5 + 16, step_tokens=step_tokens)
    drain(loop, batch(0, 2, 5 * 64 + 3, 2, n=8))
    assert computed(runner) == 2 * 5 * 64 + 16 * (3 + 1)
    assert max(map(len, runner.steps)) > slots / 2 - 2 and loop.preemptions == 0


def test_choices_share_their_prefill_in_a_queue_that_turns_the_cache_over():
    runner, loop = start(slots=4, pages=16)
    drain(loop, *(Generate(id, text(id, 129), 3, n=4) for id in range(40)))
    assert computed(runner) < 1.1 * 40 * (128 + 4 * 3)


def test_a_prompt_is_scored_once_and_before_any_other_choice_is_heard():
    _, loop = start(slots=8)
    (outputs,) = drain(loop, Generate(0, text(0, 60), 1, score_prompt=True, n=3)).values()
    assert [(each.choice, len(each.prompt_tokens)) for each in outputs] == [(0, 50), (0, 9), (1, 0), (2, 0)]


def test_an_error_ends_all_of_a_request():
    _, loop = start(slots=2)
    (outputs,) = drain(loop, Generate(0, [POISON], 9, n=5)).values()
    assert [output.finish for output in outputs] == ["error"]


def test_no_hit_crosses_callers_or_salts():
    _, loop = start()
    scopes = [(b"", b""), (b"a", b""), (b"", b"a"), (b"a", b"b"), (b"ab", b""), (b"b", b"")]
    for wanted in (0, 128):
        for caller, salt in scopes:
            outputs = drain(loop, Generate(0, text(0, 130), 1, caller=caller, cache_salt=salt))
            assert outputs[0][-1].cached_tokens == wanted


def test_no_hit_crosses_rope_tables():
    loop = StepLoop(FakeRunner(replace(start()[0].limits, short_prompt=130)))
    hits = [drain(loop, Generate(0, text(0, n), 1))[0][-1].cached_tokens for n in (130, 131, 132, 129)]
    assert hits == [0, 0, 128, 128]


def test_the_encoder_cannot_tell_that_two_scopes_sent_one_image():
    runner, loop = start(slots=1)
    digests = []
    for scope in ({}, {}, {"caller": b"a"}, {"cache_salt": b"a"}):
        drain(loop, Generate(0, text(0, 9), 1, tiles=(make_tile(1, 5, b"cat"),), **scope))
        digests.append(runner._slots[0].tiles[0].digest)
    assert digests[0] == digests[1] and len(set(digests)) == 3


def test_slow_masks_take_turns_and_hold_up_no_other_stream(monkeypatch):
    made, masks = [], grammar.GrammarBackend.masks
    clock = SimpleNamespace(monotonic=lambda: sum(made) / 128, process_time=lambda: sum(made) / 128)
    monkeypatch.setattr(matchers, "time", clock)  # by which a mask takes 8 ms
    monkeypatch.setattr(
        grammar.GrammarBackend, "masks", lambda self, each: made.append(len(each)) or masks(self, each)
    )
    runner, loop = start(slots=32)
    letters = {"stop_ids": frozenset([END]), "grammar": "start: /[a-c]{300}/"}
    for request in (Generate(0, [1], 40, n=30, **letters), Generate(1, [1], 40, **letters)):
        loop.add(request)
    loop._matchers.compiling[0][1].result()
    outputs = drain(loop, Generate(2, [1], 40))
    assert made[0] == 31 and max(made[1:]) == 6
    assert [len(outputs[id]) for id in range(3)] == [30 * 40, 40, 40]
    small = {span.slot for span in runner.steps[0]} - {
        span.slot for step in runner.steps[45:] for span in step
    }
    assert len(small) == 2  # the two small requests have ended by then


@pytest.fixture
def compiled(monkeypatch):
    """The grammars that are compiled, in order. None is before `compiled.go` is set."""

    class Log(list):
        go = threading.Event()

    def matcher(tokenizer, source, **options):
        assert log.go.wait(60)
        log.append(source.split('"')[-2])
        return real(tokenizer, source, **options)

    log, real = Log(), grammar.LLMatcher
    monkeypatch.setattr(grammar, "LLMatcher", matcher)
    monkeypatch.setattr(matchers, "COMPILE_THREADS", 1)
    return log


def test_a_grammar_is_compiled_once_for_a_scope_and_callers_take_turns(compiled):
    def ask(id, word, **fields):
        return Generate(id, [1], 9, stop_ids=frozenset([END]), grammar=f'start: "{word}"', **fields)

    _, loop = start()
    requests = [ask(0, "ab", n=9), ask(1, "ab"), ask(2, "c"), ask(3, "d"), ask(4, "e"), ask(5, "gone")]
    for request in [*requests, ask(6, "ab", cache_salt=b"s"), ask(7, "z", caller=b"b")]:
        loop.add(request)
    loop.cancel(5)
    loop.cancel(0, 8)
    compiled.go.set()
    outputs = drain(loop)
    assert sorted(compiled) == ["ab", "ab", "c", "d", "e", "z"] and compiled.index("z") <= 2
    said = [[each.tokens[0].id for each in outputs[0] if each.choice == n] for n in range(9)]
    assert said == [[0, 1]] * 8 + [[]]
