"""An answer as a sequence of blocks (reasoning, text, calls), as Anthropic's API and Responses have it.

    stream   opening, then for each block: start, deltas, stop; then ending
    plain    reply

A subclass gives each of those its JSON. Blocks never overlap.
"""

from __future__ import annotations

import base64
import secrets
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal

from msgspec import DecodeError, Raw
from msgspec.json import decode, encode

from ..generate.parts import FinishReason, Part
from ..generate.stream import OutputStream
from ..http.route import Send

Kind = Literal["reasoning", "text", "call"]

HOLD_BYTES = 4096  # by which a block may grow before the ticket is told
_SEAL = "nybble."


@dataclass(slots=True)
class AnswerBlock:
    kind: Kind
    index: int
    name: str = ""  # of the tool
    call_id: str = ""
    content: bytearray = field(default_factory=bytearray)  # a call's is its arguments

    @property
    def text(self) -> str:
        return self.content.decode()

    @property
    def is_whole_call(self) -> bool:
        """A streamed one may have only begun, or have broken off."""
        try:
            decode(self.content, type=dict[str, Raw])
        except (DecodeError, RecursionError):
            return False
        return True


class BlockWriter(ABC):
    """Reads an output stream of one choice, once. The blocks are kept, and count as unsent reply."""

    call_prefix: str

    def __init__(self, output: OutputStream) -> None:
        self.output = output
        self.blocks: list[AnswerBlock] = []
        self.finish: FinishReason | None = None
        self.reasoning_tokens = 0  # up to its last character
        # The JSON of the last block's deltas, with gaps for a number and the text. Empty if none is sent.
        self.delta = b""
        self.numbers: Iterator[int] = count()
        self._send: Send = _nothing
        self._kind: Kind | None = None  # these three are the last block's too
        self._kept, self._room = bytearray(), 0
        self._tokens = 0  # not counting those of text
        self._opened = False

    @abstractmethod
    def opening(self) -> Iterable[object]:
        """Sent with the first token and not before it: load generators time the first event."""

    @abstractmethod
    def start(self, block: AnswerBlock) -> Iterable[object]:
        """It also sets `delta`."""

    @abstractmethod
    def stop(self, block: AnswerBlock, *, last: bool) -> Iterable[object]: ...

    @abstractmethod
    def ending(self) -> Iterable[object]: ...

    @abstractmethod
    def reply(self) -> Any: ...

    async def stream(self, send: Send) -> None:
        self._send = send
        await self.output.run(self.deliver)
        await self.emit(self.stop(self.blocks[-1], last=True))
        await self.emit(self.ending())

    async def whole(self) -> Any:
        await self.output.run(self.deliver)
        return self.reply()

    async def open(self) -> None:
        if not self._opened:
            self._opened = True
            await self.emit(self.opening())

    async def emit(self, events: Iterable[object]) -> None:
        """Subclasses give generators, so a plain reply makes no events."""
        if self._send is not _nothing:
            for event in events:
                await self._send(encode(event))

    def deliver(self, choice: int, part: Part) -> Awaitable[None]:
        """Nearly every part adds to the last block, and then costs no coroutine."""
        if part.text:
            goes_on = self._kind == "text"
        else:
            self._tokens += len(part.tokens)
            self.reasoning_tokens = self._tokens if part.reasoning else self.reasoning_tokens
            goes_on = self._kind == "reasoning" and bool(part.reasoning)
        return self.add(part.text or part.reasoning) if goes_on and not part.finish else self._add_any(part)

    async def _add_any(self, part: Part) -> None:
        await self.open()
        self.finish = part.finish
        kind: Kind = "reasoning" if part.reasoning else "text"
        text = part.reasoning or part.text
        # Clients read the first block without looking, so an empty answer has an empty text.
        if (text and kind != self._kind) or (part.finish and not self.blocks and not part.calls):
            await self._begin(AnswerBlock(kind, len(self.blocks)))
        if text:
            await self.add(text)
        for call in part.calls:
            if call.name:
                call_id = f"{self.call_prefix}_{secrets.token_hex(12)}"
                await self._begin(AnswerBlock("call", len(self.blocks), call.name, call_id))
            if call.arguments:
                await self.add(call.arguments)

    async def _begin(self, block: AnswerBlock) -> None:
        if self.blocks:
            await self.emit(self.stop(self.blocks[-1], last=False))
        self.blocks.append(block)
        self._kind, self._kept, self._room = block.kind, block.content, HOLD_BYTES
        await self.emit(self.start(block))

    def add(self, text: str) -> Awaitable[None]:
        self._kept += text.encode()
        while len(self._kept) > self._room:
            self.output.context.ticket.hold_reply(HOLD_BYTES)
            self._room += HOLD_BYTES
        return self._send(self.delta % (next(self.numbers), encode(text))) if self.delta else _nothing()


async def _nothing(event: bytes = b"") -> None:
    pass


def seal(reasoning: str) -> str:
    """For the opaque field in which a client carries reasoning to its next request. It is not secret."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def unseal(sealed: str | None) -> str:
    """Another server's is unreadable, and so empty."""
    if sealed and sealed.startswith(_SEAL):
        with suppress(ValueError):
            return base64.b64decode(sealed.removeprefix(_SEAL)).decode()
    return ""
