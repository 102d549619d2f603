"""Launchers for the small kernels between the passes of speculative decoding."""

from __future__ import annotations

import numpy as np

from ..batch import Batch
from ..spans import PAGE_TOKENS
from ..tables import Tables
from .array import Array, expect
from .compiler import Source
from .kernel import BFLOAT16, Kernels, source_of

# None reads activations, so one build serves both types.
ACCEPT, REWIND, HIDDEN_STATES = SPECULATION_SOURCES = tuple[Source, ...](
    source_of(f"speculation/{name}", BFLOAT16) for name in ("accept", "rewind", "hidden_states")
)


def accept(kernels: Kernels, batch: Batch, read: Array, samples: Array, rejected: Array) -> None:
    kernels[ACCEPT].launch(
        (1,),
        counts=batch.counts,
        rows=batch.rows,
        row_indices=batch.row_indices,
        read=read,
        samples=samples,
        slots=len(rejected),
        rejected=rejected,
    )


def rewind(kernels: Kernels, batch: Batch, rejected: Array, *, padded: bool) -> None:
    for shape in range(1 if padded else len(batch.counts)):
        kernels[REWIND].launch(
            (1,),
            counts=batch.counts[shape:],
            rejected=rejected,
            padded=padded,
            rows=None if shape else batch.rows,
            row_indices=batch.row_indices,
            decode_items=batch.decode_items[shape],
            prefill_items=batch.prefill_items[shape],
            states=batch.recurrent_items,
        )


def hidden_states(
    kernels: Kernels,
    batch: Batch,
    tables: Tables,
    values: Array,
    pool: Array,
    *,
    storing: bool,
    sampled: bool = False,
) -> None:
    hidden = values.shape[1]
    expect(values, (len(values), hidden // 8 * 8), np.float32)
    expect(pool, (len(pool), PAGE_TOKENS, hidden), BFLOAT16)
    kernels[HIDDEN_STATES].launch(
        (len(batch.row_indices if sampled else batch.rows),),
        counts=batch.counts,
        rows=batch.rows,
        row_indices=batch.row_indices if sampled else None,
        pages=tables.pages,
        slot_pages=tables.pages.shape[1],
        hidden=hidden,
        storing=storing,
        values=values,
        pool=pool,
    )
