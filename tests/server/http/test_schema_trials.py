"""What becomes of a client's schema between the request and the engine's matcher."""

import asyncio
import json
import subprocess
import sys

import pytest

from nybble.server.engine.grammar import GrammarBackend, GrammarMatcher
from nybble.server.engine.ipc.messages import TokenBytes
from nybble.server.text.grammar import check as grammar_check
from nybble.server.text.grammar.check import GrammarChecker, GrammarRefused
from nybble.server.text.grammar.lark import json_constraint, make_grammar, regex_constraint

CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "X"}]}
DEPENDENT = {
    "type": "object",
    "properties": {"card": {"type": "string", "format": "card-number"}, "address": {"type": "string"}},
    "dependencies": {"card": ["address"]},
}


def formatted(schema):
    return CHAT | {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


def wide(count, first=0):
    return {
        "type": "object",
        "properties": {f"p{n}": {"type": "integer"} for n in range(first, first + count)},
    }


def engine_allows(grammar, text):
    tokenizer = GrammarBackend(TokenBytes([bytes([byte]) for byte in range(256)], frozenset(), 256)).tokenizer
    matcher = GrammarMatcher(tokenizer, grammar, frozenset()).matcher
    for byte in text.encode():
        matcher.compute_bitmask()
        if not matcher.consume_token(byte):
            return False
    return matcher.is_accepting()


@pytest.fixture
def trials(monkeypatch):
    """The time limit of each trial that is made."""
    made, trial = [], grammar_check._Queue.compile
    monkeypatch.setattr(
        grammar_check._Queue, "compile", lambda *given: made.append(given[0].seconds) or trial(*given)
    )
    return made


@pytest.mark.parametrize("count", [510, 1024])
async def test_an_object_with_many_optional_properties_is_answered(sent, count):
    grammar = (await sent(formatted(wide(count)))).grammar
    assert engine_allows(grammar, '{"p0": 1, "p509": 2}') and not engine_allows(
        grammar, '{"p0": 1, "p509": ""}'
    )


@pytest.mark.parametrize(
    ("schema", "count"),
    [(wide(6000), 6000), ({"items": wide(1025)}, 1025), ({"allOf": [wide(600), wide(600, 600)]}, 1200)],
    ids=["root", "nested", "merged"],
)
async def test_one_with_too_many_is_refused_for_that_reason_and_not_tried_again(
    client, trials, schema, count
):
    message = (await client.plain(formatted(schema), 400))["error"]["message"]
    assert f"{count} optional properties in a row, and the limit is 1024" in message
    trials.clear()
    assert (await client.plain(formatted(schema), 400))["error"]["message"] == message and not trials


async def test_the_engine_is_given_the_rewritten_schema_every_time(sent):
    for _ in range(2):
        grammar = (await sent(formatted(DEPENDENT))).grammar
        assert engine_allows(grammar, '{"card": "1", "address": "x"}') and not engine_allows(
            grammar, '{"card": "1"}'
        )


async def test_each_tool_keeps_its_own_schema(sent):
    schemas = {"plain": wide(1), "pay": DEPENDENT}
    tools = [
        {"type": "function", "function": {"name": name, "parameters": each}} for name, each in schemas.items()
    ]
    grammar = (await sent(CHAT | {"tools": tools, "tool_choice": "required"})).grammar

    def may_call(name, **arguments):
        return engine_allows(
            grammar, f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
        )

    assert may_call("plain", p0=1) and may_call("pay", card="1", address="x")
    assert not may_call("plain", p0="x") and not may_call("pay", card="1")


async def test_a_verdict_is_remembered_only_within_its_scope(grammar_checker, trials):
    grammar = make_grammar(regex_constraint("private"))
    for scope, tried in [(b"one", True), (b"one", False), (b"two", True)]:
        trials.clear()
        await grammar_checker.check(grammar, scope=scope)
        assert bool(trials) == tried


async def test_slow_grammars_wait_among_themselves_and_are_tried_once(monkeypatch, trials):
    monkeypatch.setattr(grammar_check, "COMPILE_SECONDS", 0.4)
    checker = GrammarChecker()
    slow = [make_grammar(regex_constraint(f"{letter}?" * 30_000)) for letter in "aaabcdef"]
    waiting = [asyncio.create_task(checker.check(grammar)) for grammar in slow]
    try:
        await asyncio.sleep(0)
        await checker.check(make_grammar(json_constraint(wide(2))))
        assert not waiting[-1].done()
        for task in waiting[3:]:
            task.cancel()
        for task in waiting[:3]:
            with pytest.raises(GrammarRefused, match=r"takes over 0\.4 s"):
                await task
        assert trials.count(0.4) == 1
    finally:
        checker.close()


async def test_what_is_remembered_has_a_bound(monkeypatch, grammar_checker, trials):
    first, second = (make_grammar(json_constraint(DEPENDENT | {"title": title})) for title in "ab")
    monkeypatch.setattr(
        grammar_check, "MAX_CACHED_CHARACTERS", len((await grammar_checker.check(first)).text)
    )
    await grammar_checker.check(second)
    trials.clear()
    await grammar_checker.check(second)
    assert not trials
    await grammar_checker.check(first)
    assert trials


def test_a_trial_that_is_still_at_work_is_waited_for():
    script = "input(); print(); print(); print('verdict')"
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        assert grammar_check._ask(process, b"[]") == b"verdict\n"
