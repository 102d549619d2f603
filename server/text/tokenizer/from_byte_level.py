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
from .settings import CLASS_OF_FAMILY, AddedToken, Id, TokenizerSettings
from .vocabulary import UNICODE_TO_BYTE

MAX_MERGES_BYTES = 64 << 20
MAX_TEKKEN_SPECIALS = 1 << 16
TIKTOKEN_LINE = re.compile(r"\s*[A-Za-z0-9+/]+=* \d+\s", re.ASCII)
GLM_PREFIX = ("[gMASK]", "<sop>")
# Of these files only tekken.json says how text is split before merging.
TIKTOKEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_PATTERN = TIKTOKEN_PATTERN.replace("{1,3}", "")
# A word keeps its combining marks.
QWEN3_5_PATTERN = QWEN_PATTERN.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"^\s\p{L}", r"^\s\p{L}\p{M}")
# Moonshot's: runs of Han stand alone, a capital begins a word, and a word keeps its contraction.
_UPPER, _LOWER = (
    rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_CONTRACTION, _OTHERS = TIKTOKEN_PATTERN.split(r"|[^\r\n\p{L}\p{N}]?\p{L}+")
KIMI_PATTERN = (
    rf"\p{{Han}}+|[^\r\n\p{{L}}\p{{N}}]?(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*){_CONTRACTION}?{_OTHERS}"
)
# The first special tokens of a tekken.json that lists none.
TEKKEN_SPECIALS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]"),
    *("[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
_BYTE_TO_UNICODE = {byte: char for char, byte in UNICODE_TO_BYTE.items()}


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
    marks = "Qwen3_5Tokenizer" in (settings.tokenizer_class, CLASS_OF_FAMILY.get(settings.family or ""))
    qwen = marks or settings.tokenizer_class == "Qwen2Tokenizer" or settings.family == "qwen2"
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
    made = {*UNICODE_TO_BYTE, *map("".join, merges), *(token.content for token in settings.added.values())}
    if len(vocabulary.keys() - made) > len(vocabulary) // 10:
        raise ValueError(f"merges.txt is cut short: it has {len(merges)} merges for {len(vocabulary)} tokens")
    tokenizer = bpe_tokenizer(vocabulary, settings.added, (), merges=merges)
    pattern = QWEN3_5_PATTERN if marks else QWEN_PATTERN if qwen else None
    tokenizer |= _stages(pattern, settings.config.add_prefix_space)
    return tokenizer | {"normalizer": {"type": "NFC"}} if qwen else tokenizer


def from_tiktoken(text: str, settings: TokenizerSettings) -> Json:
    words = text.split()
    ranks = {_from_base64(token): int(rank) for token, rank in zip(words[::2], words[1::2], strict=False)}
    count = max(min(settings.added, default=0), len(ranks))  # the added tokens follow with no gap
    if len(words) % 2 or len(ranks) < count or sorted(ranks.values()) != list(range(count)):
        raise ValueError(f"it is cut short or damaged: expected a token and a rank for each id below {count}")
    listed = {token.content for token in settings.added.values()}
    unlisted = dict.fromkeys([*settings.extra_tokens, *settings.special_tokens.values()])
    first = max([count - 1, *settings.added]) + 1
    added = settings.added | _specials((t for t in unlisted if t not in listed and t not in ranks), first)
    bos = settings.special_tokens.get("bos_token") if settings.family == "llama" else None
    prefix = GLM_PREFIX if settings.family in ("chatglm", "glm") else [bos] if bos else []
    kimi = settings.family in ("kimi_k2", "deepseek_v3")  # DeepSeek's own have a tokenizer.json
    return _from_ranks(ranks, added, prefix) | _stages(KIMI_PATTERN if kimi else TIKTOKEN_PATTERN)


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
    ranks = {
        _from_base64(token.token_bytes): number for token, number in zip(file.vocab, numbers, strict=False)
    }
    return _from_ranks(ranks, _specials(names, 0), ["<s>"]) | _stages(file.config.pattern)


def _from_ranks(ranks: Mapping[str, int], added: Mapping[int, AddedToken], prefix: Iterable[str]) -> Json:
    if not ranks.keys() >= UNICODE_TO_BYTE.keys():
        raise ValueError("it lacks a token for some single byte")
    merges = splits(dict.fromkeys(sorted(ranks, key=ranks.__getitem__)))
    return bpe_tokenizer(ranks, added, list(prefix), merges=merges, ignore_merges=True)


def _specials(contents: Iterable[str], first: int) -> dict[int, AddedToken]:
    return {number: AddedToken(content, special=True) for number, content in enumerate(contents, first)}


def _from_base64(encoded: str) -> str:
    return base64.b64decode(encoded, validate=True).decode("latin-1").translate(_BYTE_TO_UNICODE)


def _stages(pattern: str | None, prefix_space: bool | None = None) -> Json:
    """With no pre-tokenization pattern, the library uses GPT-2's."""
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": bool(prefix_space),
        "trim_offsets": False,
        "use_regex": pattern is None,
    }
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    stages = [byte_level] if pattern is None else [split, byte_level]
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": stages}, "decoder": byte_level}
