"""What the host keeps of each token between blocks: its residual, and then whatever later layers need.

Those are more columns of the same array, so they are batched, saved and resumed with the residual:

    residual | the token's id, for per-layer embeddings | keys and values, for each cache that is shared
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from ...gpu.attention import AttentionShape
from ...gpu.cpu.matmul import rms_norm
from ...gpu.formats.base import Cut, Weight, release_pages
from ...gpu.norm import Norm
from ...models.blocks.attention import AttentionConfig
from ...models.blocks.per_layer import PerLayerConfig
from ...models.config import ModelConfig
from ...models.weights import ModelWeights
from .arrays import Floats

Windows = NDArray[np.int32]  # [windows][tokens]


def shared_columns(config: ModelConfig) -> dict[AttentionShape, slice]:
    """Of the latest layer of each shape that others share: normed keys before RoPE, and then values."""
    found, first = {}, config.hidden + bool(config.per_layer)
    for block in config.blocks:
        if isinstance(block, AttentionConfig) and block.shares_kv and block.shape not in found:
            found[block.shape] = slice(first, first := first + 2 * len(block.kv_heads) * block.head_size)
    return found


def stream_width(config: ModelConfig) -> int:
    stops = (columns.stop for columns in shared_columns(config).values())
    return max(stops, default=config.hidden + bool(config.per_layer))


def embed(weights: ModelWeights, windows: Windows) -> Floats:
    config = weights.config
    stream = np.zeros((*windows.shape, stream_width(config)), np.float32)
    stream[..., : config.hidden] = _looked_up(weights.embedding(), windows)
    stream[..., : config.hidden] *= config.embedding_scale
    if config.per_layer:
        stream[..., config.hidden] = windows
    return stream


def _looked_up(table: Weight, tokens: NDArray[np.integer]) -> Floats:
    """Only these rows are expanded: a quantized table may be gigabytes in float32."""
    distinct, places = np.unique(tokens, return_inverse=True)
    rows = np.empty((len(distinct), table.inputs), np.float32)
    for row, token in zip(rows, distinct.tolist(), strict=True):
        row[:] = table.dequantize_rows(token, token + 1)
    release_pages(table.data)
    return rows[places.reshape(tokens.shape)]


def keys_and_values(block: AttentionConfig, qkv: Floats, norm: Norm[Floats] | None) -> Floats:
    """For `shared_columns`, from the projection's output and the gains that `Device.attend` takes."""
    heads = qkv.reshape(len(qkv), -1, block.head_size)[:, len(block.heads) :]
    parts = [heads[:, : len(block.kv_heads)], heads[:, -len(block.kv_heads) :]]
    for index, gain in enumerate(norm.gain[1:] if norm else ()):
        parts[index] = rms_norm(parts[index].reshape(-1, block.head_size), Norm(gain, block.norm_eps))
    return np.hstack([part.reshape(len(qkv), -1) for part in parts])


def per_layer_inputs(weights: ModelWeights, block: PerLayerConfig, tokens: NDArray[np.intp]) -> Floats:
    """One layer's columns of what `PerLayerInputs.fill` gives."""
    own, columns = weights.per_layer(), range(block.layer * block.width, (block.layer + 1) * block.width)
    assert own
    embedding, table = _looked_up(weights.embedding(), tokens), own.table.dequantize()
    projection = own.projection.cut(Cut(columns, range(block.hidden))).dequantize().astype(np.float32)
    projected = rms_norm(embedding @ projection.T, Norm(own.gain, block.norm_eps))
    looked_up = table[tokens, columns.start : columns.stop].astype(np.float32)
    release_pages(table)
    inputs: Floats = (projected + looked_up * block.width**0.5) * 0.5**0.5
    return inputs
