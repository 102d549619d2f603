"""A message, whole or as events."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any, Literal

import msgspec

from ...generate.request import Json
from ...generate.stream import OutputStream
from ..blocks import AnswerBlock, BlockWriter, seal

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"]

_DELTA = b'{"type":"content_block_delta","index":%%d,"delta":{"type":"%b_delta","%b":%%b}}'
_DELTAS = {
    "text": _DELTA % (b"text", b"text"),
    "reasoning": _DELTA % (b"thinking", b"thinking"),
    "call": _DELTA % (b"input_json", b"partial_json"),
}


class TextBlock(msgspec.Struct, tag="text"):
    text: str


class ThinkingBlock(msgspec.Struct, tag="thinking"):
    thinking: str
    signature: str


class ToolUseBlock(msgspec.Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class MessageUsage(msgspec.Struct):
    """The three kinds of input add up to the prompt. Writing to the cache is free, so it is not counted."""

    input_tokens: int
    cache_creation_input_tokens: int
    cache_read_input_tokens: int
    output_tokens: int


class OutputMessage(msgspec.Struct, tag="message"):
    id: str
    role: Literal["assistant"]
    model: str
    content: list[TextBlock | ThinkingBlock | ToolUseBlock]
    stop_reason: StopReason | None
    stop_sequence: str | None
    usage: MessageUsage


class TokenCount(msgspec.Struct):
    input_tokens: int


class MessageWriter(BlockWriter):
    call_prefix = "toolu"

    def __init__(
        self, output: OutputStream, model: str, max_tokens: int, stops: Sequence[str], *, omits_thinking: bool
    ) -> None:
        """`max_tokens` and `stops` are the client's own. Omitted thinking goes in the signature."""
        super().__init__(output)
        self._model, self._max_tokens, self._stops = model, max_tokens, stops
        self._omits_thinking = omits_thinking

    def opening(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message([], None, None)}

    def start(self, block: AnswerBlock) -> Iterator[Json]:
        empty = ThinkingBlock("", "") if block.kind == "reasoning" else self._content(block)
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}
        omitted = self._omits_thinking and block.kind == "reasoning"
        self.delta, self.numbers = b"" if omitted else _DELTAS[block.kind], repeat(block.index)

    def stop(self, block: AnswerBlock, *, last: bool) -> Iterator[Json]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": self._thinking(block).signature}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def ending(self) -> Iterator[Json]:
        delta = dict(zip(("stop_reason", "stop_sequence"), self._why_it_stopped(), strict=True))
        yield {"type": "message_delta", "delta": delta, "usage": self._usage()}
        yield {"type": "message_stop"}

    def reply(self) -> OutputMessage:
        return self._message(self.blocks, *self._why_it_stopped())

    def _message(
        self, blocks: list[AnswerBlock], reason: StopReason | None, stop: str | None
    ) -> OutputMessage:
        id, content = f"msg_{self.output.context.id}", list(map(self._content, blocks))
        return OutputMessage(id, "assistant", self._model, content, reason, stop, self._usage())

    def _content(self, block: AnswerBlock) -> TextBlock | ThinkingBlock | ToolUseBlock:
        if block.kind == "call":
            arguments: Any = msgspec.Raw(block.text) if block.is_whole_call else {}
            return ToolUseBlock(block.call_id, block.name, arguments)
        return TextBlock(block.text) if block.kind == "text" else self._thinking(block)

    def _thinking(self, block: AnswerBlock) -> ThinkingBlock:
        """Clients drop thinking that has no signature."""
        shown, sealed = ("", block.text) if self._omits_thinking else (block.text, "")
        return ThinkingBlock(shown, seal(sealed))

    def _why_it_stopped(self) -> tuple[StopReason, str | None]:
        if self.finish == "tool_calls":
            return "tool_use", None
        if self.finish == "length":
            was_clamped = self.output.request.prompts[0].max_tokens < self._max_tokens
            return "model_context_window_exceeded" if was_clamped else "max_tokens", None
        stop = self.output.stop_string(0)  # it may be the template's
        return ("stop_sequence", stop) if stop in self._stops else ("end_turn", None)

    def _usage(self) -> MessageUsage:
        prompt, cached, generated = self.output.count_tokens()
        return MessageUsage(prompt - cached, 0, cached, generated)
