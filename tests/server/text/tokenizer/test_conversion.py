"""Tokenizers converted from tokenizer.model, against the libraries that write those files."""

import base64
import io
import json
from collections import Counter
from functools import cache

import pytest
import sentencepiece
import tiktoken
from hypothesis import given
from hypothesis import strategies as st

from nybble import NybbleError
from nybble.server.text.tokenizer.detokenizer import Detokenizer
from nybble.server.text.tokenizer.tokenizer import Tokenizer

LINES = [
    "The weather in Beijing is fine today, isn't it? IT'S 1234567 degrees.",
    "北京今天的天气很好，我们一起去公园。今天的天气怎么样？",  # noqa: RUF001
    "def mean(values):\n        return sum(values) / len(values)  # ======\r\n\n",
    "rain 🌧 and tea 🍵 at the café, aaaaaaa",
]
FRAGMENTS = [*LINES, *" ".join(LINES).split(), " ", "   ", "\n", "\t", "👨‍👩‍👧", "龘", "<eoa>", "<0x41>"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text("aeth 天气1=\n", max_size=9), max_size=6).map("".join)
GLM_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
GLM_MARKERS = [
    "<|endoftext|>",
    "[gMASK]",
    "<sop>",
    "<|system|>",
    "<|user|>",
    "<|assistant|>",
    "<|observation|>",
]
CHAT = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "Q"},
    {"role": "assistant", "content": "A"},
    {"role": "user", "content": "R"},
]


@cache
def trained(**options):
    model = io.BytesIO()
    plain = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sizes = {"vocab_size": 480, "hard_vocab_limit": False, "allow_whitespace_only_pieces": True}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES * 3),
        model_writer=model,
        **{**plain, **sizes, "byte_fallback": True, "num_threads": 1, "minloglevel": 2, **options},
    )
    return model.getvalue()


@cache
def ranks():
    """Every byte, then the commonest runs of bytes, shortest first."""
    text = " ".join(LINES).encode()
    runs = Counter(text[at : at + length] for length in range(2, 8) for at in range(len(text) - length))
    tokens = [
        *(bytes([byte]) for byte in range(256)),
        *sorted((run for run, _ in runs.most_common(700)), key=len),
    ]
    return {token: rank for rank, token in enumerate(tokens)}


def tiktoken_file(newline=b"\n"):
    return b"".join(b"%s %d%s" % (base64.b64encode(token), rank, newline) for token, rank in ranks().items())


def load(folder, model, family="llama", named=(), first=None, template=None, **config):
    """`named` tokens take the ids from `first` on."""
    first = len(ranks()) if first is None else first
    added = {str(first + n): {"content": token, "special": True} for n, token in enumerate(named)}
    (folder / "tokenizer.model").write_bytes(model)
    (folder / "config.json").write_text(json.dumps({"model_type": family}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added} | config))
    return Tokenizer(folder, vocab_size=1000, stop_ids=(), template=template)


def text_of(tokenizer, ids):
    detokenizer = Detokenizer(tokenizer.vocabulary)
    return "".join(map(detokenizer.feed, ids)) + detokenizer.flush()


@pytest.fixture(
    scope="module",
    params=[
        {},
        {"user_defined_symbols": "<eoa>,▁▁▁", "add_dummy_prefix": False},
        {"user_defined_symbols": "<eoa>,(values)"},
        {"byte_fallback": False, "vocab_size": 200},
        "tiktoken",
    ],
    ids=str,
)
def ours_and_theirs(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    if request.param == "tiktoken":
        library = tiktoken.Encoding("glm", pat_str=GLM_PATTERN, mergeable_ranks=ranks(), special_tokens={})
        return load(folder, tiktoken_file(), "chatglm", GLM_MARKERS), library
    model = trained(**request.param)
    return load(folder, model), sentencepiece.SentencePieceProcessor(model_proto=model)


@given(text=TEXTS)
def test_the_ids_are_the_librarys(ours_and_theirs, text):
    ours, library = ours_and_theirs
    assert ours.encode(text) == library.encode(text)


def test_the_ids_spell_the_text(ours_and_theirs):
    ours, library = ours_and_theirs
    text = f"{LINES[0]}<eoa>{LINES[1]}" if len(library.encode("<eoa>")) < 3 else LINES[0] + LINES[1]
    assert text_of(ours, library.encode(text)) == text


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
def test_a_model_that_normalizes(tmp_path, model_type):
    model = trained(model_type=model_type, normalization_rule_name="nmt_nfkc", remove_extra_whitespaces=True)
    ours, library = load(tmp_path, model), sentencepiece.SentencePieceProcessor(model_proto=model)
    for text in (*LINES[:2], "  the \ufb01ne   weather\tin 龘 ", "tea\n \uff21t the cafe\u0301"):
        assert ours.encode(text) == library.encode(text)


def test_a_tiktoken_file_from_windows_reads_like_a_clean_one(tmp_path):
    clean = load(tmp_path, tiktoken_file()).vocabulary
    assert load(tmp_path, b"\xef\xbb\xbf" + tiktoken_file(b"\r\n\r\n")).vocabulary == clean


def test_glm4_opens_with_its_markers_and_stops_at_the_next_speaker(tmp_path):
    tokenizer, first = load(tmp_path, tiktoken_file(), "chatglm", GLM_MARKERS), len(ranks())
    assert tokenizer.missing_prefix([]) == [first + 1, first + 2]
    assert tokenizer.stop_ids == {first + 4, first + 6}
    prompt = tokenizer.template.render(CHAT)
    assert prompt == "[gMASK]<sop><|system|>\nS<|user|>\nQ<|assistant|>\nA<|user|>\nR<|assistant|>"
    assert tokenizer.encode(prompt)[:4] == [first + 1, first + 2, first + 3, ord("\n")]


def test_internlm2_renames_pieces_and_adds_others(tmp_path):
    model = trained(user_defined_symbols="[UNUSED_0],[UNUSED_1]", add_dummy_prefix=False)
    (tmp_path / "added_tokens.json").write_text('{"<img>": 990}')
    tokenizer = load(tmp_path, model, "internlm2", ["<|im_end|>", "<|im_start|>"], first=3, eos_token="</s>")
    assert tokenizer.encode("<s><|im_start|><img><|im_end|>") == [1, 4, 990, 3]
    assert (tokenizer.stop_ids, tokenizer.missing_prefix([])) == ({2, 3}, [1])
    assert tokenizer.template.render(CHAT[1:2]) == "<s><|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    assert load(tmp_path, model, add_bos_token=False).missing_prefix([]) == []


def test_legacy_says_whether_a_space_follows_a_marker(tmp_path):
    for legacy, wanted in ((True, b" a"), (False, b"a")):
        tokenizer = load(tmp_path, trained(), legacy=legacy)
        assert b"".join(tokenizer.vocabulary.pieces[n] for n in tokenizer.encode("<s>a")[1:]) == wanted


@pytest.mark.parametrize(
    ("family", "stop", "prompt"),
    [
        ("internlm", 3, "<s><|System|>:S\n<|User|>:Q\n<|Bot|>:A<eoa>\n<|User|>:R\n<|Bot|>:"),
        ("mistral", 2, "<s>[INST] S\n\nQ [/INST] A</s>[INST] R [/INST]"),
    ],
)
def test_a_familys_template_is_the_last_resort(tmp_path, family, stop, prompt):
    model = trained(user_defined_symbols="<eoa>,(values)")
    assert load(tmp_path, model, family).template.render(CHAT) == prompt
    own = load(tmp_path, model, family, chat_template="own")
    assert (own.template.render(CHAT), own.stop_ids) == ("own", {stop})
    assert (
        load(tmp_path, model, family, template="given", chat_template="{%").template.render(CHAT) == "given"
    )


def test_an_id_that_would_fill_the_memory_is_refused(tmp_path):
    with pytest.raises(NybbleError, match=r"tokenizer_config\.json.*4194303.*added_tokens_decoder"):
        load(tmp_path, trained(), named=["<far>"], first=10**9)


def test_no_template_is_guessed_for_a_vocabulary_without_its_markers(tmp_path):
    assert load(tmp_path, trained(), "internlm2").template is None


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: b"", {}, "no pieces"),
        (lambda: trained()[:2000], {}, "cut short"),
        (lambda: b"<!DOCTYPE html>", {}, "neither a sentencepiece model nor a tiktoken file"),
        (lambda: b"version https://git-lfs.github.com/spec/v1\n", {}, "git lfs pull"),
        (lambda: trained(model_type="char"), {}, "a model_type other than bpe"),
        (lambda: trained(treat_whitespace_as_suffix=True), {}, "treat_whitespace_as_suffix"),
        (lambda: trained(model_type="unigram"), {"named": ["<far>"], "first": 990}, "with no gap"),
        (lambda: tiktoken_file() + base64.b64encode(bytes(2000)) + b" 956\n", {}, "token of length 2000"),
        (trained, {"family": "chatglm"}, "ChatGLM2's or 3's"),
        (tiktoken_file, {"family": "chatglm"}, r"lacks \[gMASK\]"),
        (lambda: tiktoken_file().rsplit(b"\n", 9)[0], {"named": GLM_MARKERS}, "cut short.* below 956"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_converted_is_named(tmp_path, make, options, message):
    with pytest.raises(NybbleError, match=rf"tokenizer\.model.*{message}"):
        load(tmp_path, make(), **options)
