"""The events of an answer: text, reasoning, tool calls, log-probabilities and its end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import msgspec

from ..engine.ipc.messages import Token

# Tokens pile up behind a slow reader, and text behind a call that is not yet whole. This many tokens with
# 20 alternatives each, and this many characters, stay under the 128 KiB that some clients allow a line.
PART_TOKENS = 8
PART_CHARACTERS = 4096

FinishReason = Literal["stop", "length", "tool_calls"]


class ToolCallDelta(msgspec.Struct):
    index: int  # of the call, in its answer
    name: str | None  # in the first delta of each call
    arguments: str


class Part(msgspec.Struct, gc=False):
    """A run of tokens, and what they released: text, reasoning or calls. That can lag behind, or be empty."""

    text: str = ""
    tokens: Sequence[Token] = ()
    offsets: Sequence[int] = ()  # where each token starts in the text of the whole answer
    finish: FinishReason | None = None
    from_prompt: int = 0  # how many of the tokens, from the first, belong to the prompt
    reasoning: str = ""
    calls: Sequence[ToolCallDelta] = ()


def join(parts: list[Part]) -> Part:
    calls: list[ToolCallDelta] = []
    for piece in (piece for part in parts for piece in part.calls):
        if piece.name:
            calls.append(ToolCallDelta(piece.index, piece.name, ""))
        calls[-1].arguments += piece.arguments
    return Part(
        text="".join(part.text for part in parts),
        tokens=[token for part in parts for token in part.tokens],
        offsets=[offset for part in parts for offset in part.offsets],
        finish=parts[-1].finish,
        from_prompt=sum(part.from_prompt for part in parts),
        reasoning="".join(part.reasoning for part in parts),
        calls=calls,
    )


def runs(tokens: Sequence[Token]) -> list[Sequence[Token]]:
    return [tokens[start : start + PART_TOKENS] for start in range(0, len(tokens), PART_TOKENS)]


def slices(text: str) -> list[str]:
    return [text[start : start + PART_CHARACTERS] for start in range(0, len(text), PART_CHARACTERS)]
