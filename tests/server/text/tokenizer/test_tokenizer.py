import json

import pytest

from nybble import NybbleError
from nybble.server.text.tokenizer.detokenizer import Detokenizer
from nybble.server.text.tokenizer.tokenizer import Tokenizer

BOS, EOS, A, B = 1, 2, 263, 264  # "▁a" and "▁b"
HELLO = [{"role": "user", "content": "a"}]


def raw_prompt(tokenizer, text):
    ids = tokenizer.encode(text)
    return tokenizer.missing_prefix(ids) + ids


def test_there_is_exactly_one_bos(load):
    tokenizer = load(chat_template="{{ bos_token }}{{ messages[0].content }}")
    assert raw_prompt(tokenizer, "a") == raw_prompt(tokenizer, "<s>a") == [BOS, A]
    assert tokenizer.encode(tokenizer.template.render(HELLO)) == [BOS, A]


@pytest.mark.parametrize(
    ("in_file", "add_bos_token", "wanted"),
    [(False, None, [A]), (False, True, [BOS, A]), (True, True, [BOS, A]), (True, False, [A])],
)
def test_add_bos_token_outranks_the_file(load, llama, in_file, add_bos_token, wanted):
    if not in_file:
        llama["post_processor"] = None
    assert raw_prompt(load(add_bos_token=add_bos_token), "a") == wanted


def test_what_training_left_in_the_file_does_not_alter_a_prompt(load, llama):
    llama["post_processor"]["single"].append({"SpecialToken": {"id": "</s>", "type_id": 0}})
    llama["truncation"] = {"max_length": 3, "strategy": "LongestFirst", "direction": "Right", "stride": 0}
    llama["padding"] = {
        "strategy": {"Fixed": 9},
        "direction": "Left",
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "<unk>",
    }
    assert raw_prompt(load(), "a b a b") == [BOS, A, B, A, B]


@pytest.mark.parametrize("eos_token", ["</s>", {"__type": "AddedToken", "content": "</s>", "lstrip": False}])
def test_stop_ids_are_the_configs_and_the_tokenizers(load, eos_token):
    assert load(stop_ids=[7, 8], eos_token=eos_token).stop_ids == {EOS, 7, 8}


def test_special_tokens_may_be_in_the_older_file(load, tmp_path):
    assert load(eos_token=None).stop_ids == set()
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": {"content": "</s>"}}')
    assert load(eos_token=None).stop_ids == {EOS}


def test_each_place_that_a_template_is_kept(load, tmp_path):
    assert load().template is None
    (tmp_path / "chat_template.json").write_text('{"chat_template": "processor"}')
    assert load().template.render(HELLO) == "processor"
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "named"}]
    assert load(chat_template=named).template.render(HELLO) == "named"
    (tmp_path / "chat_template.jinja").write_bytes("\ufeff北\r\nfile\r\n".encode())
    assert load(chat_template=named).template.render(HELLO) == "北\nfile"


@pytest.mark.parametrize(("rows", "known"), [(300, 268), (268, 268), (265, 265)])
def test_known_tokens_are_those_that_the_model_and_the_tokenizer_share(load, rows, known):
    vocabulary = load(vocab_size=rows).vocabulary
    assert (vocabulary.known_tokens, len(vocabulary.pieces)) == (known, rows)


def test_an_added_token_is_its_own_text(load, llama):
    llama["decoder"] = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    llama["added_tokens"].append(llama["added_tokens"][0] | {"id": 268, "content": "<é>", "special": False})
    assert Detokenizer(load().vocabulary).feed(268) == "<é>"


def test_a_folder_with_no_tokenizer(tmp_path):
    with pytest.raises(NybbleError, match=r"no tokenizer.json, tokenizer.model.*merges.txt.*save_pretrained"):
        Tokenizer(tmp_path, vocab_size=1, stop_ids=())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "cannot read .*tokenizer.json"),
        ('{"model": {"type": "BP', "cannot read .*tokenizer.json"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, content, message):
    (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(NybbleError, match=message):
        Tokenizer(tmp_path, vocab_size=1, stop_ids=())


def test_a_wrong_setting_is_named(load):
    with pytest.raises(NybbleError, match=r"tokenizer_config.json.*eos_token"):
        load(eos_token=2)


def test_an_unknown_decoder_is_refused(load, llama):
    llama["decoder"] = {"type": "WordPiece", "prefix": "##", "cleanup": True}
    with pytest.raises(NybbleError, match="WordPiece"):
        load()


def test_chats_match_transformers(fixtures):
    files = [file.with_name("expected.json") for file in sorted(fixtures.glob("golden/*/tokenizer.json"))]
    assert files
    for file in files:
        chat = json.loads(file.read_text())["chat"]
        tokenizer = Tokenizer(file.parent, vocab_size=512, stop_ids=())
        assert tokenizer.template.render(chat["messages"]) == chat["text"]
        assert tokenizer.encode(chat["text"]) == chat["ids"]


def test_smollm2_matches_transformers(fixtures):
    tokenizer = Tokenizer(fixtures / "models/SmolLM2-135M-Instruct-AWQ", vocab_size=49152, stop_ids=())
    for case in json.loads((fixtures / "golden/smollm2.json").read_text())["cases"]:
        assert tokenizer.template.render(case["messages"]) == case["prompt_text"]
        assert tokenizer.encode(case["prompt_text"]) == case["prompt_ids"]
        detokenizer = Detokenizer(tokenizer.vocabulary)
        assert "".join(map(detokenizer.feed, case["greedy_ids"])) + detokenizer.flush() == case["greedy_text"]
