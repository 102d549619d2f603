"""What the CPU does for speed, against plain float64."""

import tracemalloc

import numpy as np
import pytest

from nybble.gpu.cpu.attention_decode import Lone, attend_in_place
from nybble.gpu.cpu.matmul import load_matrix
from nybble.gpu.weights import DenseWeight, Int4Weight


def test_pages_in_any_order_are_read_in_place_and_only_as_far_as_they_are_filled():
    rng = np.random.default_rng(0)
    requests = [Lone(3, [4, 5, 6, 1, 2], 300), Lone(0, [4, 5], 128), Lone(1, [8, 7, 9], 192), Lone(4, [0], 1)]
    pool = rng.standard_normal((11, 2, 2, 64, 64), np.float32)
    pool[2, :, :, 44:] = pool[0, :, :, 1:] = pool[3] = pool[10] = np.nan
    queries, out = rng.standard_normal((5, 6, 64), np.float32) / 4, np.full((5, 384), 7, np.float32)
    attend_in_place(pool, requests, queries, out)

    assert (out[2] == 7).all()
    for row, pages, length in requests:
        held = np.concatenate(pool[pages], axis=2)[:, :, :length].astype(np.float64)
        for head, got in enumerate(out[row].reshape(6, 64)):
            keys, values = held[head // 3]
            weights = np.exp(keys @ queries[row, head])
            assert got == pytest.approx(weights @ values / weights.sum(), abs=1e-5)


def test_a_matrix_loads_in_pieces_with_little_memory_beyond_its_own():
    rng = np.random.default_rng(0)
    codes, zeros = (rng.integers(1 << 32, size=(rows, 1001), dtype=np.uint32) for rows in (256, 2))
    packed = Int4Weight("packed", codes, zeros, rng.random((2, 8008)).astype(np.float16))
    dense = DenseWeight("dense", rng.random((300, 256)).astype(np.float16))
    tracemalloc.start()
    values = load_matrix([packed, dense]).values
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.2 * values.nbytes
    assert np.array_equal(values, np.vstack([packed.dequantized().values, dense.values]))
