"""Tiny vision checkpoints made from a seed, each in the layout that its family publishes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....gpu.formats.dense import DTYPES
from ....models.config import read_config
from ....models.vision.config import PREPROCESSOR, EncoderConfig
from ....models.vision.families import VISION_FAMILIES
from ....models.vision.tensors import tensor_shapes
from . import decoder as synthetic

_TOWER = {"num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 200}
_SMALL = {"norm_type": "layer_norm", "qk_normalization": False, "qkv_bias": True, "hidden_act": "gelu"}
LARGE_TOWER = {"norm_type": "rms_norm", "qk_normalization": True, "qkv_bias": False, "num_attention_heads": 1}
TOWERS: Mapping[str, Mapping[str, Any]] = {
    "internvl_chat": _TOWER | _SMALL | {"model_type": "intern_vit_6b", "image_size": 56, "patch_size": 14},
    "minicpmv": _TOWER | {"model_type": "idefics2", "hidden_size": 144, "image_size": 98, "patch_size": 14},
    "idefics3": _TOWER | {"model_type": "idefics3", "image_size": 64, "patch_size": 16},
    "qwen3_5": {"depth": 2, "hidden_size": 144, "num_heads": 2, "intermediate_size": 200}
    | {"patch_size": 4, "num_position_embeddings": 36},
}
SETTINGS: Mapping[str, Mapping[str, Any]] = {
    "internvl_chat": {
        "architectures": ["InternVLChatModel"],
        "downsample_ratio": 0.5,
        "ps_version": "v2",
        "select_layer": -1,
        "dynamic_image_size": True,
        "use_thumbnail": True,
        "min_dynamic_patch": 1,
        "max_dynamic_patch": 12,
    },
    "minicpmv": {
        "architectures": ["MiniCPMV"],
        "version": 2.5,
        "query_num": 6,
        "image_size": 56,
        "patch_size": 14,
        "drop_vision_last_layer": False,
        "batch_vision_input": True,
        "slice_mode": True,
        "slice_config": {"max_slice_nums": 9, "patch_size": 14, "scale_resolution": 56},
    },
    "idefics3": {"architectures": ["Idefics3ForConditionalGeneration"], "scale_factor": 2},
    "qwen3_5": {"architectures": ["Qwen3_5ForConditionalGeneration"]},
}
# The last ids. The first is named as the one that starts a text, and the last ends a turn.
SPECIAL_TOKENS = {
    "internvl_chat": ("<s>", "<img>", "</img>", "<IMG_CONTEXT>", *synthetic.SPECIAL_TOKENS),
    "minicpmv": (
        "<|begin_of_text|>",
        "<unk>",
        "<image>",
        "</image>",
        "<slice>",
        "</slice>",
        "<|end_of_text|>",
        "<|start_header_id|>",
        "<|end_header_id|>",
        "<|eot_id|>",
    ),
    "idefics3": (
        "<|im_start|>",
        "<global-img>",
        *(f"<row_{1 + n // 6}_col_{1 + n % 6}>" for n in range(36)),
        "<fake_token_around_image>",
        "<image>",
        "<end_of_utterance>",
    ),
    "qwen3_5": (
        "<|vision_start|>",
        "<|vision_end|>",
        "<|image_pad|>",
        "<|video_pad|>",
        *synthetic.SPECIAL_TOKENS,
    ),
}
CHAT_TEMPLATES = {
    "internvl_chat": "{{ bos_token }}" + synthetic.CHAT_TEMPLATE,
    "minicpmv": (
        "{{ bos_token }}{% for message in messages %}"
        "<|start_header_id|>{{ message['role'] }}<|end_header_id|>\n\n{{ message['content'] }}<|eot_id|>"
        "{% endfor %}<|start_header_id|>assistant<|end_header_id|>{{ '\\n\\n' }}"
    ),
    "idefics3": (
        "<|im_start|>{% for message in messages %}{{ message['role'] | capitalize }}:"
        "{% if message['content'] is string %} {{ message['content'] }}{% else %}"
        "{{ '' if message['content'][0]['type'] == 'image' else ' ' }}{% for part in message['content'] %}"
        "{{ '<image>' if part['type'] == 'image' else part['text'] }}{% endfor %}{% endif %}"
        "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
    ),
    "qwen3_5": (
        "{% for message in messages %}<|im_start|>{{ message['role'] + '\\n' }}"
        "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
        "{% for part in message['content'] %}{% if part['type'] == 'image' %}"
        "{{ 'Picture: ' if add_vision_id else '' }}<|vision_start|><|image_pad|><|vision_end|>"
        "{% else %}{{ part['text'] }}{% endif %}{% endfor %}{% endif %}<|im_end|>{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
    ),
}
INTERNVL_LANGUAGES = {  # the class, the name of the prompt format, and further settings
    "internlm2": ("InternLM2ForCausalLM", "internlm2-chat", {"bias": False}),
    "qwen2": ("Qwen2ForCausalLM", "Hermes-2", {}),
    "llama": ("LlamaForCausalLM", "internlm2-chat", {}),
}


def write_vision_checkpoint(
    folder: Path,
    family: str,
    *,
    seed: int = 0,
    dtype: str = "float16",
    group_size: int | None = None,
    language: Mapping[str, Any] | None = None,
    tower: Mapping[str, Any] | None = None,
    **config_overrides: Any,
) -> Path:
    """`language` and `tower` override keys of their sections. A `group_size` is for the language model."""
    model_type = {"internvl_chat": "internlm2", "qwen3_5": family}.get(family, "llama")
    text = synthetic.language_settings(dtype, group_size, {"model_type": model_type, **(language or {})})
    settings = _as_published(family, text, {**TOWERS[family], **(tower or {})}) | config_overrides
    synthetic.write_json(folder / "config.json", settings)
    config, special = read_config(folder), SPECIAL_TOKENS[family]
    assert config.vision

    roles = {"bos_token": special[0], "eos_token": special[-1]}
    synthetic.write_text_files(folder, text, special, roles | {"chat_template": CHAT_TEMPLATES[family]})
    for name, content in _processor_files(config.vision).items():
        synthetic.write_json(folder / name, content)
    rng = np.random.default_rng(seed)
    tensors = dict(synthetic.decoder_tensors(config, rng))
    tensors |= {name: values.astype(DTYPES[dtype]) for name, values in _encoder_tensors(config.vision, rng)}
    synthetic.write_shards(folder, tensors, 1)
    return folder


def _as_published(family: str, text: dict[str, Any], tower: dict[str, Any]) -> dict[str, Any]:
    outer = {"model_type": family, "torch_dtype": text["torch_dtype"], **SETTINGS[family]}
    outer["vision_config"] = tower
    if family == "minicpmv":
        return text | outer
    if family == "qwen3_5":
        tower = {"out_hidden_size": text["hidden_size"]} | tower
        return outer | synthetic.as_published(text) | {"vision_config": tower}
    if family == "idefics3":
        image = text["vocab_size"] - 1 - SPECIAL_TOKENS[family][::-1].index("<image>")
        return outer | {"text_config": text, "image_token_id": image}
    name, template, own = INTERNVL_LANGUAGES[text["model_type"]]
    text = {"architectures": [name], **own, **text}
    return outer | {"llm_config": text, "template": template, "force_image_size": tower["image_size"]}


def _processor_files(vision: EncoderConfig) -> dict[str, Any]:
    family, side = VISION_FAMILIES[vision.family], vision.side
    colours = {"image_mean": family.mean, "image_std": family.deviation}
    if vision.family == "internvl_chat":
        return {PREPROCESSOR: colours | {"size": side, "crop_size": side, "resample": 3}}
    if vision.family == "minicpmv":
        sizes = {"scale_resolution": side, "patch_size": vision.patch, "image_feature_size": vision.tokens}
        colours = {"norm_mean": family.mean, "norm_std": family.deviation}
        return {PREPROCESSOR: colours | sizes | {"max_slice_nums": 9}}
    if vision.family == "qwen3_5":
        area = {"shortest_edge": 4 * vision.token_side**2, "longest_edge": 256 * vision.token_side**2}
        return {PREPROCESSOR: colours | {"size": area, "patch_size": vision.patch, "merge_size": vision.fold}}
    edges = {"max_image_size": {"longest_edge": side}, "size": {"longest_edge": 2 * side}}
    return {
        PREPROCESSOR: colours | edges | {"do_image_splitting": True, "do_resize": True, "resample": 1},
        "processor_config.json": {"image_seq_len": vision.tokens, "processor_class": "Idefics3Processor"},
        "chat_template.json": {"chat_template": CHAT_TEMPLATES[vision.family]},
    }


def _encoder_tensors(vision: EncoderConfig, rng: np.random.Generator) -> Iterator[tuple[str, NDArray[Any]]]:
    """Every tensor matters, and attention is sharp, so that a wrong position or a lost bias shows."""
    if vision.family == "internvl_chat":  # it keeps the layers after the one that it selects
        vision = replace(vision, layers=vision.stored_layers)
    for name, shape in tensor_shapes(vision).items():
        if name.endswith("bias"):
            yield name, rng.normal(0, 0.2, shape)
        elif len(shape) == 1:
            yield name, rng.uniform(0.6, 1.4, shape)
        elif "position" in name or "class" in name or "pos_embed" in name:
            yield name, rng.normal(0, 0.5, shape)
        else:
            gain = synthetic.QUERY_KEY_GAIN if "attn" in name else 1
            yield name, rng.normal(0, gain / math.prod(shape[1:]) ** 0.5, shape)
