"""The calls to cuBLAS, through ctypes, to a stand-in that follows its C header and column-major contract."""

import os
import subprocess
import sys
from ctypes import CFUNCTYPE, POINTER, c_float, c_int, c_size_t, c_void_p
from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from nybble.gpu.counting import CountingKernelDevice
from nybble.gpu.cuda import cublas, slabs, tiling
from nybble.gpu.cuda.device import KernelDevice
from nybble.gpu.cuda.variants import CublasGemm
from nybble.gpu.device import Epilogue, MatmulUse, upload
from nybble.gpu.driver import DeviceError
from nybble.gpu.emulator.driver import EmulatedDriver
from nybble.gpu.formats.dense import DENSE
from nybble.gpu.selfcheck.kernels import check_kernels, matmul_cases
from support.devices import CAPACITY
from support.matmuls import G32, G128, check, make_weight
from support.scaled import FP8, NVFP4, fp8

STREAM, HANDLE = 0x7F00_0000_1000, 0x7F00_0000_2000  # too wide for an int
TYPES = {0: np.float32, 2: np.float16, 14: ml_dtypes.bfloat16}
MATRIX = (c_void_p, c_int, c_int)
SIZES = replace(CAPACITY, rows=32, hidden=640)


class WithCublas(EmulatedDriver):
    def __init__(self, error=1.0, create_status=0):
        super().__init__()
        self.error, self.state, self.products = error, {}, 0

        def function(body, *arguments):
            return CFUNCTYPE(c_int, *arguments)(lambda *values: body(*values) or 0)

        def set_stream(handle, stream):
            self.state.update(stream=(handle, stream), workspace=None)

        scalar = POINTER(c_float)
        self.library = SimpleNamespace(
            cublasCreate_v2=function(
                lambda out: out.__setitem__(0, HANDLE) or create_status, POINTER(c_void_p)
            ),
            cublasGetVersion_v2=function(lambda _, out: out.__setitem__(0, 120901), c_void_p, POINTER(c_int)),
            cublasSetStream_v2=function(set_stream, c_void_p, c_void_p),
            cublasSetWorkspace_v2=function(
                lambda _, address, size: self.state.update(workspace=(address % 256, size)),
                *(c_void_p, c_void_p, c_size_t),
            ),
            cublasSetMathMode=function(lambda _, mode: self.state.update(mode=mode), c_void_p, c_int),
            cublasGemmEx=function(
                self.gemm, c_void_p, *[c_int] * 5, scalar, *MATRIX, *MATRIX, scalar, *MATRIX, c_int, c_int
            ),
        )

    def stream_handle(self):
        return STREAM

    def gemm(self, handle, turn_a, turn_b, m, n, k, alpha, *rest):
        a, b, beta, c, compute = rest[:3], rest[3:6], rest[6][0], rest[7:10], rest[10]
        alpha, a_shape, b_shape = alpha[0], (k, m) if turn_a else (m, k), (n, k) if turn_b else (k, n)
        if (handle, compute) != (HANDLE, 68) or a[1] != b[1] or c[1] not in (0, a[1]):
            return 15  # not supported
        if a[2] < a_shape[0] or b[2] < b_shape[0] or c[2] < m:
            return 7  # invalid value

        def work():
            left, right = (
                self.columns(*each)[1].astype(np.float32) for each in ((*a, a_shape), (*b, b_shape))
            )
            flat, out = self.columns(*c, (m, n))
            product = self.error * alpha * (left.T if turn_a else left) @ (right.T if turn_b else right)
            out[:] = product + beta * out.astype(np.float32) if beta else product
            self._machine.copy_to_device(c[0], flat.view(np.uint8))

        self.products += 1
        return self._stream.enqueue(work)

    def columns(self, address, kind, stride, shape):
        flat = np.empty(stride * (shape[1] - 1) + shape[0], TYPES[kind])
        self._machine.copy_to_host(flat.view(np.uint8), address)
        return flat, flat_view(flat, shape, stride)


def flat_view(flat, shape, stride):
    return np.ndarray(shape, flat.dtype, flat, strides=(flat.itemsize, stride * flat.itemsize))


@pytest.fixture
def open_with(monkeypatch):
    monkeypatch.setattr(tiling, "CROSSOVER", 32)
    monkeypatch.setattr(slabs, "SLAB_SIDE", 256)
    monkeypatch.setattr(cublas, "installed", lambda: True)

    def open_with(driver, format, dtype=np.float16):
        monkeypatch.setattr(cublas, "load", lambda: driver.library)
        device = KernelDevice(driver, dtype, SIZES)
        device.matmuls.start(driver, [format])
        driver.products = 0
        return device

    return open_with


@pytest.mark.parametrize(
    ("format", "dtype", "inputs", "bias"),
    [
        (G128, np.float16, 640, False),
        (G32, ml_dtypes.bfloat16, 224, False),
        (DENSE, np.float16, 328, True),
        (NVFP4, np.float16, 272, False),
        (FP8, ml_dtypes.bfloat16, 328, True),
    ],
)
def test_every_epilogue_over_ragged_slabs(open_with, format, dtype, inputs, bias):
    rng, driver = np.random.default_rng(0), WithCublas()
    device = open_with(driver, format, dtype)
    assert driver.state == {"stream": (HANDLE, STREAM), "workspace": (0, 32 << 20), "mode": 16}
    weights, exact = zip(
        *(make_weight(rng, 152 + 8 * bias, inputs, format, bias=bias) for _ in "gu"), strict=True
    )
    for epilogue in Epilogue:
        matrix = device.load_matrix(weights, gated=epilogue.gated)
        check(device, rng, matrix, np.vstack(exact), 27, epilogue, normed=inputs == SIZES.hidden)
    assert driver.products == len(Epilogue) * 2 * -(-inputs // 256)


def test_weights_too_small_for_float16_reach_it_scaled_up(open_with):
    rng, driver = np.random.default_rng(0), WithCublas()
    device, scales = open_with(driver, FP8), rng.uniform(1e-12, 1e-11, (32, 1)).astype(np.float32)
    weight, exact = fp8(rng.integers(32, 127, (32, 32)), scales, (1, 32))
    out = device.empty((32, 32), np.float32)
    device.matmul(
        upload(device, np.eye(32, dtype=np.float16)), device.load_matrix([weight]), out, Epilogue.FLOAT
    )
    assert driver.products == 1
    np.testing.assert_allclose(device.read(out).T, exact, rtol=5e-4)


def test_an_encoder_does_without_it(open_with):
    rng, driver = np.random.default_rng(0), WithCublas()
    device, (weight, exact) = open_with(driver, DENSE), make_weight(rng, 64, 72, DENSE)
    check(device, rng, device.load_matrix([weight], of_encoder=True), exact, 32, Epilogue.FLOAT)
    assert driver.products == 0


def test_an_odd_vocabulary(open_with):
    rng, driver = np.random.default_rng(0), WithCublas()
    device, (weight, exact) = open_with(driver, DENSE), make_weight(rng, 257, 72, DENSE, bias=False)
    check(device, rng, device.load_matrix([weight]), exact, 20, Epilogue.FLOAT)
    assert driver.products == 2


@pytest.mark.parametrize("error", [1.0, 1.1])
def test_the_self_check_covers_it_and_falls_back(open_with, caplog, error):
    rng, device = np.random.default_rng(0), open_with(WithCublas(error), G128)
    weight, exact = make_weight(rng, 64, 128, G128)
    use = MatmulUse(device.load_matrix([weight]), [weight], (Epilogue.RESIDUAL,), SIZES.rows)
    right = error == 1
    assert check_kernels(device, lambda: matmul_cases(device, [use], thorough=True)) == right
    assert ("cuBLAS for 4-bit weights" not in caplog.text) == right
    assert (device.matmuls.plan(32, use.matrix.shape).variant == CublasGemm(G128)) == right
    check(device, rng, use.matrix, exact, 32, Epilogue.RESIDUAL)


def test_a_library_that_will_not_start_is_done_without(open_with, caplog):
    device = open_with(WithCublas(create_status=3), G128)
    assert "cublasCreate_v2 failed with status 3" in caplog.text
    assert CublasGemm(G128) not in device.matmuls.allowed[G128]


def test_a_library_that_starts_but_cannot_multiply_is_done_without(open_with, caplog, monkeypatch):
    monkeypatch.setattr(WithCublas, "gemm", lambda *_: 13)
    device = open_with(WithCublas(), G128)
    assert "cublasGemmEx failed with status 13" in caplog.text
    assert CublasGemm(G128) not in device.matmuls.allowed[G128] and device.matmuls.cublas_version is None


def test_the_plan_counts_bounded_buffers_only_where_they_can_be_used(monkeypatch, tmp_path):
    def planned(rows):
        sizes = replace(CAPACITY, rows=rows, hidden=8192)
        return CountingKernelDevice(EmulatedDriver().card, np.float16, sizes).used_bytes

    counts, damaged = (tiling.CROSSOVER - 1, 2048, 16384), tmp_path / "libcublas.so.12"
    damaged.write_text("not a library")
    monkeypatch.setattr(cublas, "_find", lambda: damaged)
    monkeypatch.setenv("NYBBLE_CUBLAS", "0")
    without = np.array([planned(rows) for rows in counts])
    monkeypatch.delenv("NYBBLE_CUBLAS")
    assert ([planned(rows) for rows in counts] - without).tolist() == [0, 96 << 20, 96 << 20]
    with pytest.raises(DeviceError, match="cannot be loaded"):
        cublas.load()


@pytest.mark.parametrize(("folder", "major"), [("cublas", 12), ("cu13", 13)])
def test_the_wheel_gets_its_own_cublaslt_and_not_a_toolkits(tmp_path, folder, major):
    """As in NVIDIA's wheel, the path to its neighbour is a RUNPATH, which LD_LIBRARY_PATH comes before."""

    def build(path, text, *flags):
        path.parent.mkdir(parents=True, exist_ok=True)
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-xc", "-", "-xnone"]
        subprocess.run([*command, *flags], input=text.encode(), check=True)
        return path

    wheel, toolkit = tmp_path / "nvidia" / folder / "lib", tmp_path / "toolkit"
    build(toolkit / f"libcublasLt.so.{major}", "int lt(void) { return 1; }")
    own = build(wheel / f"libcublasLt.so.{major}", "int lt(void) { return 2; }")
    text = "int lt(void); int which(void) { return lt(); }"
    library = build(wheel / f"libcublas.so.{major}", text, own, "-Wl,--enable-new-dtags,-rpath,$ORIGIN")
    script = (
        "import pathlib, sys; from nybble.gpu.cuda import cublas;"
        "cublas._find = lambda: pathlib.Path(sys.argv[1]); print(cublas.load().which())"
    )
    environment = os.environ | {"LD_LIBRARY_PATH": str(toolkit)}
    assert subprocess.check_output([sys.executable, "-c", script, library], env=environment) == b"2\n"
