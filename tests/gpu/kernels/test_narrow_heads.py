"""Heads of 80 and 96, which take only their own bytes in the KV cache, against float64."""

import numpy as np
import pytest

from nybble.gpu.attention import AttentionOptions
from nybble.gpu.kv_cache import hadamard, record_type
from support.attention import Bench, check
from support.devices import EMULATED, HOPPER, NATIVE, open_device

RARELY = pytest.mark.exhaustive
ON_CPU = [(kind, size) for kind in ("cpu", *NATIVE) for size in (80, 96)]


def test_a_token_takes_its_own_bytes():
    """At 4 bits, heads of 80 fill only half of their last chunk."""
    found = [
        [record_type(bits, size, np.dtype("f2")).itemsize / 128 for bits in (16, 8, 4)] for size in (80, 96)
    ]
    assert found == [[160, 80 + 4, 48 + 4], [192, 96 + 4, 48 + 4]]


@pytest.mark.parametrize("size", [80, 96])
def test_the_rotation_is_its_own_inverse_and_spreads_an_outlier(size):
    matrix = hadamard(size).astype(np.float64) / size**0.5
    np.testing.assert_allclose(matrix @ matrix, np.eye(size), atol=1e-6)
    assert np.abs(matrix).max() < 0.17 and matrix.all()


@pytest.mark.parametrize(
    ("kind", "size"), [*ON_CPU, (EMULATED[3], 80), pytest.param(EMULATED[0], 96, marks=RARELY)]
)
def test_plain_pages(kind, size):
    device = open_device(kind, sms=132, heads=6, kv_heads=2, head_size=size)
    options = {"options": AttentionOptions(sinks=np.float32([4, -2, 6, 0, 5, 3])), "gated": True}
    ranges = [(0, 1), (200, 201), (120, 170), (0, 2)]
    check(device, ranges, 6, 2, size, wave=8, prefill_wave=8, use_decode=True, normed="values", **options)
    check(device, [(61, 67)], 6, 2, size, drafts=True, wave=1, window=20)


@pytest.mark.parametrize(
    ("kind", "size", "bits"),
    [*((*each, bits) for each in ON_CPU for bits in (8, 4)), pytest.param(EMULATED[0], 80, 4, marks=RARELY)],
)
def test_packed_pages(kind, size, bits):
    """The stored heads are as near as those of 128, whose errors average 1.9 of these units."""
    bench = Bench(kind, bits, 3, 1, size)
    bench.check_output([(0, 62), (0, 15), (0, 127), (0, 1)])
    bench.check_output([(62, 63), (15, 16), (127, 128), (1, 70)])
    bench.check_output([(63, 64), (16, 17), (128, 129), (70, 71)], wave=16)
    errors = np.sqrt(np.square(bench.held(2, 129) - bench.exact(2, 129)[1]).mean(axis=-1)) * 2**bits
    assert errors.mean() < 2.1 and errors.max() < 3.5


@RARELY
@pytest.mark.parametrize(("kind", "size"), [(HOPPER[0], 96)])
def test_on_wgmma(kind, size, monkeypatch):
    monkeypatch.setenv("NYBBLE_WGMMA", "1")
    device = open_device(kind, sms=132, heads=3, kv_heads=1, head_size=size)
    check(device, [(0, 2), (250, 300)], 3, 1, size, prefill_wave=3, normed=True)
    assert "attention_prefill_wgmma" in device.driver.counters.by_kernel()


@RARELY
def test_packed_pages_on_wgmma_and_then_in_decode(monkeypatch):
    """Heads of 96 in 4 bits have three chunks, and the kernels read chunks in pairs."""
    monkeypatch.setenv("NYBBLE_WGMMA", "1")
    bench = Bench(HOPPER[2], 4, 3, 1, 96, window=100)
    bench.check_output([(0, 62), (0, 200)], prefill_wave=3)
    bench.check_output([(62, 63), (200, 201)], wave=4)
    assert "attention_prefill_wgmma" in bench.device.driver.counters.by_kernel()
