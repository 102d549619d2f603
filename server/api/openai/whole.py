"""A plain reply, which is kept until its last choice ends.

As objects, a token with 20 alternatives takes some 10 KB, and all would be encoded in one long call. So
whatever a reply has for each token is encoded as it comes, and spliced into the rest at the end.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec import Raw
from msgspec.json import encode
from msgspec.structs import replace

from ...generate.context import Ticket
from ...generate.parts import FinishReason, Part, ToolCallDelta, join
from ...http.route import Fragments
from .choices import Choices

_GAP = b"\0"  # which is never in JSON
GAP = Raw(_GAP)


class WholeChoice:
    def __init__(self, formatter: Choices, ticket: Ticket) -> None:
        self.text_bytes = 0
        self._formatter, self._ticket = formatter, ticket
        self._text, self._reasoning = bytearray(), bytearray()
        self._calls: list[ToolCallDelta] = []
        self._finish: FinishReason | None = None
        self._lists: list[bytearray] = []  # the items of each of the formatter's `token_lists`

    def add(self, part: Part) -> None:
        text, reasoning = part.text.encode(), part.reasoning.encode()
        size = len(text) + 2 * len(reasoning) + sum(len(call.arguments) for call in part.calls)
        self._text += text
        self._reasoning += reasoning
        self._calls += part.calls
        self._finish = part.finish
        self.text_bytes += size
        if self._formatter.has_token_lists:
            lists = self._formatter.token_lists(part, first=not self._lists)
            self._lists = self._lists or [bytearray() for _ in lists]
            for kept, items in zip(self._lists, lists, strict=True):
                if items:
                    kept += (data := b"," * bool(kept) + encode(items)[1:-1])
                    size += len(data)
        self._ticket.hold_reply(size)

    def fragments(self, index: int, **more: Any) -> Fragments:
        """With `more` fields."""
        text, reasoning = self._text.decode(), self._reasoning.decode()
        part = join([Part(text, finish=self._finish, reasoning=reasoning, calls=self._calls)])
        choice = replace(self._formatter.whole(index, part, [GAP]), **more)
        return splice(choice, [[items] for items in self._lists])


def splice(value: Any, fillings: Sequence[Fragments]) -> Fragments:
    """`value` as JSON, with a filling in place of each GAP."""
    first, *others = encode(value).split(_GAP)
    fragments: Fragments = [first]
    for filling, after in zip(fillings, others, strict=True):
        fragments += [*filling, after]
    return fragments
