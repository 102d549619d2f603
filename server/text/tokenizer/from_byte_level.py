"""From a byte-level tokenizer's own files to what tokenizer.json would say. Each raises ValueError."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from ....models.checkpoint.json_file import read_json
from ....models.checkpoint.text_file import read_text
from .bpe import Json, bpe_tokenizer, splits
from .settings import Added, Id, TokenizerSettings
from .vocabulary import BYTE_OF_LETTER

MAX_MERGES_BYTES = 64 << 20
MAX_TEKKEN_SPECIALS = 1 << 16
TIKTOKEN_LINE = re.compile(rb"(\xef\xbb\xbf)?\s*[A-Za-z0-9+/]+=* \d+\s")
GLM_OPENING = ("[gMASK]", "<sop>")
# Of these files only tekken.json says how text is split before merging.
TIKTOKEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_WORDS = TIKTOKEN_WORDS.replace("{1,3}", "")
# The first special tokens of a tekken.json that lists none.
TEKKEN_SPECIALS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]"),
    *("[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
_LETTER_OF_BYTE = {byte: letter for letter, byte in BYTE_OF_LETTER.items()}


class _TekkenConfig(msgspec.Struct):
    pattern: str
    default_vocab_size: Id | None = None  # the file may have more tokens than the model uses
    default_num_special_tokens: Id | None = None


class _TekkenToken(msgspec.Struct):
    token_bytes: str


class _TekkenSpecial(msgspec.Struct):
    rank: int
    token_str: str


class _Tekken(msgspec.Struct):
    config: _TekkenConfig
    vocab: list[_TekkenToken]
    special_tokens: list[_TekkenSpecial] | None = None


def from_vocab_and_merges(path: Path, settings: TokenizerSettings) -> Json:
    qwen = settings.tokenizer_class == "Qwen2Tokenizer" or settings.family == "qwen2"
    if not qwen and settings.tokenizer_class != "GPT2Tokenizer":
        raise ValueError(
            f"it does not say how text is split, and tokenizer_class is {settings.tokenizer_class!r:.80} "
            "in tokenizer_config.json, expected Qwen2Tokenizer or GPT2Tokenizer"
        )
    vocabulary = msgspec.convert(read_json(path), dict[str, Id])
    lines = read_text(path.with_name("merges.txt"), MAX_MERGES_BYTES).split("\n")
    merges = [pair for line in lines if not line.startswith("#version") and (pair := line.split())]
    for pair in merges:
        if len(pair) != 2 or not vocabulary.keys() >= {*pair, "".join(pair)}:
            raise ValueError(
                f"merges.txt has the line {' '.join(pair)!r:.80}, which is no merge of its tokens"
            )
    # A cut file would still load, and encode every text wrongly. A few spare tokens need no merge.
    made = {*BYTE_OF_LETTER, *map("".join, merges), *(token.content for token in settings.added.values())}
    if len(vocabulary.keys() - made) > len(vocabulary) // 10:
        raise ValueError(f"merges.txt is cut short: it has {len(merges)} merges for {len(vocabulary)} tokens")
    tokenizer = bpe_tokenizer(vocabulary, settings.added, (), merges=merges)
    if qwen:
        return tokenizer | _stages(QWEN_WORDS, settings.add_prefix_space) | {"normalizer": {"type": "NFC"}}
    return tokenizer | _stages(None, settings.add_prefix_space)


def from_tiktoken(data: bytes, settings: TokenizerSettings) -> Json:
    words = data.removeprefix(b"\xef\xbb\xbf").split()
    ranks = {_letters(token): int(rank) for token, rank in zip(words[::2], words[1::2], strict=False)}
    count = max(min(settings.added, default=0), len(ranks))  # the added tokens follow with no gap
    if len(words) % 2 or len(ranks) < count or sorted(ranks.values()) != list(range(count)):
        raise ValueError(f"it is cut short or damaged: expected a token and a rank for each id below {count}")
    listed = {token.content for token in settings.added.values()}
    unlisted = dict.fromkeys([*settings.extra_tokens, *settings.special_tokens.values()])
    first = max([count - 1, *settings.added]) + 1
    added = settings.added | _specials((t for t in unlisted if t not in listed and t not in ranks), first)
    bos = settings.special_tokens.get("bos_token") if settings.family == "llama" else None
    opening = GLM_OPENING if settings.family in ("chatglm", "glm") else [bos] if bos else []
    return _from_ranks(ranks, added, opening) | _stages(TIKTOKEN_WORDS)


def from_tekken(path: Path) -> Json:
    """Mistral's format: tiktoken's ranks, behind a block of special tokens."""
    file = msgspec.convert(read_json(path), _Tekken)
    names = list(TEKKEN_SPECIALS)
    if file.special_tokens is not None:
        names = [token.token_str for token in sorted(file.special_tokens, key=lambda token: token.rank)]
    first = file.config.default_num_special_tokens or len(names)
    if not len(names) <= first <= MAX_TEKKEN_SPECIALS:
        raise ValueError(
            f"it has room for {first} special tokens, expected {len(names)} to {MAX_TEKKEN_SPECIALS}"
        )
    names += (f"<SPECIAL_{number}>" for number in range(len(names), first))
    numbers = range(first, file.config.default_vocab_size or first + len(file.vocab))
    ranks = {_letters(token.token_bytes): number for token, number in zip(file.vocab, numbers, strict=False)}
    return _from_ranks(ranks, _specials(names, 0), ["<s>"]) | _stages(file.config.pattern)


def _from_ranks(ranks: Mapping[str, int], added: Mapping[int, Added], opening: Iterable[str]) -> Json:
    if not ranks.keys() >= BYTE_OF_LETTER.keys():
        raise ValueError("it lacks a token for some single byte")
    merges = splits(dict.fromkeys(sorted(ranks, key=ranks.__getitem__)))
    return bpe_tokenizer(ranks, added, list(opening), merges=merges, ignore_merges=True)


def _specials(contents: Iterable[str], first: int) -> dict[int, Added]:
    return {number: Added(content, special=True) for number, content in enumerate(contents, first)}


def _letters(encoded: str | bytes) -> str:
    return base64.b64decode(encoded, validate=True).decode("latin-1").translate(_LETTER_OF_BYTE)


def _stages(words: str | None, prefix_space: bool | None = None) -> Json:
    """With no pattern for the words, the library uses GPT-2's."""
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": bool(prefix_space),
        "trim_offsets": False,
        "use_regex": words is None,
    }
    split = {"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": False}
    stages = [byte_level] if words is None else [split, byte_level]
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": stages}, "decoder": byte_level}
