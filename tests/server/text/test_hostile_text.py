"""What fuzzing and reading found in the readers of tokenizers, templates and calls."""

import base64
import os
import sys

import pytest

from nybble import NybbleError
from nybble.server.text.tokenizer.files import convert
from nybble.server.text.tokenizer.sentencepiece_file import parse_sentencepiece
from nybble.server.text.tokenizer.settings import read_settings
from nybble.server.text.tokenizer.tokenizer import Tokenizer
from nybble.server.text.tools.conventions import QWEN_CODER
from nybble.server.text.tools.formats import Tool, ToolUse
from nybble.server.text.tools.parser import MessageParser


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model", "chat_template.jinja"])
def test_a_pipe_is_not_waited_on(tmp_path, name):
    os.mkfifo(tmp_path / name)
    with pytest.raises(NybbleError, match="not a regular file"):
        Tokenizer(tmp_path, vocab_size=300, stop_ids=())


@pytest.mark.parametrize(
    ("target", "allowed"),
    [
        ("blobs/" + "5e" * 20, True),
        ("base/chat_template.jinja", True),
        ("model/own", True),
        ("hub/token", False),
    ],
)
def test_a_template_may_be_a_link_but_not_to_some_other_file(tmp_path, target, allowed):
    for folder in (tmp_path / "model", (tmp_path / target).parent):
        folder.mkdir(exist_ok=True)
    (tmp_path / target).write_text("text")
    (tmp_path / "model/chat_template.jinja").symlink_to(f"../{target}")
    if allowed:
        assert read_settings(tmp_path / "model").chat_template == "text"
    else:
        with pytest.raises(NybbleError, match="outside its folder"):
            read_settings(tmp_path / "model")


def test_ids_that_the_model_lacks_never_reach_it(load, llama):
    assert load(vocab_size=2).stop_ids == set()
    llama["post_processor"]["special_tokens"]["<s>"]["ids"] = [300]
    with pytest.raises(NybbleError, match="opens a prompt with id 300, and the model has 300"):
        load()


def test_a_panic_of_the_library_names_the_file(load, llama):
    llama["decoder"]["decoders"] = 7
    with pytest.raises(NybbleError, match=r"cannot read .*tokenizer\.json"):
        load()


def test_a_tokenizer_that_would_fail_on_a_rare_character_fails_at_load(load, llama):
    llama["model"] |= {"byte_fallback": False, "unk_token": "<absent>"}
    with pytest.raises(NybbleError, match=r"tokenizer\.json.*<absent>"):
        load()


def test_one_huge_id_does_not_allocate_for_all_below_it(load, llama):
    llama["model"]["vocab"]["far"] = 2**26
    with pytest.raises(NybbleError, match=r"tokenizer\.json.*4194303.*vocab"):
        load()


def test_a_small_vocabulary_cannot_ask_for_gigabytes_of_merges(tmp_path):
    tokens = [*(bytes([byte]) for byte in range(256)), *(b"a" * length for length in range(2, 1025))]
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    (tmp_path / "tokenizer.model").write_bytes(b"".join(lines))
    with pytest.raises(ValueError, match="too many long tokens"):
        convert(tmp_path / "tokenizer.model", read_settings(tmp_path))


@pytest.mark.parametrize(
    ("pieces", "message"),
    [
        (b"\n\x03\n\x01a" * 2, "a piece twice"),
        (b"\n\x02\n\x00", "damaged"),
        (b"\n\x08\n\x01a\x15\x00\x00\xc0\x7f", "damaged"),
    ],
    ids=["twice", "empty", "a score of NaN"],
)
def test_pieces_that_have_no_one_meaning(pieces, message):
    with pytest.raises(ValueError, match=message):
        parse_sentencepiece(pieces + b"\x12\x02\x18\x02")


def test_a_tagged_value_of_any_depth_is_a_call_or_content():
    for depth in range(sys.getrecursionlimit() - 150, sys.getrecursionlimit()):
        parser, value = MessageParser("never", ToolUse(QWEN_CODER, [Tool("f")])), "[" * depth + "]" * depth
        parser.feed(f"<tool_call><function=f><parameter=a>{value}</parameter></function>", last=True)
        _, content, calls = parser.take()
        assert value in (calls[0].arguments if calls else content)
