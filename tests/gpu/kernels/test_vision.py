"""A vision encoder's operations against float64, and the self-check against faults planted in them."""

import math
from dataclasses import replace

import numpy as np
import pytest

from nybble.gpu.cuda.compiler import Compiler
from nybble.gpu.cuda.device import KernelDevice
from nybble.gpu.device import upload
from nybble.gpu.driver import DeviceError
from nybble.gpu.emulator.driver import EmulatedDriver
from nybble.gpu.selfcheck.kernels import Case, check_kernels
from nybble.gpu.selfcheck.vision import comparisons
from nybble.gpu.vision import Columns, Gelu, LayerNorm
from support.devices import CAPACITY, assert_close, every_device, open_device, rounding
from support.qwen_vision import hats

GELUS = {
    Gelu.ERF: np.vectorize(lambda x: x * math.erfc(-x / 2**0.5) / 2),
    Gelu.TANH: lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
}


@every_device
def test_patches_are_exact_and_padded(kind):
    device, pixels = open_device(kind), np.random.default_rng(0).integers(0, 256, (28, 42, 3), np.uint8)
    out = upload(device, np.full((6, 592), np.nan, device.dtype))
    device.vision.cut_patches(upload(device, pixels), 14, out)
    wanted = [pixels[y : y + 14, x : x + 14].ravel() / 128 - 1 for y in (0, 14) for x in (0, 14, 28)]
    assert np.array_equal(device.read(out).astype(np.float64), np.pad(wanted, ((0, 0), (0, 4))))


@every_device
def test_rows_are_taken_and_copied(kind):
    device, values = open_device(kind), np.random.default_rng(0).standard_normal((4, 1032), np.float32)
    source, out = upload(device, values), upload(device, np.zeros((6, 1032), np.float32))
    device.vision.take_rows(source, upload(device, np.array([3, 0, 3], np.int32)), out[:3])
    device.copy(source[1:3], out[3:5])
    assert np.array_equal(device.read(out), [*values[[3, 0, 3, 1, 2]], np.zeros(1032)])


@every_device
@pytest.mark.parametrize(
    ("width", "centred", "added"), [(1160, True, True), (8, True, False), (72, False, False)]
)
def test_norms_with_a_large_mean_and_values_past_float16(kind, width, centred, added):
    device, rng = open_device(kind), np.random.default_rng(0)
    x, plus, (gain, bias, _) = rng.standard_normal((3, 3, width), np.float32)
    x[1], x[2] = x[1] + 30, x[2] * 1e6
    norm = LayerNorm(upload(device, gain), upload(device, bias) if centred else None, 1e-2)
    out = device.empty(x.shape, device.dtype)
    device.vision.layer_norm(upload(device, x), norm, out, upload(device, plus) if added else None)

    wide = x - centred * x.mean(axis=1, keepdims=True, dtype=np.float64)
    wanted = (
        wide / np.sqrt(np.mean(wide**2, axis=1, keepdims=True) + 1e-2) * gain + centred * bias + added * plus
    )
    assert_close(device.read(out), wanted, rounding(device) * np.abs(wanted) + 2e-5)


@every_device
@pytest.mark.parametrize("gelu", Gelu)
def test_gelu_over_the_whole_range(kind, gelu):
    device, far = open_device(kind), np.geomspace(8, 6e4, 100)
    values = np.concatenate([np.linspace(-8, 8, 2000), far, -far]).astype(device.dtype).reshape(-1, 8)
    device.vision.gelu(x := upload(device, values), gelu)
    wanted = GELUS[gelu](values.astype(np.float64))
    assert_close(device.read(x), wanted, rounding(device) * np.abs(wanted) + 4e-6)


@every_device
@pytest.mark.parametrize("grid", [(2, 9), (1, 4)])
def test_positions_are_interpolated_corner_to_corner(kind, grid):
    device, table = open_device(kind), np.random.default_rng(0).standard_normal((4, 4, 1032), np.float32)
    coordinates = np.array([*np.ndindex(grid)][::-1], np.int32)
    out = device.empty((len(coordinates), 1032), np.float32)
    device.vision.interpolate(upload(device, table), upload(device, coordinates), grid, out)
    wanted = np.einsum("ry,cx,yxo->rco", *(hats(count, 4) for count in grid), table.astype(np.float64))
    assert_close(device.read(out), wanted.reshape(-1, 1032)[::-1], 3e-6)


@every_device
@pytest.mark.parametrize(("heads", "size"), [(7, 72), (1, 8)])
def test_axial_rope_turns_queries_and_keys_alone(kind, heads, size):
    device, rng = open_device(kind), np.random.default_rng(0)
    values, angles = (
        rng.standard_normal((3, 3 * heads * size)).astype(device.dtype),
        rng.random((5, size // 4)),
    )
    coordinates = np.array([[4, 1], [0, 3], [2, 2]], np.int32)
    rope = np.stack([np.cos(6 * angles), np.sin(6 * angles)], axis=-1).astype(np.float32)
    device.vision.axial_rope(
        qkv := upload(device, values.copy()), upload(device, coordinates), upload(device, rope)
    )

    halves = values.astype(np.float64).reshape(3, 3, heads, 2, -1)
    pairs = halves[:, :, :, 0] + 1j * halves[:, :, :, 1]
    pairs[:, :2] *= np.exp(6j * np.hstack([angles[coordinates[:, 0]], angles[coordinates[:, 1]]]))[
        :, None, None
    ]
    wanted = np.stack([pairs.real, pairs.imag], axis=3).reshape(3, -1)
    assert_close(device.read(qkv), wanted, rounding(device) * np.abs(wanted) + 1e-6)


def check_attention(device, size, queries, keys):
    """Keys and values lie in one array among NaNs, and a late key outweighs all before it."""
    rng, heads, width = np.random.default_rng(size), 2, 2 * size
    q, k, v = (rng.standard_normal((rows, heads, size)) for rows in (queries, keys, keys))
    k[-1] = 2 * q[0]
    q, k, v = (each.astype(device.dtype) for each in (q, k, v))
    gap = np.full((keys, 8), np.nan, device.dtype)
    fused = upload(device, np.hstack([gap, k.reshape(keys, -1), gap, v.reshape(keys, -1)]))
    out = device.empty((queries, width), device.dtype)
    given = Columns(upload(device, q.reshape(queries, -1))), Columns(fused, 8), Columns(fused, 16 + width)
    device.vision.attend_all(*given, heads, out)

    q, k, v = (each.astype(np.float64) for each in (q, k, v))
    weights = np.exp(np.einsum("qhd,khd->qhk", q, k) / size**0.5)
    wanted = np.einsum("qhk,khd->qhd", weights / weights.sum(axis=2, keepdims=True), v).reshape(queries, -1)
    assert_close(device.read(out), wanted, rounding(device) * (np.abs(wanted) + 3))


@every_device
@pytest.mark.parametrize(
    ("size", "queries", "keys"), [(64, 129, 129), (72, 37, 200), (128, 6, 64), (32, 1, 1)]
)
def test_attention(kind, size, queries, keys):
    check_attention(open_device(kind), size, queries, keys)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("size", [72, pytest.param(64, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("arch", [70, 75])
def test_attention_on_older_cards(arch, size, reverse):
    driver = EmulatedDriver(arch=arch, reverse=reverse)
    check_attention(KernelDevice(driver, np.float16, CAPACITY), size, 20, 130)


@pytest.mark.parametrize(
    ("kernel", "right", "wrong"),
    [
        ("vision_patches", "i / run * line", "i / run * run"),
        ("vision_rows", "rows ? rows[blockIdx.x] : blockIdx.x", "blockIdx.x"),
        ("vision_norm", "less(mean, chunk));", "less(0, chunk));"),
        ("vision_gelu", "fmaf(c4, square, c3)", "c3"),
        ("vision_positions", "y - top);", "x - left);"),
        ("vision_rope", "2 * blockIdx.x + axis", "2 * blockIdx.x"),
        ("vision_attention", "key + KEYS > keys", "false"),
        pytest.param("vision_attention", "x.at[i] *= factor", "", marks=pytest.mark.exhaustive),
    ],
)
def test_the_self_check_refuses_a_wrong_kernel(monkeypatch, kernel, right, wrong):
    def compile_faulty(self, source, compile=Compiler.compile):
        if source.file == f"vision/{kernel}.cu":
            assert right in source.read()
            source = replace(source, text=source.read().replace(right, wrong))
        return compile(self, source)

    monkeypatch.setattr(Compiler, "compile", compile_faulty)
    with pytest.raises(DeviceError, match=f"{kernel}.* differs from NumPy .* will not start"):
        device = open_device("float16-forward")
        check_kernels(device, lambda: [Case(*each) for each in comparisons(device, [72], 70).items()])
