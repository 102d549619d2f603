"""A checkpoint's config.json. Whatever would change the maths is honoured or refused, never ignored."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import ml_dtypes
import numpy as np

from .. import NybbleError
from ..gpu.formats.base import WeightFormat
from ..gpu.formats.dense import DenseFormat
from ..gpu.formats.int4 import Int4Format
from .checkpoint.json_file import JsonSettings
from .checkpoint.quantization import Quantization, read_quantization
from .families import FAMILIES, Family, Names
from .rope import Rope, read_rope

if TYPE_CHECKING:
    from .vision.config import EncoderConfig

DTYPES: dict[str, type[np.generic]] = {
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "float32": np.float32,
}
MODEL_HEAD_SIZES = (64, 80, 96, 128, 256)
HEAD_SIZES = (64, 128)  # the values of `stored_head_size` that every card runs; 256 needs sm_80
MAX_LAYERS = MAX_EXPERTS = 1024


@dataclass(frozen=True, slots=True)
class Experts:
    """A router's softmax picks `top_k` of `count` MLPs for each token, and weighs their outputs."""

    count: int
    top_k: int
    normalise: bool  # the routing weights are scaled to add up to 1
    dense_layers: frozenset[int] = frozenset()  # these have no router, and one MLP of `dense_width`
    dense_width: int = 0


@dataclass(frozen=True, slots=True)
class ModelConfig:
    family: str  # a key of FAMILIES
    layers: int
    hidden: int
    intermediate: int  # the width of the MLP, or of one expert
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    context: int
    norm_eps: float
    tied_embeddings: bool
    biases: frozenset[str]  # the roles that must have one
    dtype: str  # as declared: each tensor has a type of its own
    quantization: Quantization | None  # of the files
    group_size: int | None  # that 4-bit weights have once they are read; None if there are none
    rope: Rope
    windows: tuple[int | None, ...]  # by layer: a token sees itself and the window - 1 before it
    qk_norm: bool  # each query and key head is normed before RoPE
    experts: Experts | None
    stop_ids: tuple[int, ...]
    vision: EncoderConfig | None = None  # all the rest is then about the language model

    @property
    def names(self) -> Names:
        """As this checkpoint spells them."""
        names = FAMILIES[self.family].names
        return self.vision.layout.language_names(names) if self.vision else names

    @property
    def weight_format(self) -> WeightFormat:
        """Of a layer's matrices once they are read, unless the files hold one otherwise."""
        if self.group_size:
            return Int4Format(self.group_size)
        return self.quantization.format if self.quantization else DenseFormat(self.dtype)

    @property
    def stored_head_size(self) -> int:
        """In attention and the cache, a head is padded to a power of two."""
        return max(1 << (self.head_size - 1).bit_length(), 64)

    @property
    def rope_tables(self) -> int:
        """Prompts that dynamic RoPE lets pass the trained length have a table of their own."""
        return 1 + (self.rope.kind == "dynamic" and self.context > self.rope.original_context)

    @property
    def linear_shapes(self) -> dict[str, tuple[int, int]]:
        """(outputs, inputs) of each matrix in a layer, by role."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return {
            "q": (queries, self.hidden),
            "k": (keys, self.hidden),
            "v": (keys, self.hidden),
            "o": (self.hidden, queries),
            "gate": (self.intermediate, self.hidden),
            "up": (self.intermediate, self.hidden),
            "down": (self.hidden, self.intermediate),
        }

    def experts_in(self, layer: int) -> int:
        """0 for a layer with no router."""
        return self.experts.count if self.experts and layer not in self.experts.dense_layers else 0


def read_config(folder: Path) -> ModelConfig:
    if (folder / "adapter_config.json").exists():  # transformers would apply it to any weights beside it
        raise NybbleError(
            f"{folder} holds an adapter, and adapters are not served: merge it into its base model, with "
            "PEFT's merge_and_unload. To use the weights beside it as they are, move adapter_config.json away"
        )
    written = JsonSettings.read(folder / "config.json")
    if str(written.values.get("model_type")).strip().lower() in FAMILIES:
        return _read_decoder(folder, written)
    from .vision.config import language_settings, read_vision
    from .vision.families import VISION_FAMILIES

    name = written.choice("model_type", (*FAMILIES, *VISION_FAMILIES))
    config = _read_decoder(folder, language_settings(name, written))
    return replace(config, vision=read_vision(folder, name, written, config.hidden))


def _read_decoder(folder: Path, written: JsonSettings) -> ModelConfig:
    name = written.choice("model_type", tuple(FAMILIES))
    family = FAMILIES[name]
    config, key = JsonSettings({**family.defaults, **written.values}, written.place), family.key
    config.choice("hidden_act", ("silu", "swish"), "silu")  # two names for one function
    for switch, wanted in family.required.items():
        if (config.values.get(switch) or False) != wanted:
            raise config.fault(switch, str(wanted).lower())

    layers = config.count(key("num_hidden_layers"), most=MAX_LAYERS)
    hidden, vocab_size = _read_width(config, "hidden_size"), config.count(key("vocab_size"))
    heads, kv_heads, head_size = _read_heads(config, family)
    context = config.count(key("max_position_embeddings"), 2048)
    rope = read_rope(config, family, context, head_size)
    if rope.kind == "yarn":  # Qwen's instructions add the scaling and leave the length as it was
        context = max(context, int(rope.original_context * rope.factor))
    quantization = read_quantization(folder, config)
    routed = "router" in family.names.in_layer
    if routed and quantization and quantization.act_order:
        raise NybbleError(
            f"{config.place}the weights are {quantization}, and experts are served only without act-order"
        )
    switched_on = (roles for switch, roles in family.bias_switches.items() if config.flag(switch, False))
    return ModelConfig(
        family=name,
        layers=layers,
        hidden=hidden,
        intermediate=_read_width(config, key("intermediate_size")),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocab_size=vocab_size,
        context=context,
        norm_eps=config.positive(key("rms_norm_eps"), 1e-6),
        tied_embeddings=config.flag("tie_word_embeddings", False),
        biases=frozenset(family.biases).union(*switched_on),
        dtype=config.choice(config.spelling("dtype", "torch_dtype"), tuple(DTYPES), "float32"),
        quantization=quantization,
        group_size=quantization.served_group(hidden) if quantization else None,
        rope=rope,
        windows=_read_windows(config, family, layers, None if rope.kind == "dynamic" else context),
        qk_norm="q_norm" in family.names.in_layer,
        experts=_read_experts(config, layers) if routed else None,
        stop_ids=_read_stop_ids(folder, config, vocab_size),
    )


def for_session(config: ModelConfig, session_len: int | None) -> ModelConfig:
    """Dynamic RoPE lets a session outgrow the trained length. Any other config is returned as it is."""
    if config.rope.kind != "dynamic" or not session_len or session_len <= config.context:
        return config
    return replace(config, context=session_len)


def _read_width(config: JsonSettings, key: str) -> int:
    width = config.count(key)
    if width % 8:  # the kernels move rows 16 bytes at a time
        raise config.fault(key, "a multiple of 8")
    return width


def _read_heads(config: JsonSettings, family: Family) -> tuple[int, int, int]:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_key, size_key = family.key("num_key_value_heads"), family.key("head_dim")
    kv_heads = config.count(kv_key, heads)
    if heads % kv_heads:
        raise config.fault(kv_key, f"a divisor of num_attention_heads, {heads}")
    given = size_key in config
    size = config.count(size_key) if given else hidden / heads
    if size not in MODEL_HEAD_SIZES:
        origin = size_key if given else f"hidden_size {hidden} / num_attention_heads {heads}"
        expected = " or ".join(map(str, MODEL_HEAD_SIZES))
        raise NybbleError(f"{config.place}the head size is {size:g} ({origin}), expected {expected}")
    return heads, kv_heads, int(size)


def _read_windows(
    config: JsonSettings, family: Family, layers: int, reach: int | None
) -> tuple[int | None, ...]:
    """Many configs name a window that no layer uses, or one that no session outgrows. Those count as none.

    `reach` is the length of the longest session, if there is a bound.
    """
    kinds = config.values.get("layer_types") or []
    known = ("full_attention", "sliding_attention")
    if not isinstance(kinds, list) or len(kinds) not in (0, layers) or any(k not in known for k in kinds):
        raise config.fault("layer_types", f"a list of {' or '.join(known)} for each of {layers} layers")
    switched_off = family.window_switch and not config.flag(family.window_switch, False)
    window = None if switched_off or "sliding_window" not in config else config.count("sliding_window")
    if window is None or (reach and window >= reach):
        return (None,) * layers
    if not family.windowed:
        raise config.fault("sliding_window", "null, as this model_type has no window: mistral has one")
    first = config.number("max_window_layers", 0) if "max_window_layers" in family.defaults else 0
    slides = [kind == "sliding_attention" for kind in kinds] or [n >= first for n in range(layers)]
    return tuple(window if each else None for each in slides)


def _read_experts(config: JsonSettings, layers: int) -> Experts:
    count = config.count(config.spelling("num_experts", "num_local_experts"), most=MAX_EXPERTS)
    listed, step = config.values.get("mlp_only_layers") or [], config.count("decoder_sparse_step", 1)
    if not isinstance(listed, list) or any(type(layer) is not int for layer in listed):
        raise config.fault("mlp_only_layers", "a list of layer numbers")
    dense = frozenset(layer for layer in range(layers) if layer in listed or (layer + 1) % step)
    return Experts(
        count,
        top_k=config.count("num_experts_per_tok", most=count),
        normalise=config.flag("norm_topk_prob", False),
        dense_layers=dense,
        dense_width=_read_width(config, "intermediate_size") if dense else 0,
    )


def _read_stop_ids(folder: Path, config: JsonSettings, vocab_size: int) -> tuple[int, ...]:
    """Chat models often list the token that ends a turn in only one of the two files."""
    generation = folder / "generation_config.json"
    ids: set[int] = set()
    for settings in (config, JsonSettings.read(generation)) if generation.exists() else (config,):
        value = settings.values.get("eos_token_id")
        listed = [token for token in (value if isinstance(value, list) else [value]) if token is not None]
        if any(type(token) not in (int, float) or token % 1 for token in listed):
            raise settings.fault("eos_token_id", "a token id or a list of them")
        ids.update(map(int, listed))
    return tuple(sorted(token for token in ids if 0 <= token < vocab_size))  # some write -1 for none
