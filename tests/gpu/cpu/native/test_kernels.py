"""What only the CPU's kernels do. tests/gpu/kernels holds them against float64 with all the others."""

import os
import subprocess
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from nybble.gpu.cpu.native import device as native
from nybble.gpu.cpu.native import matrix as strips
from nybble.gpu.device import Epilogue, Norm, Normed, upload, upload_batch
from nybble.gpu.formats.base import Cut
from nybble.gpu.formats.dense import DENSE, DenseWeight
from nybble.gpu.formats.int4 import Int4Weight
from nybble.gpu.kv_cache import KvFormat, LayerCache
from nybble.gpu.spans import Span
from nybble.gpu.tables import Tables
from support.devices import NATIVE, assert_close, open_device
from support.matmuls import G32, G64, G128, awq_words, check, make_weight, rms_norm

TESTS = Path(__file__).parents[3]
every_isa = pytest.mark.parametrize("isa", NATIVE)


def product(device, x, matrix, epilogue=Epilogue.FLOAT):
    out = device.zeros((len(x), matrix.outputs >> (epilogue is Epilogue.SWIGLU)), np.float32)
    device.matmul(upload(device, x.astype(np.float32)), matrix, out, epilogue)
    return out


@every_isa
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_weight_is_kept_packed_and_multiplies_an_input_that_is_not_rounded(isa, dtype):
    weights = np.arange(1 << 16, dtype=np.uint16).view(dtype)[:, None]
    device, x = open_device(isa), np.float32([[1 + 2**-20]])
    before, matrix = device.used_bytes, device.load_matrix([DenseWeight("w", weights)])
    assert device.used_bytes - before == weights.nbytes
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(product(device, x, matrix), x * weights.astype(np.float32).T)


@every_isa
def test_every_code_and_zero_point_with_inputs_that_fill_a_sum_of_16_bits(isa):
    device, codes, zeros = (
        open_device(isa),
        np.tile(np.arange(256) % 16, (128, 1)),
        np.arange(256)[None] // 16,
    )
    weight = Int4Weight("w", awq_words(codes), awq_words(zeros), np.ones((1, 256), np.float16))
    x = np.vstack([np.full((1, 128), 127), np.full((1, 128), -127), 127 * np.eye(128)])
    np.testing.assert_array_equal(product(device, x, device.load_matrix([weight])), x @ (codes - zeros))


@every_isa
@pytest.mark.parametrize("format", [G32, G128], ids=str)
def test_four_huge_inputs_cost_the_others_no_precision(isa, format):
    """With them in its scale, a block would round all its other inputs to nothing."""
    rng, device = np.random.default_rng(0), open_device(isa)
    (weight, exact), x = make_weight(rng, 40, 256, format, bias=False), rng.standard_normal((64, 256))
    for row in range(64):  # they move through every place in a block, and two share one
        x[row, [row, row + 64, row + 128, (row ^ 1) + 128]] = 2000, -900, 500, -3000
    assert_close(product(device, x, device.load_matrix([weight])), x @ exact[:, :-1].T, 0.04)


@every_isa
@pytest.mark.parametrize("formats", [(DENSE, DENSE, DENSE), (G32, G32, G32), (G64, DENSE, G32)], ids=str)
def test_a_matrix_in_many_pieces_times_more_rows_than_the_workspace_holds(isa, formats, monkeypatch):
    """Parts end inside strips, and are cut from larger weights, as a rank's are."""
    monkeypatch.setattr(strips, "PIECE_WEIGHTS", 1)
    monkeypatch.setattr(native, "WORKSPACE_BYTES", 3000)
    rng, device, cut = np.random.default_rng(5), open_device(isa), Cut(range(8, 272), range(64, 256))
    weights, exact = zip(*(make_weight(rng, 280, 320, format) for format in formats), strict=True)
    weights, exact = [each.cut(cut) for each in weights], [it[8:272, [*cut.inputs, -1]] for it in exact]
    check(device, rng, device.load_matrix(weights), np.vstack(exact), 41, Epilogue.RESIDUAL)
    gated = device.load_matrix(weights[:2], gated=True)
    for epilogue in (Epilogue.SWIGLU, Epilogue.FLOAT):
        check(device, rng, gated, np.vstack(exact[:2]), 41, epilogue, normed=True)


@every_isa
@pytest.mark.parametrize("format", [DENSE, G64], ids=str)
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(isa, format):
    rng, results = np.random.default_rng(0), set()
    weight, x = make_weight(rng, 200, 448, format)[0], rng.standard_normal((23, 448))
    for threads in (1, 5):
        device = open_device(isa, threads=threads)
        matrix = device.load_matrix([weight, weight], gated=True)
        results |= {
            product(device, x[-rows:], matrix, Epilogue.SWIGLU)[-1].tobytes() for rows in range(1, 24)
        }
    assert len(results) == 1


@every_isa
@pytest.mark.parametrize("format", [DENSE, G64], ids=str)
@pytest.mark.parametrize("epilogue", [Epilogue.FLOAT, Epilogue.SWIGLU])
def test_an_input_that_is_not_finite_spoils_all_of_its_own_row_and_no_other(isa, format, epilogue):
    rng, device = np.random.default_rng(0), open_device(isa)
    matrix = device.load_matrix([make_weight(rng, 40, 128, format)[0] for _ in range(2)], gated=True)
    x = rng.standard_normal((6, 128))
    x[0, :9], x[1, 127], x[2, 37], x[3], x[4] = np.nan, np.inf, -np.inf, 0, 1e-42
    finite = np.isfinite(product(device, x, matrix, epilogue))
    assert not finite[:3].any() and finite[3:].all()


def attend(device, qkv, spans, pool, window=None):
    rope = upload(device, np.tile(np.float32([1, 0]), (200, 32, 1)))
    tables = Tables(None, upload(device, np.int32([[2, 0, 1]])), None)
    batch = upload_batch(device, spans, device.attention_work, 3)
    out = device.empty((len(qkv), device.capacity.attention[0].heads * 64), np.float32)
    device.attend(batch, tables, upload(device, qkv), rope, LayerCache(pool, KvFormat(), window), out)
    return out


@every_isa
@pytest.mark.parametrize(("heads", "window"), [(1, None), (3, 50), (40, None)])
def test_attention_has_the_same_bits_however_a_prompt_is_cut(isa, heads, window):
    qkv, results = np.random.default_rng(0).standard_normal((150, (heads + 2) * 64), np.float32), set()
    for threads, step in ((1, 150), (2, 1), (5, 7)):
        device = open_device(f"{isa}-half", threads=threads, heads=heads, kv_heads=1)
        pool = upload(device, np.full((3, 1, 2 * 64 * 64 * 2), 0xFF, np.uint8))
        spans = [Span(0, start, min(start + step, 150), 0) for start in range(0, 150, step)]
        outs = np.vstack([attend(device, qkv[s.start : s.stop], [s], pool, window) for s in spans])
        assert np.isfinite(outs).all()
        results.add(outs.tobytes())
    assert len(results) == 1


@every_isa
def test_the_cache_rounds_to_float16_as_numpy_does_and_an_overflow_is_never_dropped(isa):
    device, rng = open_device(f"{isa}-half", heads=1, kv_heads=1), np.random.default_rng(0)
    halves = rng.integers(0x7BFF, size=(64, 64), dtype=np.uint16)
    halves[0] = np.arange(64)  # subnormal
    low, high = (each.view(np.float16).astype(np.float32) for each in (halves, halves + 1))
    values = low + (high - low) * rng.choice(np.float32([0, 0.49, 0.5, 0.51]), low.shape)
    values[:, ::2] *= -1
    qkv = np.hstack([np.ones((64, 64)), np.zeros((64, 64)), values]).astype(np.float32)
    qkv[60, 64] = -65520  # as minus infinity, this key would only lose its weight
    pool = device.zeros((3, 1, 2 * 64 * 64 * 2), np.uint8)
    out = attend(device, qkv, [Span(0, 0, 64, 0)], pool)
    np.testing.assert_array_equal(pool[2].view(np.float16).reshape(2, 64, 64)[1], values.astype(np.float16))
    assert np.isfinite(out[:60]).all() and np.isnan(out[60:]).all()


@every_isa
def test_columns_are_normed_and_reordered(isa):
    rng, device = np.random.default_rng(0), open_device(isa)
    x = upload(device, rng.standard_normal((2, 400), np.float32))
    order, gain = rng.integers(400, size=77, dtype=np.int32), rng.uniform(0.5, 1.5, 400).astype("f4")
    out = device.empty((2, 77), np.float32)
    device.reorder(Normed(x, Norm(upload(device, gain), 1e-5)), upload(device, order), out)
    assert_close(out, rms_norm(x, gain)[:, order], 2e-6)


@every_isa
def test_a_graph_keeps_numpys_operations_in_their_turn_and_calls_the_library_once_between_them(isa):
    device, calls = open_device(isa), []
    matrix = device.load_matrix([DenseWeight("w", 2 * np.eye(8, dtype=np.float16))])
    a, b = device.zeros((2, 1, 8), np.float32)

    def step():
        for _ in range(3):
            device.matmul(a, matrix, b, Epilogue.FLOAT)
            device.matmul(b, matrix, a, Epilogue.FLOAT)
        device.copy(b, a)
        device.matmul(a, matrix, b, Epilogue.FLOAT)

    run = device._threads.run
    device._threads.run = lambda program: calls.append(1) or run(program)
    graph = device.capture(step)
    for value in (1, 3):
        a[:] = value
        graph.replay()
        assert (b == 64 * value).all()
    assert len(calls) == 4


def test_more_threads_than_cores_do_each_task_once():
    device = open_device(NATIVE[0], threads=16)
    matrix = device.load_matrix([DenseWeight("w", np.ones((1000, 1), np.float16))])
    x, out = upload(device, np.ones((3, 1), np.float32)), device.zeros((3, 1000), np.float32)
    device.capture(lambda: [device.matmul(x, matrix, out, Epilogue.RESIDUAL) for _ in range(3000)]).replay()
    assert (out == 3000).all()


def test_threads_end_with_their_device():
    def threads():
        return set(Path("/proc/self/task").iterdir())

    before, device = threads(), open_device(NATIVE[0], threads=4)
    own = threads() - before
    assert len(own) == 3
    del device
    deadline = time.monotonic() + 30
    while own & threads() and time.monotonic() < deadline:  # a joined thread is listed a moment longer
        time.sleep(0.01)
    assert not own & threads()


def test_arrays_of_the_wrong_shape_or_type_never_reach_the_kernel():
    device = open_device(NATIVE[0])
    matrix = device.load_matrix([DenseWeight("w", np.ones((8, 16), np.float16))])
    x, out = np.ones((2, 16), np.float32), np.ones((2, 8), np.float32)
    for wrong in ((x[:, :8].copy(), out), (x, out[:1]), (x, x[:, ::2]), (x.astype(np.float16), out)):
        with pytest.raises(ValueError, match=r"cannot take|contiguous"):
            device.matmul(wrong[0], matrix, wrong[1], Epilogue.FLOAT)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", NATIVE)
def test_the_sanitizers_find_nothing(kind, tmp_path):
    """Every test of this instruction set again, on kernels built with ASan and UBSan."""
    runtime = subprocess.run(["g++", "-print-file-name=libasan.so"], capture_output=True, text=True).stdout
    compiler = tmp_path / "g++"  # its flags come last, since at -O3 this build takes minutes
    compiler.write_text('#!/bin/sh\nexec g++ "$@" -Og -fsanitize=address,undefined -fno-sanitize-recover=all')
    compiler.chmod(0o700)
    environment = os.environ | {
        "CXX": str(compiler),
        "LD_PRELOAD": f"{runtime.strip()} libstdc++.so.6",
        # Python frees little at exit. A stack trace for each allocation and a large quarantine are slow.
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "NYBBLE_CACHE_DIR": str(tmp_path),
    }
    files = [
        Path(__file__),
        Path(__file__).with_name("test_lora.py"),
        *(TESTS / "gpu/kernels").glob("test_*.py"),
    ]
    command = [sys.executable, "-m", "pytest", "-qxs", "--assert=plain", "-p", "no:cacheprovider", *files]
    run = subprocess.run([*command, "-k", f"{kind} and not sanitizers"], env=environment, capture_output=True)
    assert run.returncode == 0, (run.stdout[-2000:] + run.stderr[:4000]).decode()
    (library,) = tmp_path.glob("kernels/*.so")
    assert b"__asan_report_load" in library.read_bytes()
