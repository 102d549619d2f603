"""Hashes of a request's prefixes, which show that two requests begin alike without a tokenizer.

There is one at the end of each block of text, and of each message. They are salted with the caller and its
cache salt, as the prefix cache is: where a request is routed must not confirm a guess at another's prompt.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import msgspec

from ...server.api.openai.aliases import SALTS
from ...server.generate.errors import RequestError
from ...server.http.body import read_object

BLOCK_BYTES = 256  # about a page of tokens
MAX_HASHES = 4096


@dataclass(frozen=True, slots=True)
class Prefixes:
    hashes: tuple[bytes, ...] = ()
    last_stable: bytes | None = None  # the last hash that the conversation's next turn will also have


def prefixes_of(body: bytes, caller: bytes = b"") -> Prefixes:
    """An invalid body has none. The replica reports what is wrong with it."""
    try:
        request = read_object(body)
        scope = _text([caller, *(request.get(name) or "" for name in SALTS)])
        if isinstance(messages := request.get("messages"), list):
            tools = [_text(request["tools"])] if request.get("tools") else []
            hashes = tuple(islice(_hashes(scope, [*tools, *map(_text, messages[:MAX_HASHES])]), MAX_HASHES))
            return Prefixes(hashes, hashes[-1] if hashes else None)
        prompt = request.get("prompt") or request.get("input_ids") or messages
        hashes = tuple(islice(_hashes(scope, [_text(prompt)] if prompt else []), MAX_HASHES))
        return Prefixes(hashes, hashes[-2] if len(hashes) > 1 else None)  # a next turn adds to the last block
    except (RequestError, RecursionError):
        return Prefixes()


def _text(value: Any) -> bytes:
    return msgspec.json.encode(value, order="sorted")


def _hashes(scope: bytes, texts: list[bytes]) -> Iterator[bytes]:
    digest = hashlib.blake2b(scope, digest_size=8)
    for text in texts:
        # An image is megabytes of base64, and must not use up the hashes.
        step = max(BLOCK_BYTES, len(text)) if b'"data:image/' in text else BLOCK_BYTES
        for start in range(0, len(text), step):
            digest.update(text[start : start + step])
            yield digest.digest()
