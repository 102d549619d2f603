"""Attention for requests that have one token in the step, over pages that are not packed.

The pages are read where they lie, since a copy would cost as much again. Each query head has a
matrix-vector product of its own, for which BLAS does not repack the page.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..spans import PAGE_TOKENS
from .matmul import Floats


class Lone(NamedTuple):
    row: int
    pages: list[int]
    length: int

    def runs(self) -> Iterator[tuple[slice, slice, int]]:
        """Pages that one product can take: their places in the pool and in the request, and each's tokens."""
        full, rest = divmod(self.length, PAGE_TOKENS)
        pages, first = self.pages, 0
        for stop in range(1, len(pages) + 1):
            if stop >= full or pages[stop] != pages[stop - 1] + 1:
                tokens = PAGE_TOKENS if stop <= full else rest
                yield slice(pages[first], pages[stop - 1] + 1), slice(first, stop), tokens
                first = stop


def attend_in_place(pool: NDArray[Any], requests: Sequence[Lone], queries: Floats, out: Floats) -> None:
    """`pool` is [pages][kv_heads][2][PAGE_TOKENS][head_size], and `queries` [rows][heads][head_size]."""
    kv_heads, head_size = pool.shape[1], pool.shape[4]
    grouped = queries.reshape(len(queries), kv_heads, -1, head_size, 1)
    count, group, most = len(requests), grouped.shape[2], max(len(each.pages) for each in requests)
    runs = [(index, each.row, *run) for index, each in enumerate(requests) for run in each.runs()]

    scores = np.empty((count, kv_heads, group, most * PAGE_TOKENS), np.float32)
    scores.fill(-np.inf)
    paged = scores.reshape(count, kv_heads, group, most, PAGE_TOKENS).transpose(0, 3, 1, 2, 4)
    for index, row, held, own, tokens in runs:
        np.matmul(pool[held, :, :1, :tokens], grouped[row], out=paged[index, own, ..., :tokens, None])
    scores -= np.maximum.reduce(scores, axis=3, keepdims=True)
    np.exp(scores, out=scores)

    shares = np.zeros((count, most, kv_heads, group, 1, head_size), np.float32)
    for index, _, held, own, tokens in runs:
        np.matmul(paged[index, own, ..., None, :tokens], pool[held, :, 1:, :tokens], out=shares[index, own])
    mixed = np.add.reduce(shares, axis=1) / np.add.reduce(scores, axis=3)[..., None, None]
    for index, each in enumerate(requests):
        out[each.row] = mixed[index].ravel()
