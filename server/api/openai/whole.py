"""A plain reply, which is kept until its last choice ends.

As objects, a token with 20 alternatives takes some 10 KB, and all would be encoded in one long call. So
whatever a reply has for each token is encoded as it comes, and spliced into the rest at the end.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec import Raw
from msgspec.json import encode

from ...engine.ipc.client import Hold
from ...generate.parts import CallPiece, FinishReason, Part, join
from .choices import ChatChoices, TextChoices

Fragments = list[bytes | bytearray]  # they join to a JSON text

_GAP = b"\0"  # which is never in JSON
GAP = Raw(_GAP)


class WholeChoice:
    def __init__(self, writer: ChatChoices | TextChoices, hold: Hold) -> None:
        self.text_bytes = 0
        self._writer, self._hold = writer, hold
        self._text, self._reasoning = bytearray(), bytearray()
        self._calls: list[CallPiece] = []
        self._finish: FinishReason | None = None
        self._lists: list[bytearray] = []  # the items of each of the writer's `token_lists`

    def add(self, part: Part) -> None:
        text, reasoning = part.text.encode(), part.reasoning.encode()
        size = len(text) + len(reasoning) + sum(len(call.arguments) for call in part.calls)
        self._text += text
        self._reasoning += reasoning
        self._calls += part.calls
        self._finish = part.finish
        self.text_bytes += size
        if self._writer.has_token_lists:
            lists = self._writer.token_lists(part, first=not self._lists)
            self._lists = self._lists or [bytearray() for _ in lists]
            for kept, items in zip(self._lists, lists, strict=True):
                if items:
                    kept += (data := b"," * bool(kept) + encode(items)[1:-1])
                    size += len(data)
        self._hold(size)

    def fragments(self, index: int) -> Fragments:
        text, reasoning = self._text.decode(), self._reasoning.decode()
        part = join([Part(text, finish=self._finish, reasoning=reasoning, calls=self._calls)])
        return splice(self._writer.whole(index, part, [GAP]), [[items] for items in self._lists])


def splice(value: Any, fillings: Sequence[Fragments]) -> Fragments:
    """`value` as JSON, with a filling in place of each GAP."""
    first, *others = encode(value).split(_GAP)
    fragments: Fragments = [first]
    for filling, after in zip(fillings, others, strict=True):
        fragments += [*filling, after]
    return fragments
