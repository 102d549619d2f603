"""One operation of the decoder, set up with random inputs to be launched over and over."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ...gpu.attention import AttentionOptions
from ...gpu.delta_net import DELTA_HEAD, pool_shape, state_type
from ...gpu.device import (
    Array,
    Device,
    MatmulUse,
    Matrix,
    Norm,
    Normed,
    upload,
    upload_batch,
    upload_format,
    upload_tables,
)
from ...gpu.kv_cache import PLAIN, LayerCache, record_type
from ...gpu.latent_cache import LATENT, TURNED, latent_record_type
from ...gpu.sampling import SAMPLE, Sampling
from ...gpu.selfcheck.attention import random_format
from ...gpu.selfcheck.delta_net import random_weights, upload_weights
from ...gpu.selfcheck.error import random_values
from ...gpu.selfcheck.latent import random_latent_format
from ...gpu.selfcheck.lora import LoraUse, random_lora, upload_lora, upload_segments
from ...gpu.spans import PAGE_TOKENS, Span, pages_for
from ...gpu.tables import is_plain, settings_row
from ...models.blocks.latent_attention import LatentAttentionConfig
from ...models.blocks.residual import FUSED_NORM_ROWS
from ...models.matmul_uses import HEAD
from .timing import Launch

Copies = Callable[[int], int]  # from the bytes of an array to how many copies of it to cycle through

RANDOM_ROWS = 16  # a larger array repeats them, since drawing gigabytes would take longer than the benchmark
STATE_PRODUCTS = 3 * DELTA_HEAD**2  # of a delta net, for a token and a head: S k, the update, and S q


@dataclass(frozen=True, slots=True)
class Workload:
    launches: Sequence[Launch]  # the same work, each on its own copy of the weights, KV cache or states
    input: Array
    output: Array
    nbytes: int  # the least that one launch must read and write
    flops: int = 0


def matmul(
    device: Device, use: MatmulUse, copies: Sequence[Matrix], matrix_bytes: int, tokens: int
) -> Workload:
    """With the input and the epilogue that the decoder uses for this many tokens."""
    inputs, outputs, fused = use.matrix.inputs, use.matrix.outputs, tokens <= FUSED_NORM_ROWS
    epilogue = use.epilogues[0 if fused else -1]
    is_head = use.name == HEAD
    normed = use.normed and (fused or is_head)
    x = _random(device, (tokens, inputs), np.float32 if normed else device.dtype)
    width = outputs // 2 if epilogue.gated else outputs + outputs % 2
    is_half = epilogue.gives_activations
    out = _random(device, (tokens, width), device.dtype if is_half else np.float32)
    row_indices = upload(device, np.arange(tokens, dtype=np.int32)) if is_head else None
    given = Normed(x, _norm(device, inputs), row_indices) if normed else x
    launches = [partial(device.matmul, given, matrix, out, epilogue) for matrix in copies]
    return Workload(launches, x, out, matrix_bytes + x.nbytes + out.nbytes, 2 * tokens * inputs * outputs)


def kv_b(device: Device, block: LatentAttentionConfig, tokens: int, copies: Copies) -> Workload:
    """Both of latent attention's matmuls by head: into the latent, and out of it."""
    heads, plain, values = len(block.heads), block.plain_size, block.value_size
    q, absorbed, out = (
        _random(device, (tokens, heads * n), device.dtype) for n in (plain + TURNED, LATENT, values)
    )
    products = heads * (plain + values) * LATENT

    def launch(keys: Array, values: Array) -> None:
        device.matmul_heads(q, keys, absorbed)
        device.matmul_heads(absorbed, values, out)

    shapes, nbytes = ((heads, LATENT, plain), (heads, values, LATENT)), products * device.kv_dtype.itemsize
    weights = ([_random(device, shape, device.kv_dtype) for shape in shapes] for _ in range(copies(nbytes)))
    launches = [partial(launch, *each) for each in weights]
    return Workload(
        launches, q, out, nbytes + q.nbytes + 2 * absorbed.nbytes + out.nbytes, 2 * tokens * products
    )


def lora(
    device: Device, use: LoraUse, ranks: NDArray[Any], slot_of: Sequence[int] | NDArray[Any]
) -> Workload:
    """`ranks` is [slots][parts], and `slot_of` has the slot of each row."""
    rows, outputs, epilogue = len(slot_of), sum(use.widths), use.epilogue
    weights = upload_lora(device, random_lora(np.random.default_rng(0), device.kv_dtype, use, ranks))
    x, sums = _random(device, (rows, use.inputs), device.dtype), _random(device, (rows, outputs), np.float32)
    kind = device.dtype if epilogue.gives_activations else np.float32
    out = _random(device, (rows, outputs // 2 if epilogue.gated else outputs), kind)
    launch = partial(device.add_lora, x, weights, upload_segments(device, slot_of), sums, out, epilogue)
    in_use = ranks[np.isin(np.arange(len(ranks)), slot_of)]
    elements = int(in_use.sum(axis=0) @ np.add(use.widths, use.inputs))
    nbytes = elements * device.kv_dtype.itemsize + x.nbytes + sums.nbytes + out.nbytes
    return Workload([launch], x, out, nbytes)


def add_norm(device: Device, hidden: int, tokens: int) -> Workload:
    sums, residual = (_random(device, (tokens, hidden), np.float32) for _ in range(2))
    out = device.empty((tokens, hidden), device.dtype)
    launch = partial(device.add_norm, sums, None, residual, _norm(device, hidden), out)
    return Workload([launch], sums, out, sums.nbytes + 2 * residual.nbytes + out.nbytes)


def attention(
    device: Device, bits: int, requests: int, start: int, stop: int, copies: Copies, shape: int = 0
) -> Workload:
    """Positions [start, stop) of each request."""
    own = device.capacity.attention[shape]
    heads, kv_heads, size, dtype = own.heads, own.kv_heads, own.value_size, device.dtype
    rows, pool = requests * (stop - start), requests * pages_for(stop)
    record = (
        latent_record_type(bits, device.kv_dtype) if own.latent else record_type(bits, size, device.kv_dtype)
    )
    window = own.window or stop
    kv_bytes = requests * (stop - max(start + 1 - window, 0)) * kv_heads * record.itemsize // PAGE_TOKENS
    caches = _tiled(device, copies(kv_bytes) * pool, _random_pages(record, bits, kv_heads))
    format = (
        random_latent_format(bits) if own.latent else random_format(bits, kv_heads, size, pages_for(stop))
    )
    format = upload_format(device, format)
    pages = np.random.default_rng(0).permutation(pool).astype(np.int32).reshape(requests, -1)
    tables = upload_tables(device, pages, pages)
    spans = [Span(slot, start, stop, 0) for slot in range(requests)]
    batch = upload_batch(device, spans, device.attention_work, pages_for(stop))
    if own.latent:
        inputs = [
            _random(device, (rows, each), dtype) for each in (heads * size, heads * TURNED, own.head_size)
        ]
        absorbed, q, kv = inputs
        attend = partial(device.attend_latent, batch, tables, absorbed, q, kv, norm=_norm(device, size))
    else:
        inputs = [
            _random(device, (rows, (own.qkv_heads + device.capacity.gated_attention * heads) * size), dtype)
        ]
        attend = partial(device.attend, batch, tables, *inputs)
    rope = upload(device, np.full((stop, (TURNED if own.latent else size) // 2, 2), 0.5**0.5, np.float32))
    out = device.empty((rows, heads * size), dtype)
    each = (LayerCache(caches[at : at + pool], format, own.window) for at in range(0, len(caches), pool))
    launches = [partial(attend, rope, cache, out, options=AttentionOptions(shape)) for cache in each]
    seen = requests * sum(min(keys, window) for keys in range(start + 1, stop + 1))  # by each head
    nbytes = kv_bytes + sum(each.nbytes for each in inputs) + out.nbytes
    return Workload(launches, inputs[0], out, nbytes, 2 * seen * heads * (own.head_size + size))


def delta_net(device: Device, requests: int, start: int, stop: int, copies: Copies) -> Workload:
    """Positions [start, stop) of each request. One that starts at 0 reads no state."""
    rng, keys, heads = (
        np.random.default_rng(0),
        device.capacity.delta_key_heads,
        device.capacity.delta_value_heads,
    )
    rows, state = requests * (stop - start), np.empty((1, heads), state_type(device.dtype))
    for field in ("matrix", "history"):
        state[field] = random_values(rng, state[field].shape, state[field].dtype)
    pool_bytes, entry = (
        requests * state.nbytes,
        state.view(np.uint8).reshape(pool_shape(1, heads, device.dtype)),
    )
    pools = _tiled(device, copies(pool_bytes) * requests, entry)
    spans = [Span(slot, start, stop, 0) for slot in range(requests)]
    batch = upload_batch(device, spans, device.attention_work, pages_for(stop))
    qkvz = _random(device, (rows, 2 * (keys + heads) * DELTA_HEAD), device.dtype)
    ab, out = (
        _random(device, (rows, 2 * heads), np.float32),
        device.empty((rows, heads * DELTA_HEAD), device.dtype),
    )
    run = partial(device.delta_net, batch, qkvz, ab, upload_weights(device, random_weights(rng, keys, heads)))
    launches = [
        partial(run, pools[first : first + requests], out) for first in range(0, len(pools), requests)
    ]
    nbytes = (2 if start else 1) * pool_bytes + qkvz.nbytes + ab.nbytes + out.nbytes
    return Workload(launches, qkvz, out, nbytes, 2 * STATE_PRODUCTS * rows * heads)


def sample(device: Device, vocab_size: int, sampling: Sampling, requests: int) -> Workload:
    tokens = np.zeros((requests, 2), np.int32)
    tables = upload_tables(device, tokens, tokens, settings_row(sampling, prompt_len=1).repeat(requests))
    batch = upload_batch(device, [Span(slot, 0, 1, 1) for slot in range(requests)], device.attention_work, 1)
    logits = _random(device, (requests, vocab_size + vocab_size % 2), np.float32)
    samples = device.empty((requests,), SAMPLE)
    launch = partial(
        device.sample, batch, tables, logits, samples, known=vocab_size, plain=is_plain(sampling)
    )
    return Workload([launch], logits, samples, logits.nbytes)


def _random(device: Device, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Not zeros, on which a card draws less power and so runs faster than it would on real data."""
    rows = random_values(np.random.default_rng(0), (min(shape[0], RANDOM_ROWS), *shape[1:]), np.dtype(dtype))
    return _tiled(device, shape[0], rows)


def _random_pages(record: np.dtype[np.void], bits: int, kv_heads: int) -> NDArray[np.uint8]:
    rng = np.random.default_rng(0)
    pages = rng.integers(256, size=(RANDOM_ROWS, kv_heads, record.itemsize), dtype=np.uint8)
    records = pages.view(record)
    if bits == PLAIN:
        records["heads"] = random_values(rng, records["heads"].shape, records["heads"].dtype)
    else:
        records["ranges"] = 4 / 2**bits, -2
    if "turned" in (record.names or ()):
        records["turned"] = random_values(rng, records["turned"].shape, records["turned"].dtype)
    return pages


def _tiled(device: Device, length: int, rows: NDArray[Any]) -> Array:
    array = device.empty((length, *rows.shape[1:]), rows.dtype)
    for first in range(0, len(array), len(rows)):
        device.write(array[first : first + len(rows)], rows[: len(array) - first])
    return array


def _norm(device: Device, hidden: int) -> Norm:
    return Norm(upload(device, np.ones(hidden, np.float32)), 1e-5)
