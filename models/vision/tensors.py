"""The tensors that a checkpoint holds for its encoder."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from numpy.typing import DTypeLike, NDArray

from ... import NybbleError
from ...gpu.formats.base import blank
from ..checkpoint.inventory import FLOATS, Inventory
from ..checkpoint.stored_tensor import DTYPES, StoredTensor
from ..families.settings import QKV
from .config import EncoderConfig

Tensors = Mapping[str, NDArray[Any]]  # by their names in the checkpoint
Shapes = Iterator[tuple[str, tuple[int, ...]]]

BUFFERS = (".position_ids", ".pos_embed")  # that follow from the config
QUANTIZED = (".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv")


def tensor_shapes(vision: EncoderConfig) -> dict[str, tuple[int, ...]]:
    """Of all that the encoder reads."""
    layout = vision.layout
    shapes = {layout.tower_prefix + name: shape for name, shape in _around_the_layers(vision)}
    for layer in range(vision.layers):
        shapes |= {layout.in_layer(layer, name): shape for name, shape in _in_a_layer(vision)}
    return shapes | {layout.connector_prefix + name: shape for name, shape in _in_the_connector(vision)}


def blank_tensors(vision: EncoderConfig, dtype: DTypeLike) -> Tensors:
    return {name: blank(shape, dtype) for name, shape in tensor_shapes(vision).items()}


def claim_tensors(inventory: Inventory, vision: EncoderConfig) -> dict[str, StoredTensor]:
    """All that the encoder reads, and also buffers and unused layers, which a quantized copy must keep."""
    layout = vision.layout
    own = inventory.under(layout.tower_prefix, layout.connector_prefix)
    remedy = "; --max-image-tokens 0 serves text without it" if vision.dynamic else ""
    if remedy and not own:
        raise NybbleError(
            f"{inventory.folder}: config.json describes an encoder, and no tensor's name begins with "
            f"{layout.tower_prefix}{remedy}"
        )
    if packed := [name for name in own if name.endswith(QUANTIZED)]:
        raise NybbleError(
            f"{inventory.folder}: {packed[0]} is quantized, and the encoder runs only in 16 bits{remedy}"
        )
    claimed = {name: inventory.take(name, FLOATS, shape) for name, shape in tensor_shapes(vision).items()}
    unused = tuple(map(layout.in_layer, range(vision.layers, vision.stored_layers)))
    for name, tensor in own.items():
        if name.startswith(unused) or name.endswith(BUFFERS):
            claimed[name] = inventory.take(name, tuple(DTYPES), tensor.shape)
        elif name not in claimed:
            raise NybbleError(
                f"{tensor.path}: {name}, of shape {list(tensor.shape)}, has no place in the encoder that "
                "config.json describes"
            )
    return claimed


def _module(name: str, *shape: int, biased: bool = True) -> Shapes:
    yield f"{name}.weight", shape
    if biased:
        yield f"{name}.bias", shape[:1]


def _around_the_layers(vision: EncoderConfig) -> Shapes:
    tower, width = vision.layout.tower, vision.width
    frames = (vision.dynamic.frames,) if vision.dynamic else ()
    yield from _module(tower.patches, width, 3, *frames, vision.patch, vision.patch)
    if tower.class_token:
        yield tower.class_token, (1, 1, width)
        yield tower.positions, (1, 1 + vision.table_side**2, width)
    else:
        yield tower.positions, (vision.table_side**2, width)
    if tower.final_norm:
        yield from _module(tower.final_norm, width)


def _in_a_layer(vision: EncoderConfig) -> Shapes:
    tower, width = vision.layout.tower, vision.width
    names = tower.in_layer
    for role in ("attention_norm", "mlp_norm"):
        yield from _module(names[role], width, biased=not vision.rms_norm)
    projections = dict.fromkeys(names[role] for role in QKV)
    for name in projections:
        yield from _module(name, 3 * width // len(projections), width, biased=vision.qkv_bias)
    for role in ("q_norm", "k_norm") if vision.qk_norm else ():
        yield from _module(names[role], width, biased=False)
    yield from _module(names["o"], width, width)
    yield from _module(names["up"], vision.intermediate, width)
    yield from _module(names["down"], width, vision.intermediate)
    yield from ((name, (width,)) for name in tower.gains.values())


def _in_the_connector(vision: EncoderConfig) -> Shapes:
    hidden, folded = vision.hidden, vision.fold**2 * vision.width
    if vision.family == "idefics3":
        yield from _module("modality_projection.proj", hidden, folded, biased=False)
    elif vision.family == "internvl_chat":
        yield from _module("0", folded)
        yield from _module("1", hidden, folded)
        yield from _module("3", hidden, hidden)
    elif vision.family == "qwen3_5":
        yield from _module("linear_fc1", folded, folded)
        yield from _module("linear_fc2", hidden, folded)
    else:
        yield "query", (vision.tokens, hidden)
        if vision.width != hidden:
            yield from _module("kv_proj", hidden, vision.width, biased=False)
        for name in ("ln_q", "ln_kv", "ln_post"):
            yield from _module(name, hidden)
        yield "attn.in_proj_weight", (3 * hidden, hidden)
        yield "attn.in_proj_bias", (3 * hidden,)
        yield from _module("attn.out_proj", hidden, hidden)
        yield "proj", (hidden, hidden)
