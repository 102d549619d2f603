"""Bytes from a client to a JSON object."""

from __future__ import annotations

import gc
import re
from codecs import BOM_UTF8
from typing import Any

import msgspec

from ..generate.errors import RequestError
from ..generate.workers import Workers
from ..limits import MAX_CONTAINERS, MAX_NESTING, MAX_SEPARATORS

_VALUE_BYTES = 48
_CHUNK_BYTES = 1 << 20
_TOO_DEEP = f"The body is nested too deeply: the limit is {MAX_NESTING} levels."

# An escaped backslash and a whole pair are matched only so that the search steps over them.
_SURROGATE_ESCAPE = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(?P<lone>\\ud[89a-f]..)", re.IGNORECASE)


async def parse_body(workers: Workers, data: bytes, caller: bytes) -> tuple[dict[str, Any], int]:
    """The object, and about how much memory it takes."""

    def parse() -> tuple[dict[str, Any], int]:
        return read_object(data), parsed_size(data)

    return await workers.parse(parse, len(data), caller + b"parse")


def parsed_size(data: bytes) -> int:
    return len(data) + _VALUE_BYTES * _count(data, b",[{")


def read_object(data: bytes) -> dict[str, Any]:
    """Parsing holds the interpreter lock, so what would make it slow is refused first."""
    if len(data) > MAX_SEPARATORS and _count(data, b',"') > MAX_SEPARATORS:
        raise RequestError(f"The body has more than {MAX_SEPARATORS} commas and quotes.", status=413)
    brackets = _count(data, b"[{")
    if brackets > MAX_CONTAINERS and _count(_without_strings(data), b"[{") > MAX_CONTAINERS:
        raise RequestError(f"The body has more than {MAX_CONTAINERS} arrays and objects.", status=413)
    try:
        value = _decode(data.removeprefix(BOM_UTF8))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"The body is not valid JSON in UTF-8: {error}") from None
    except RecursionError:
        raise RequestError(_TOO_DEEP) from None
    if not isinstance(value, dict):
        raise RequestError("The body must be a JSON object.")
    if brackets > MAX_NESTING and _too_deep(value):
        raise RequestError(_TOO_DEEP)
    return value


def _count(data: bytes, characters: bytes) -> int:
    """In chunks, between which another thread can run."""
    starts = range(0, len(data), _CHUNK_BYTES)
    return sum(data.count(each, start, start + _CHUNK_BYTES) for start in starts for each in characters)


def _without_strings(data: bytes) -> bytes:
    return b"".join(data.replace(rb"\\", b"").replace(rb"\"", b"").split(b'"')[::2])


def _too_deep(value: dict[str, Any]) -> bool:
    """Level by level. The collector lists a container's items far faster than a loop could."""
    level: list[Any] = [value]
    for _ in range(MAX_NESTING - 1):
        if not (level := gc.get_referents(*level)):
            return False
    return any(isinstance(item, list | dict) for item in gc.get_referents(*level))


def _decode(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        # JavaScript clients cut strings by UTF-16 unit, which can leave half an emoji. It becomes U+FFFD.
        repaired = _SURROGATE_ESCAPE.sub(lambda match: rb"\ufffd" if match["lone"] else match[0], data)
        return msgspec.json.decode(repaired)
