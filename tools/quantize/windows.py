"""From the flags to the windows of tokens that a run calibrates on, and those that it is measured on."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ... import NybbleError
from ...models.config import ModelConfig
from ...quant.calibration import Calibration, read_calibration
from ...quant.stepper import Windows
from ...server.text.tokenizer import Tokenizer
from .corpus import find_text, read_text

MOST_STRIDE = 16  # in windows, from one to the next. It bounds how much of a file is read.
LEAST_LENGTH = 4
CHUNK = 1 << 16  # characters that are tokenized at a time


@dataclass(frozen=True, slots=True)
class Sizes:
    samples: int
    held_out: int
    length: int


def vocabulary_digest(tokenizer: Tokenizer) -> str:
    pieces = tokenizer.vocabulary.pieces
    return hashlib.sha256(b"".join(len(piece).to_bytes(4, "little") + piece for piece in pieces)).hexdigest()


def from_text(name: str, tokenizer: Tokenizer, sizes: Sizes) -> Calibration:
    """Windows at even steps through the text. The last are held out."""
    path, count, body = find_text(name), sizes.samples + sizes.held_out, _body(tokenizer, sizes.length)
    ids = _tokens(path, read_text(path, tokenizer.template), tokenizer, count * body * MOST_STRIDE)
    if len(ids) < count * body:
        fitting, shorter = len(ids) // body - sizes.held_out, len(ids) // count
        remedy = "more text"
        remedy += f" or --calib-samples {fitting}" if 0 < fitting < sizes.samples else ""
        remedy += f" or --calib-seqlen {shorter}" if shorter >= LEAST_LENGTH else ""
        raise NybbleError(
            f"{name} has {len(ids)} tokens, and {count * body} are needed, for {sizes.samples} windows of "
            f"{sizes.length} and {sizes.held_out} more for the report: give {remedy}, "
            "or leave out --calib-dataset, and the model will write its own"
        )
    windows = _cut(ids, tokenizer, count, body, len(ids) // max(count, 1))
    label = path.name if Path(name).expanduser() == path else name
    return Calibration(
        windows[: sizes.samples], windows[sizes.samples :], label, vocabulary_digest(tokenizer)
    )


def first_windows(path: Path, tokenizer: Tokenizer, count: int, length: int) -> Windows:
    """End to end from the start of the text, as `nybble eval` takes them, though that adds no BOS."""
    body = _body(tokenizer, length)
    ids = _tokens(path, read_text(path, tokenizer.template, blank_lines=True), tokenizer, count * body)
    if len(ids) < count * body:
        raise NybbleError(
            f"{path} has {len(ids)} tokens, and {count} x {body} = {count * body} are needed: "
            "give more text, or lower --eval-samples or --calib-seqlen"
        )
    return _cut(ids, tokenizer, count, body, body)


def from_saved(path: Path, tokenizer: Tokenizer, config: ModelConfig) -> Calibration:
    saved = read_calibration(path)
    if saved.vocabulary != vocabulary_digest(tokenizer):
        raise NybbleError(f"{path} was made for a model with another vocabulary: calibrate this model")
    for windows in (saved.windows, saved.held_out):
        if windows.size and not 0 <= windows.min() <= windows.max() < config.vocab_size:
            raise NybbleError(f"{path} holds ids outside the model's {config.vocab_size}: calibrate again")
    return saved if len(saved.statistics) == config.layers else replace(saved, statistics=[])


def trimmed(path: Path, saved: Calibration, sizes: Sizes) -> Calibration:
    """The statistics are of all the windows, so they go if any is left out."""
    windows = saved.windows[: sizes.samples, : sizes.length]
    held_out = saved.held_out[: sizes.held_out, : sizes.length]
    if (windows.shape, held_out.shape) != ((sizes.samples, sizes.length), (sizes.held_out, sizes.length)):
        raise NybbleError(
            f"{path} allows at most --calib-samples {len(saved.windows)}, --calib-seqlen "
            f"{saved.windows.shape[1]} and --eval-samples {len(saved.held_out)}: "
            "lower these, or calibrate again"
        )
    statistics = saved.statistics if windows.shape == saved.windows.shape else []
    return replace(saved, windows=windows, held_out=held_out, statistics=statistics)


def _body(tokenizer: Tokenizer, length: int) -> int:
    """The tokens of text in a window. It opens as a prompt does, with BOS if the model has one."""
    return max(length - len(tokenizer.missing_opening([])), 1)


def _cut(ids: list[int], tokenizer: Tokenizer, count: int, body: int, stride: int) -> Windows:
    opening = tokenizer.missing_opening([])
    windows = [opening + ids[n * stride : n * stride + body] for n in range(count)]
    return np.array(windows, np.int32).reshape(count, len(opening) + body)


def _tokens(path: Path, pieces: Iterator[str], tokenizer: Tokenizer, most: int) -> list[int]:
    ids: list[int] = []
    for chunk in _chunks(pieces):
        ids += tokenizer.encode(chunk)
        if len(ids) >= most:
            break
    if (highest := max(ids[:most], default=0)) >= (rows := len(tokenizer.vocabulary.pieces)):
        raise NybbleError(f"{path} holds token {highest}, and the model has only {rows}: remove that token")
    return ids[:most]


def _chunks(pieces: Iterator[str]) -> Iterator[str]:
    """Cut before a space that follows a word, where tokenizers cut too."""
    text = ""
    for piece in pieces:
        for start in range(0, len(piece), CHUNK):
            text += piece[start : start + CHUNK]
            if len(text) >= CHUNK:
                cut = len(text.rpartition(" ")[0].rstrip()) or len(text)
                yield text[:cut]
                text = text[cut:]
    yield text
