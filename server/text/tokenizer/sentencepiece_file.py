"""A sentencepiece `tokenizer.model`: a protocol buffer, of which we need a dozen fields."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

# Field numbers in sentencepiece_model.proto: of ModelProto, SentencePiece, TrainerSpec and NormalizerSpec.
PIECES, TRAINER, NORMALIZER = 1, 2, 3
TEXT, SCORE, TYPE = 1, 2, 3
MODEL_TYPE, WHITESPACE_AS_SUFFIX, BYTE_FALLBACK, BOS_ID = 3, 24, 35, 41
PRECOMPILED_CHARSMAP, DUMMY_PREFIX, REMOVE_EXTRA_WHITESPACES, ESCAPE_WHITESPACES = 2, 3, 4, 5
UNIGRAM, BPE = 1, 2


class PieceType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4  # matched whole, before any merging
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True, slots=True)
class Piece:
    text: str
    score: float  # of two pairs that could merge, the one that makes the higher piece goes first
    type: PieceType


@dataclass(frozen=True, slots=True)
class SentencePieceModel:
    pieces: list[Piece]  # by id
    unigram: bool  # or else BPE
    precompiled_charsmap: bytes  # the rules of normalization, compiled
    remove_extra_whitespaces: bool
    byte_fallback: bool
    dummy_prefix: bool
    bos_id: int | None


def parse_sentencepiece(data: bytes) -> SentencePieceModel:
    """Raises ValueError for a damaged file, and for options that we would not follow."""
    pieces, settings = [], {TRAINER: b"", NORMALIZER: b""}
    for number, value in _fields(data):
        if number == PIECES:
            pieces.append(_piece(dict(_fields(value))))
        elif number in settings:
            settings[number] = value
    trainer, normalizer = (dict(_fields(settings[number])) for number in (TRAINER, NORMALIZER))
    if not pieces or not trainer:
        raise ValueError(
            "it has no pieces or no settings, so it is cut short or is not a sentencepiece model"
        )
    if len({piece.text for piece in pieces}) < len(pieces):
        raise ValueError("it has a piece twice")
    model_type = _number(trainer, MODEL_TYPE, UNIGRAM)
    unsupported = {
        "a model_type other than bpe and unigram": model_type not in (BPE, UNIGRAM),
        "treat_whitespace_as_suffix": _number(trainer, WHITESPACE_AS_SUFFIX, 0),
        "unescaped whitespace": not _number(normalizer, ESCAPE_WHITESPACES, 1),
    }
    if used := [option for option, is_set in unsupported.items() if is_set]:
        raise ValueError(f"it uses {' and '.join(used)}, which is not converted")
    bos_id = _number(trainer, BOS_ID, 1)  # -1 reads as 2^64 - 1
    return SentencePieceModel(
        pieces,
        unigram=model_type == UNIGRAM,
        precompiled_charsmap=normalizer.get(PRECOMPILED_CHARSMAP, b""),
        remove_extra_whitespaces=bool(_number(normalizer, REMOVE_EXTRA_WHITESPACES, 1)),
        byte_fallback=bool(_number(trainer, BYTE_FALLBACK, 0)),
        dummy_prefix=bool(_number(normalizer, DUMMY_PREFIX, 1)),
        bos_id=bos_id if bos_id < len(pieces) else None,
    )


def _piece(fields: dict[int, bytes]) -> Piece:
    score = fields.get(SCORE, bytes(4))
    if not fields.get(TEXT) or len(score) != 4 or math.isnan(struct.unpack("<f", score)[0]):
        raise ValueError("a piece is damaged")
    piece_type = PieceType(_number(fields, TYPE, PieceType.NORMAL))
    return Piece(fields[TEXT].decode(), struct.unpack("<f", score)[0], piece_type)


def _number(fields: dict[int, bytes], number: int, default: int) -> int:
    return _varint(fields[number], 0)[0] if number in fields else default


def _fields(data: bytes) -> Iterator[tuple[int, bytes]]:
    """(number, bytes) of each field in a message. The low three bits of a tag are the wire type."""
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        if tag & 7 == 0:
            length = _varint(data, at)[1] - at
        elif tag & 7 == 2:
            length, at = _varint(data, at)
        elif tag & 7 in (1, 5):
            length = 8 if tag & 7 == 1 else 4
        else:
            raise ValueError("it is neither a sentencepiece model nor a tiktoken file")
        if at + length > len(data):
            raise ValueError("it is cut short")
        yield tag >> 3, data[at : at + length]
        at += length


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The value, seven bits to a byte, and the offset after it."""
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, at + count + 1
    raise ValueError("it is cut short")
