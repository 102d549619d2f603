"""What a short run of the model shows about its queries, keys and values, before RoPE."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields

import numpy as np
from numpy.typing import NDArray

from ... import NybbleError
from ...gpu.attention import AttentionShape
from ...gpu.cpu.attention import whole_heads
from ...gpu.cpu.matmul import rms_norm
from ...gpu.device import Device, Norm, upload_batch, upload_tables
from ...gpu.latent_cache import LATENT, TURNED
from ...gpu.spans import Span, pages_for
from ...gpu.tables import Tables
from ...gpu.trace import TracedCall
from ...models.blocks.attention import AttentionConfig
from ...models.config import ModelConfig
from ...models.decoder import Decoder
from ...models.sharding import Shard

CHUNK_TOKENS = 256

Channels = NDArray[np.float64]  # [kv_heads][head_size]


@dataclass(frozen=True, slots=True)
class KvStatistics:
    """Of one cache. The first position is apart: it is an attention sink, and its key is an outlier."""

    first_key: Channels
    key_mean: Channels
    key_variance: Channels
    query_power: Channels  # the mean square, over the queries of every layer that reads a KV head
    value_power: Channels

    def stacked(self) -> NDArray[np.float64]:
        """Its fields, along a first axis."""
        return np.stack(astuple(self))

    def of_heads(self, kv_heads: range) -> KvStatistics:
        return KvStatistics(*self.stacked()[:, kv_heads])


def floored(powers: Channels) -> Channels:
    """A channel that was near zero in so short a run need not always be."""
    raised: Channels = np.maximum(powers, 1e-3 * np.median(powers, axis=1, keepdims=True) + 1e-12)
    return raised


def join_statistics(parts: Sequence[Sequence[KvStatistics]], shards: Sequence[Shard]) -> list[KvStatistics]:
    """The ranks that share a KV head saw the same keys, and each its own share of the queries."""

    def join(layer: int) -> KvStatistics:
        blocks = [shard.config.attention_blocks[layer] for shard in shards]
        heads, kv_heads = blocks[-1].heads.stop, blocks[-1].kv_heads.stop
        joined = np.zeros((len(fields(KvStatistics)), kv_heads, blocks[0].shape.head_size))
        for part, own in zip(parts, blocks, strict=True):
            share = len(own.heads) * kv_heads / (len(own.kv_heads) * heads)
            joined[:, own.kv_heads] += share * part[layer].stacked()
        return KvStatistics(*joined)

    return [join(layer) for layer in range(len(parts[0]))]


def gather_statistics(decoder: Decoder, text: Sequence[int], openers: Sequence[int]) -> list[KvStatistics]:
    """For each KV cache. `text` has at least two tokens, and `openers` are some that may begin a prompt."""
    config, found = decoder.config, []
    of_text, of_openers = (
        _moments(decoder, [text], skip=1),
        _moments(decoder, [[each] for each in openers], 0),
    )
    for index, (layer, block) in enumerate(zip(config.kv_layers, config.attention_blocks, strict=True)):
        (means, squares), firsts, shape = of_text[index], of_openers[index][0], block.shape
        if not np.isfinite(squares + firsts).all():
            raise NybbleError(
                f"the keys or values of layer {layer} are not finite in {decoder.device.dtype.name}: "
                "try --dtype bfloat16"
            )
        keys = slice(shape.heads, shape.heads + shape.kv_heads)
        variance = np.maximum(squares[keys] - np.square(means[keys]), 0)
        queries = squares[: shape.heads].reshape(shape.kv_heads, shape.group, -1).mean(axis=1)
        found.append(KvStatistics(firsts[keys], means[keys], variance, queries, squares[keys.stop :]))
    return found


def _latent_heads(device: Device, call: TracedCall) -> NDArray[np.float64]:
    """[rows][heads + 2][LATENT]: absorbed queries, and the latent as key and as value."""
    absorbed, _, kv = (device.read(each).astype(np.float32) for each in call.arguments[2:5])
    norm = call.enqueue.keywords["norm"]
    latents = rms_norm(kv[:, -LATENT - TURNED : -TURNED], Norm(device.read(norm.gain), norm.epsilon))
    return np.hstack([absorbed, latents, latents]).reshape(len(kv), -1, LATENT).astype(np.float64)


def _readers(config: ModelConfig) -> list[int]:
    """For each KV cache, how many layers attend over it."""
    counts: list[int] = []
    latest = {}
    for block in config.blocks:
        if isinstance(block, AttentionConfig):
            if not block.shares_kv:
                latest[block.shape] = len(counts)
                counts.append(0)
            counts[latest[block.shape]] += 1
    return counts


def _moments(decoder: Decoder, texts: Sequence[Sequence[int]], skip: int) -> list[NDArray[np.float64]]:
    """Each qkv channel's mean and mean square, over equally long texts less their first `skip` tokens."""
    device, length = decoder.device, len(texts[0])
    shapes = [block.shape for block in decoder.config.attention_blocks]
    moments = [np.zeros((2, shape.qkv_heads, shape.head_size)) for shape in shapes]
    readers = _readers(decoder.config)
    chunk, slot_pages = min(CHUNK_TOKENS, decoder.capacity.rows), pages_for(length)
    work = device.attention_work.whole_prefills()

    def run(spans: Sequence[Span], tables: Tables) -> None:
        wanted = np.concatenate([np.arange(span.start, span.stop) for span in spans]) >= skip
        caches = iter(zip(shapes, moments, readers, strict=True))
        owned: dict[int, tuple[AttentionShape, NDArray[np.float64], int]] = {}

        def observe(call: TracedCall) -> None:
            if call.operation == "attend":
                qkv, cache, out = (call.arguments[index] for index in (2, 4, 5))
                if qkv.shape != out.shape:  # a row of queries alone reads an earlier layer's cache
                    owned[id(cache)] = next(caches)
                (shape, sums, layers), norm = owned[id(cache)], call.enqueue.keywords["norm"]
                norm = norm and Norm(device.read(norm.gain), norm.epsilon)
                heads, _ = whole_heads(shape, device.read(qkv).astype(np.float32), norm)
                rows = heads.reshape(len(heads), -1, shape.head_size)[wanted].astype(np.float64)
                added = np.stack([rows.sum(axis=0), np.square(rows).sum(axis=0)])
                added[:, : shape.heads] /= layers
                sums[:, : rows.shape[1]] += added
            elif call.operation == "attend_latent":
                (_, sums, _), rows = next(caches), _latent_heads(device, call)[wanted]
                sums[..., :LATENT] += rows.sum(axis=0), np.square(rows).sum(axis=0)
            call.enqueue()

        with device.scratch():
            decoder.traced(observe).forward(upload_batch(device, spans, work, slot_pages), tables, states)
            device.read(tables.pages)  # so that no other rank is left waiting in a collective

    # The memory plan leaves room for one recurrent state.
    together = 1 if decoder.config.is_recurrent else min(max(1, chunk // length), len(texts))
    with device.scratch(), np.errstate(all="ignore"):
        states = decoder.new_states(together * slot_pages, length, entries=together)
        pages = np.arange(together * slot_pages, dtype=np.int32).reshape(together, -1)
        for some in (texts[first : first + together] for first in range(0, len(texts), together)):
            tables = upload_tables(device, np.array(some), pages)
            for start in range(0, length, chunk):
                run([Span(slot, start, min(start + chunk, length), 0) for slot in range(len(some))], tables)
    return [sums / (len(texts) * (length - skip)) for sums in moments]
