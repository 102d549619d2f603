"""Prompts and answer lengths from a ShareGPT file: the first exchange of each conversation."""

from __future__ import annotations

import json
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path

from ... import NybbleError

MAX_BYTES = 2 << 30
# The bounds, in tokens, with which serving figures on ShareGPT are usually published.
MIN_TOKENS, MAX_PROMPT, MAX_TOTAL = 4, 1024, 2048
BYTES_PER_TOKEN = 4  # of UTF-8, which holds for more scripts than a count of characters would

TURN_KEYS = ("conversations", "conversation", "messages", "items")
USER_ROLES = ("human", "user")
ASSISTANT_ROLES = ("gpt", "assistant", "chatgpt", "bard", "bing", "model")
EXAMPLE = '{"conversations": [{"from": "human", "value": "..."}, {"from": "gpt", "value": "..."}]}'
_NEXT_VALUE = re.compile(r"[^\s\ufeff]")  # files that were joined have a BOM before each


@dataclass(frozen=True, slots=True)
class FirstTurn:
    prompt: str
    output_tokens: int


def estimate_tokens(text: str) -> int:
    return -(-len(text.encode()) // BYTES_PER_TOKEN)


def sample_exchanges(path: Path, count: int, seed: int, tokens: Callable[[str], int]) -> list[FirstTurn]:
    """No prompt comes twice, since the second would find the first in a prefix cache."""
    answers = dict(filter(None, map(_first_exchange, _records(path))))
    if not answers:
        raise NybbleError(f"{path} has no conversation with a question and its answer, such as {EXAMPLE}")
    pairs = list(answers.items())
    random.Random(seed).shuffle(pairs)
    sized = ((prompt, tokens(prompt), tokens(answer)) for prompt, answer in pairs)
    usable = (
        FirstTurn(prompt, answer_tokens)
        for prompt, length, answer_tokens in sized
        if MIN_TOKENS <= length <= MAX_PROMPT and MIN_TOKENS <= answer_tokens <= MAX_TOTAL - length
    )
    if len(chosen := list(islice(usable, count))) < count:
        raise NybbleError(
            f"{count} requests are wanted, and {path} has {len(chosen)} distinct prompts of {MIN_TOKENS} to "
            f"{MAX_PROMPT} tokens whose answers have {MIN_TOKENS} or more and end by {MAX_TOTAL}: "
            "lower --requests"
        )
    return chosen


def _records(path: Path) -> Iterator[object]:
    """From one list, or from values one after another, as in JSON Lines."""
    try:
        with path.open("rb") as file:
            if path.stat().st_size > MAX_BYTES or len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise NybbleError(f"{path} is over {MAX_BYTES >> 30} GiB: give a part of it")
        text, end = data.decode(json.detect_encoding(data)), 0
        decoder = json.JSONDecoder(strict=False)
        while found := _NEXT_VALUE.search(text, end):
            value, end = decoder.raw_decode(text, found.start())
            yield from value if isinstance(value, list) else [value]
    except OSError as error:
        raise NybbleError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise NybbleError(f"{path} is not UTF-8 (at byte {error.start}): unpack it, or convert it") from None
    except (ValueError, RecursionError) as error:
        raise NybbleError(
            f"{path} is not JSON or JSON Lines ({error}): expected records like {EXAMPLE}"
        ) from None


def _first_exchange(record: object) -> tuple[str, str] | None:
    """Long conversations were often split into parts, so one may begin with an answer."""
    turns = _field(record, *TURN_KEYS)
    messages = [_turn(turn) for turn in turns] if isinstance(turns, list) else []
    for (first, prompt), (second, answer) in pairwise(messages):
        if first in USER_ROLES and second in ASSISTANT_ROLES and prompt and answer:
            # Scraped text has halves of surrogate pairs, which no server would take.
            return prompt.encode(errors="replace").decode(), answer.encode(errors="replace").decode()
    return None


def _turn(turn: object) -> tuple[str, str]:
    text = _field(turn, "value", "content", "text")
    if isinstance(text, list):  # parts, as in OpenAI's messages
        text = "".join(str(_field(part, "text") or "") for part in text)
    return str(_field(turn, "from", "role")).strip().lower(), text if isinstance(text, str) else ""


def _field(record: object, *names: str) -> object:
    fields = record.items() if isinstance(record, dict) else ()
    return next((value for key, value in fields if key.strip().lower() in names and value is not None), None)
