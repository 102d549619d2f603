"""Kernels that another compiler laid out must give the right answers, with no hazard."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from nybble.gpu.emulator.driver import EmulatorFault

FOLDER = Path(__file__).parent / "triton_ptx"
SCRATCH = (np.uint64(0), np.uint64(0))  # Triton appends two pointers, which these kernels do not use


def run(bench, ptx, grid, *arguments):
    threads, shared_bytes = map(int, re.search(r"threads=(\d+) shared_bytes=(\d+)", ptx).groups())
    bench.run(bench.ptx(ptx), *arguments, *SCRATCH, grid=grid, threads=threads, shared_bytes=shared_bytes)


def matmul(bench, ptx, a, b):
    (m, k), n = a.shape, b.shape[1]
    out = np.zeros((m, n), np.float32)
    run(bench, ptx, (-(-m // 64), -(-n // 64), 1), a, b, out, *np.int32([m, n, k]))
    return out


@pytest.mark.parametrize(("name", "dtype"), [("fp16", np.float16), ("bf16", ml_dtypes.bfloat16)])
@pytest.mark.parametrize(("m", "n", "k"), [(64, 64, 32), (1, 16, 16), (77, 144, 208)])
def test_matmul(either_order, rng, name, dtype, m, n, k):
    a, b = rng.normal(size=(m, k)).astype(dtype), rng.normal(size=(k, n)).astype(dtype)
    out = matmul(either_order, (FOLDER / f"matmul_{name}.ptx").read_text(), a, b)
    np.testing.assert_allclose(out, a.astype(np.float64) @ b.astype(np.float64), atol=1e-4)


@pytest.mark.parametrize(("name", "block"), [("attention", 32), ("attention_wgmma", 64)])
@pytest.mark.parametrize("tokens", [1, 32, 107, 270])
def test_attention(either_order, rng, name, block, tokens):
    q, k, v = rng.normal(size=(3, tokens, 32)).astype(np.float16)
    out, scale = np.zeros_like(q), np.float32(32**-0.5)
    ptx = (FOLDER / f"{name}.ptx").read_text()
    run(either_order, ptx, (-(-tokens // block), 1, 1), q, k, v, out, np.int32(tokens), scale)
    weights = np.tril(np.exp(q.astype(np.float64) @ k.astype(np.float64).T * scale))
    np.testing.assert_allclose(out, weights / weights.sum(1, keepdims=True) @ v, atol=2e-3)


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"(wait_group\s+[1-9];\n)bar\.sync 0;", r"\1", "race: .* no barrier between"),
        (r"wait_group\s+[1-9];", "wait_group 9;", "race: .* not waited for"),
        (r"cp\.async\.commit_group ?;", "", "race: .* not waited for"),
        (r"(cp\.async\.cg.*0x10), %r\d+;", r"\1;", "out-of-bounds global read"),
    ],
    ids=["no barrier", "a lax wait", "no commit", "no mask"],
)
def test_a_fault_planted_in_the_pipeline_is_caught(either_order, pattern, replacement, message):
    ptx, planted = re.subn(pattern, replacement, (FOLDER / "matmul_fp16.ptx").read_text())
    assert planted
    with pytest.raises(EmulatorFault, match=message):
        matmul(either_order, ptx, np.ones((50, 208), np.float16), np.ones((208, 64), np.float16))


def whole_tiles(bench, rng, name, edit=lambda ptx: ptx):
    half, shape, order = name.split("_", 2)
    (m, n, step), dtype = map(int, shape.split("x")), {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}[half]
    a, b = (rng.normal(size=(rows, 5 * step)).astype(dtype) for rows in (m, n))
    stored = (a, b) if order == "k_last" else (a.T.copy(), b.T.copy())
    out, ptx = np.zeros((m, n), np.float32), edit((FOLDER / f"wgmma_{name}.ptx").read_text())
    run(bench, ptx, (1, 1, 1), *stored, out, np.int32(5 * step))
    np.testing.assert_allclose(out, a.astype(np.float64) @ b.astype(np.float64).T, atol=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "fp16_128x16x64_k_last",  # rows of 128 bytes, and two warpgroups
        "bf16_64x32x32_k_last",  # of 64
        "fp16_64x16x16_k_last",  # of 32
        "bf16_64x128x16_k_first",  # both operands transposed, and B in two panels
        "fp16_64x16x32_k_first",  # B transposed in rows of 32 bytes
    ],
)
def test_wgmma(either_order, rng, name):
    whole_tiles(either_order, rng, name)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("wait_group.sync.aligned 1;", "wait_group.sync.aligned 2;", "which a wgmma reads until its wait"),
        ("aligned 1;\nbar.sync 0;", "aligned 1;", "shared-memory race"),
        ("wgmma.wait_group.sync.aligned 0;", "", "of a wgmma that the warp has not waited for"),
        ("wgmma.fence.sync.aligned;", "", "no wgmma.fence"),
        ("fence.proxy.async.shared::cta;", "", "with no proxy fence between"),
        ("wait_group 2;\nbar.sync 0;", "wait_group 2;", "wgmma's read of byte .* follows the cp.async"),
    ],
)
def test_a_fault_planted_around_wgmma_is_caught(either_order, rng, right, wrong, message):
    with pytest.raises(EmulatorFault, match=message):
        whole_tiles(either_order, rng, "fp16_128x16x64_k_last", lambda ptx: ptx.replace(right, wrong))
