import json

import pytest
import tokenizers

from nybble.server.text.tokenizer.tokenizer import Tokenizer
from nybble.tools.dev.synthetic.decoder import write_checkpoint

SPACES = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
STRIP = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
BYTES = [{"type": "ByteFallback"}, {"type": "Fuse"}]


def sentencepiece(dummy_space=True):
    """Shaped like Llama 2's tokenizer.json: <unk>, <s>, </s>, 256 byte tokens, then words."""
    specials = ["<unk>", "<s>", "</s>"]
    words = ["▁", "a", "b", "é", "▁a", "▁b", "ab", "▁ab", "▁▁"]
    tokens = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    prepend = [{"type": "Prepend", "prepend": "▁"}] if dummy_space else []
    frame = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": t, "special": True, **flags} for n, t in enumerate(specials)],
        "normalizer": {
            "type": "Sequence",
            "normalizers": [*prepend, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}],
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": frame,
            "pair": [*frame, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {t: {"id": t, "ids": [n], "tokens": [t]} for n, t in enumerate(specials)},
        },
        "decoder": {"type": "Sequence", "decoders": [SPACES, *BYTES, *([STRIP] if dummy_space else [])]},
        "model": {
            "type": "BPE",
            "vocab": {token: n for n, token in enumerate(tokens)},
            "merges": [["▁", "a"], ["▁", "b"], ["▁a", "b"], ["a", "b"], ["▁", "▁"]],
            "byte_fallback": True,
            "unk_token": "<unk>",
        },
    }


@pytest.fixture
def llama():
    return sentencepiece()


@pytest.fixture
def load(tmp_path, llama):
    """Loads `llama`, as the test has left it, beside a tokenizer_config.json of these keys."""

    def load(vocab_size=300, stop_ids=(), **config):
        (tmp_path / "tokenizer.json").write_text(json.dumps(llama))
        config = {"bos_token": "<s>", "eos_token": "</s>"} | config
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
        return Tokenizer(tmp_path, vocab_size=vocab_size, stop_ids=stop_ids)

    return load


@pytest.fixture(scope="session", params=["byte-level", "sentencepiece", "no dummy space"])
def ours_and_library(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    if request.param == "byte-level":
        write_checkpoint(folder)
    else:
        (folder / "tokenizer.json").write_text(json.dumps(sentencepiece(request.param == "sentencepiece")))
    library = tokenizers.Tokenizer.from_file(folder / "tokenizer.json").compile()
    return Tokenizer(folder, vocab_size=library.get_vocab_size(), stop_ids=()), library
