"""Each running request's state, kept on the device in a fixed slot so that a step sends only changes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic

import numpy as np
from numpy.typing import NDArray

from .batch import A
from .sampling import Sampling

_FLOATS = ("repetition_penalty", "presence_penalty", "frequency_penalty", "temperature", "top_p", "min_p")
_INTEGERS = ("top_k", "top_logprobs", "prompt_len")

# Mirrored in cuda_src/sampling.cuh.
SETTINGS = np.dtype(
    [
        ("seed", np.uint64),
        *((name, np.float32) for name in _FLOATS),
        *((name, np.int32) for name in _INTEGERS),
    ],
    align=True,
)


@dataclass(frozen=True, slots=True)
class Tables(Generic[A]):
    tokens: A  # int32 [slots][session_len], the prompt and then the answer
    pages: A  # int32 [slots][slot_pages], where the keys and values of each run of positions lie
    settings: A  # SETTINGS [slots]


def settings_row(sampling: Sampling, prompt_len: int) -> NDArray[np.void]:
    # Keeping only the best token is the greedy choice. Saying so settles ties as greedy does, at no cost.
    temperature = 0.0 if sampling.top_k == 1 or sampling.top_p == 0 else sampling.temperature
    penalties = (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)
    filters = (sampling.top_p, sampling.min_p, min(sampling.top_k, 2**31 - 1))
    return np.array(
        [(sampling.seed, *penalties, temperature, *filters, sampling.top_logprobs, prompt_len)], SETTINGS
    )


def is_plain(sampling: Sampling) -> bool:
    """Whether the request needs neither a cutoff nor a list of the likeliest tokens."""
    cuts = sampling.temperature > 0 and (sampling.top_k > 1 or sampling.top_p < 1)
    return not cuts and sampling.top_logprobs == 0
