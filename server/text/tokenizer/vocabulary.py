"""The bytes that each token stands for.

A token is not always whole characters, so text is put together from bytes. Models encode bytes in one of two
ways:

    byte-level     every byte is one printable character: " sky" is "Ġsky"       Llama 3, Qwen, GLM
    SentencePiece  text is itself, a space is "▁", and a rare byte is "<0xE5>"   Llama 2, Mistral, InternLM
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from tokenizers import decoders

from .... import NybbleError
from .settings import AddedToken

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
UNICODE_TO_BYTE = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(_UNPRINTABLE)
}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SENTENCEPIECE_STAGES = (
    decoders.Metaspace,
    decoders.Replace,
    decoders.ByteFallback,
    decoders.Fuse,
    decoders.Strip,
)


@dataclass(frozen=True, slots=True)
class Vocabulary:
    pieces: list[bytes]  # by id, for the model's whole vocabulary; empty where the tokenizer has no token
    special_ids: frozenset[int]  # markers such as BOS, which an answer does not print
    known_tokens: int  # one more than the highest id that has a token
    dummy_space: bool  # encoding puts a space before a text, and decoding takes it off


def read_vocabulary(
    ids: Mapping[str, int], added: Mapping[str, AddedToken], decoder: decoders.Decoder | None, vocab_size: int
) -> Vocabulary:
    stages = _stages(decoder)
    if any(isinstance(stage, decoders.ByteLevel) for stage in stages):
        to_bytes = _byte_level_piece
    elif stages and all(isinstance(stage, _SENTENCEPIECE_STAGES) for stage in stages):
        to_bytes = _sentencepiece_piece
    else:
        raise NybbleError(
            f"tokenizer.json has the decoder {decoder!s:.300}; nybble reads byte-level and SentencePiece"
        )

    pieces = [b""] * vocab_size
    known_tokens = 0
    for token, token_id in ids.items():
        if token_id < vocab_size:
            # Added tokens are matched in raw text, so they are not written in the byte-level alphabet.
            raw = token in added and (to_bytes is _byte_level_piece or added[token].special)
            pieces[token_id] = token.encode() if raw else to_bytes(token)
            known_tokens = max(known_tokens, token_id + 1)
    special_ids = frozenset(ids[token.content] for token in added.values() if token.special)
    return Vocabulary(pieces, special_ids, known_tokens, any(map(_strips_first_space, stages)))


def _stages(decoder: decoders.Decoder | None) -> list[decoders.Decoder]:
    if isinstance(decoder, decoders.Sequence):
        return [stage for index in range(len(decoder)) for stage in _stages(decoder[index])]
    return [] if decoder is None else [decoder]


def _strips_first_space(stage: decoders.Decoder) -> bool:
    if isinstance(stage, decoders.Metaspace):
        return stage.prepend_scheme != "never"
    return isinstance(stage, decoders.Strip) and stage.content == " " and stage.start > 0


def _byte_level_piece(token: str) -> bytes:
    try:
        return bytes([UNICODE_TO_BYTE[char] for char in token])
    except KeyError:  # written into the vocabulary by hand, as plain text
        return token.encode()


def _sentencepiece_piece(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()
