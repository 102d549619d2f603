"""The 8-bit and 4-bit pages, decoded here by their documented layout, against float64."""

from dataclasses import replace

import numpy as np
import pytest

from nybble.gpu.device import Norm, upload, upload_format
from nybble.gpu.kv_cache import KvFormat, LayerCache
from nybble.gpu.spans import Span
from nybble.gpu.tables import Tables
from support.devices import (
    EMULATED,
    NATIVE,
    SPARE,
    assert_close,
    every_kernel,
    open_device,
    padded_batch,
    rounding,
    turned,
)

packed = pytest.mark.parametrize("bits", [8, 4])
SLOTS, SLOT_PAGES = 4, 11


class Bench:
    """One layer's pool, full of NaN at first, and the requests that step through it."""

    def __init__(self, kind, bits, heads, kv_heads, size):
        rng = np.random.default_rng(0)
        self.device = device = open_device(kind, sms=132, heads=heads, kv_heads=kv_heads, head_size=size)
        self.bits, self.heads, self.kv_heads, self.size = bits, heads, kv_heads, size
        self.hadamard = np.ones((1, 1))
        while len(self.hadamard) < size:
            self.hadamard = np.kron([[1, 1], [1, -1]], self.hadamard)
        factors = (
            rng.choice([-1, 1], (kv_heads, 2, size)) * rng.uniform(0.5, 1.5, (kv_heads, 2, size)) / size**0.5
        )
        self.scales = np.concatenate([factors, 1 / (size * factors)], axis=1).astype(np.float32)
        self.centres = rng.normal(0, 0.5, (kv_heads, 1 + SLOT_PAGES, size)).astype(np.float16)
        self.pages = rng.permutation(SLOTS * SLOT_PAGES).reshape(SLOTS, -1).astype(np.int32)
        self.angles = np.arange(64 * SLOT_PAGES)[:, None] * 100.0 ** -np.linspace(0, 1, size // 2)
        qkv = rng.standard_normal((SLOTS, 64 * SLOT_PAGES, heads + 2 * kv_heads, size), np.float32)
        self.qkv = qkv.astype("float16").astype(device.dtype)
        pool = np.full((self.pages.size, kv_heads, 2 * 64 * (size * bits // 8 + 4)), 0xFF, np.uint8)
        self.norm = []  # or the one that `attend` is given
        self.cache = LayerCache(
            upload(device, pool), upload_format(device, KvFormat(bits, self.scales, self.centres))
        )

    def step(self, ranges, **work):
        """Positions [start, stop) of slots 0, 1, 2 and so on. Returns attention's output for each."""
        device, spans = self.device, [Span(slot, *each, 0) for slot, each in enumerate(ranges)]
        rows = np.concatenate([*(self.qkv[s.slot, s.start : s.stop] for s in spans), self.qkv[0, :SPARE]])
        rope = np.stack([np.cos(self.angles), np.sin(self.angles)], axis=-1).astype(np.float32)
        batch = padded_batch(device, spans, replace(device.attention_work, **work), SLOT_PAGES)
        out = device.empty((len(rows), self.heads * self.size), device.dtype)
        tables, qkv = (
            Tables(None, upload(device, self.pages), None),
            upload(device, rows.reshape(len(rows), -1)),
        )
        device.attend(batch, tables, qkv, upload(device, rope), self.cache, out, *self.norm)
        return np.split(device.read(out), np.cumsum([stop - start for start, stop in ranges]))[:-1]

    def stored(self, slot, length):
        """Codes, as [tokens][kv_heads][2][size], and ranges, as [tokens][kv_heads][2][2]."""
        records, fields = self.device.read(self.cache.pool)[self.pages[slot]], 16 // self.bits
        words = records[..., :-512].copy().view(np.uint16).reshape(SLOT_PAGES, self.kv_heads, 2, -1, 64, 8)
        ranges = records[..., -512:].copy().view(np.float16).reshape(SLOT_PAGES, self.kv_heads, 2, 64, 2)
        page, token = np.divmod(np.arange(length), 64)
        codes = [
            words[page, :, :, channel // 8 // fields, token, channel % 8] >> channel // 8 % fields * self.bits
            for channel in range(self.size)
        ]
        return np.stack(codes, axis=-1) % 2**self.bits, ranges[page, :, :, token].astype(np.float64)

    def held(self, slot, length):
        """The keys and values that the pages stand for, back in the model's own basis."""
        codes, ranges = self.stored(slot, length)
        heads = codes * ranges[..., :1] + ranges[..., 1:]
        heads[:, :, 0] += self.centres[:, [0, *(1 + np.arange(1, length) // 64)]].transpose(1, 0, 2)
        return heads @ np.linalg.inv(self.hadamard) / self.scales[:, :2]

    def exact(self, slot, length):
        q, k, v = np.split(self.qkv[slot, :length].astype(np.float64), [self.heads, -self.kv_heads], axis=1)
        return turned(q, self.angles[:length]), np.stack([turned(k, self.angles[:length]), v], axis=2)

    def check(self, ranges, **work):
        for slot, (got, (start, stop)) in enumerate(zip(self.step(ranges, **work), ranges, strict=True)):
            (queries, exact), held = self.exact(slot, stop), self.held(slot, stop)
            errors = np.sqrt(np.square(held - exact).mean(axis=-1))
            assert errors.max() < 3 * 2.0**-self.bits
            keys, values = held.repeat(self.heads // self.kv_heads, axis=1).transpose(2, 1, 0, 3)
            scores = queries[start:].transpose(1, 0, 2) @ keys.transpose(0, 2, 1) / self.size**0.5
            weights = np.exp(scores) * (np.arange(stop) <= np.arange(start, stop)[:, None])
            wanted = (
                (weights @ values / weights.sum(2, keepdims=True))
                .transpose(1, 0, 2)
                .reshape(stop - start, -1)
            )
            assert_close(got, wanted, 16 * rounding(self.device) * wanted.std(axis=1, keepdims=True))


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
