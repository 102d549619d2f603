"""From config.json to blocks, by Llama's keys. Whatever would change the maths is honoured or refused."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from ... import NybbleError
from ...gpu.device import Epilogue
from ...gpu.norm import MAX_SANDWICH_WIDTH
from ...gpu.routing import Router
from ..blocks.attention import HEAD_SIZES, AttentionConfig
from ..blocks.block import BlockConfig
from ..blocks.mlp import GatedMlpConfig
from ..blocks.moe import MoeConfig
from ..checkpoint.json_file import JsonSettings
from ..rope import read_layer_rope, read_rope

MAX_LAYERS = MAX_EXPERTS = 1024
ACTIVATIONS = {Epilogue.SWIGLU: ("silu", "swish"), Epilogue.GEGLU: ("gelu_pytorch_tanh", "gelu_new")}
QKV, QKVO = ("q", "k", "v"), ("q", "k", "v", "o")


class DecoderSettings:
    def __init__(
        self,
        json: JsonSettings,
        keys: Mapping[str, str],
        *,
        partial_rope: bool,
        rope_by_layer: bool = False,
        activation: Epilogue = Epilogue.SWIGLU,
    ) -> None:
        self.json, self._keys = json, keys
        self.activation, names = activation, ACTIVATIONS[activation]
        json.choice(self._key("hidden_act"), names, names[0])
        self.layers = json.count(self._key("num_hidden_layers"), most=MAX_LAYERS)
        self.hidden, self.vocab_size = self._width("hidden_size"), json.count(self._key("vocab_size"))
        self.norm_eps = json.positive(self._key("rms_norm_eps"), 1e-6)
        self.heads, self.kv_heads, self.head_size = self._heads()
        self.context = json.count(self._key("max_position_embeddings"), 2048)
        self.rope = rope = (
            read_layer_rope(json, "full_attention", self.context, self.head_size)
            if rope_by_layer
            else read_rope(json, self.context, self.head_size, partial=partial_rope)
        )
        if rope.kind == "yarn":  # Qwen's instructions add the scaling and leave the length as it was
            self.context = max(self.context, int(rope.original_context * rope.factor))

    def flag(self, key: str) -> bool:
        return self.json.flag(key, False)

    def attention(
        self, biases: Iterable[str] = (), windows: list[int | None] | None = None, *, qk_norm: bool = False
    ) -> list[AttentionConfig]:
        """For each layer. A family that gives no `windows` has none."""
        if windows is None and self._window():
            raise self.json.fault("sliding_window", "null, as this model_type has no window: mistral has one")
        block = self.full_attention(biases, qk_norm=qk_norm)
        return [replace(block, window=window) for window in windows or self.windows()]

    def full_attention(self, biases: Iterable[str], *, qk_norm: bool) -> AttentionConfig:
        return AttentionConfig(
            hidden=self.hidden,
            norm_eps=self.norm_eps,
            heads=range(self.heads),
            kv_heads=range(self.kv_heads),
            head_size=self.head_size,
            rope=self.rope,
            qk_norm=qk_norm,
            biases=frozenset(biases),
        )

    def layer_types(self, *known: str) -> list[str]:
        """For each layer, or empty if the config lists none."""
        kinds = self.json.values.get("layer_types") or []
        listed = isinstance(kinds, list) and len(kinds) in (0, self.layers)
        if not listed or any(kind not in known for kind in kinds):
            expected = f"a list of {' or '.join(known)} for each of {self.layers} layers"
            raise self.json.fault("layer_types", expected)
        return kinds

    def windows(
        self, switch: str | None = None, slides: Callable[[int], bool] = lambda layer: True
    ) -> list[int | None]:
        """For each layer, by `layer_types` or else by `slides`. With a `switch`, only if that key is true."""
        kinds = self.layer_types("full_attention", "sliding_attention")
        if (switch and not self.flag(switch)) or not (window := self._window()):
            return [None] * self.layers
        sliding = [kind == "sliding_attention" for kind in kinds] or map(slides, range(self.layers))
        return [window if each else None for each in sliding]

    def mlp(self, key: str = "intermediate_size", *, biased: bool = False) -> GatedMlpConfig:
        channels = range(self._width(self._key(key)))
        return GatedMlpConfig(
            hidden=self.hidden,
            norm_eps=self.norm_eps,
            channels=channels,
            biased=biased,
            activation=self.activation,
        )

    def sandwiched(self, attention: BlockConfig, mlp: BlockConfig) -> tuple[BlockConfig, BlockConfig]:
        """A layer whose blocks have a norm on their outputs too."""
        if self.hidden > MAX_SANDWICH_WIDTH:
            raise self.json.fault("hidden_size", f"at most {MAX_SANDWICH_WIDTH} for this model_type")
        attention = replace(attention, output_norm="attention_output_norm")
        return attention, replace(mlp, output_norm="mlp_output_norm")

    def moe_or_mlp(
        self, expert: GatedMlpConfig, shared: GatedMlpConfig | None = None
    ) -> list[MoeConfig | GatedMlpConfig]:
        """For each layer. Some may have a plain MLP in place of the experts."""
        json = self.json
        count = json.count(json.spelling("num_experts", "num_local_experts"), most=MAX_EXPERTS)
        listed, period = json.values.get("mlp_only_layers") or [], json.count("decoder_sparse_step", 1)
        if not isinstance(listed, list) or any(type(layer) is not int for layer in listed):
            raise json.fault("mlp_only_layers", "a list of layer numbers")
        moe = MoeConfig(
            hidden=self.hidden,
            norm_eps=self.norm_eps,
            expert=expert,
            count=count,
            top_k=json.count("num_experts_per_tok", most=count),
            router=Router(normalise=self.flag("norm_topk_prob")),
            shared=shared,
            shared_gated=shared is not None,
        )
        return [self.mlp() if n in listed or (n + 1) % period else moe for n in range(self.layers)]

    def draft_layers(self, *keys: str) -> int:
        key = self.json.spelling(*keys)
        return self.json.count(key, 1, most=MAX_LAYERS) if self.json.number(key, 1) else 0

    def _key(self, llama_key: str) -> str:
        return self._keys.get(llama_key, llama_key)

    def _width(self, key: str) -> int:
        if (width := self.json.count(key)) % 8:  # the kernels move rows 16 bytes at a time
            raise self.json.fault(key, "a multiple of 8")
        return width

    def _window(self) -> int | None:
        """Many configs name a window that no session outgrows, which counts as none."""
        if "sliding_window" not in self.json:
            return None
        window = self.json.count("sliding_window")
        return window if window < self.context or self.rope.kind == "dynamic" else None

    def _heads(self) -> tuple[int, int, int]:
        json, kv_key, size_key = self.json, self._key("num_key_value_heads"), self._key("head_dim")
        heads = json.count("num_attention_heads")
        if heads % (kv_heads := json.count(kv_key, heads)):
            raise json.fault(kv_key, f"a divisor of num_attention_heads, {heads}")
        size = json.count(size_key) if size_key in json else self.hidden / heads
        if size not in HEAD_SIZES:
            origin = (
                size_key if size_key in json else f"hidden_size {self.hidden} / num_attention_heads {heads}"
            )
            expected = " or ".join(map(str, HEAD_SIZES))
            raise NybbleError(f"{json.place}the head size is {size:g} ({origin}), expected {expected}")
        return heads, kv_heads, int(size)
