"""Hashes of a request's prefixes, which show that two requests begin alike without a tokenizer.

There is one at the end of each block of text, and of each message. They are salted with the caller and its
cache salt, as the prefix cache is: where a request is routed must not confirm a guess at another's prompt.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import msgspec

from ...server.api.anthropic.content import BILLING_HEADER
from ...server.api.openai.aliases import ADAPTER_FIELDS, SALTS
from ...server.api.responses.store import home_of_id
from ...server.generate.errors import RequestError
from ...server.http.body import read_object

BLOCK_BYTES = 256  # about a page of tokens
MAX_HASHES = 4096
SCOPE_FIELDS = (*SALTS, "model", *ADAPTER_FIELDS)  # adapters share no pages
OPENING_FIELDS = ("tools", "system", "instructions")  # which come before the messages


@dataclass(frozen=True, slots=True)
class Prefixes:
    hashes: tuple[bytes, ...] = ()
    last_stable: bytes | None = None  # the last hash that the conversation's next turn will also have
    home: str | None = None  # of the stored response that it refers to, which only one replica has


def prefixes_of(body: bytes, caller: bytes = b"") -> Prefixes:
    """An invalid body has none. The replica reports what is wrong with it."""
    try:
        request = read_object(body)
        scope = _text([caller, *(request.get(name) or "" for name in SCOPE_FIELDS)])
        messages, home = request.get("messages") or request.get("input"), _home(request)
        if isinstance(request.get("input"), str):
            messages = [{"role": "user", "content": request["input"]}]
        if isinstance(messages, list):
            opening = [_stable(request[name]) for name in OPENING_FIELDS if request.get(name)]
            texts = map(_text, [*opening, *map(_stable_message, messages[:MAX_HASHES])])
            hashes = tuple(islice(_hashes(scope, list(texts)), MAX_HASHES))
            return Prefixes(hashes, hashes[-1] if hashes else None, home)
        prompt = request.get("prompt") or request.get("input_ids") or messages
        hashes = tuple(islice(_hashes(scope, [_text(prompt)] if prompt else []), MAX_HASHES))
        last_stable = hashes[-2] if len(hashes) > 1 else None  # a next turn adds to the last block
        return Prefixes(hashes, last_stable, home)
    except (RequestError, RecursionError):
        return Prefixes()


def _home(request: dict[str, Any]) -> str | None:
    """An item that is only an id refers to a stored one."""
    items = request["input"] if isinstance(request.get("input"), list) else []
    bare = (item for item in items if isinstance(item, dict) and item.keys() <= {"id", "type"})
    ids = chain([request.get("previous_response_id")], (item.get("id") for item in bare))
    return next(filter(None, map(home_of_id, ids)), None)


def _stable_message(message: Any) -> Any:
    has_blocks = isinstance(message, dict) and isinstance(message.get("content"), list)
    return message | {"content": _stable(message["content"])} if has_blocks else message


def _stable(blocks: Any) -> Any:
    """Without what Anthropic's clients change from turn to turn, and no prompt has.

    They move `cache_control` to the last message, and for that make a block of its string.
    """
    if not (isinstance(blocks, list) and all(isinstance(block, dict) for block in blocks)):
        return blocks
    kept = [
        {name: value for name, value in block.items() if name != "cache_control"}
        for block in blocks
        if not (isinstance(text := block.get("text"), str) and text.startswith(BILLING_HEADER))
    ]
    return kept[0]["text"] if len(kept) == 1 and kept[0].keys() == {"type", "text"} else kept


def _text(value: Any) -> bytes:
    return msgspec.json.encode(value, order="sorted")


def _hashes(scope: bytes, texts: list[bytes]) -> Iterator[bytes]:
    digest = hashlib.blake2b(scope, digest_size=8)
    for text in texts:
        # An image is megabytes of base64, and must not use up the hashes.
        has_image = b'"data:image/' in text or b'"media_type":"image/' in text
        step = max(BLOCK_BYTES, len(text)) if has_image else BLOCK_BYTES
        for start in range(0, len(text), step):
            digest.update(text[start : start + step])
            yield digest.digest()
