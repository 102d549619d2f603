"""Each file that a tokenizer or a template comes from. The values are those that transformers 5.27 gives."""

import base64
import json

import pytest
import tiktoken

from nybble import NybbleError
from nybble.server.text.tokenizer.tokenizer import Tokenizer
from nybble.tools.dev.synthetic.decoder import tokenizer

ASK = [{"role": "user", "content": "Q"}]
WHOLE = tokenizer(320)  # <|endoftext|>, <|im_start|> and <|im_end|> are 317 to 319
VOCAB = {token: n for token, n in WHOLE["model"]["vocab"].items() if n < 317} | {"12": 317}
MERGES = "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in [*WHOLE["model"]["merges"], "12"])
SLOW = {"vocab.json": VOCAB, "merges.txt": MERGES}
RUNS = [*(bytes([byte]) for byte in range(256)), b"in", b"ra", b"rain", b" rain", b"12", b"123", b"34"]
WORDS = r" ?\p{L}+|\p{N}{1,2}|\s+|[^\s\p{L}\p{N}]+"


@pytest.fixture
def load(tmp_path):
    def load(files, family="llama", rows=330, **config):
        for name, value in (
            {"config.json": {"model_type": family}, "tokenizer_config.json": config} | files
        ).items():
            text = value if isinstance(value, str | bytes) else json.dumps(value)
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return Tokenizer(tmp_path, vocab_size=rows, stop_ids=())

    return load


@pytest.mark.parametrize(
    ("family", "config", "wanted"),
    [
        ("qwen3", {}, [*b"12", *"é".encode()]),
        ("llama", {"tokenizer_class": "Qwen2TokenizerFast"}, [*b"12", *"é".encode()]),
        ("llama", {"tokenizer_class": "GPT2Tokenizer"}, [317, *"e\u0301".encode()]),
        (
            "llama",
            {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True},
            [32, 317, *"e\u0301".encode()],
        ),
    ],
)
def test_the_class_says_how_vocab_and_merges_split_a_text(load, family, config, wanted):
    assert load(SLOW, family, **config).encode("12e\u0301") == wanted


@pytest.mark.parametrize("config", [{}, {"tokenizer_class": "Qwen2Tokenizer"}])
def test_qwen3_5_keeps_combining_marks_in_their_word_and_has_chatml(load, config):
    """The merge joins a letter to the first byte of U+0301, which NFC leaves apart from x."""
    files = {
        "vocab.json": VOCAB | {"xÌ": 318},
        "merges.txt": MERGES + "x Ì\n",
        "added_tokens.json": {"<|im_start|>": 319, "<|im_end|>": 320},
    }
    assert load(files, "qwen3", **config).encode("x\u0301") == [*"x\u0301".encode()]
    loaded = load(files, "qwen3_5_moe_text", **config)
    assert loaded.encode("x\u0301") == [318, 0x81] and 320 in loaded.stop_ids


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_vocab_and_merges_with_the_older_files(load, encoding):
    files = SLOW | {
        "merges.txt": (MERGES.replace("\n", "\r\n") + "\r\n").encode(encoding),
        "added_tokens.json": {"<|im_start|>": 318, "<|im_end|>": 319, "<word>": 320},
        "special_tokens_map.json": {"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]},
    }
    loaded = load(files, "qwen2", eos_token="<word>")
    assert loaded.encode("<|im_start|> to<word><|im_end|>") == [318, VOCAB["Ġt"], ord("o"), 320, 319]
    assert (loaded.stop_ids, loaded.vocabulary.special_ids) == ({319}, {318, 319})
    assert loaded.template.render(ASK) == "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("files", "family", "message"),
    [
        ({"vocab.json": VOCAB}, "qwen2", r"cannot read .*merges\.txt"),
        (SLOW | {"merges.txt": MERGES + "z z\n"}, "qwen2", "the line 'z z'"),
        (SLOW | {"merges.txt": "#version: 0.2\n"}, "qwen2", "cut short"),
        (SLOW, "llama", "expected Qwen2Tokenizer or GPT2Tokenizer"),
        (SLOW | {"vocab.json": VOCAB | {"far": 10**6}}, "qwen2", "no token for 999682 of its ids"),
        ({"tekken.json": {"vocab": []}}, "mistral", r"tekken\.json.*config"),
    ],
)
def test_what_is_wrong_is_named(load, files, family, message):
    with pytest.raises(NybbleError, match=message):
        load(files, family)


@pytest.mark.parametrize("listed", [None, ["<unk>", "<s>", "</s>", "[INST]"]])
def test_tekken(load, listed):
    file = {
        "config": {
            "pattern": WORDS,
            "default_vocab_size": 30 + len(RUNS) - 1,
            "default_num_special_tokens": 30,
        },
        "vocab": [{"rank": n, "token_bytes": base64.b64encode(run).decode()} for n, run in enumerate(RUNS)],
        "special_tokens": listed and [{"rank": n, "token_str": token} for n, token in enumerate(listed)],
    }
    loaded, ranks = load({"tekken.json": file}, "mistral"), {run: 30 + n for n, run in enumerate(RUNS[:-1])}
    library = tiktoken.Encoding("", pat_str=WORDS, mergeable_ranks=ranks, special_tokens={})
    text = "rain in 1234 rains, 北京"
    assert loaded.encode(f"[INST]{text}<SPECIAL_29>") == [3, *library.encode(text), 29]
    assert (loaded.missing_prefix([]), loaded.stop_ids) == ([1], {2})


def test_tiktoken_numbers_the_extra_tokens_and_then_the_named_ones(load):
    file = b"".join(b"%s %d\n" % (base64.b64encode(run), n) for n, run in enumerate(RUNS))
    loaded = load({"tiktoken.model": file}, "qwen3", eos_token="<end>", additional_special_tokens=["<a>"])
    assert loaded.encode("<a> rain1234<end>") == [263, 259, 261, ord("4"), 264]


def test_kimi_splits_at_han_and_at_capitals_but_not_at_a_contraction(load):
    """Every run of the text is a token, so that each piece becomes one."""
    pieces = ["HTTPServer", "Name's", " ", "北京", "abc", "123", "4", " IT'LL", "!\n"]
    text = "".join(pieces).encode()
    runs = {text[start:stop] for stop in range(len(text) + 1) for start in range(stop - 1)}
    tokens = [*(bytes([byte]) for byte in range(256)), *sorted(runs, key=lambda run: (len(run), run))]
    file = b"".join(b"%s %d\n" % (base64.b64encode(run), n) for n, run in enumerate(tokens))
    loaded = load({"tiktoken.model": file}, "kimi_k2")
    assert [tokens[id].decode() for id in loaded.encode(text.decode())] == pieces


def test_ids_after_a_gap_are_kept(load):
    added = {str(n): {"content": f"<|{n}|>", "special": True} for n in (318, 320, 323)}
    loaded = load(SLOW, "qwen2", added_tokens_decoder=added, pad_token="<pad>")
    assert loaded.encode("<|318|><|320|><|323|><pad>") == [318, 320, 323, 324]
    assert loaded.vocabulary.pieces[318:326] == [
        b"<|318|>",
        b"",
        b"<|320|>",
        b"",
        b"",
        b"<|323|>",
        b"<pad>",
        b"",
    ]


def test_the_settings_add_to_tokenizer_json_while_the_model_has_rows(load):
    config = {
        "added_tokens_decoder": {
            "320": {"content": "<new>", "rstrip": True},
            "318": {"content": "<|im_start|>"},
        },
        "pad_token": "<pad>",
        "extra_special_tokens": {"image_token": "<image>"},
        "chat_template": "{{ image_token }}{{ pad_token }}<new> Q",
    }
    loaded = load({"tokenizer.json": WHOLE}, **config)
    assert loaded.encode(loaded.template.render(ASK)) == [322, 321, 320, ord("Q")]
    assert loaded.vocabulary.special_ids == {317, 319, 321, 322}
    assert max(load({}, rows=320, **config).encode("<new><pad>")) < 320


def test_added_tokens_json_takes_no_flag_away(load):
    loaded = load({"tokenizer.json": WHOLE, "added_tokens.json": {"<|im_start|>": 318, "<new>": 320}})
    assert (loaded.encode("<new>"), loaded.vocabulary.special_ids) == ([320], {317, 318, 319})


def test_a_versioned_file(load):
    names = ["tokenizer.4.0.0.json", "tokenizer.4.10.0.json", "tokenizer.99.0.json", "../tokenizer.5.0.json"]
    files = {names[0]: "", names[1]: WHOLE, names[2]: ""}
    assert load(files, fast_tokenizer_files=names).encode("<|im_end|>") == [319]


def test_the_class_has_named_tokens_of_its_own(load, llama):
    config = {"tokenizer_class": "LlamaTokenizer", "chat_template": "{{ bos_token }}{{ eos_token }}"}
    assert load({"tokenizer.json": llama}, **config).template.render(ASK) == "<s></s>"
    assert load({}, bos_token=None, **config).template.render(ASK) == "</s>"


@pytest.mark.parametrize("blank", [b"", b"\xef\xbb\xbf", b" \r\n", "\n".encode("utf-16")])
def test_a_blank_template_file_counts_as_absent(load, blank):
    loaded = load({"tokenizer.json": WHOLE, "chat_template.jinja": blank}, chat_template="good")
    assert loaded.template.render(ASK) == "good"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_template_file_from_windows(load, encoding):
    files = {"tokenizer.json": WHOLE, "chat_template.jinja": "{{ '北' }}\r\né\r\n".encode(encoding)}
    assert load(files).template.render(ASK) == "北\né"


def test_a_template_for_tools_in_a_file_or_by_name(load):
    def both(template):
        return template.render(ASK), template.render(ASK, [1])

    assert both(
        load({"tokenizer.json": WHOLE}, chat_template={"default": "D", "tool_use": "T"}).template
    ) == ("D", "T")
    files = {"chat_template.jinja": "file\n", "additional_chat_templates/tool_use.jinja": "{{ tools }}\n"}
    assert both(load(files, chat_template="D").template) == ("file", "[1]")
