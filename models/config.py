"""A checkpoint's config.json. Whatever would change the maths is honoured or refused, never ignored."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

from .. import NybbleError
from .families import FAMILIES, Family
from .json_file import Settings
from .quantization import read_group_size
from .rope import Rope, read_rope

DTYPES: dict[str, type[np.generic]] = {
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "float32": np.float32,
}
HEAD_SIZES = (64, 128)


@dataclass(frozen=True, slots=True)
class ModelConfig:
    family: str  # a key of FAMILIES
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    context: int
    norm_eps: float
    tied_embeddings: bool
    biases: frozenset[str]  # the roles that must have one
    dtype: str  # as declared: each tensor has a type of its own
    group_size: int | None  # of AWQ; None if the model is not quantized
    rope: Rope
    stop_ids: tuple[int, ...]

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


def read_config(folder: Path) -> ModelConfig:
    if not (folder / "config.json").exists() and (folder / "adapter_config.json").exists():
        raise NybbleError(f"{folder} holds an adapter, not a model: merge it into its base model first")
    config = Settings.read(folder / "config.json")
    name = config.choice("model_type", tuple(FAMILIES))
    family = FAMILIES[name]
    config.choice("hidden_act", ("silu", "swish"), "silu")  # two names for one function

    layers, vocab_size = config.count("num_hidden_layers"), config.count("vocab_size")
    heads, kv_heads, head_size = _read_heads(config)
    context = config.count("max_position_embeddings", family.default_context)
    rope = read_rope(config, context)
    if rope.kind == "yarn":  # Qwen's instructions add the scaling and leave the length as it was
        context = max(context, int(rope.original_context * rope.factor))
    _refuse_sliding_window(config, family, layers, context)

    switched_on = (roles for key, roles in family.bias_switches.items() if config.flag(key, False))
    return ModelConfig(
        family=name,
        layers=layers,
        hidden=_read_width(config, "hidden_size"),
        intermediate=_read_width(config, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocab_size=vocab_size,
        context=context,
        norm_eps=config.positive("rms_norm_eps", 1e-6),
        tied_embeddings=config.flag("tie_word_embeddings", False),
        biases=frozenset(family.biases).union(*switched_on),
        dtype=config.choice(config.spelling("dtype", "torch_dtype"), tuple(DTYPES), "float32"),
        group_size=read_group_size(folder, config),
        rope=rope,
        stop_ids=_read_stop_ids(folder, config, vocab_size),
    )


def _read_width(config: Settings, key: str) -> int:
    width = config.count(key)
    if width % 8:  # the kernels move rows 16 bytes at a time
        raise config.fault(key, "a multiple of 8")
    return width


def _read_heads(config: Settings) -> tuple[int, int, int]:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.fault("num_key_value_heads", f"a divisor of num_attention_heads, {heads}")
    given = "head_dim" in config
    size = config.count("head_dim") if given else hidden / heads
    if size not in HEAD_SIZES:
        origin = "head_dim" if given else f"hidden_size {hidden} / num_attention_heads {heads}"
        expected = " or ".join(map(str, HEAD_SIZES))
        raise NybbleError(f"{config.place}the head size is {size:g} ({origin}), expected {expected}")
    return heads, kv_heads, int(size)


def _refuse_sliding_window(config: Settings, family: Family, layers: int, context: int) -> None:
    """Many configs name a window that no layer uses, or that is as long as the context."""
    kinds = config.values.get("layer_types") or []
    if not isinstance(kinds, list) or any(k not in ("full_attention", "sliding_attention") for k in kinds):
        raise config.fault("layer_types", "a list of full_attention")
    if family.window_switch is None:
        used, window = True, config.count("sliding_window", context)
    elif config.flag(family.window_switch, False):
        used = "sliding_attention" in kinds if kinds else config.number("max_window_layers", 28) < layers
        window = config.count("sliding_window", context if "sliding_window" in config.values else 4096)
    else:
        return
    if used and window < context:
        raise NybbleError(
            f"{config.place}sliding_window is {window} in a context of {context}, and windowed attention is "
            f"not supported: set max_position_embeddings to {window} to serve requests that fit the window"
        )


def _read_stop_ids(folder: Path, config: Settings, vocab_size: int) -> tuple[int, ...]:
    """Chat models often list the token that ends a turn in only one of the two files."""
    generation = folder / "generation_config.json"
    ids: set[int] = set()
    for settings in (config, Settings.read(generation)) if generation.exists() else (config,):
        value = settings.values.get("eos_token_id")
        listed = [token for token in (value if isinstance(value, list) else [value]) if token is not None]
        if any(type(token) not in (int, float) or token % 1 for token in listed):
            raise settings.fault("eos_token_id", "a token id or a list of them")
        ids.update(map(int, listed))
    return tuple(sorted(token for token in ids if 0 <= token < vocab_size))  # some write -1 for none
