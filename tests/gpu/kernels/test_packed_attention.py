"""The 8-bit and 4-bit pages, decoded here by their documented layout, against float64."""

import numpy as np
import pytest

from nybble.gpu.device import Norm, upload
from support.attention import SLOTS, Bench
from support.devices import (
    EMULATED,
    NATIVE,
    every_kernel,
    turned,
)

packed = pytest.mark.parametrize("bits", [8, 4])


@every_kernel
@packed
@pytest.mark.parametrize("shape", [(3, 3, 64), (7, 1, 128)], ids=str)
def test_prefill_then_decode_across_the_edges_of_tiles_and_pages(kind, bits, shape):
    bench = Bench(kind, bits, *shape)
    bench.check([(0, 62), (0, 15), (0, 127), (0, 1)])
    bench.check([(62, 63), (15, 16), (127, 128), (1, 70)])
    bench.check([(63, 64), (16, 17), (128, 129), (70, 71)], wave=16)
    bench.check([(64, 65), (17, 90), (129, 130), (71, 72)], wave=16)


@pytest.mark.parametrize(
    ("kind", "bits"), [(EMULATED[0], 8), (EMULATED[3], 4), (NATIVE[0], 8), (NATIVE[-1], 4)]
)
def test_heads_of_256(kind, bits):
    test_prefill_then_decode_across_the_edges_of_tiles_and_pages(kind, bits, (3, 1, 256))


@pytest.mark.parametrize("kind", EMULATED[:2])
@packed
def test_a_context_that_goes_round_the_ring_whole_and_split(kind, bits):
    bench = Bench(kind, bits, 2, 1, 64)
    bench.step([(0, 680)])
    bench.check([(680, 681)], wave=1)
    bench.check([(681, 682)], wave=4)


@pytest.mark.parametrize("kind", [*NATIVE, *EMULATED[::3]])
@packed
def test_prefill_decode_and_numpy_store_the_same_codes(kind, bits):
    chunked, stepped, reference = (
        Bench(kind, bits, 2, 2, 128),
        Bench(kind, bits, 2, 2, 128),
        Bench("cpu", bits, 2, 2, 128),
    )
    reference.qkv = chunked.qkv.astype(np.float32)
    for bench in (chunked, reference):
        bench.step([(0, 70)])
    for start, stop in [(0, 1), (1, 2), (2, 62), *((position, position + 1) for position in range(62, 70))]:
        stepped.step([(start, stop)])
    pools = [bench.device.read(bench.cache.pool) for bench in (chunked, stepped)]
    assert np.array_equal(*pools)
    assert (chunked.stored(0, 70)[0] == reference.stored(0, 70)[0]).mean() > 0.995


@pytest.mark.parametrize(("kind", "bits"), [(EMULATED[0], 8), (EMULATED[3], 4)])
def test_prefill_and_decode_norm_a_key_to_the_same_bits(kind, bits):
    gains = np.random.default_rng(1).uniform(0.5, 1.5, (2, 128)).astype(np.float32)
    chunked, stepped = Bench(kind, bits, 2, 2, 128), Bench(kind, bits, 2, 2, 128)
    for bench in (chunked, stepped):
        bench.norm = [Norm(upload(bench.device, gains), 0.25)]
    chunked.step([(0, 12)])
    for position in range(12):
        stepped.step([(position, position + 1)])
    assert np.array_equal(*(bench.device.read(bench.cache.pool) for bench in (chunked, stepped)))
    keys = chunked.qkv[0, :12, 2:4].astype(np.float64)
    keys = turned(
        keys / np.sqrt(np.square(keys).mean(2, keepdims=True) + 0.25) * gains[1], chunked.angles[:12]
    )
    assert np.sqrt(np.square(chunked.held(0, 12)[:, :, 0] - keys).mean()) < 2 * 2.0**-bits


@pytest.mark.parametrize(("kind", "bits"), [(EMULATED[0], 4), (EMULATED[3], 8)])
def test_a_turn_on_a_prefix_whole_and_split(kind, bits):
    bench = Bench(kind, bits, 2, 1, 64)
    bench.step([(0, 500)])
    bench.check([(500, 510)], prefill_wave=1)
    bench.check([(510, 520)], prefill_wave=9)


@pytest.mark.parametrize("kind", ["cpu", *NATIVE, EMULATED[0]])
def test_the_fitted_range_beats_min_and_max(kind):
    bench = Bench(kind, 4, 1, 1, 64)
    bench.step([(0, 200)])
    exact, held = (
        x[:, 0, 1] * bench.scales[0, 1] @ bench.hadamard for x in (bench.exact(0, 200)[1], bench.held(0, 200))
    )
    low, step = exact.min(1, keepdims=True), np.ptp(exact, axis=1, keepdims=True) / 15
    plain = np.rint((exact - low) / step) * step + low
    assert np.square(held - exact).mean() < 0.9 * np.square(plain - exact).mean()


@every_kernel
@packed
def test_zero_constant_and_huge_heads_stay_finite(kind, bits):
    bench = Bench(kind, bits, 2, 1, 64)
    huge = 65504 if bench.device.dtype == np.float16 else 1e38
    bench.qkv[0, :, 2:], bench.qkv[1, :, 2:] = 0, 3
    bench.qkv[2, :, 2:], bench.qkv[2, :, 2:, ::3] = huge, -huge
    bench.qkv[3, :, 2:], bench.qkv[3, :, 2:, 0] = 0, 1  # constant after the Hadamard transform
    for ranges in ([(0, 5)] * 4, [(5, 6)] * 4):
        zero, constant, large, single = (out.astype(np.float64) for out in bench.step(ranges))
        assert not zero.any()
        assert np.sqrt(np.square(constant / 3 - 1).mean()) < 3 * 2.0**-bits
        assert not np.isnan(large).any()
        assert np.abs(single - np.eye(64)[[0, 0]].ravel()).max() < 0.01
    assert all(np.isfinite(bench.stored(slot, 6)[1]).all() for slot in range(SLOTS))


@every_kernel
@packed
def test_a_head_that_is_not_finite_spoils_its_own_request_alone(kind, bits):
    bench = Bench(kind, bits, 2, 1, 64)
    bench.qkv[0, 3, 2, 9], bench.qkv[1, 3, 3, 9] = np.inf, np.nan
    bench.step([(0, 5)] * 3)
    key, value, clean = (out.astype(np.float64) for out in bench.step([(5, 6)] * 3))
    assert np.isnan(key).all()
    assert np.isnan(value).all()
    assert np.isfinite(clean).all()
