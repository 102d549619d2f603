"""Allowed tokens, bad words and the budget for reasoning, on the toy model, against rules written here."""

from array import array

import pytest

from nybble.gpu.sampling import Sampling
from nybble.gpu.spans import Limits
from nybble.server.engine.ipc.messages import NO_TOKEN_ERROR, Generate, ThinkingBudget, TokenRules
from nybble.server.engine.loop import StepLoop
from support.draining import drain
from support.fake_runner import LETTERS, PIECES, VOCAB, FakeRunner, solo

SESSION = 256


def ids(text):
    return tuple(map(LETTERS.index, text))


def text_of(tokens):
    return "".join(f"{LETTERS}$"[token] for token in tokens)


def rules_of(allowed="", bad=(), budget=None, opening=""):
    thinking = None if budget is None else ThinkingBudget(budget, opening.encode(), b"+-", ids("+-"))
    return TokenRules(array("i", ids(allowed)).tobytes(), tuple(map(ids, bad)), thinking)


def spelled(allowed="", bad=(), budget=None, opening=""):
    def may_follow(answer):
        text = text_of(answer)
        if budget is not None and len(text) >= budget and text.startswith(opening) and "+-" not in text:
            return ids("-" if text.endswith("+") else "+")
        options = sorted(ids(allowed)) or range(VOCAB)
        return [token for token in options if not (text + text_of([token])).endswith(tuple(bad))]

    return may_follow


CASES = [
    {"allowed": "ab9"},
    {"allowed": "abc", "bad": ["aa", "bcb", "cab"]},
    {"budget": 0},
    {"budget": 17, "allowed": "ab"},
    {"budget": 9, "allowed": "ab+-"},  # some end their thought in time, and some stop inside its marker
    {"budget": 5, "allowed": "ab", "opening": "a"},  # some do not reason
]


@pytest.mark.parametrize("drafts", [0, 4])
def test_each_answer_in_a_crowd_is_the_one_that_its_rules_give(drafts):
    """The pool is small, so some are preempted."""
    loop = StepLoop(FakeRunner(Limits(6, SESSION, 7, 64, 48, drafts=drafts)), pieces=PIECES)
    cases = [{}, *CASES] * 6
    requests = [
        Generate(n, [1, 2], 90, Sampling(seed=n, top_k=9 * (n % 2)), rules=rules_of(**case) if case else None)
        for n, case in enumerate(cases)
    ]
    outputs = drain(loop, *requests)
    for request, case in zip(requests, cases, strict=True):
        got = [token for output in outputs[request.id] for token in output.tokens]
        assert got == solo(request, SESSION, spelled(**case))[1], case
    assert loop.preemptions and bool(loop.stats.accepted) == bool(drafts) and not loop._matchers.rules


def test_rules_go_with_a_grammar_and_beside_one():
    loop = StepLoop(FakeRunner(Limits(6, SESSION, 16, 64, 16)), pieces=PIECES)
    thought = 'start: /[a-z]+/ "+-" /[0-9]{3}/'
    outputs = drain(
        loop,
        Generate(0, [1], 9, rules=rules_of("q")),
        Generate(1, [1], 99, grammar=thought, rules=rules_of("z7", budget=4)),
        Generate(2, [1], 99, grammar=thought, rules=rules_of("z7", budget=0)),  # which must wait for a letter
        Generate(3, [1], 99, grammar='start: "ab"'),
        Generate(4, [1], 99, grammar='start: "ab"', rules=rules_of(bad=["ab"])),
    )
    texts = [text_of(token.id for output in outputs[n] for token in output.tokens) for n in range(4)]
    assert texts == ["q" * 9, "zzzz+-777", "z+-777", "ab"]
    assert outputs[4][-1].error == NO_TOKEN_ERROR


def test_a_thought_that_opens_after_its_budget_is_ended_too():
    """White space may come first, and the marker may be spelt in more tokens than the tokenizer would use."""
    loop = StepLoop(FakeRunner(Limits(6, SESSION, 16, 64, 16)), pieces=PIECES)
    rules = rules_of("abz7", budget=1, opening="ab")
    outputs = drain(loop, Generate(0, [1], 99, grammar='start: "ab" /z*/ "+-7"', rules=rules))
    assert text_of(token.id for output in outputs[0] for token in output.tokens) == "ab+-7"
