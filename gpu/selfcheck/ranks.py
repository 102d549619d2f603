"""The kernels on either side of a collective, against the CPU's. Their bits must match."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ..cpu.device import CpuDevice
from ..device import Device, TablePart, upload, upload_batch, upload_tables
from ..formats.dense import DenseWeight
from ..ordered_sum import OrderedSum
from ..spans import Span

RANKS, SAMPLES, WIDTH, VOCAB = 3, 2, 112, 301


def ranks_error_ratio(device: Device) -> float:
    with device.scratch():
        got, wanted = _results(device), _results(CpuDevice(device.capacity))
    return 0.0 if all(map(np.array_equal, got, wanted)) else np.inf


def _results(device: Device) -> list[NDArray[Any]]:
    rng = np.random.default_rng(0)
    tables = upload_tables(device, np.array([[0, 0, 0, 0], [9, 30, 19, 20]]), np.zeros((2, 1)))
    batch = upload_batch(device, [Span(1, 0, 4, 0)], device.attention_work, slot_pages=1)
    tokens, residual = device.empty((4,), np.int32), device.empty((4, 64), np.float32)
    table = DenseWeight("table", rng.integers(1, 100, (16, 64)).astype(np.float32))
    device.row_tokens(batch, tables, tokens)
    device.gather(batch, tables, device.load_matrix([table]), residual, TablePart(tokens, 14, range(20, 30)))

    parts = upload(device, rng.standard_normal((RANKS, SAMPLES, WIDTH), np.float32).reshape(-1, WIDTH))
    joined = device.empty((SAMPLES, VOCAB + 1), np.float32)
    narrow, wide = (device.empty(parts.shape, dtype) for dtype in (ml_dtypes.bfloat16, np.float32))
    device.join_logits(parts, WIDTH, VOCAB, joined)
    device.convert(parts, narrow)
    device.convert(narrow, wide)
    summed = device.empty((SAMPLES, WIDTH), np.float32)
    OrderedSum(device, RANKS, SAMPLES, WIDTH).add(parts, summed)
    return [*map(device.read, (tokens, residual, wide, summed)), device.read(joined)[:, :VOCAB]]
