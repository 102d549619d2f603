"""The default calibration text: passages of prose, code, maths and chat, in several languages.

A language model wrote them for this project, and the people and events in them are mostly made up.
In the files of texts/, a line of %% parts the passages, and a chat's turns begin with their roles.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import numpy as np

from ... import NybbleError
from ...quant.weights.calibration import Calibration
from ...quant.weights.streams import Windows
from ...server.text.templates.template import ConversationRefused
from ...server.text.tokenizer.tokenizer import Tokenizer
from .corpus import render_chat
from .windows import Sizes, vocabulary_digest

log = logging.getLogger(__name__)

SOURCE = "the built-in text"
FOLDER = Path(__file__).with_name("texts")
KINDS = ("chat", "prose", "technical", "languages")
TURN = re.compile(r"^(system|user|assistant): ", re.MULTILINE)
BUILT_IN_WINDOWS = 32  # of 512 tokens, which it about fills. By default none of it goes unused.
REPLACED = 1 / 8  # of the tokens of a passage that is used again

Passage = list[int]


def built_in_text(tokenizer: Tokenizer, sizes: Sizes) -> Calibration:
    """The last passages are held out: as many as the report needs, up to half."""
    passages, held = _passages(tokenizer), list[Passage]()
    if len(passages) < 2:
        raise NybbleError("the model's tokenizer cannot encode the built-in text: give --calib-dataset")
    while sum(map(len, held)) < sizes.held_out * sizes.length and len(held) + 1 < len(passages):
        held.append(passages.pop())
    for use, count, own in (("Calibration", sizes.samples, passages), ("The report", sizes.held_out, held)):
        if (wanted := count * sizes.length) > (tokens := sum(map(len, own))):
            log.info("%s takes %d tokens, and reuses the %d that %s has for it", use, wanted, tokens, SOURCE)
    windows = _windows(_varied(passages, tokenizer), tokenizer, sizes.samples, sizes.length)
    held_out = _windows(cycle(held), tokenizer, sizes.held_out, sizes.length)
    return Calibration(windows, held_out, SOURCE, vocabulary_digest(tokenizer))


def _passages(tokenizer: Tokenizer) -> list[Passage]:
    """Each kind is spread evenly through them, so that a few windows have the mix of the whole."""
    placed, rows = list[tuple[float, str]](), len(tokenizer.vocabulary.pieces)
    for kind in KINDS:
        texts = (FOLDER / f"{kind}.txt").read_text("utf-8").rstrip().split("\n%%\n")
        for n, text in enumerate(texts):
            place = (n + KINDS.index(kind) / len(KINDS)) / len(texts)
            placed.append((place, _as_chat(text, tokenizer) if kind == "chat" else f"{text}\n\n"))
    encoded = ([token for token in tokenizer.encode(text) if token < rows] for _, text in sorted(placed))
    return list(filter(None, encoded))


def _as_chat(text: str, tokenizer: Tokenizer) -> str:
    _, *parts = TURN.split(text)
    turns = zip(parts[::2], parts[1::2], strict=True)
    messages = [{"role": role, "content": content.strip()} for role, content in turns]
    with suppress(ConversationRefused):
        if tokenizer.template:
            return render_chat(tokenizer.template, messages)
    return f"{text}\n\n"


def _varied(passages: list[Passage], tokenizer: Tokenizer) -> Iterator[Passage]:
    """Without end. A mere repeat would show nothing new, so some of its tokens are drawn at random."""
    yield from passages
    vocabulary, rng = tokenizer.vocabulary, np.random.default_rng(0)
    plain = np.setdiff1d(np.flatnonzero(list(map(len, vocabulary.pieces))), list(vocabulary.special_ids))
    while True:
        for index in rng.permutation(len(passages)):
            ids = passages[index]
            yield np.where(rng.random(len(ids)) < REPLACED, rng.choice(plain, len(ids)), ids).tolist()


def _windows(passages: Iterator[Passage], tokenizer: Tokenizer, count: int, length: int) -> Windows:
    """Every other one opens with a passage, as a prompt does, and puts off what the last window left over."""
    windows, left = np.empty((count, length), np.int32), list[int]()
    for n in range(count):
        ids = next(passages) + left if n % 2 == 0 and len(left) < length else left
        while len(ids) < length:
            ids += next(passages)
        opening = tokenizer.missing_prefix(ids)[: length - 1]
        ids = opening + ids
        windows[n], left = ids[:length], ids[length:]
    return windows
