import json
import random
from collections import Counter

import pytest

from nybble.tools.replicas import affinity
from nybble.tools.replicas.affinity import Affinity
from nybble.tools.replicas.prefix_hashes import MAX_HASHES, Prefixes, prefixes_of

SYSTEM = {"role": "system", "content": "Be brief. " * 300}
IDLE = dict.fromkeys("abcd", 0)


def chat(*texts, opening=(SYSTEM,)):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return prefixes_of(json.dumps({"messages": [*opening, *turns]}).encode())


def completion(*texts, opening=(SYSTEM,)):
    return prefixes_of(
        json.dumps({"prompt": "".join([str(opening), *(text * 60 for text in texts)])}).encode()
    )


def route(table, request, loads=IDLE):
    table.record(request, replica := table.rank(request, loads)[0])
    return replica


EXAMPLES = (SYSTEM, {"role": "user", "content": "1 + 1"}, {"role": "assistant", "content": "2"})


@pytest.mark.parametrize("opening", [(), (SYSTEM,), EXAMPLES])
@pytest.mark.parametrize("shape", [chat, completion])
def test_conversations_stay_and_a_shared_opening_gathers_none(shape, opening):
    table, rng = Affinity(), random.Random(0)
    texts, homes = {number: [] for number in range(40)}, {}
    for number in rng.sample([*texts] * 5, 200):
        texts[number].append(f"question {number} {rng.random()}")
        replica = route(table, shape(*texts[number], opening=opening))
        assert homes.setdefault(number, replica) == replica
        texts[number].append("an answer")
    assert sorted(Counter(homes.values()).values())[0] >= 8


def test_conversations_that_all_begin_with_hello_are_shared_out():
    table = Affinity()
    assert min(Counter(route(table, chat("hello")) for _ in range(40))[name] for name in IDLE) >= 8


def test_a_question_follows_its_document_and_an_edit_its_conversation():
    table = Affinity()
    homes = [route(table, chat(f"document {number} " * 200 + "Who?", opening=())) for number in range(4)]
    assert sorted(homes) == list(IDLE)
    assert route(table, chat("document 2 " * 200 + "When?", opening=())) == homes[2]
    first = "document 1 " * 200 + "Who?"
    assert {route(table, chat(first, "Ann", f"try {edit}", opening=())) for edit in range(9)} == {homes[1]}


def test_a_conversation_leaves_only_a_swamped_or_lost_replica():
    table = Affinity()
    home = route(table, chat("one"), {"a": 0})
    assert table.rank(chat("one", "yes", "two"), {home: 25, "b": 10}) == [home, "b"]
    assert route(table, chat("one", "yes", "two"), {home: 30, "b": 10}) == "b"
    assert route(table, chat("one", "yes", "two", "no", "three"), {home: 0, "b": 3}) == "b"
    assert route(table, chat("one", "yes", "two", "no", "four"), {"c": 9}) == "c"
    assert table.rank(chat("one", "yes", "two"), {home: 1, "d": 0}) == ["d", home]


def test_the_oldest_conversations_are_forgotten(monkeypatch):
    monkeypatch.setattr(affinity, "MAX_STORED_HASHES", 10)
    table = Affinity()
    for number in range(20):
        table.record(chat(str(number), opening=()), "a")
    loads = {"a": 3, "b": 0}
    assert [table.rank(chat(str(number), "", "", opening=()), loads)[0] for number in (9, 10)] == ["b", "a"]


def test_hashes_ignore_spelling_and_settings_but_not_tools():
    plain = prefixes_of(b'{"messages":[{"role":"user","content":"\xc3\xa9"}]}')
    assert plain.hashes
    assert plain == prefixes_of(
        b'\xef\xbb\xbf{"seed": 1, "messages": [{"content": "\\u00e9", "role": "user"}]}'
    )
    assert (
        plain.last_stable
        not in prefixes_of(b'{"tools":[1],"messages":[{"role":"user","content":"\xc3\xa9"}]}').hashes
    )


def test_the_next_turn_begins_with_the_hashes_of_the_last_on_every_api():
    def hashes(**body):
        return prefixes_of(json.dumps(body).encode()).hashes

    def marked(text):
        return [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]

    def system(turn):
        return [{"type": "text", "text": f"x-anthropic-billing-header: {turn}"}, *marked("Be brief.")]

    one, answer = {"role": "user", "content": "one"}, {"role": "assistant", "content": "yes"}
    first = hashes(system=system(1), messages=[one | {"content": marked("one")}])
    assert len(first) == 2
    assert hashes(system=system(2), messages=[one, answer, one | {"content": marked("two")}])[:2] == first
    assert hashes(instructions="Be brief.", input="one") == first
    assert hashes(instructions="Be brief.", input=[one, answer, one])[:2] == first
    assert not {*first} & {*hashes(instructions="Be long.", input="one")}


def test_long_requests_have_a_bounded_number_of_hashes():
    assert len(chat("x" * (2 << 20)).hashes) == MAX_HASHES
    assert len(chat([{"image_url": {"url": "data:image/png;base64," + "A" * 99999}}], opening=()).hashes) == 1


@pytest.mark.parametrize(
    "body", [b"", b"[1]", b"\xff", b"{}", b'{"messages": []}', b'{"prompt":' + b"[" * 9999]
)
def test_an_invalid_body_has_no_hashes(body):
    assert prefixes_of(body) == Prefixes()


@pytest.mark.parametrize("field", ["model", "adapter_name", "lora_path"])
def test_requests_for_different_adapters_share_no_prefix(field):
    first, second = (prefixes_of(json.dumps({"messages": [SYSTEM], field: it}).encode()) for it in "ab")
    assert first.hashes and set(first.hashes).isdisjoint(second.hashes)
