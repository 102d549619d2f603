"""Earlier responses, in memory: bounded in bytes, and private to each API key. It is for one event loop.

An id is `resp_`, 8 digits that name the store, and 32 random ones. An output item's has another prefix, and
ends in its index. So a gateway can tell from any id which replica has it, and items need no table.
"""

from __future__ import annotations

import hashlib
import re
import secrets
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from ...limits import STORE_BYTES

NAME_VARIABLE = "NYBBLE_STORE_NAME"  # a replica gives its server its own name
ENTRY_BYTES = 1024  # of Python's objects, about
_ID = re.compile(r"[a-z]+_(?P<token>(?P<home>[0-9a-f]{8})[0-9a-f]{32})(?P<index>[0-9a-f]{0,8})")


@dataclass(frozen=True, slots=True)
class StoredResponse:
    """All is JSON, which is compact and has a known size. Each turn is kept once, however long the chain."""

    reply: bytes
    previous_id: str | None
    input: bytes  # a list of items
    output: tuple[bytes, ...]  # each an item
    parsed_bytes: int = 0  # of memory, that the input takes once it is parsed

    @property
    def size(self) -> int:
        return ENTRY_BYTES + len(self.reply) + len(self.input) + sum(map(len, self.output))


def home_of_store(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:8]


def home_of_id(id: object) -> str | None:
    return found["home"] if isinstance(id, str) and (found := _ID.fullmatch(id)) else None


def item_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}_{response_id.removeprefix('resp_')}{index:02x}"


class ResponseStore:
    """When it is full, a key that holds more than an equal share loses its least recently used."""

    def __init__(self, name: str = "", limit: int = STORE_BYTES) -> None:
        self.bytes = 0
        self._home, self._limit = home_of_store(name), limit
        self._responses: OrderedDict[bytes, OrderedDict[str, StoredResponse]] = OrderedDict()  # by caller
        self._held = Counter[bytes]()

    def new_id(self) -> str:
        return f"resp_{self._home}{secrets.token_hex(16)}"

    def put(self, caller: bytes, id: str, response: StoredResponse) -> None:
        if response.size > self._limit // 2:
            return
        self._responses.setdefault(caller, OrderedDict())[id] = response
        self._held[caller] += response.size
        self.bytes += response.size
        while self.bytes > self._limit:
            holder, responses = next(iter(self._responses.items()))
            if self._held[holder] * len(self._responses) > self._limit:
                self.delete(holder, next(iter(responses)))
            else:
                self._responses.move_to_end(holder)

    def get(self, caller: bytes, id: str) -> StoredResponse | None:
        if (responses := self._responses.get(caller)) is None or id not in responses:
            return None
        responses.move_to_end(id)
        return responses[id]

    def chain(self, caller: bytes, id: str | None) -> Iterator[StoredResponse | None]:
        """A response and those before it, the last first. It ends with None if one of them is gone."""
        while id:
            yield (response := self.get(caller, id))
            id = response.previous_id if response else None

    def item(self, caller: bytes, id: str) -> bytes | None:
        if not (found := _ID.fullmatch(id)) or not found["index"]:
            return None
        response, index = self.get(caller, f"resp_{found['token']}"), int(found["index"], 16)
        return response.output[index] if response and index < len(response.output) else None

    def delete(self, caller: bytes, id: str) -> bool:
        if (response := self.get(caller, id)) is None:
            return False
        del self._responses[caller][id]
        self._held[caller] -= response.size
        self.bytes -= response.size
        if not self._responses[caller]:
            del self._responses[caller], self._held[caller]
        return True
