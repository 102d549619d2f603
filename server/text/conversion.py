"""From a sentencepiece or tiktoken `tokenizer.model` to what tokenizer.json would say. No code is run.

Both libraries merge any two neighbours that make a token, best token first. As a list of merges, that is
every split of every token into two others, in the order of the tokens.
"""

from __future__ import annotations

import base64
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from ... import NybbleError
from ...models.json_file import read_json
from ...models.plain_file import read_plain
from .sentencepiece_file import Kind, SentencePieceModel, parse_sentencepiece
from .vocabulary import BYTE_OF_LETTER

Json = dict[str, Any]

MOST_BYTES, MOST_IDS, MOST_TOKEN_LETTERS = 16 << 20, 1 << 22, 1024
MOST_SPLIT_LETTERS = 100_000_000  # in all the splits of all the tokens
TIKTOKEN_LINE = re.compile(rb"(\xef\xbb\xbf)?\s*[A-Za-z0-9+/]+=* \d+\s")
# A tiktoken file does not say how text is split before merging. These families' code has this pattern.
TIKTOKEN_FAMILIES = ("chatglm", "glm", "llama")
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GLM_OPENING = ("[gMASK]", "<sop>")


class _Added(msgspec.Struct):
    content: str
    special: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False


class _Config(msgspec.Struct):
    added_tokens_decoder: dict[int, _Added] = {}
    add_bos_token: bool | None = None
    legacy: bool | None = None  # if false, the dummy space opens only the text, not each part after a marker


def convert_tokenizer(path: Path, family: str | None, bos_token: str | None) -> Json:
    """Raises ValueError for a file that cannot be converted."""
    data = read_plain(path, MOST_BYTES)
    config = _read_config(path.parent)
    if TIKTOKEN_LINE.match(data):
        if family not in TIKTOKEN_FAMILIES:
            raise ValueError(f"a tiktoken file is converted only for {', '.join(TIKTOKEN_FAMILIES)}")
        opening = GLM_OPENING if family != "llama" else [bos_token] if bos_token else []
        return _from_tiktoken(data, config.added_tokens_decoder, opening)
    model = parse_sentencepiece(data)
    if family == "chatglm":
        raise ValueError(
            "it is ChatGLM2's or 3's, whose markers exist only in code: of chatglm, GLM-4 is served"
        )
    return _from_sentencepiece(model, config)


def _read_config(folder: Path) -> _Config:
    path, older = folder / "tokenizer_config.json", folder / "added_tokens.json"
    try:
        config = msgspec.convert(read_json(path) if path.exists() else {}, _Config, str_keys=True)
        path = older
        numbers = msgspec.convert(read_json(path) if path.exists() else {}, dict[str, int])
        for content, number in numbers.items():
            config.added_tokens_decoder.setdefault(number, _Added(content))
    except msgspec.ValidationError as error:
        raise NybbleError(f"{path}: {error}") from None
    if wild := [number for number in config.added_tokens_decoder if not 0 <= number < MOST_IDS]:
        raise ValueError(f"an added token has the id {wild[0]!s:.30}, expected 0 to {MOST_IDS - 1}")
    return config


def _from_tiktoken(data: bytes, added: Mapping[int, _Added], opening: Sequence[str]) -> Json:
    letters = {byte: letter for letter, byte in BYTE_OF_LETTER.items()}
    words = data.removeprefix(b"\xef\xbb\xbf").split()
    ranks = {
        base64.b64decode(token, validate=True).decode("latin-1").translate(letters): int(rank)
        for token, rank in zip(words[::2], words[1::2], strict=False)
    }
    count = max(min(added, default=0), len(ranks))  # the added tokens follow with no gap
    if len(words) % 2 or len(ranks) < count or sorted(ranks.values()) != list(range(count)):
        raise ValueError(f"it is cut short or damaged: expected a token and a rank for each id below {count}")
    if not ranks.keys() >= BYTE_OF_LETTER.keys():
        raise ValueError("it lacks a token for some single byte")
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": WORDS}, "behavior": "Isolated", "invert": False}
    merges = _splits(dict.fromkeys(sorted(ranks, key=ranks.__getitem__)))
    return _tokenizer(ranks, added, opening, merges=merges, ignore_merges=True) | {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "decoder": byte_level,
    }


def _from_sentencepiece(model: SentencePieceModel, config: _Config) -> Json:
    """tokenizer_config.json may rename an id: InternLM2's <|im_end|> is [UNUSED_TOKEN_145] in the file."""
    pieces, named = model.pieces, config.added_tokens_decoder
    added = {
        number: _Added(
            piece.text, special=piece.kind != Kind.USER_DEFINED, normalized=piece.kind == Kind.USER_DEFINED
        )
        for number, piece in enumerate(pieces)
        if piece.kind in (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
    } | {number: msgspec.structs.replace(token, normalized=False) for number, token in named.items()}
    vocabulary = {piece.text: number for number, piece in enumerate(pieces) if number not in added}
    scores = {
        text: pieces[number].score
        for text, number in vocabulary.items()
        if pieces[number].kind == Kind.NORMAL
    }
    merges = _splits(scores)
    # Among equal scores the leftmost pair merges, so a run of spaces grows from its start.
    merges.sort(key=lambda pair: (scores[pair[0] + pair[1]], len(pair[0]), len(pair[1])), reverse=True)

    unknown = next((added[n].content for n, piece in enumerate(pieces) if piece.kind == Kind.UNKNOWN), None)
    bos_id = None if config.add_bos_token is False else model.bos_id
    opening = [added[bos_id].content] if bos_id in added else []
    options = {"byte_fallback": model.byte_fallback, "unk_token": unknown, "fuse_unk": True}
    user_defined = [token.content for token in added.values() if token.normalized]
    return _tokenizer(vocabulary, added, opening, merges=merges, **options) | _spaces(
        model.dummy_prefix, config.legacy is not False, user_defined
    )


def _spaces(dummy_prefix: bool, legacy: bool, user_defined: Iterable[str]) -> Json:
    """The stages that turn spaces into ▁ and back."""
    normalizers: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    decoders: list[Json] = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    stages: Json = {}
    if dummy_prefix:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    if dummy_prefix and not legacy:
        stages["pre_tokenizer"] = {
            "type": "Metaspace",
            "replacement": "▁",
            "prepend_scheme": "first",
            "split": False,
        }
    elif dummy_prefix and (spared := "|".join(map(re.escape, user_defined))):
        # A user-defined piece is normalized before it is sought, and must not gain the space.
        normalizers.append(
            {"type": "Replace", "pattern": {"Regex": rf"\A(?!(?:{spared})?\z)"}, "content": "▁"}
        )
    elif dummy_prefix:
        normalizers.append({"type": "Prepend", "prepend": "▁"})
    return stages | {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _splits(tokens: Mapping[str, object]) -> list[tuple[str, str]]:
    if (longest := max(map(len, tokens), default=0)) > MOST_TOKEN_LETTERS:
        raise ValueError(f"it has a token of length {longest}, expected at most {MOST_TOKEN_LETTERS}")
    if sum(len(token) ** 2 for token in tokens) > MOST_SPLIT_LETTERS:
        raise ValueError("it has too many long tokens to list their merges")
    return [
        (token[:at], token[at:])
        for token in tokens
        for at in range(1, len(token))
        if token[:at] in tokens and token[at:] in tokens
    ]


def _tokenizer(
    vocabulary: Mapping[str, int], added: Mapping[int, _Added], opening: Sequence[str], **bpe: object
) -> Json:
    """Added tokens go in the model's vocabulary too, which pins their ids."""
    ids = {**vocabulary, **{token.content: number for number, token in added.items()}}
    if missing := [token for token in opening if token not in ids]:
        raise ValueError(
            f"added_tokens_decoder of tokenizer_config.json lacks {missing[0]:.100}, which opens a prompt"
        )
    frame = [
        *({"SpecialToken": {"id": t, "type_id": 0}} for t in opening),
        {"Sequence": {"id": "A", "type_id": 0}},
    ]
    return {
        "version": "1.0",
        "added_tokens": [{"id": number, **msgspec.structs.asdict(added[number])} for number in sorted(added)],
        "post_processor": {
            "type": "TemplateProcessing",
            "single": frame,
            "pair": [*frame, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {t: {"id": t, "ids": [ids[t]], "tokens": [t]} for t in opening},
        },
        "model": {"type": "BPE", "vocab": ids, **bpe},
    }
