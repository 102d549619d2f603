"""ShareGPT files, in the forms that people keep them."""

import gzip
import json

import pytest

from nybble import NybbleError
from nybble.tools.bench import sharegpt
from nybble.tools.bench.sharegpt import FirstTurn, sample_exchanges

TURNS = [
    [("human", "why is the café shut"), ("gpt", "it is a holiday today"), ("human", "oh"), ("gpt", "yes")],
    [
        ("system", "be brief"),
        ("gpt", "the end of a piece"),
        ("human", "go on from there"),
        ("gpt", "a b c d"),
    ],
    [("human", "a question with no answer")],
    [("human", "too short"), ("gpt", "one two three four")],
    [("human", "an answer too long to fit"), ("gpt", "word " * 2043)],
    [("human", "word " * 1025), ("gpt", "one two three four")],
    [("human", "why is the café shut"), ("gpt", "the same question once more")],
    [],
]
WANTED = {FirstTurn("why is the café shut", 5), FirstTurn("go on from there", 4)}


def records(turns="conversations", speaker="from", text="value", names=None, wrap=str):
    return [
        {"id": index, turns: [{speaker: (names or {}).get(who, who), text: wrap(said)} for who, said in each]}
        for index, each in enumerate(TURNS)
    ]


def lines(values, end="\n"):
    return "".join(json.dumps(value, ensure_ascii=False) + end for value in values)


def sample(folder, data, count=2, seed=0):
    (folder / "chats").write_bytes(data.encode() if isinstance(data, str) else data)
    return sample_exchanges(folder / "chats", count, seed, lambda text: len(text.split()))


OPENAI = {"human": "user", "gpt": "assistant"}
FORMS = {
    "list": json.dumps(records()),
    "indented, CRLF": json.dumps(records(), indent=2).replace("\n", "\r\n"),
    "BOM": "\ufeff" + json.dumps(records()),
    "UTF-16": lines(records()).encode("utf-16"),
    "lines with blank ones": lines(records(), "\r\n\r\n"),
    "two files joined": "\ufeff" + json.dumps(records()[:1]) + "\ufeff" + json.dumps(records()[1:]),
    "messages": lines(records("messages", "role", "content", OPENAI)),
    "parts": lines(
        records("messages", "role", "content", OPENAI, lambda text: [{"type": "text", "text": text}])
    ),
    "letter case": lines(records("Conversations", "From", "Value", {"human": "Human", "gpt": "GPT"})),
    "strays": lines([None, 7, {"conversations": None}, {"conversations": [None, {"from": 1}]}, *records()]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_alike(tmp_path, form):
    assert set(sample(tmp_path, FORMS[form])) == WANTED
    with pytest.raises(NybbleError, match="has 2 distinct prompts"):
        sample(tmp_path, FORMS[form], count=3)


def test_the_seed_picks_the_conversations(tmp_path):
    assert {sample(tmp_path, FORMS["list"], 1, seed)[0] for seed in range(8)} == WANTED


def test_half_a_surrogate_pair_is_replaced(tmp_path):
    data = FORMS["list"].replace("go on", "go\\ud83d on")
    assert FirstTurn("go? on from there", 4) in sample(tmp_path, data)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("", "no conversation"),
        ('[{"instruction": "a", "output": "b"}]', "no conversation"),
        (lines(records()) + '{"conversations": [', "not JSON .* line 9"),
        ("[" * 100_000, "not JSON"),
        (gzip.compress(FORMS["list"].encode(), mtime=1 << 30), "unpack it"),
        (" " * 200_001, "give a part of it"),
    ],
    ids=["empty", "another format", "cut short", "nested", "gzip", "large"],
)
def test_a_bad_file_is_explained(tmp_path, monkeypatch, data, words):
    monkeypatch.setattr(sharegpt, "MAX_BYTES", 200_000)
    with pytest.raises(NybbleError, match=words):
        sample(tmp_path, data)
