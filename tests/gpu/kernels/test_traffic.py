"""What makes the kernels fast, as far as the emulator can count it: bytes read and bank conflicts."""

import numpy as np
import pytest

from nybble.gpu.device import Epilogue, upload, upload_batch
from nybble.gpu.spans import Span
from nybble.gpu.tables import Tables
from nybble.gpu.weights import DenseWeight, Int4Weight
from support.devices import open_device


def traffic(device, kernel, enqueue):
    """Global bytes read, and the bank conflicts of every shared-memory load."""
    device.driver.record().wait()
    device.driver.counters.reset()
    enqueue()
    device.driver.record().wait()
    lines = device.driver.counters.by_line(kernel)
    loads = [counts for line, counts in lines.items() if "ldmatrix" in line or "cp.async.cg" in line]
    assert sum(counts.wavefronts for counts in loads) > 0
    return device.driver.counters.total().bytes_read, sum(counts.bank_conflicts for counts in loads)


@pytest.mark.parametrize("group", [0, 128])
@pytest.mark.parametrize("tokens", [1, 8, 16, 64, 128])
def test_a_matmul_reads_each_weight_once_without_bank_conflicts(group, tokens):
    device, outputs, inputs = open_device("float16-forward", sms=1), 256, 512
    words, scales = np.zeros((inputs, outputs // 8), np.uint32), np.ones((4, outputs), np.float16)
    weight = Int4Weight("w", words, words[:4], scales) if group else DenseWeight("w", scales.T.repeat(128, 1))
    matrix, x = device.load_matrix([weight]), upload(device, np.ones((tokens, inputs), np.float16))
    out = device.empty((tokens, outputs), np.float16)
    kernel = "matmul_stream" if tokens <= 8 else "matmul_tiled"
    read, conflicts = traffic(device, kernel, lambda: device.matmul(x, matrix, out, Epilogue.ACTIVATION))
    stored = outputs * inputs * (0.5 + 2.5 / 128 if group else 2)
    assert stored <= read - device.matmuls.plan(tokens, matrix.shape).grid[1] * x.nbytes <= 1.01 * stored
    assert conflicts == 0


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize(("kernel", "tokens"), [("attention_decode", 1), ("attention_prefill", 16)])
def test_attention_reads_a_kv_head_once_for_its_whole_group(size, kernel, tokens):
    device, length = open_device("float16-forward", heads=8, kv_heads=1, head_size=size), 4096
    cache = upload(device, np.zeros((64, 1, 2, 64, size), np.float16))
    batch = upload_batch(device, [Span(0, length - tokens, length, 0)], device.attention_work, 64)
    tables = Tables(None, upload(device, np.arange(64, dtype=np.int32)[None]), None)
    qkv = upload(device, np.zeros((tokens, 10 * size), np.float16))
    rope = upload(device, np.zeros((length, size // 2, 2), np.float32))
    out = device.empty((tokens, 8 * size), np.float16)
    read, conflicts = traffic(device, kernel, lambda: device.attend(batch, tables, qkv, rope, cache, out))
    assert cache.nbytes <= read <= 1.15 * cache.nbytes
    assert conflicts == 0
