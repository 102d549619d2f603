"""The matmul for each head, against float64."""

import numpy as np
import pytest

from nybble.gpu.device import upload
from nybble.gpu.selfcheck.matmul_heads import matmul_heads_error_ratio
from support.devices import NATIVE, assert_close, open_device, rounding

HEADS = 3
KINDS = ["cpu", *NATIVE, f"{NATIVE[0]}-half", "float16-forward", "bfloat16-reverse"]


def multiplied(device, x, weights):
    out = device.empty((len(x), HEADS * weights.shape[1]), device.dtype)
    device.matmul_heads(upload(device, x.reshape(len(x), -1)), upload(device, weights), out)
    return device.read(out)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("rows", "width", "outputs", "inputs"), [(1, 256, 512, 192), (35, 512, 80, 512), (131, 112, 16, 48)]
)
def test_each_head_takes_its_own_matrix_and_no_row_depends_on_another(kind, rows, width, outputs, inputs):
    device, rng = open_device(kind, batch_invariant=True), np.random.default_rng(0)
    x = rng.standard_normal((rows, HEADS, width)).astype(device.dtype)
    x[..., inputs:] = np.nan
    weights = rng.normal(0, inputs**-0.5, (HEADS, outputs, inputs)).astype(device.kv_dtype)
    got = multiplied(device, x, weights)
    wanted = np.einsum("rhi,hoi->rho", x[..., :inputs].astype(np.float64), weights.astype(np.float64))
    relative = 0 if device.dtype == np.float32 else rounding(device)
    assert_close(got.reshape(wanted.shape), wanted, relative * np.abs(wanted) + 1e-5)
    assert np.array_equal(multiplied(device, x[-2:], weights), got[-2:])


@pytest.mark.parametrize("kind", [NATIVE[0], "float16-forward"])
def test_the_self_check_passes_it_but_not_a_kernel_that_reads_one_head(kind):
    device = open_device(kind)
    assert matmul_heads_error_ratio(device, 3) <= 1
    right = device.matmul_heads
    device.matmul_heads = lambda x, weights, out: right(x, upload(device, device.read(weights)[[0, 0]]), out)
    assert matmul_heads_error_ratio(device, 3) > 100
