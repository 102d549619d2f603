"""What makes the kernels fast, as far as the emulator can count it: bytes read and bank conflicts."""

import numpy as np
import pytest

from nybble.gpu.device import Epilogue, upload
from nybble.gpu.formats.dense import DenseWeight
from nybble.gpu.formats.int4 import Int4Weight
from nybble.tools.bench import workloads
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
    kernel = "gemv" if tokens <= 8 else "gemm"
    read, conflicts = traffic(device, kernel, lambda: device.matmul(x, matrix, out, Epilogue.ACTIVATION))
    stored = outputs * inputs * (0.5 + 2.5 / 128 if group else 2)
    passes = 1 if tokens <= 8 else outputs // (16 * device.matmuls.plan(tokens, matrix.shape).variant.strips)
    assert stored <= read - passes * x.nbytes <= 1.01 * stored
    assert conflicts == 0


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("bits", [16, 8, 4])
@pytest.mark.parametrize(
    ("kernel", "tokens", "length"), [("attention_decode", 1, 4096), ("attention_prefill", 4, 16384)]
)
def test_attention_reads_a_kv_head_once_for_its_whole_group(size, bits, kernel, tokens, length):
    """Counted in sectors, as memory delivers them: a page's id is one read for a warp, and not 32."""
    device = open_device("float16-forward", sms=1, heads=4, kv_heads=1, head_size=size)
    work = workloads.attention(device, bits, 1, length - tokens, length, copies=lambda _: 1)
    _, conflicts = traffic(device, kernel, work.launches[0])
    stored = 2 * length * (size * bits / 8 + (4 if bits < 16 else 0))
    assert stored <= 32 * device.driver.counters.by_kernel()[kernel].sectors_read <= 1.1 * stored
    # Position 0 has a centre of its own, which one warp reads beside its page's.
    assert conflicts <= (size // 8 if bits < 16 else 0)
