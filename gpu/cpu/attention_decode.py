"""A faster way to do attention.py's work, for a step in which every request has one token.

Between two matmuls the caches are cold, and each call to NumPy costs microseconds. So whatever is the same
for all the layers is worked out once: indices, buffers and views. The pages are read where they lie, by a
matrix-vector product for each query head, for which BLAS does not repack them.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..attention import AttentionShape
from ..kv_cache import PLAIN, LayerCache
from ..spans import PAGE_TOKENS, pages_for
from ..tables import Tables
from .matmul import Floats
from .packed_kv import Array


class DecodeAttention:
    def __init__(self, shape: AttentionShape) -> None:
        self._shape = shape
        self._key: tuple[bytes, ...] | None = None
        self._step: _Step | None = None

    def attend(
        self, rows: Array, tables: Tables, qkv: Floats, rope: Floats, cache: LayerCache, out: Floats
    ) -> bool:
        """False, with nothing done, if the step or the layer is not of this kind."""
        if cache.format.bits != PLAIN:
            return False
        if cache.window and cache.window <= rows["position"].max(initial=0):
            return False
        own = tables.pages[rows["slot"]]
        places = rows["position"] + (0 if tables.rope_starts is None else tables.rope_starts[rows["slot"]])
        key = (rows.tobytes(), own.tobytes(), places.tobytes())  # the same for every layer of a step
        if key != self._key or (self._step and self._step.rope is not rope):
            lone = 0 < len(rows) == len(set(rows["slot"].tolist()))
            self._step = _Step(self._shape, rows["position"], places, own, rope) if lone else None
            self._key = key
        if self._step is None:
            return False
        self._step.attend(qkv, cache.pool, out)
        return True


class _Step:
    def __init__(
        self, shape: AttentionShape, positions: Array, places: Array, pages: Array, rope: Floats
    ) -> None:
        """`places` are the rows of `rope`."""
        count, heads, kv_heads, size = len(pages), shape.heads, shape.kv_heads, 2 * rope.shape[1]
        lengths: list[int] = (positions + 1).tolist()
        self.rope = rope
        self._pool_shape = (-1, kv_heads, 2, PAGE_TOKENS, size)
        self._new_indices = pages[np.arange(count), positions // PAGE_TOKENS], positions % PAGE_TOKENS

        # Factors for the two halves of every head, which also scale the queries and leave the values alone.
        halves = (count, heads + 2 * kv_heads, 2, size // 2)
        self._cos, self._sin, self._rotated = np.zeros((3, *halves), np.float32)
        cos_sin = rope[places][:, None, None]
        self._cos[:, :-kv_heads], self._cos[:, -kv_heads:] = cos_sin[..., 0], 1
        self._sin[:, :-kv_heads] = cos_sin[..., 1] * [[-1], [1]]
        for factors in (self._cos, self._sin):
            factors[:, :heads] *= size**-0.5
        self._new = self._rotated[:, heads:].reshape(count, 2, kv_heads, size).swapaxes(1, 2)

        queries = self._rotated[:, :heads].reshape(count, kv_heads, -1, size, 1)
        alike: dict[int, list[int]] = {}  # requests of like length go together, so that little is padding
        for row, length in enumerate(lengths):
            alike.setdefault(pages_for(length).bit_length(), []).append(row)
        self._groups = [_Group(rows, lengths, pages, queries) for rows in alike.values()]

    def attend(self, qkv: Floats, pool: Array, out: Floats) -> None:
        halves = qkv[: len(self._cos)].reshape(self._cos.shape)
        np.multiply(halves, self._cos, out=self._rotated)
        self._rotated += halves[:, :, ::-1] * self._sin
        held = pool.view(np.float32).reshape(self._pool_shape)
        held[self._new_indices[0], :, :, self._new_indices[1]] = self._new
        for group in self._groups:
            group.attend(held, out)


class _Group:
    """Requests that share a softmax. `queries` is [rows][kv_heads][group][head_size][1]."""

    def __init__(self, rows: list[int], lengths: list[int], pages: Array, queries: Floats) -> None:
        count, most = len(rows), max(pages_for(lengths[row]) for row in rows)
        _, kv_heads, group, size, _ = queries.shape
        self._rows = np.array(rows)
        self._scores = np.empty((count, kv_heads * group, most * PAGE_TOKENS), np.float32)
        self._partials = np.zeros((most, count, kv_heads * group, size), np.float32)  # of each page
        scores = self._scores.reshape(count, kv_heads, group, most, PAGE_TOKENS).transpose(0, 3, 1, 2, 4)
        partials = self._partials.reshape(most, count, kv_heads, group, 1, size)
        self._of_keys, self._of_values = [], []
        for index, row in enumerate(rows):
            for held, own, tokens in _runs(pages[row, : pages_for(lengths[row])].tolist(), lengths[row]):
                score = scores[index, own, ..., :tokens]
                self._of_keys.append((np.s_[held, :, :1, :tokens], queries[row], score[..., None]))
                self._of_values.append(
                    (score[..., None, :], np.s_[held, :, 1:, :tokens], partials[own, index])
                )

    def attend(self, pool: Floats, out: Floats) -> None:
        scores = self._scores
        scores.fill(-np.inf)
        for keys, query, score in self._of_keys:
            np.matmul(pool[keys], query, score)
        scores -= np.maximum.reduce(scores, 2, keepdims=True)
        np.exp(scores, scores)
        for weights, values, partial in self._of_values:
            np.matmul(weights, pool[values], partial)
        mixed = np.add.reduce(self._partials)
        mixed /= np.add.reduce(scores, 2, keepdims=True)
        out[self._rows] = mixed.reshape(len(mixed), -1)


def _runs(pages: list[int], length: int) -> Iterator[tuple[slice, slice, int]]:
    """Pages that one product can take: their indices in the pool and in the request, and their tokens."""
    (full, rest), first = divmod(length, PAGE_TOKENS), 0
    for stop in range(1, len(pages) + 1):
        if stop >= full or pages[stop] != pages[stop - 1] + 1:
            tokens = PAGE_TOKENS if stop <= full else rest
            yield slice(pages[first], pages[stop - 1] + 1), slice(first, stop), tokens
            first = stop
