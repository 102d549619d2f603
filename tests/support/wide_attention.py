"""Attention over heads of 512 and over the latent, against float64. It decodes the pages for itself."""

from dataclasses import replace
from functools import cache

import numpy as np

from nybble.gpu.attention import AttentionOptions, AttentionShape
from nybble.gpu.device import Norm, upload, upload_format
from nybble.gpu.kv_cache import KvFormat, LayerCache
from nybble.gpu.spans import Span
from nybble.gpu.tables import Tables
from support.attention import FAR_PAGE, rewound_batch, work_of
from support.devices import SPARE, assert_close, open_device, rounding

SLOTS, SLOT_PAGES, EPSILON = 3, 11, 0.25
LENGTH = 64 * SLOT_PAGES


@cache
def hadamard(size):
    return np.kron([[1, 1], [1, -1]], hadamard(size // 2)) if size > 1 else np.ones((1, 1))


def normed(x, gain):
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + EPSILON) * gain


class Layer:
    """A pool that is NaN where nothing was written. A subclass has the inputs, and says what they mean."""

    roles: int
    pairs: int

    def __init__(self, kind, bits, shape, scale, sms=16, **capacity):
        self.rng = rng = np.random.default_rng(0)
        self.device = device = open_device(kind, sms=sms, attention=(shape,), **capacity)
        self.bits, self.shape, self.scale, kv_heads = bits, shape, scale, shape.kv_heads
        fields = [("heads", device.kv_dtype, (self.roles, 64, 512))]
        if bits < 16:
            fields = [("codes", "u2", (self.roles, 4 * bits, 64, 8)), ("ranges", "f2", (self.roles, 64, 2))]
        self.record = np.dtype(fields + [("turned", device.kv_dtype, (64, 64))] * (self.roles == 1))
        self.pages = rng.permutation(SLOTS * SLOT_PAGES).reshape(SLOTS, -1).astype(np.int32)
        self.pool = np.full((self.pages.size, kv_heads, self.record.itemsize), 0xFF, np.uint8)
        sizes = (kv_heads, self.roles, 512)
        self.factors = rng.choice([-1, 1], sizes) * rng.uniform(0.5, 1.5, sizes) / 512**0.5
        both = self.factors[:, [0, -1]]
        scales = np.concatenate([both, 1 / (512 * both)], axis=1).astype(np.float32)
        centres = rng.normal(0, 0.5, (kv_heads, 1 + SLOT_PAGES, 512)).astype(np.float16)
        self.format = (
            KvFormat(bits, scales, centres if self.roles == 2 else None) if bits < 16 else KvFormat()
        )
        self.rope_starts = np.array([5, 0, 9], np.int32)
        self.angles = np.arange(LENGTH + 9)[:, None] * 100.0 ** -np.linspace(0, 1, self.pairs)

    def random(self, *shape):
        return self.rng.standard_normal(shape, np.float32).astype(self.device.dtype)

    def turned(self, first, second, slot, start):
        angles = self.angles[self.rope_starts[slot] + start :][: len(first), None]
        z = (first + 1j * second) * np.exp(1j * angles)
        return z.real, z.imag

    def places(self, slot, start, stop):
        positions = np.arange(start, stop)
        return self.pool.view(self.record)[..., 0], self.pages[slot, positions // 64], positions % 64

    def invent(self, slot, length):
        """Tokens from before the step."""
        records, pages, tokens = self.places(slot, 0, length)
        sizes = (length, self.shape.kv_heads, self.roles)
        if self.bits == 16:
            records["heads"][pages, :, :, tokens] = self.random(*sizes, 512)
        else:
            records["codes"][pages, :, :, :, tokens] = self.rng.integers(
                1 << 16, size=(*sizes, 4 * self.bits, 8)
            )
            spread = self.rng.uniform(1, 2, (*sizes, 1))
            records["ranges"][pages, :, :, tokens] = spread * [2 / 2**self.bits, -1]
        if self.roles == 1:
            records["turned"][pages, :, tokens] = self.random(length, 1, 64)

    def held(self, slot, length):
        """Keys and values in the model's own basis, each [tokens][kv_heads][channels]."""
        records, pages, tokens = self.places(slot, 0, length)
        if self.bits == 16:
            heads = records["heads"][pages, :, :, tokens].astype(np.float64)
        else:
            words = records["codes"][pages, :, :, :, tokens][..., None, :]
            codes = (words >> np.arange(0, 16, self.bits, np.uint16)[:, None]) % 2**self.bits
            ranges = records["ranges"][pages, :, :, tokens].astype(np.float64)
            heads = codes.reshape(*ranges.shape[:3], 512) * ranges[..., :1] + ranges[..., 1:]
            if self.roles == 2:
                heads[:, :, 0] += self.format.centres[:, [0, *(1 + np.arange(1, length) // 64)]].swapaxes(
                    0, 1
                )
            heads = (heads.reshape(-1, 512) @ hadamard(512)).reshape(heads.shape) / (512 * self.factors)
        turned = [records["turned"][pages, :, tokens].astype(np.float64)] if self.roles == 1 else []
        return np.concatenate([heads[:, :, 0], *turned], axis=2), heads[:, :, -1]

    def step(self, ranges, rows, drafts=False, rejected=0, **work):
        """Positions [start, stop) of slots 0, 1 and so on, whose inputs are `rows`. Returns the output."""
        device = self.device
        spans = [
            Span(slot, start, stop, 0, drafts=(0,) * (stop - start - 1) * drafts)
            for slot, (start, stop) in enumerate(ranges)
        ]
        batch = rewound_batch(device, spans, work_of(device, **work), SLOT_PAGES, rejected)
        rows = np.vstack([rows, np.full((SPARE, rows.shape[1]), np.nan, rows.dtype)])
        rope = np.stack([np.cos(self.angles), np.sin(self.angles)], axis=-1).astype(np.float32)
        pool, out = upload(device, self.pool), device.empty((len(rows), self.shape.heads * 512), device.dtype)
        offset = 0 if isinstance(pool, np.ndarray) else FAR_PAGE  # as in a pool of gigabytes
        far = replace(pool, address=(pool.address - offset * pool[0].nbytes) % 2**64) if offset else pool
        tables = Tables(None, upload(device, self.pages + offset), None)
        tables = replace(tables, rope_starts=upload(device, self.rope_starts))
        cache = LayerCache(far, upload_format(device, self.format))
        self.attend(batch, tables, rows, upload(device, rope), cache, out, AttentionOptions(scale=self.scale))
        self.pool = device.read(pool)
        return device.read(out)[:-SPARE]

    def check(self, ranges, **work):
        bounds = np.cumsum([stop - start for start, stop in ranges])
        for slot, (start, stop) in enumerate(ranges):
            self.invent(slot, start if self.appends else stop)
        rows, before = self.random(bounds[-1], self.width), self.pool.copy()
        outputs = self.step(ranges, rows, **work)

        unit, after = rounding(self.device), self.pool
        for slot, (start, stop) in enumerate(ranges):
            own = slice(bounds[slot] - (stop - start), bounds[slot])
            queries, *exact = self.exact(rows[own].astype(np.float64), slot, start)
            keys, values = self.held(slot, stop)
            for got, wanted in zip((keys[start:], values[start:]), exact, strict=False):
                whole = slice(0 if self.bits == 16 else 512, None)
                if wanted[..., whole].size:
                    assert_close(got[..., whole], wanted[..., whole], unit * abs(wanted[..., whole]) + 2e-6)
                assert np.sqrt(np.square(got - wanted).mean(axis=-1)).max() < 3 * max(2.0**-self.bits, unit)
            keys, values = (each.repeat(self.shape.group, axis=1).swapaxes(0, 1) for each in (keys, values))
            scores = queries.swapaxes(0, 1) @ keys.swapaxes(1, 2) * self.scale
            scores[:, np.arange(start, stop)[:, None] < np.arange(stop)] = -np.inf
            weights = np.exp(scores - scores.max(axis=2, keepdims=True))
            wanted = (
                (weights @ values / weights.sum(2, keepdims=True)).swapaxes(0, 1).reshape(stop - start, -1)
            )
            sharpness = max(self.scale * 512**0.5, 1)
            allowed = 16 * sharpness * unit * wanted.std(axis=1, keepdims=True)
            # A packed key is rounded when it is dequantized, and again when its centre is added. That moves
            # its score, and so its value's share of the output. The largest outputs are mostly one value.
            assert_close(outputs[own], wanted, allowed + 2 * (self.bits < 16) * unit * abs(wanted))
            if self.appends:
                self.forget(before, slot, start, stop)
        assert np.array_equal(after, before)

    def forget(self, earlier_pool, slot, start, stop):
        """Put back what these tokens replaced."""
        (records, pages, tokens), earlier = (
            self.places(slot, start, stop),
            earlier_pool.view(self.record)[..., 0],
        )
        for name in self.record.names:
            records[name][pages, ..., tokens, :] = earlier[name][pages, ..., tokens, :]


class Heads(Layer):
    """A row has queries, and then `parts` of keys and values. The first `norms` of these are normed."""

    roles = 2

    def __init__(self, kind, bits, heads, kv_heads, *, parts=2, norms=3, pairs=64, scale=0.05, **more):
        self.pairs, self.appends, self.width = pairs, parts > 0, 512 * (heads + parts * kv_heads)
        super().__init__(kind, bits, AttentionShape(heads, kv_heads, 512), scale, **more)
        self.gains = self.rng.uniform(0.5, 1.5, (norms, 512)).astype(np.float32)

    def attend(self, batch, tables, rows, rope, cache, out, options):
        device = self.device
        norm = Norm(upload(device, self.gains), EPSILON) if len(self.gains) else None
        device.attend(batch, tables, upload(device, rows), rope, cache, out, norm, options)

    def exact(self, rows, slot, start):
        x, heads, kv_heads = rows.reshape(len(rows), -1, 512), self.shape.heads, self.shape.kv_heads
        parts = [x[:, :heads], x[:, heads : heads + kv_heads], x[:, -kv_heads:]][: 3 if self.appends else 1]
        parts = [
            normed(it, self.gains[i]) if i < len(self.gains) else it.copy() for i, it in enumerate(parts)
        ]
        for each in parts[:2]:
            low, high = each[..., : self.pairs], each[..., 256 : 256 + self.pairs]
            low[:], high[:] = self.turned(low, high, slot, start)
        return parts


class Latent(Layer):
    """A row has the absorbed queries, then q with 6 plain channels to a head, then 8 strangers and kv."""

    roles, pairs, appends = 1, 32, True

    def __init__(self, kind, bits, heads, *, adjacent=True, scale=0.05, **more):
        super().__init__(kind, bits, AttentionShape(heads, 1, 576, latent=512), scale, **more)
        self.adjacent, self.cuts, self.width = adjacent, [512 * heads, 582 * heads], 582 * heads + 584
        self.gain = self.rng.uniform(0.5, 1.5, 512).astype(np.float32)

    def attend(self, batch, tables, rows, rope, cache, out, options):
        device = self.device
        inputs = (upload(device, each.copy()) for each in np.hsplit(rows, self.cuts))
        norm = Norm(upload(device, self.gain), EPSILON)
        device.attend_latent(batch, tables, *inputs, rope, cache, out, norm, options, self.adjacent)

    def exact(self, rows, slot, start):
        def turn(x):
            halves = (x[..., ::2], x[..., 1::2]) if self.adjacent else (x[..., :32], x[..., 32:])
            return np.stack(self.turned(*halves, slot, start), axis=-1).reshape(x.shape)

        absorbed, q, kv = np.hsplit(rows, self.cuts)
        absorbed, q = (each.reshape(len(rows), self.shape.heads, -1) for each in (absorbed, q))
        latents = normed(kv[:, None, 8:520], self.gain)
        keys = np.concatenate([latents, turn(kv[:, None, 520:])], axis=2)
        return np.concatenate([absorbed, turn(q[..., 6:])], axis=2), keys, latents
