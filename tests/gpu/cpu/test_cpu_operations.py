"""What the CPU does for speed, against the plain way."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from nybble.gpu.attention import AttentionShape
from nybble.gpu.batch import ROW
from nybble.gpu.cpu.attention import attend
from nybble.gpu.cpu.attention_decode import DecodeAttention
from nybble.gpu.cpu.matmul import load_matrix
from nybble.gpu.formats.dense import DenseWeight
from nybble.gpu.formats.int4 import Int4Weight
from nybble.gpu.kv_cache import KvFormat, LayerCache
from nybble.gpu.tables import Tables


def test_the_fast_way_to_decode_agrees_with_the_plain_one():
    """Pages in any order, a shared prefix, NaN past each end, and the same rows again over other pages."""
    rng, fast = np.random.default_rng(0), DecodeAttention(AttentionShape(6, 2, 64))
    rows = np.array([(3, 299), (0, 191), (1, 128), (4, 0)], ROW)
    pages = np.array(
        [[4, 5, 3, -9, -9], [8, 7, 9, -9, -9], [-9] * 5, [4, 5, 6, 1, 2], [0, *[-9] * 4]], np.int32
    )
    angles = rng.uniform(0, 7, (300, 32))
    rope = np.stack([np.cos(angles), np.sin(angles)], axis=-1).astype(np.float32)
    for table in (pages, pages, np.where(pages == 7, 10, pages)):
        tables = Tables(None, table, None)
        pool = rng.standard_normal((11, 2, 2, 64, 64), np.float32)
        pool[2, :, :, 43:] = pool[3, :, :, 63:] = pool[9] = pool[0] = np.nan
        ours, plain = (
            LayerCache(pool.copy().reshape(11, 2, -1).view(np.uint8), KvFormat()) for _ in range(2)
        )
        qkv, (got, wanted) = rng.standard_normal((5, 640), np.float32), np.full((2, 5, 384), 7, np.float32)
        assert fast.attend(rows, tables, qkv, rope, ours, got)
        attend(rows, tables, qkv, rope, plain, wanted)
        assert np.abs(got - wanted).max() < 1e-5
        np.testing.assert_allclose(ours.pool.view(np.float32), plain.pool.view(np.float32), atol=1e-6)

    assert not fast.attend(rows, tables, qkv, rope, replace(ours, window=299), got)
    assert not fast.attend(np.array([(3, 0), (3, 1)], ROW), tables, qkv, rope, ours, got)


@pytest.mark.parametrize("window", [None, 50, 200])
def test_long_prompts_in_chunks_attend_as_their_tokens_do_one_by_one(window):
    """Two requests in a step, each of several runs of queries, and one with earlier tokens in the cache."""
    rng, rope = np.random.default_rng(0), np.tile(np.float32([1, 0]), (400, 32, 1))
    rows = np.array([(0, n) for n in range(129)] + [(1, n) for n in range(70, 370)], ROW)
    tables = Tables(None, np.array([[6, 7, 8, -9, -9, -9], [5, 4, 3, 2, 1, 0]], np.int32), None)
    pool = rng.standard_normal((9, 1, 2, 64, 64), np.float32).reshape(9, 1, -1).view(np.uint8)
    cache, sinks = replace(LayerCache(pool, KvFormat()), window=window), np.float32([0, 3])
    qkv, (got, wanted) = rng.standard_normal((429, 256), np.float32), np.zeros((2, 429, 128), np.float32)
    attend(rows, tables, qkv, rope, cache, got, sinks)
    for one in (slice(n, n + 1) for n in range(len(rows))):
        attend(rows[one], tables, qkv[one], rope, cache, wanted[one], sinks)
    assert np.abs(got - wanted).max() < 1e-5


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
    assert np.array_equal(values, np.vstack([packed.dequantize(), dense.values]))
