"""Grammars in the step loop, on the toy model. Python's own `re` says what a pattern allows."""

import re
import threading

import pytest

from nybble.gpu.sampling import MAX_BANNED, MAX_BIASES, Sampling
from nybble.gpu.spans import Limits
from nybble.server.engine import grammar
from nybble.server.engine.ipc.messages import Generate, Stats
from nybble.server.engine.loop import StepLoop
from support.draining import drain
from support.fake_runner import END, LETTERS, PIECES, FakeRunner, solo

LIMITS = Limits(slots=16, session_len=256, pages=64, step_tokens=64, step_samples=16)


def start(pieces=PIECES):
    runner = FakeRunner(LIMITS)
    return runner, StepLoop(runner, pieces=pieces)


def ask(id, text, stop_ids=(END,), max_tokens=200):
    return Generate(id, [1, 2], max_tokens, Sampling(seed=id), frozenset(stop_ids), grammar=text)


def run(loop, *requests):
    """Each request's text, finish and error."""
    outputs = drain(loop, *requests)
    letters = [*LETTERS, "$"]
    return {
        id: (
            "".join(letters[token.id] for each in got for token in each.tokens),
            got[-1].finish,
            got[-1].error,
        )
        for id, got in outputs.items()
    }


def test_a_crowd_of_answers_match_their_patterns_and_stop_where_they_may():
    results = run(start()[1], *(ask(id, "start: /x[0-9]{9}-(ab|c){1,3}/") for id in range(40)))
    assert all(re.fullmatch(r"x\d{9}-((ab|c){1,2}\$|(ab|c){3})", text) for text, _, _ in results.values())
    assert {(text[-1] == "$", finish) for text, finish, _ in results.values()} == {
        (True, "stop"),
        (False, "stop"),
    }


@pytest.mark.parametrize(
    ("text", "stop_ids", "max_tokens", "wanted"),
    [
        ('start: "abc"', [END], 3, ("abc", "stop")),
        ('start: "abc"', [END], 2, ("ab", "length")),
        ('start: ""', [END], 9, ("$", "stop")),
        ('start: ""', [], 9, ("", "stop")),
        (f'start: "a" <[{END}]>', [END, 10**12], 9, ("a$", "stop")),
        (f'start: "a" <[{END}]> "b"', [], 9, ("a$b", "stop")),
        ("start: /[ab]{20}/", [0], 30, ("b" * 19 + "[ab]", "stop")),  # "a" would end it too soon
        ('start: "ab" "a" "b"', [1], 9, ("a", "error")),
        ('start: "ab" "?"', [END], 9, ("ab", "error")),  # no token spells it
    ],
)
def test_how_an_answer_ends(text, stop_ids, max_tokens, wanted):
    got, finish, error = run(start()[1], ask(0, text, stop_ids, max_tokens))[0]
    assert re.fullmatch(wanted[0].replace("$", r"\$"), got)
    assert (finish, bool(error)) == (wanted[1], wanted[1] == "error")


def test_a_grammar_that_fails_ends_only_its_own_request(monkeypatch):
    monkeypatch.setattr(grammar, "MATCHER_LIMITS", {"max_items_in_row": 2000})
    _, loop = start()
    plain = Generate(3, [1, 2], 30)
    too_wide = 'start: "a" "b" (' + " | ".join(f'"c" "{n}"' for n in range(2500)) + ")"  # fails on the way
    results = run(loop, ask(0, "start: nowhere"), ask(1, too_wide, []), ask(2, 'start: "ok"'), plain)
    assert results[0][:2] == ("", "error")
    assert "nowhere" in results[0][2]
    assert results[1][:2] in [("a", "error"), ("ab", "error")]
    assert re.fullmatch(r"the grammar failed \(.*\); try a simpler schema or pattern", results[1][2])
    assert results[2] == ("ok", "stop", None)
    assert (len(results[3][0]), results[3][1]) == (len(solo(plain, 256)[1]), "length")
    assert loop.free_pages == LIMITS.pages


def test_a_grammar_needs_the_pieces():
    assert "without the tokens' pieces" in run(start(None)[1], ask(0, 'start: "a"'))[0][2]


def test_others_go_on_while_a_grammar_compiles_and_it_can_be_cancelled(monkeypatch):
    release, matcher = threading.Event(), grammar.LLMatcher
    monkeypatch.setattr(grammar, "LLMatcher", lambda *a, **k: release.wait(60) and matcher(*a, **k))
    _, loop = start()
    for request in (ask(0, 'start: "a"'), ask(1, 'start: "b"'), Generate(2, [1], 5)):
        loop.add(request)
    assert [output.id for _ in range(9) for output in loop.step()] == [2] * 5
    assert (loop.busy, loop.stats.waiting) == (True, 2)
    loop.cancel(0)
    release.set()
    while not (outputs := loop.step()):
        pass
    assert [(output.id, output.finish) for output in outputs] == [(1, "stop")]
    assert outputs[0].queue_seconds > 0.002
    assert run(loop) == {}


def test_the_forward_pass_begins_before_the_token_for_its_mask_is_read():
    runner, loop = start()
    run(loop, ask(0, "start: /[a-z]{9}/", max_tokens=9))
    assert runner.ahead == [False] + [True] * 8


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"logit_bias": dict.fromkeys(range(MAX_BIASES + 1), 1.0)}, "1024 entries, not 1025"),
        ({"logit_bias": {1: float("nan")}}, "must be finite"),
        ({"min_tokens": 1, "stop_ids": frozenset(range(MAX_BANNED + 1))}, "256 stop ids, not 257"),
    ],
)
def test_what_the_tables_cannot_hold_is_refused(fields, error):
    assert error in run(start()[1], Generate(0, [1], 5, **fields))[0][2]


def test_the_statistics_follow_the_work():
    _, loop = start()
    run(loop, Generate(0, [3] * 70, 1))
    for id in range(1, 19):
        loop.add(Generate(id, [3] * 66, 9))
    loop.step()
    assert loop.stats == Stats(16, 2, kv_usage=17 / 64, cache_queries=70 + 16 * 66, cache_hits=16 * 64)
