"""The probes against NumPy, by the layouts that the headers document. A card is held to the same outputs."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from nybble.gpu.cuda.compiler import SOURCE_FOLDER
from nybble.gpu.cuda.memory import Memory
from nybble.gpu.emulator.driver import EmulatedDriver
from nybble.tools.gpu_check import probes
from nybble.tools.gpu_check.probes import PROBES, TRIALS, WGMMA_PROBES
from nybble.tools.gpu_check.shapes import HALF_TYPES

G, T = np.divmod(np.arange(32), 4)


def values(words, kind):
    return np.ascontiguousarray(words).view(kind).astype(np.float64)


def rounded(exact, kind):
    """To nearest even in one step. A cast to bfloat16 would go by way of float32, and round twice."""
    info = ml_dtypes.finfo(kind)
    step = np.ldexp(1.0, np.maximum(np.frexp(exact)[1] - 1, info.minexp) - info.nmant)
    return (np.rint(exact / step) * step).astype(kind)


def fma2(words, half):
    a, b, c = np.split(values(words, half), 3, axis=2)
    product, total = a * b, a * b + c
    # If the sum lost a tiny term, that term may still break a tie.
    lost = np.where(abs(product) > abs(c), c - (total - product), product - (total - c))
    return rounded(
        np.where(np.isfinite(lost) & (lost != 0), total + np.sign(lost) * abs(total) * 2**-50, total), half
    )


def fast_exp2(words, half):
    powers = np.exp2(values(words[..., :4], np.float32))
    return np.where(powers < 2**-126, 0, powers).astype(np.float32)


def mma(words, half):
    halves, floats = values(words[..., :6], half), values(words[..., 8:], np.float32)
    a, b, c = np.zeros((TRIALS, 16, 16)), np.zeros((TRIALS, 16, 8)), np.zeros((TRIALS, 16, 8))
    for i in range(4):
        c[:, G + 8 * (i // 2), 2 * T + i % 2] = floats[..., i]
        for side in range(2):
            a[:, G + 8 * (i % 2), 8 * (i // 2) + 2 * T + side] = halves[..., 2 * i + side]
            if i < 2:
                b[:, 8 * i + 2 * T + side, G] = halves[..., 8 + 2 * i + side]
    c += a @ b
    return np.stack([c[:, G + 8 * (i // 2), 2 * T + i % 2] for i in range(4)], axis=-1).astype(np.float32)


def mma_int8(words, half):
    codes = np.ascontiguousarray(words[..., :6]).view(np.int8)
    a, b = np.zeros((TRIALS, 16, 32), np.int64), np.zeros((TRIALS, 32, 8), np.int64)
    for i, byte in np.ndindex(4, 4):
        a[:, G + 8 * (i % 2), 16 * (i // 2) + 4 * T + byte] = codes[..., 4 * i + byte]
        if i < 2:
            b[:, 16 * i + 4 * T + byte, G] = codes[..., 16 + 4 * i + byte]
    sums = np.stack([(a @ b)[:, G + 8 * (i // 2), 2 * T + i % 2] for i in range(4)], axis=-1)
    return (sums + words[..., 8:]).astype(np.uint32)


def load_matrices(words, transposed):
    rows = np.take_along_axis(words[..., :4], words[..., 4:5] % 32, axis=1)
    matrices = np.ascontiguousarray(rows).view(np.uint16).reshape(TRIALS, 4, 8, 8)
    matrices = matrices.swapaxes(2, 3) if transposed else matrices
    return np.stack([matrices[:, i, G, 2 * T + side] for i in range(4) for side in range(2)], axis=-1)


EXPECTED = {
    "pack": lambda words, half: rounded(values(words[..., :8], np.float32), half),
    "unpack": lambda words, half: values(words[..., :2], half).astype(np.float32),
    "unpack_fp16": lambda words, _: values(words[..., :2], np.float16).astype(np.float32),
    "fma2": fma2,
    "mask_or": lambda words, _: words[..., :4] & words[..., 4:8] | words[..., 8:],
    "select_bits": lambda words, _: words[..., :4] & words[..., 4:8] | ~words[..., :4] & words[..., 8:],
    "twice": lambda words, _: (words[..., :4] >> np.uint32([0, 16, 0, 16]) & 0xFFFF) * 0x10001,
    "fast_exp2": fast_exp2,
    "mma_exact": mma,
    "mma": mma,
    "mma_int8": mma_int8,
    "shared_address": lambda words, _: words[..., :4] % 1024,
    "load_matrices": lambda words, _: load_matrices(words, transposed=False),
    "load_matrices_transposed": lambda words, _: load_matrices(words, transposed=True),
    "opaque": lambda words, _: words[..., 8:],
    "copy_async": lambda words, _: np.roll(words[..., :4] - words[..., 4:8], -1, axis=1),
    "copy_async_or_zero": lambda words, _: words[..., :4] * (words[..., 4:5] & 1),
    "load_coherent": lambda words, _: words[..., 4:8],
}


@pytest.fixture(scope="module")
def device():
    driver = EmulatedDriver()
    return driver, Memory(driver, 0)


@pytest.mark.parametrize(("half", "arch"), probes.BUILDS, ids=str)
@pytest.mark.parametrize("name", PROBES)
def test_a_probe_gives_what_ptx_cuh_documents(device, name, half, arch):
    probe = PROBES[name]
    with np.errstate(all="ignore"):
        wanted = np.ascontiguousarray(EXPECTED[name](probe.inputs(half), half)).view(np.uint32)
    got = probe.run(*device, half, arch)
    assert probe.disagreement(got, wanted, half) is None
    assert probe.disagreement(np.roll(got, 1, axis=1), wanted, half)


@pytest.mark.parametrize("half", HALF_TYPES, ids=str)
@pytest.mark.parametrize("name", WGMMA_PROBES)
def test_a_probe_gives_what_wgmma_cuh_documents(device, name, half):
    probe, columns = WGMMA_PROBES[name], int(name.split("_")[1])
    a, b = np.split(values(probe.inputs(half), half), [64], axis=1)
    sums = a @ (b.reshape(-1, 64, 128) if "transposed" in name else b.swapaxes(1, 2))
    wanted = np.zeros(probe.results, np.float32)
    for warp, j, i in np.ndindex(4, columns // 8, 4):
        wanted[:, 32 * warp + 4 * G + T, 4 * j + i] = sums[
            :, 16 * warp + G + 8 * (i // 2), 8 * j + 2 * T + i % 2
        ]
    got = probe.run(*device, half)
    assert probe.disagreement(got, wanted.view(np.uint32), half) is None
    assert probe.disagreement(np.roll(got, 1, axis=1), wanted.view(np.uint32), half)


def code(path):
    return re.sub(r"//.*", "", path.read_text())


def test_every_wrapper_of_wgmma_is_probed():
    header = code(SOURCE_FOLDER / "common/wgmma.cuh")
    kernels = code(Path(probes.__file__).with_name("probes_wgmma.cu"))
    wrappers = set(re.findall(r"^DEVICE[^(]*?(\w+)\(", header, re.MULTILINE))
    assert wrappers - set(re.findall(r"(\w+)(?:<\w+>)?\(", kernels)) == {"pin"}  # the fence and wait call it
    assert set(re.findall(r"^PROBE\((\w+)", kernels, re.MULTILINE)) == set(WGMMA_PROBES)


def test_every_wrapper_is_probed():
    header, kernels = code(SOURCE_FOLDER / "common/ptx.cuh"), code(Path(probes.__file__).with_suffix(".cu"))
    wrappers = set(re.findall(r"^(?:DEVICE|__device__)[^(]*?(\w+)\(", header, re.MULTILINE))
    assert {"mma", "wait_copies"} <= wrappers
    unprobed = wrappers - set(re.findall(r"(?<!PROBE\()\b(\w+)(?:<\d+>)?\(", kernels))
    volta = code(SOURCE_FOLDER / "common/volta.cuh")  # reached with a TIER of 70
    unprobed -= set(re.findall(r"(\w+)\(", volta))
    assert not unprobed, "add a kernel to tools/gpu_check/probes.cu"
    assert set(re.findall(r"^PROBE\((\w+)\)", kernels, re.MULTILINE)) == {
        probe.kernel for probe in PROBES.values()
    }


def test_an_exact_probe_minds_the_last_bit_and_the_sign_of_zero_but_not_which_nan():
    def differ(got, wanted):
        words = (np.full((1, 1, 1), bits, np.uint32) for bits in (got, wanted))
        return PROBES["unpack"].disagreement(*words, HALF_TYPES[0])

    assert differ(0x3F800001, 0x3F800000) and differ(0x80000000, 0) and differ(0x7FC00000, 0x7F800000)
    assert not differ(0x7FFFFFFF, 0xFFC00000)
