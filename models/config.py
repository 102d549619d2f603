"""A checkpoint's config.json. Whatever would change the maths is honoured or refused, never ignored."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard, cast

from .. import NybbleError
from ..gpu.formats.base import WeightFormat
from ..gpu.formats.dense import DTYPES, DenseFormat
from ..gpu.formats.int4 import Int4Format
from .blocks.attention import AttentionConfig
from .blocks.block import BlockConfig
from .blocks.delta_net import DeltaNetConfig
from .blocks.per_layer import PerLayerConfig
from .checkpoint.json_file import JsonSettings
from .checkpoint.overrides import with_overrides
from .checkpoint.quantization import Quantization, read_quantization
from .checkpoint.sentence_transformers import Pooling, read_pooling
from .families.family import Layer, Names
from .families.settings import DecoderSettings
from .families.table import FAMILIES

if TYPE_CHECKING:
    from .vision.config import EncoderConfig

log = logging.getLogger(__name__)

FAMILIES_PAGE = "docs/models.md"
SOFTCAP = "final_logit_softcapping"


@dataclass(frozen=True)
class ModelConfig:
    family: str  # a key of FAMILIES
    layers: tuple[Layer, ...]
    hidden: int
    vocab_size: int
    context: int
    norm_eps: float  # of the final norm
    tied_embeddings: bool
    dtype: str  # as declared: each tensor has a type of its own
    quantization: Quantization | None  # of the files
    group_size: int | None  # that 4-bit integers have once they are read, and that ranks are cut at
    stop_ids: tuple[int, ...]
    embedding_scale: float = 1.0
    softcap: float | None = None  # logits are softcap * tanh(logits / softcap)
    needs_range: bool = False  # see `Family`
    draft_layers: int = 0  # that the files may hold beside the layers
    drafts_after: int = 0  # of a draft layer: the layers of its model. See `draft_layer_of`.
    vision: EncoderConfig | None = None  # all the rest is then about the language model
    skips_tower: bool = False  # whether the checkpoint has a vision tower that we do not run
    pooling: Pooling | None = None  # if it is served for embeddings, and not to generate

    @cached_property
    def names(self) -> Names:
        """As this checkpoint spells them."""
        names, layout = FAMILIES[self.family].names, FAMILIES[self.family].draft
        if layout and self.drafts_after:
            return layout.names(names, self.drafts_after)
        names = self.vision.layout.language_names(names) if self.vision else names
        drafts = (layout.prefix(names, len(self.layers) + n) for n in range(self.draft_layers) if layout)
        sharing = (
            n for n, (it, *_) in enumerate(self.layers) if isinstance(it, AttentionConfig) and it.shares_kv
        )
        unused = (f"{names.of(layer, role)}." for layer in sharing for role in ("k", "v", "k_norm"))
        return replace(names, skipped=(*dict.fromkeys((*names.skipped, *drafts)), *unused))

    @property
    def weight_format(self) -> WeightFormat:
        """Of a layer's matrices once they are read, unless the files hold one otherwise."""
        if self.quantization and self.quantization.usual.kind != "int4":
            return self.quantization.usual.format
        return Int4Format(self.group_size) if self.group_size else DenseFormat(self.dtype)

    @property
    def quantizes_input(self) -> bool:
        """Whether any of its matmuls does."""
        return bool(self.quantization and self.quantization.quantizes_input)

    @property
    def blocks(self) -> list[BlockConfig]:
        return [block for layer in self.layers for block in layer]

    @cached_property
    def attention_blocks(self) -> list[AttentionConfig]:
        """Those that own a KV cache. Their shapes and RoPE may differ."""
        return [block for block in self.blocks if _owns_kv(block)]

    @property
    def kv_layers(self) -> list[int]:
        """The layer of each of `attention_blocks`."""
        return [index for index, layer in enumerate(self.layers) for block in layer if _owns_kv(block)]

    @cached_property
    def delta_net_blocks(self) -> list[DeltaNetConfig]:
        return [block for block in self.blocks if isinstance(block, DeltaNetConfig)]

    @cached_property
    def per_layer(self) -> PerLayerConfig | None:
        """The first block that takes per-layer embeddings, if the model has them."""
        return next((block for block in self.blocks if isinstance(block, PerLayerConfig)), None)

    @property
    def is_recurrent(self) -> bool:
        """Whether a request has a state that cannot be rewound, beside its KV cache."""
        return bool(self.delta_net_blocks)

    @property
    def short_prompt(self) -> int:
        """A longer prompt takes the second table of dynamic RoPE or LongRoPE. 0 if there is only one."""
        rope = self.attention_blocks[0].rope
        return rope.original_context if rope.tables(self.context) > 1 else 0


def _owns_kv(block: BlockConfig) -> TypeGuard[AttentionConfig]:
    return isinstance(block, AttentionConfig) and not block.shares_kv


def read_config(
    folder: Path, overrides: Mapping[str, Any] | None = None, *, base: bool = False
) -> ModelConfig:
    """A folder with an adapter stands for the adapted model. With `base`, the caller sees to the adapter."""
    if not base:
        refuse_adapter(folder)
    written = JsonSettings.read(folder / "config.json")
    written = with_overrides(written, overrides) if overrides else written
    name = str(written.values.get("model_type")).strip().lower()
    if name in FAMILIES:
        section = FAMILIES[name].section
        config = _read_decoder(folder, _unwrapped(written, section) if section else written)
        if not section or "vision_config" not in written:
            return config
        if not FAMILIES[name].runs_tower:
            return replace(config, skips_tower=True)
        from .vision.qwen import read_qwen

        return replace(config, vision=read_qwen(folder, written, config.hidden))
    from .vision.config import language_settings, read_vision
    from .vision.families import VISION_FAMILIES

    if name not in VISION_FAMILIES:
        raise _unsupported(written, name, [*FAMILIES, *VISION_FAMILIES])
    config = _read_decoder(folder, language_settings(name, written))
    return replace(config, vision=read_vision(folder, name, written, config.hidden))


def _unsupported(written: JsonSettings, name: str, known: list[str]) -> NybbleError:
    if "model_type" not in written:
        return written.fault("model_type", f"the model's family: {FAMILIES_PAGE} lists them")
    (nearest,) = get_close_matches(name[:100], known, n=1, cutoff=0)
    return NybbleError(
        f"{written.quote('model_type')}, which is not supported. The nearest supported name is {nearest}, "
        f"and {FAMILIES_PAGE} lists all the families"
    )


def _unwrapped(written: JsonSettings, section: str) -> JsonSettings:
    """A wrapped decoder's settings, with those that tools put either in its section or beside it."""
    own = written.section(section) if section in written else written
    if wraps := FAMILIES[written.choice("model_type", tuple(FAMILIES))].wraps:
        inner = own.choice("model_type", wraps, wraps[0]) if own is not written else wraps[0]
        own = JsonSettings({**FAMILIES[inner].defaults, **own.values}, own.place)
    outer = ("model_type", "quantization_config", "compression_config")
    values = own.values | {key: written.values[key] for key in outer if key in written}
    if (dtype := written.spelling("dtype", "torch_dtype")) in written:
        values["dtype"] = written.values[dtype]
    if written.flag("tie_word_embeddings", False):  # either may say so: a stored head that differs still wins
        values["tie_word_embeddings"] = True
    if "eos_token_id" in written:  # Gemma 4 has the end of a turn only there
        values["eos_token_id"] = [*_listed_stop_ids(written), *_listed_stop_ids(own)]
    return JsonSettings(values, own.place)


def _read_decoder(folder: Path, written: JsonSettings) -> ModelConfig:
    name = written.choice("model_type", tuple(FAMILIES))
    family = FAMILIES[name]
    json = JsonSettings({**family.defaults, **written.values}, written.place)
    if not json.flag("is_causal", True):
        raise NybbleError(f"{json.quote('is_causal')}, and only causal attention is supported")
    for switch, wanted in family.required.items():
        if (json.values.get(switch) or False) != wanted:
            raise json.fault(switch, str(wanted).lower())
    settings = DecoderSettings(
        json,
        family.keys,
        partial_rope=family.partial_rope,
        rope_by_layer=family.rope_by_layer,
        activation=family.activation,
    )
    layers, quantization = tuple(family.layers(settings)), read_quantization(folder, json)
    if quantization and quantization.act_order and any(block.experts for layer in layers for block in layer):
        raise NybbleError(
            f"{json.place}the weights are {quantization}, and experts are served only without act-order"
        )
    return ModelConfig(
        family=name,
        layers=layers,
        hidden=settings.hidden,
        vocab_size=settings.vocab_size,
        context=settings.context,
        norm_eps=settings.norm_eps,
        tied_embeddings=json.flag("tie_word_embeddings", False),
        dtype=json.choice(json.spelling("dtype", "torch_dtype"), tuple(DTYPES), "float32"),
        quantization=quantization,
        group_size=quantization.served_group(settings.hidden) if quantization else None,
        stop_ids=_read_stop_ids(folder, json, settings.vocab_size),
        embedding_scale=settings.hidden**0.5 if family.scaled_embedding else 1.0,
        softcap=float(json.positive(SOFTCAP)) if family.softcap and SOFTCAP in json else None,
        needs_range=family.needs_range,
        draft_layers=settings.draft_layers(*family.draft.count_keys) if family.draft else 0,
    )


def for_session(config: ModelConfig, session_len: int | None) -> ModelConfig:
    """Dynamic RoPE lets a session outgrow the trained length. Any other config is returned as it is."""
    if config.attention_blocks[0].rope.kind != "dynamic" or not session_len or session_len <= config.context:
        return config
    return replace(config, context=session_len)


def draft_layer_of(config: ModelConfig) -> ModelConfig:
    """The model's draft layer, as a model of one layer: see draft_layer.py."""
    if not config.draft_layers or (config.vision and not config.vision.dynamic):
        raise NybbleError(
            "--speculate mtp needs a draft layer, and config.json describes none. Qwen3.5, GLM-4.5 and "
            "DeepSeek-V3 have one. For this model, use --draft-model or --speculate ngram"
        )
    layer = (config.attention_blocks[-1], config.layers[-1][-1])
    return replace(config, layers=(layer,), drafts_after=len(config.layers), draft_layers=0, vision=None)


def check_session(config: ModelConfig, session_len: int | None) -> None:
    if session_len and not 2 <= session_len <= config.context:
        raise NybbleError(f"--session-len is {session_len}, and this model takes 2 to {config.context}")


def refuse_adapter(folder: Path) -> None:
    if (folder / "adapter_config.json").exists():
        raise NybbleError(
            f"{folder} holds an adapter, which would be left out here. Give its base model alone, and the "
            "adapter to `nybble serve --adapters`; or merge the two, with PEFT's merge_and_unload"
        )


def read_stored_config(folder: Path) -> ModelConfig:
    """For the task that the files themselves name."""
    return for_task(read_config(folder), folder, "auto", "auto")


def for_task(config: ModelConfig, folder: Path, task: str, pooling: str) -> ModelConfig:
    """With `--task` and `--pooling`. An embedding model runs no head, so its files need not have one."""
    if task == "generate" and pooling != "auto":
        raise NybbleError("--pooling is for embeddings: leave it out, or --task generate")
    stored = None if task == "generate" else read_pooling(folder)
    if not (stored or task == "embed" or pooling != "auto"):
        return config
    chosen = (stored or "last") if pooling == "auto" else cast(Pooling, pooling)
    return replace(config, pooling=chosen, tied_embeddings=True)


def for_images(config: ModelConfig, max_tokens: int | None) -> ModelConfig:
    """With `--max-image-tokens`, if it was given."""
    if max_tokens is None or not (config.vision or max_tokens):
        return config
    if config.vision and not (config.vision.dynamic or max_tokens):
        log.info("Only Qwen3.5's encoder can be left out, so this model still takes images")
        return config
    if not (config.vision and config.vision.dynamic):
        kind = "cuts an image into tiles of its own size" if config.vision else "takes no images"
        raise NybbleError(f"this model {kind}: leave --max-image-tokens out")
    from .vision.qwen import with_image_tokens

    return replace(config, vision=with_image_tokens(config.vision, max_tokens) if max_tokens else None)


def _read_stop_ids(folder: Path, config: JsonSettings, vocab_size: int) -> tuple[int, ...]:
    """Chat models often list the token that ends a turn in only one of the two files."""
    generation = folder / "generation_config.json"
    ids: set[int] = set()
    for settings in (config, JsonSettings.read(generation)) if generation.exists() else (config,):
        ids.update(_listed_stop_ids(settings))
    return tuple(sorted(token for token in ids if 0 <= token < vocab_size))  # some write -1 for none


def _listed_stop_ids(settings: JsonSettings) -> list[int]:
    value = settings.values.get("eos_token_id")
    listed = [token for token in (value if isinstance(value, list) else [value]) if token is not None]
    if any(type(token) not in (int, float) or token % 1 for token in listed):
        raise settings.fault("eos_token_id", "a token id or a list of them")
    return list(map(int, listed))
