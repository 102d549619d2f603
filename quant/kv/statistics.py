"""What a short run of the model shows about its queries, keys and values, before RoPE."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import count

import numpy as np
from numpy.typing import NDArray

from ... import NybbleError
from ...gpu.cpu.attention import prepare_heads, split_gates
from ...gpu.device import Norm, upload_batch, upload_tables
from ...gpu.spans import Span, pages_for
from ...gpu.tables import Tables
from ...gpu.trace import TracedCall
from ...models.blocks.attention import AttentionConfig
from ...models.decoder import Decoder
from ...models.sharding import Shard

CHUNK_TOKENS = 256

Channels = NDArray[np.float64]  # [layers][kv_heads][head_size]


@dataclass(frozen=True, slots=True)
class KvStatistics:
    """The first position is apart: it is an attention sink, and its key is an outlier."""

    first_key: Channels
    key_mean: Channels
    key_variance: Channels
    query_power: Channels  # the mean square, over the queries that share a KV head
    value_power: Channels

    def arrays(self) -> dict[str, Channels]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def of_heads(self, kv_heads: range) -> KvStatistics:
        return KvStatistics(**{name: array[:, kv_heads] for name, array in self.arrays().items()})


def join_statistics(parts: Sequence[KvStatistics], shards: Sequence[Shard]) -> KvStatistics:
    """The ranks that share a KV head saw the same keys, and each its own share of the queries."""
    blocks = [shard.config.attention_blocks[0] for shard in shards]
    heads, kv_heads = blocks[-1].heads.stop, blocks[-1].kv_heads.stop
    layers, _, size = parts[0].key_mean.shape
    joined = {name: np.zeros((layers, kv_heads, size)) for name in parts[0].arrays()}
    for part, own in zip(parts, blocks, strict=True):
        share = len(own.heads) * kv_heads / (len(own.kv_heads) * heads)
        for name, array in part.arrays().items():
            joined[name][:, own.kv_heads] += share * array
    return KvStatistics(**joined)


def gather_statistics(decoder: Decoder, text: Sequence[int], openers: Sequence[int]) -> KvStatistics:
    """`text` has at least two tokens, and `openers` are some that a prompt may begin with."""
    sums, squares = _moments(decoder, [text], skip=1)
    firsts, _ = _moments(decoder, [[token] for token in openers], skip=0)

    sizes = decoder.capacity
    keys = slice(sizes.heads, sizes.heads + sizes.kv_heads)
    queries = squares[:, : sizes.heads].reshape(len(squares), sizes.kv_heads, -1, sizes.head_size)
    if not (finite := np.isfinite(squares + firsts).all(axis=(1, 2))).all():
        layers = [n for n, layer in enumerate(decoder.config.layers) if isinstance(layer[0], AttentionConfig)]
        raise NybbleError(
            f"the keys or values of layer {layers[finite.argmin()]} are not finite in "
            f"{decoder.device.dtype.name}: try --dtype bfloat16"
        )
    return KvStatistics(
        first_key=firsts[:, keys],
        key_mean=sums[:, keys],
        key_variance=np.maximum(squares[:, keys] - np.square(sums[:, keys]), 0),
        query_power=queries.mean(axis=2),
        value_power=squares[:, keys.stop :],
    )


def _moments(decoder: Decoder, texts: Sequence[Sequence[int]], skip: int) -> tuple[Channels, Channels]:
    """Each qkv channel's mean and mean square, over equally long texts less their first `skip` tokens."""
    device, sizes, length = decoder.device, decoder.capacity, len(texts[0])
    layers = len(decoder.config.attention_blocks)
    moments = np.zeros((2, layers, sizes.heads + 2 * sizes.kv_heads, sizes.head_size))
    chunk, slot_pages = min(CHUNK_TOKENS, decoder.capacity.rows), pages_for(length)
    work = replace(device.attention_work, use_decode=False, prefill_wave=1)

    def run(spans: Sequence[Span], tables: Tables) -> None:
        wanted = np.concatenate([np.arange(span.start, span.stop) for span in spans]) >= skip

        layer = count()

        def observe(call: TracedCall) -> None:
            if call.operation == "attend":
                qkv = split_gates(sizes, device.read(call.arguments[2]))[0][wanted].astype(np.float32)
                if norm := call.enqueue.keywords["norm"]:
                    prepare_heads(sizes, qkv, Norm(device.read(norm.gain), norm.epsilon), qkv)
                rows = qkv.astype(np.float64).reshape(-1, *moments.shape[2:])
                moments[:, next(layer)] += rows.sum(axis=0), np.square(rows).sum(axis=0)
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
    means, squares = moments / (len(texts) * (length - skip))
    return means, squares
