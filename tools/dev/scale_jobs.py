"""The jobs of `nybble bench scale`. Each has one size, which is multiplied by ten."""

from __future__ import annotations

import json
import random
from collections.abc import Callable
from dataclasses import dataclass

from ..bench.load_traffic import WORDS, Json


@dataclass(frozen=True)
class Work:
    bodies: list[Json]  # chats, all sent at once
    answer: str  # what the model says to each


@dataclass(frozen=True)
class ScaleJob:
    unit: str
    usual: int
    needs: int  # times the work, at ten times the size
    work: Callable[[int], Work]


def _text(words: int, seed: int = 0) -> str:
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def _chat(*turns: str, **fields: object) -> Json:
    roles = ["user", "assistant"]
    messages = [{"role": roles[index % 2], "content": text} for index, text in enumerate(turns)]
    return {"messages": messages, **fields}


def _prompts(words: int) -> Work:
    """Pairs of equal chats, so that the second finds the first in the prefix cache."""
    turns = [[_text(50, 1000 * chat + turn) for turn in range(words // 50)] for chat in range(4)]
    return Work([_chat(*each, "Go on.") for each in turns] * 2, "Yes.")


def _one_word(letters: int) -> Work:
    return Work([_chat(_text(letters, seed).replace(" ", "")[:letters]) for seed in range(8)], "Yes.")


def _streams(count: int) -> Work:
    return Work([_chat(_text(20, seed)) for seed in range(count)], _text(5))


def _choices(count: int) -> Work:
    options = {"include_usage": True, "continuous_usage_stats": True}
    return Work([_chat("Go on.", n=count, stream_options=options)] * 2, _text(5))


def _sampled_prompt(words: int, samples: int) -> Work:
    return Work([_chat(_text(words), n=samples)], "Yes.")


def _stop_strings(count: int) -> Work:
    """They begin and end as the text's words do, and never match."""
    stops = [f" {WORDS[index]}#{WORDS[-index]}" for index in range(count)]
    return Work([_chat("Go on.", stop=stops)] * 4, _text(100))


def _long_stops(letters: int) -> Work:
    """The text always looks like the start of one, and so is held back."""
    stops = ["ab" * (letters // 2 - 1) + "#", *(f"ab{index}ab" for index in range(16))]
    return Work([_chat("Go on.", stop=stops)], "ab" * 1000)


def _reasoned_call(words: int) -> Work:
    tool = {"type": "function", "function": {"name": "write", "parameters": {"type": "object"}}}
    call = {"name": "write", "arguments": {"words": _text(words // 2).split()}}
    said = f"<think>{_text(words // 2)}</think><tool_call>{json.dumps(call)}</tool_call>"
    return Work([_chat("Go on.", tools=[tool])], said)


JOBS = [
    ScaleJob("words in a prompt", 1000, 10, _prompts),
    ScaleJob("letters in a prompt of one word", 4000, 10, _one_word),
    ScaleJob("streams", 100, 10, _streams),
    ScaleJob("choices of a request, with running usage", 12, 10, _choices),
    ScaleJob("choices of a prompt of 1,000 words", 12, 10, lambda count: _sampled_prompt(1000, count)),
    ScaleJob("words in a prompt with 12 choices", 1000, 10, lambda words: _sampled_prompt(words, 12)),
    ScaleJob("stop strings", 6, 1, _stop_strings),
    ScaleJob("letters in a stop string that nearly matches", 100, 1, _long_stops),
    ScaleJob("words in a thought and a tool call", 100, 10, _reasoned_call),
]
