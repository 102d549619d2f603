"""From a sentencepiece `tokenizer.model` to what tokenizer.json would say."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterable, Mapping

import msgspec

from .bpe import Json, bpe_tokenizer, splits
from .sentencepiece_file import PieceType, SentencePieceModel, parse_sentencepiece
from .settings import AddedToken, TokenizerSettings


def from_sentencepiece(data: bytes, settings: TokenizerSettings) -> Json:
    """tokenizer_config.json may rename an id: InternLM2's <|im_end|> is [UNUSED_TOKEN_145] in the file."""
    model = parse_sentencepiece(data)
    if settings.family == "chatglm":
        raise ValueError(
            "it is ChatGLM2's or 3's, whose markers exist only in code: of chatglm, GLM-4 is served"
        )
    pieces = model.pieces
    is_special = {PieceType.UNKNOWN: True, PieceType.CONTROL: True, PieceType.USER_DEFINED: False}
    added = {
        number: AddedToken(piece.text, special=special, normalized=not special)
        for number, piece in enumerate(pieces)
        if (special := is_special.get(piece.type)) is not None
    } | {number: msgspec.structs.replace(token, normalized=False) for number, token in settings.added.items()}
    unknown = next((n for n, piece in enumerate(pieces) if piece.type == PieceType.UNKNOWN), None)
    bos_id = None if settings.config.add_bos_token is False else model.bos_id
    prefix = [added[bos_id].content] if bos_id in added else []
    vocabulary = {piece.text: number for number, piece in enumerate(pieces) if number not in added}
    tokenizer = bpe_tokenizer(
        vocabulary,
        added,
        prefix,
        merges=[] if model.unigram else _merges(model, vocabulary),
        byte_fallback=model.byte_fallback,
        unk_token=None if unknown is None else added[unknown].content,
        fuse_unk=True,
    )
    if model.unigram:
        tokenizer["model"] = _unigram(model, added, unknown)
    dummy_prefix = model.dummy_prefix and settings.config.add_prefix_space is not False
    user_defined = [token.content for token in added.values() if token.normalized]
    legacy = settings.config.legacy is not False
    return tokenizer | _spaces(_normalizers(model), dummy_prefix, legacy, user_defined)


def _merges(model: SentencePieceModel, vocabulary: Mapping[str, int]) -> list[tuple[str, str]]:
    scores = {
        text: model.pieces[number].score
        for text, number in vocabulary.items()
        if model.pieces[number].type == PieceType.NORMAL
    }
    # Among equal scores the leftmost pair merges, so a run of spaces grows from its start.
    return sorted(splits(scores), key=lambda pair: (scores[pair[0] + pair[1]], *map(len, pair)), reverse=True)


def _unigram(model: SentencePieceModel, added: Mapping[int, AddedToken], unknown: int | None) -> Json:
    """A piece's id is its place in the list, and added tokens take the next places."""
    count = len(model.pieces)
    later = sorted(number for number in added if number >= count)
    if later != list(range(count, count + len(later))):
        raise ValueError(f"its added tokens must follow its {count} pieces with no gap")
    scored = [
        (added[n].content if n in added else piece.text, piece.score) for n, piece in enumerate(model.pieces)
    ]
    return {"type": "Unigram", "vocab": scored, "unk_id": unknown, "byte_fallback": model.byte_fallback}


def _normalizers(model: SentencePieceModel) -> list[Json]:
    stages: list[Json] = []
    if model.precompiled_charsmap:
        charsmap = base64.b64encode(model.precompiled_charsmap).decode()
        stages.append({"type": "Precompiled", "precompiled_charsmap": charsmap})
    if model.remove_extra_whitespaces:
        stages += [_replace({"Regex": " {2,}"}, " "), _replace({"Regex": r"\A | \z"}, "")]
    return stages


def _spaces(cleaning: list[Json], dummy_prefix: bool, legacy: bool, user_defined: Iterable[str]) -> Json:
    """The stages that turn spaces into ▁ and back."""
    normalizers = [*cleaning, _replace({"String": " "}, "▁")]
    decoders = [_replace({"String": "▁"}, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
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
    elif dummy_prefix and (exempt := "|".join(map(re.escape, user_defined))):
        # A user-defined piece is normalized before it is matched, and must not gain the space.
        normalizers.append(_replace({"Regex": rf"\A(?!(?:{exempt})?\z)"}, "▁"))
    elif dummy_prefix:
        normalizers.append({"type": "Prepend", "prepend": "▁"})
    return stages | {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _replace(pattern: Json, content: str) -> Json:
    return {"type": "Replace", "pattern": pattern, "content": content}
