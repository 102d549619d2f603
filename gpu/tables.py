"""Each running request's state, kept on the device in a fixed slot so that a step sends only changes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Generic

import numpy as np
from numpy.typing import NDArray

from .batch import A
from .sampling import MAX_BANNED, MAX_BIASES, NO_BIAS, Bias, Masks, Sampling, mask_words

_FLOATS = ("repetition_penalty", "presence_penalty", "frequency_penalty", "temperature", "top_p", "min_p")
_INTEGERS = ("top_k", "top_logprobs", "prompt_len", "biases", "banned", "min_tokens")

# Mirrored in cuda_src/sampling/sampling.cuh.
SETTINGS = np.dtype(
    [
        ("seed", np.uint64),
        *((name, np.float32) for name in _FLOATS),
        *((name, np.int32) for name in _INTEGERS),
    ],
    align=True,
)
BIAS = np.dtype(
    [("tokens", np.int32, MAX_BIASES), ("values", np.float32, MAX_BIASES), ("banned", np.int32, MAX_BANNED)]
)


@dataclass(frozen=True, slots=True)
class Tables(Generic[A]):
    tokens: A  # int32 [slots][session_len], the prompt and then the answer
    pages: A  # int32 [slots][slot_pages], where the keys and values of each run of positions lie
    settings: A  # SETTINGS [slots]
    biases: A | None = None  # BIAS [slots]; the settings say how much of each is live
    mask_of: A | None = None  # int32 [samples], for this step: the index of each sample's mask, or -1
    masks: A | None = None  # int32, `mask_words` for each
    rope_starts: A | None = None  # int32 [slots]: a token's row of RoPE's table is its index plus this
    # With a window pool, `pages` has a second row for each slot, and this is a view of those. Their entries
    # for pages behind the window are stale, and must not be followed.
    window_pages: A | None = None

    def for_layer(self, window: int | None) -> Tables[A]:
        """With the page table of an attention layer that has this window, or none."""
        return replace(self, pages=self.window_pages) if window and self.window_pages is not None else self


def settings_row(sampling: Sampling, prompt_len: int, bias: Bias = NO_BIAS) -> NDArray[np.void]:
    # Keeping only the best token is the greedy choice. Saying so settles ties as greedy does, at no cost.
    temperature = 0.0 if sampling.top_k == 1 or sampling.top_p == 0 else sampling.temperature
    penalties = (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)
    filters = (sampling.top_p, sampling.min_p, _clamped(sampling.top_k))
    lengths = (prompt_len, len(bias.added), len(bias.banned), _clamped(bias.min_tokens))
    row = (sampling.seed, *penalties, temperature, *filters, sampling.top_logprobs, *lengths)
    return np.array([row], SETTINGS)


def bias_row(bias: Bias) -> NDArray[np.void]:
    row = np.zeros(1, BIAS)
    row["tokens"][0, : len(bias.added)] = list(bias.added)
    row["values"][0, : len(bias.added)] = np.clip(list(bias.added.values()), -1e30, 1e30)
    row["banned"][0, : len(bias.banned)] = bias.banned
    return row


def is_plain(sampling: Sampling) -> bool:
    """Whether the request needs neither a cutoff nor a list of the likeliest tokens."""
    cuts = sampling.temperature > 0 and (sampling.top_k > 1 or sampling.top_p < 1)
    return not cuts and sampling.top_logprobs == 0


def _clamped(count: int) -> int:
    return min(max(count, 0), 2**31 - 1)


class MaskWriter:
    """Lays out `mask_of` and then the masks, for one copy. They hold until the next is written."""

    def __init__(self, samples: int, vocab_size: int) -> None:
        self._samples, self._words = samples, mask_words(vocab_size)
        self.size = samples * (1 + self._words)
        self.in_use = False

    def views(self, buffer: Any) -> tuple[Any, Any]:
        return buffer[: self._samples], buffer[self._samples :]

    def write(self, masks: Masks | None) -> NDArray[np.int32]:
        """The part of the buffer that must be sent."""
        self.in_use = masks is not None
        mask_of = np.full(self._samples, -1, np.int32)
        if masks is None:
            return mask_of
        mask_of[masks.samples] = np.arange(len(masks.samples))
        return np.concatenate([mask_of, masks.bits.reshape(len(masks.samples) * self._words)])
