"""Attention against float64: `check` for 16-bit pages, and `Bench` for packed ones."""

from dataclasses import replace

import numpy as np
from msgspec import structs

from nybble.gpu.attention import ORDINARY
from nybble.gpu.cuda.array import DeviceArray
from nybble.gpu.device import Norm, upload, upload_format
from nybble.gpu.kv_cache import KvFormat, LayerCache
from nybble.gpu.spans import Span
from nybble.gpu.tables import Tables
from support.devices import SPARE, assert_close, open_device, padded_batch, rounding, turned

FAR_PAGE = 1 << 20
SLOTS, SLOT_PAGES = 4, 11


def as_bytes(cache):
    return cache.reshape(*cache.shape[:2], -1).view(np.uint8)


def work_of(device, **changes):
    of_step = {name: changes.pop(name) for name in ("use_decode", "recurrent_tokens") if name in changes}
    return replace(device.attention_work.with_waves(**changes), **of_step)


def weights_of(scores, sinks):
    """The softmax over the last axis of [heads][...][keys], in which each head may also have a sink."""
    top = scores.max(axis=-1, keepdims=True)
    sunk = 0 if sinks is None else np.exp(sinks.reshape(-1, *[1] * (scores.ndim - 1)) - top)
    return np.exp(scores - top) / (np.exp(scores - top).sum(axis=-1, keepdims=True) + sunk)


def score_scale(options, size, position):
    growth = 1 + options.position_beta * np.log(1 + np.floor(position / options.position_span))
    return (options.scale or size**-0.5) * growth


def on_device(device, options):
    return options if options.sinks is None else replace(options, sinks=upload(device, options.sinks))


def rewound_batch(device, spans, work, slot_pages, rejected):
    """These spans, as planned `rejected` positions later and with that much slack, and then moved back."""
    if not rejected:
        return padded_batch(device, spans, work, slot_pages)
    later = [
        structs.replace(it, start=it.start + rejected, stop=it.stop + rejected, slack=rejected)
        for it in spans
    ]
    batch = padded_batch(device, later, work, slot_pages)
    device.rewind(batch, upload(device, np.full(len(spans), rejected, np.int32)), padded=False)
    return batch


def check(
    device,
    ranges,
    heads,
    kv_heads,
    size,
    *,
    sharpness=1.0,
    drafts=False,
    window=None,
    normed=False,
    gated=False,
    row="qkv",
    options=ORDINARY,
    rejected=0,
    **work,
):
    """`normed` may be "values", to norm those too. `row` is "q", "qk" or "qkv"."""
    rng, longest = np.random.default_rng(0), max(stop for _, stop in ranges)
    slot_pages = -(-(longest + rejected) // 64)
    pages = rng.permutation(len(ranges) * slot_pages).reshape(len(ranges), -1).astype(np.int32)
    cache = np.full((pages.size, kv_heads, 2, 64, size), np.nan, device.kv_dtype)
    angles = np.arange(longest)[:, None] * 100.0 ** -np.linspace(0, 1, size // 2)
    rope = np.stack([np.cos(angles), np.sin(angles)], axis=-1).astype(np.float32)

    def narrow(x):
        return x.astype(np.float32).astype(device.dtype)

    gains = np.random.default_rng(1).uniform(0.5, 1.5, (2 + (normed == "values"), size)).astype(np.float32)
    norm = Norm(upload(device, gains), 0.25) if normed else None
    new_rows, wanted, held = [], [], []
    for slot, (start, stop) in enumerate(ranges):
        qkv = narrow(rng.standard_normal((stop, heads + 2 * kv_heads, size))).astype(np.float64)
        qkv[:, :heads] *= sharpness
        q, k, v = np.split(qkv, [heads, heads + kv_heads], axis=1)
        parts = [q, k, k if row == "qk" else v]
        for index, gain in enumerate(gains if normed else ()):
            parts[index] = (
                parts[index] / np.sqrt(np.square(parts[index]).mean(2, keepdims=True) + 0.25) * gain
            )
        q, k, v = parts
        q, k = turned(q, angles[:stop]), turned(k, angles[:stop])
        for position in range(stop if row == "q" else start):
            cache[pages[slot, position // 64], :, :, position % 64] = narrow(
                np.stack([k[position], v[position]], 1)
            )
        gates = narrow(2 * rng.standard_normal((stop - start, gated * heads * size))).astype(np.float64)
        new_rows.append(
            np.hstack([qkv[start:, : heads + (len(row) - 1) * kv_heads].reshape(stop - start, -1), gates])
        )
        held.append(np.stack([k, v], axis=2))
        k, v = k.repeat(heads // kv_heads, axis=1), v.repeat(heads // kv_heads, axis=1)
        for position in range(start, stop):
            seen = slice(max(position + 1 - (window or stop), 0), position + 1)
            scores = np.einsum("hd,thd->ht", q[position], k[seen]) * score_scale(options, size, position)
            wanted.append(np.einsum("ht,thd->hd", weights_of(scores, options.sinks), v[seen]).ravel())

    spans = [Span(slot, start, stop, 0) for slot, (start, stop) in enumerate(ranges)]
    if drafts:
        spans = [
            Span(each.slot, each.start, each.stop, 0, drafts=(0,) * (each.stop - each.start - 1))
            for each in spans
        ]
    batch = rewound_batch(device, spans, work_of(device, window=window, **work), slot_pages, rejected)
    qkv = narrow(np.vstack([*new_rows, np.full((SPARE, new_rows[0].shape[1]), np.nan)]))
    qkv, rope, cache = upload(device, qkv), upload(device, rope), upload(device, as_bytes(cache))
    table, pool = pages.copy(), cache
    for slot, (start, _) in enumerate(ranges if window else ()):
        table[slot, : max(start + 1 - window, 0) // 64] = FAR_PAGE  # a fault, if a page behind it is read
    if isinstance(cache, DeviceArray):  # as if these were the last pages of a pool of many gigabytes
        table += FAR_PAGE
        pool = replace(cache, address=(cache.address - FAR_PAGE * cache[0].nbytes) % 2**64)

    wanted = np.array(wanted)
    if gated:
        wanted /= 1 + np.exp(-np.vstack(new_rows)[:, -heads * size :])
    for _ in range(2):  # the second launch relies on the counters that the first one reset
        out = upload(device, np.full((len(qkv), heads * size), np.nan, device.dtype))
        device.attend(
            batch,
            Tables(None, upload(device, table), None),
            qkv,
            rope,
            LayerCache(pool, KvFormat(), window),
            out,
            norm,
            on_device(device, options),
        )
    allowed = 16 * sharpness * rounding(device) * wanted.std(axis=1, keepdims=True)
    assert_close(device.read(out)[:-SPARE], wanted, allowed)
    after = device.read(cache).view(device.kv_dtype).reshape(-1, kv_heads, 2, 64, size).astype(np.float64)
    for slot, (_, stop) in enumerate(ranges):
        stored = after[pages[slot]].transpose(0, 3, 1, 2, 4).reshape(-1, kv_heads, 2, size)
        assert_close(stored[:stop], held[slot], rounding(device) * np.abs(held[slot]) + 1e-6)
        assert np.isnan(stored[stop:]).all()
    return device.read(batch.counts)[options.shape]


class Bench:
    """One layer's pool, full of NaN at first, and the requests that step through it."""

    def __init__(self, kind, bits, heads, kv_heads, size, window=None):
        rng = np.random.default_rng(0)
        self.device = device = open_device(kind, sms=132, heads=heads, kv_heads=kv_heads, head_size=size)
        self.bits, self.heads, self.kv_heads, self.size = bits, heads, kv_heads, size
        self.hadamard = np.ones((1, 1))
        while len(self.hadamard) < (16 if size in (80, 96) else size):
            self.hadamard = np.kron([[1, 1], [1, -1]], self.hadamard)
        if (blocks := size // len(self.hadamard)) > 1:
            normal = np.full(blocks, blocks**-0.5)
            self.hadamard = (
                np.kron(np.eye(blocks) - 2 * np.outer(normal, normal), self.hadamard) * blocks**0.5
            )
        factors = (
            rng.choice([-1, 1], (kv_heads, 2, size)) * rng.uniform(0.5, 1.5, (kv_heads, 2, size)) / size**0.5
        )
        self.scales = np.concatenate([factors, 1 / (size * factors)], axis=1).astype(np.float32)
        self.centres = rng.normal(0, 0.5, (kv_heads, 1 + SLOT_PAGES, size)).astype(np.float16)
        self.pages = rng.permutation(SLOTS * SLOT_PAGES).reshape(SLOTS, -1).astype(np.int32)
        self.angles = np.arange(64 * SLOT_PAGES)[:, None] * 100.0 ** -np.linspace(0, 1, size // 2)
        qkv = rng.standard_normal((SLOTS, 64 * SLOT_PAGES, heads + 2 * kv_heads, size), np.float32)
        self.qkv = qkv.astype("float16").astype(device.dtype)
        pool = np.full(
            (self.pages.size, kv_heads, 2 * 64 * (-(-size * bits // 128) * 16 + 4)), 0xFF, np.uint8
        )
        self.norm = []  # or the one that `attend` is given
        self.options, self.row_heads = ORDINARY, heads + 2 * kv_heads
        self.cache = LayerCache(
            upload(device, pool), upload_format(device, KvFormat(bits, self.scales, self.centres)), window
        )

    def step(self, ranges, **work):
        """Positions [start, stop) of slots 0, 1, 2 and so on. Returns attention's output for each."""
        device, spans = self.device, [Span(slot, *each, 0) for slot, each in enumerate(ranges)]
        rows = np.concatenate([*(self.qkv[s.slot, s.start : s.stop] for s in spans), self.qkv[0, :SPARE]])
        rope = np.stack([np.cos(self.angles), np.sin(self.angles)], axis=-1).astype(np.float32)
        batch = padded_batch(device, spans, work_of(device, window=self.cache.window, **work), SLOT_PAGES)
        out = device.empty((len(rows), self.heads * self.size), device.dtype)
        tables, qkv = (
            Tables(None, upload(device, self.pages), None),
            upload(device, rows[:, : self.row_heads].reshape(len(rows), -1)),
        )
        options = on_device(device, self.options)
        device.attend(batch, tables, qkv, upload(device, rope), self.cache, out, *self.norm, options=options)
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
        v = k if self.row_heads == self.heads + self.kv_heads else v
        return turned(q, self.angles[:length]), np.stack([turned(k, self.angles[:length]), v], axis=2)

    def check(self, ranges, **work):
        self.check_output(ranges, **work)
        # A step is a head's range over 2^bits, and the range of n Gaussian values grows as sqrt(log n).
        widening = max(1, np.log(self.size) / np.log(256)) ** 0.5
        for slot, (_, stop) in enumerate(ranges):
            errors = np.sqrt(np.square(self.held(slot, stop) - self.exact(slot, stop)[1]).mean(axis=-1))
            assert errors.max() < 3 * widening * 2.0**-self.bits

    def check_output(self, ranges, **work):
        """Against attention over what the pages hold."""
        for slot, (got, (start, stop)) in enumerate(zip(self.step(ranges, **work), ranges, strict=True)):
            queries, held = self.exact(slot, stop)[0], self.held(slot, stop)
            keys, values = held.repeat(self.heads // self.kv_heads, axis=1).transpose(2, 1, 0, 3)
            scores = queries[start:].transpose(1, 0, 2) @ keys.transpose(0, 2, 1)
            scores *= score_scale(self.options, self.size, np.arange(start, stop)[:, None])
            ages = np.arange(start, stop)[:, None] - np.arange(stop)
            scores[:, (ages < 0) | (ages >= (self.cache.window or stop))] = -np.inf
            wanted = (
                (weights_of(scores, self.options.sinks) @ values).transpose(1, 0, 2).reshape(stop - start, -1)
            )
            assert_close(got, wanted, 16 * rounding(self.device) * wanted.std(axis=1, keepdims=True))
