"""What goes on between the passes of speculative decoding. `Device` says what each operation is for."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..batch import Batch
from ..sampling import REJECTED
from ..spans import PAGE_TOKENS
from ..tables import Tables

Array = NDArray[Any]


def accept(batch: Batch, read: Array, samples: Array, rejected: Array) -> None:
    rows, tokens = batch.row_indices[: batch.counts[0]["samples"]], samples["token"]
    slots = batch.rows["slot"][rows].tolist()
    rejected[:] = 0
    for sample in range(1, len(rows)):
        if slots[sample] == slots[sample - 1] and tokens[sample - 1] != read[rows[sample]]:
            tokens[sample] = REJECTED
            rejected[slots[sample]] += 1


def rewind(batch: Batch, rejected: Array, padded: bool) -> None:
    def move(table: Array, field: str) -> None:
        table[field] -= rejected[table["slot"]]

    if padded:
        sampled = batch.row_indices[: batch.counts[0]["samples"]]
        sampled -= rejected[batch.rows["slot"][sampled]]
        move(batch.recurrent_items[: batch.counts[0]["recurrent_items"]], "kept")
        return
    move(batch.rows[: batch.counts[0]["rows"]], "position")
    for counts, decode, prefill in zip(batch.counts, batch.decode_items, batch.prefill_items, strict=True):
        move(decode[: counts["decode_items"]], "position")
        move(prefill[: counts["prefill_items"]], "start")


def hidden_states(
    batch: Batch, tables: Tables, values: Array, pool: Array, storing: bool, sampled: bool
) -> None:
    counts = batch.counts[0]
    taken = batch.row_indices[: counts["samples"]] if sampled else np.arange(counts["rows"])
    places, offsets = np.divmod(batch.rows["position"][taken], PAGE_TOKENS)
    pages = tables.pages[batch.rows["slot"][taken], places]
    if storing:
        pool[pages, offsets] = values[taken]
    else:
        values[taken] = pool[pages, offsets]
