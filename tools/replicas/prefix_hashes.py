"""Marks along a request's text, by which requests that begin alike are known without a tokenizer.

A mark is a hash of all the text up to a point: the end of each block, and of each message. It begins with
the caller and the salt, as the prefix cache does: where a request goes must not confirm a guess at another's.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import msgspec

from ...server.api.openai.aliases import SALTS
from ...server.api.openai.errors import ApiError
from ...server.http.body import read_object

BLOCK_BYTES = 256  # about a page of tokens
MAX_MARKS = 4096


@dataclass(frozen=True, slots=True)
class Prefixes:
    marks: tuple[bytes, ...] = ()
    tip: bytes | None = None  # the last mark that the conversation's next turn will also have


def prefixes_of(body: bytes, caller: bytes = b"") -> Prefixes:
    """A body that makes no sense has none, and it is for a replica to say what is wrong with it."""
    try:
        request = read_object(body)
        scope = _text([caller, *(request.get(name) or "" for name in SALTS)])
        if isinstance(messages := request.get("messages"), list):
            opening = [_text(request["tools"])] if request.get("tools") else []
            marks = tuple(islice(_marks(scope, [*opening, *map(_text, messages[:MAX_MARKS])]), MAX_MARKS))
            return Prefixes(marks, marks[-1] if marks else None)
        prompt = request.get("prompt") or request.get("input_ids") or messages
        marks = tuple(islice(_marks(scope, [_text(prompt)] if prompt else []), MAX_MARKS))
        return Prefixes(marks, marks[-2] if len(marks) > 1 else None)  # a next turn adds to the last block
    except (ApiError, RecursionError):
        return Prefixes()


def _text(value: Any) -> bytes:
    return msgspec.json.encode(value, order="sorted")


def _marks(scope: bytes, pieces: list[bytes]) -> Iterator[bytes]:
    digest = hashlib.blake2b(scope, digest_size=8)
    for piece in pieces:
        # An image is megabytes of base64, and must not use up the marks.
        step = max(BLOCK_BYTES, len(piece)) if b'"data:image/' in piece else BLOCK_BYTES
        for start in range(0, len(piece), step):
            digest.update(piece[start : start + step])
            yield digest.digest()
