"""The kernels between the passes of speculative decoding, against the CPU's. Their bits must match."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ..batch import AttentionWork
from ..cpu.device import CpuDevice
from ..device import Device, upload, upload_batch, upload_tables
from ..sampling import SAMPLE
from ..spans import IN_SLOT, PAGE_TOKENS, Span

HIDDEN = 2056  # more than a block takes at once
# Of the first span's four drafts, two are accepted, and a later one is right in vain.
SPANS = (
    Span(2, 61, 68, 5, drafts=(IN_SLOT,) * 4),
    Span(0, 9, 10, 1),
    Span(1, 70, 72, 2, drafts=(7,)),
    Span(3, 0, 20, 0),
)
SAMPLED = (64, 65, 0, 67, 0, 0, 0, 0)


def speculation_error_ratio(device: Device) -> float:
    with device.scratch():
        got, wanted = (_results(each, device.attention_work) for each in (device, CpuDevice(device.capacity)))
    return 0.0 if all(a.tobytes() == b.tobytes() for a, b in zip(got, wanted, strict=True)) else np.inf


def _results(device: Device, work: AttentionWork) -> list[NDArray[Any]]:
    tokens = np.tile(np.arange(2 * PAGE_TOKENS), (4, 1))  # each is its position
    tables = upload_tables(device, tokens, np.array([[3, 0], [0, 1], [4, 2], [0, 0]]))
    batch = upload_batch(device, SPANS, work, slot_pages=2)
    drawn = np.zeros(len(SAMPLED), SAMPLE)
    drawn["token"] = SAMPLED
    read, samples = device.empty((len(batch.rows),), np.int32), upload(device, drawn)
    rejected = upload(device, np.full(4, 9, np.int32))
    device.row_tokens(batch, tables, read)
    device.accept(batch, read, samples, rejected)

    shape = (len(batch.rows), HIDDEN)
    values = upload(device, np.random.default_rng(0).standard_normal(shape, np.float32))
    pool = device.zeros((5, PAGE_TOKENS, HIDDEN), ml_dtypes.bfloat16)
    device.hidden_states(batch, tables, values, pool, storing=True)
    device.rewind(batch, rejected, padded=False)
    device.hidden_states(batch, tables, values, pool, storing=True, sampled=True)
    device.hidden_states(batch, tables, values, pool, storing=False)
    batch_of_padded = upload_batch(device, SPANS[:1], work, slot_pages=2)
    device.rewind(batch_of_padded, rejected, padded=True)
    moved = (batch.rows, *batch.decode_items, *batch.prefill_items)
    padded = (batch_of_padded.row_indices, batch_of_padded.recurrent_items)
    return [device.read(each) for each in (samples, rejected, values, *moved, *padded)]
