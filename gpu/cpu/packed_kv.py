"""The 8-bit and 4-bit KV formats, in the bytes that cuda_src/attention/kv_packed.cuh describes."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..kv_cache import KEY, OUTPUT, KvFormat, hadamard
from ..spans import PAGE_TOKENS
from .matmul import Floats

Array = NDArray[Any]

LARGEST = 16384  # values are clamped here, so that a range with a centre on top stays inside float16


def to_cache_basis(heads: Floats, format: KvFormat, role: int) -> Floats:
    """`heads` is [tokens][a multiple of kv_heads][head_size]. A value that is not finite spreads NaN."""
    scaled = heads * _scale(format, role, heads.shape[1])
    return _rotated(np.clip(scaled, -1e30, 1e30) + heads * 0)


def from_cache_basis(heads: Floats, format: KvFormat) -> Floats:
    return _rotated(heads) * _scale(format, OUTPUT, heads.shape[1])


def _rotated(heads: Floats) -> Floats:
    return (heads.reshape(-1, heads.shape[-1]) @ hadamard(heads.shape[-1])).reshape(heads.shape)


def _scale(format: KvFormat, role: int, heads: int) -> Floats:
    assert format.scales is not None
    scale: Floats = format.scales[:, role].repeat(heads // len(format.scales), axis=0)
    return scale


def _centres(format: KvFormat, positions: Array) -> Floats:
    """[kv_heads][positions][head_size]"""
    assert format.centres is not None
    rows = np.where(positions == 0, 0, 1 + positions // PAGE_TOKENS)
    centres: Floats = format.centres[:, rows.min() : rows.max() + 1].astype(np.float32)[:, rows - rows.min()]
    return centres


def store(records: Array, format: KvFormat, pages: Array, positions: Array, heads: Floats) -> None:
    """`heads` is [tokens][kv_heads][2][head_size], in the cache's basis, and `pages` is each token's."""
    if format.centres is not None:  # a latent has none, and one role in place of the two
        heads = heads.copy()
        heads[:, :, KEY] -= _centres(format, positions).transpose(1, 0, 2)
    codes, ranges = quantize(heads, format.bits)
    if spare := -codes.shape[-1] % (128 // format.bits):  # of the last chunk
        codes = np.pad(codes, [(0, 0)] * 3 + [(0, spare)])
    fields = codes.reshape(*codes.shape[:-1], -1, 16 // format.bits, 8) << _shifts(format.bits)[:, None]
    records["codes"][pages, :, :, :, positions % PAGE_TOKENS] = np.bitwise_or.reduce(fields, axis=-2)
    records["ranges"][pages, :, :, positions % PAGE_TOKENS] = ranges


def load(records: Array, format: KvFormat, positions: range) -> Floats:
    """From [pages][kv_heads] records, their [2][kv_heads][positions][head_size] in the cache's basis."""
    kv_heads, length = records.shape[1], len(positions)
    words = records["codes"].transpose(2, 1, 0, 4, 3, 5)  # role, head, page, token, chunk, element
    codes = words[..., None, :] >> _shifts(format.bits)[:, None] & (1 << format.bits) - 1
    by_token = (len(words), kv_heads, len(records) * PAGE_TOKENS, -1)
    assert format.scales is not None
    heads: Floats = codes.reshape(by_token)[:, :, :length, : format.scales.shape[2]].astype(np.float32)
    ranges = records["ranges"].transpose(2, 1, 0, 3, 4).reshape(by_token)[:, :, :length].astype(np.float32)
    heads *= ranges[..., :1]
    heads += ranges[..., 1:]
    if format.centres is not None:
        heads[KEY] += _centres(format, np.arange(positions.start, positions.stop))
    return heads


def _shifts(bits: int) -> NDArray[np.uint16]:
    return np.arange(0, 16, bits, dtype=np.uint16)


def quantize(x: Floats, bits: int) -> tuple[NDArray[np.uint16], NDArray[np.float16]]:
    """Codes, and for each vector on the last axis a step and a least value: x = code * step + least.

    Sixteen levels do best when they clip the extremes a little, and are fitted by least squares.
    """
    top, (margin, fits) = (1 << bits) - 1, (0.3, 2) if bits == 4 else (0.0, 0)
    x = np.clip(x, -LARGEST, LARGEST)

    def codes_for(step: Floats, least: Floats) -> Floats:
        inverse = np.divide(1, step, out=np.zeros_like(step), where=step > 1e-20)
        codes: Floats = np.fmin(np.fmax(np.rint((x - least) * inverse), 0), top)
        return codes

    low, mean = x.min(axis=-1, keepdims=True), x.mean(axis=-1, keepdims=True)
    step = (x.max(axis=-1, keepdims=True) - low) / (top + 2 * margin)
    least = low + margin * step
    for _ in range(fits):
        codes = codes_for(step, least)
        variance = codes.var(axis=-1, keepdims=True)
        covariance = (codes * (x - mean)).mean(axis=-1, keepdims=True)
        step = np.divide(covariance, variance, out=np.zeros_like(step), where=variance > 0)
        least = mean - step * codes.mean(axis=-1, keepdims=True)

    ranges = np.concatenate([step, least], axis=-1).astype(np.float16)
    stored = ranges.astype(np.float32)
    return codes_for(stored[..., :1], stored[..., 1:]).astype(np.uint16), ranges
