"""From the flags to the windows of tokens that a run calibrates on, and those that it is measured on."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import click
import numpy as np
from tqdm import tqdm

from ... import NybbleError
from ...models.config import ModelConfig
from ...quant.weights.calibration import Calibration, read_calibration
from ...quant.weights.streams import Windows
from ...server.text.tokenizer.tokenizer import Tokenizer
from .corpus import find_text, read_corpus

MIN_LENGTH = 4
CHUNK = 1 << 16  # characters that are tokenized at a time
PASSAGE = 16  # characters for each token of a window: few texts need a third of that


@dataclass(frozen=True, slots=True)
class Sizes:
    samples: int
    held_out: int
    length: int


def vocabulary_digest(tokenizer: Tokenizer) -> str:
    pieces = tokenizer.vocabulary.pieces
    return hashlib.sha256(b"".join(len(piece).to_bytes(4, "little") + piece for piece in pieces)).hexdigest()


def from_text(name: str, tokenizer: Tokenizer, sizes: Sizes) -> Calibration:
    """Windows at even steps through all the text. Those that are held out lie at even steps among them."""
    path, count, body = find_text(name), sizes.samples + sizes.held_out, _body(tokenizer, sizes.length)
    pieces = read_corpus(path, tokenizer.template) if count else ()
    passages, whole = _sample(_chunks(pieces, PASSAGE * body), 2 * count)
    if whole:
        ids = _tokens(path, passages, tokenizer)
    else:  # no window should span the gap between two passages
        ids = [token for passage in passages for token in _tokens(path, [passage], tokenizer, body)]
    if len(ids) < count * body:
        fitting, shorter = len(ids) // body - sizes.held_out, len(ids) // count
        advice = "more text"
        advice += f" or --calib-samples {fitting}" if 0 < fitting < sizes.samples else ""
        advice += f" or --calib-seqlen {shorter}" if shorter >= MIN_LENGTH else ""
        raise NybbleError(
            f"{name} has {len(ids)} tokens, and {count * body} are needed, for {sizes.samples} windows of "
            f"{sizes.length} and {sizes.held_out} more for the report: give {advice}, "
            "or leave out --calib-dataset to use the built-in text"
        )
    if whole:
        windows = _cut(ids, tokenizer, count, body, len(ids) // max(count, 1))
    else:
        windows = _evenly(_cut(ids, tokenizer, len(ids) // body, body, body), count)
    held = np.arange(1, sizes.held_out + 1) * count // max(sizes.held_out, 1) - 1
    label = click.format_filename(path.name if Path(name).expanduser() == path else name)
    return Calibration(np.delete(windows, held, 0), windows[held], label, vocabulary_digest(tokenizer))


def first_windows(path: Path, tokenizer: Tokenizer, count: int, length: int) -> Windows:
    """End to end from the start of the text, as `nybble eval` takes them, though that seldom adds BOS."""
    body = _body(tokenizer, length)
    ids = _tokens(path, read_corpus(path, tokenizer.template, blank_lines=True), tokenizer, count * body)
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
    return saved if len(saved.statistics) == len(config.layers) else replace(saved, statistics=[])


def trimmed(path: Path, saved: Calibration, sizes: Sizes) -> Calibration:
    """The statistics are of all the windows, so they go if any is left out."""
    stored = (len(saved.windows), len(saved.held_out), min(saved.windows.shape[1], saved.held_out.shape[1]))
    if any(asked > most for asked, most in zip(astuple(sizes), stored, strict=True)):
        raise NybbleError(
            f"{path} allows at most --calib-samples {len(saved.windows)}, --calib-seqlen "
            f"{saved.windows.shape[1]} and --eval-samples {len(saved.held_out)}: "
            "lower these, or calibrate again"
        )
    windows = _evenly(saved.windows, sizes.samples)[:, : sizes.length]
    held_out = _evenly(saved.held_out, sizes.held_out)[:, : sizes.length]
    statistics = saved.statistics if windows.shape == saved.windows.shape else []
    return replace(saved, windows=windows, held_out=held_out, statistics=statistics)


def _body(tokenizer: Tokenizer, length: int) -> int:
    """The tokens of text in a window. It opens as a prompt does, with BOS if the model has one."""
    return max(length - len(tokenizer.missing_prefix([])), 1)


def _cut(ids: list[int], tokenizer: Tokenizer, count: int, body: int, stride: int) -> Windows:
    opening = tokenizer.missing_prefix([])
    windows = [opening + ids[n * stride : n * stride + body] for n in range(count)]
    return np.array(windows, np.int32).reshape(count, len(opening) + body)


def _evenly(windows: Windows, count: int) -> Windows:
    return windows[np.arange(count) * len(windows) // max(count, 1)]


def _sample(passages: Iterator[str], least: int) -> tuple[list[str], bool]:
    """From `least` to twice as many passages at even steps, in one pass; and whether that is all of them."""
    kept, step = list[str](), 1
    progress = tqdm(passages, "Reading", unit="passage", delay=2, leave=False, disable=None)
    for index, passage in enumerate(progress):
        if index % step == 0:
            kept.append(passage)
        if len(kept) > 2 * least:
            kept, step = kept[::2], 2 * step
    return kept, step == 1


def _tokens(path: Path, pieces: Iterable[str], tokenizer: Tokenizer, most: int | None = None) -> list[int]:
    ids: list[int] = []
    for chunk in _chunks(pieces, CHUNK):
        ids += tokenizer.encode(chunk)
        if most and len(ids) >= most:
            break
    if (highest := max(ids[:most], default=0)) >= (rows := len(tokenizer.vocabulary.pieces)):
        raise NybbleError(f"{path} holds token {highest}, and the model has only {rows}: remove that token")
    return ids[:most]


def _chunks(pieces: Iterable[str], size: int) -> Iterator[str]:
    """Of about `size` characters. Cut before a space that follows a word, where tokenizers cut too."""
    text = ""
    for piece in pieces:
        for start in range(0, len(piece), size):
            text += piece[start : start + size]
            while len(text) >= size:
                cut = len(text[:size].rpartition(" ")[0].rstrip())
                cut = cut if cut > size // 2 else size
                yield text[:cut]
                text = text[cut:]
    yield text
