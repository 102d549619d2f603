"""Tiny, complete checkpoints made from a seed, so that tests and the GPU check need no download."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, cycle, islice, product
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from ....gpu.formats.dense import DTYPES
from ....models.checkpoint.locations import (
    GainLocation,
    draft_input_locations,
    final_gain_location,
    gain_locations,
    matrix_locations,
    per_layer_locations,
)
from ....models.checkpoint.methods.rules import Place
from ....models.checkpoint.tensor_files import INDEX, SINGLE
from ....models.config import ModelConfig, draft_layer_of, read_config
from ....models.families.table import FAMILIES
from .formats import FORMATS, quantized

CONFIG: Mapping[str, Any] = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 320,
    "max_position_embeddings": 1024,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")  # the last three ids
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
LOGIT_DEVIATION = 2.5
QUERY_KEY_GAIN = 1.3  # scores then spread over about two nats, so that a wrong position or page shows
INPUT_NUMBERS = {"q": 0, "k": 0, "v": 0, "o": 1, "gate": 2, "up": 2, "down": 3}  # an input has one act-order
INPUT_NUMBERS |= {"q_gate": 0, "delta_v": 0, "delta_z": 0, "delta_out": 1}
INPUT_NUMBERS |= {"shared_gate": 2, "shared_up": 2, "shared_down": 3}
INPUT_NUMBERS |= {"q_ab": 0, "q_a": 0, "kv_a": 0, "q_b": 2, "kv_b": 3}
LATENT = {"qk_nope_head_dim": 64, "v_head_dim": 64}
INPUT_NUMBERS |= {"dense_gate": 2, "dense_up": 2, "dense_down": 3}
GEMMA3 = {"sliding_window": 24, "sliding_window_pattern": 2, "query_pre_attn_scalar": 50}
GEMMA4 = {"sliding_window": 24, "global_head_dim": 128, "hidden_size_per_layer_input": 0}
GEMMA4_WHOLE = {  # every feature at once, which no published size has
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "intermediate_size": 64,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 32,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
    "final_logit_softcapping": 8.0,
}
HYBRID = {"full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
SIGMOID_MOE = {"n_routed_experts": 6, "num_experts_per_tok": 2, "n_group": 3, "topk_group": 2}
SIGMOID_MOE |= {"n_shared_experts": 1, "first_k_dense_replace": 1, "norm_topk_prob": True}
SIGMOID_MOE |= {"routed_scaling_factor": 2}
GPT_OSS = {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 24}
YARN = {"rope_type": "yarn", "factor": 8, "truncate": False, "original_max_position_embeddings": 128}
GROWING_QUERIES = YARN | {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.3}


def write_checkpoint(
    folder: Path,
    *,
    seed: int = 0,
    dtype: str = "float16",
    group_size: int | None = None,
    shards: int = 1,
    draft_layer: bool | Literal["dense"] = False,
    packed_roles: Sequence[str] = (),
    **config_overrides: Any,
) -> Path:
    """Write a model, in AWQ's format if it has a `group_size`, or as its `quantization_config` says.

    The overrides are keys of config.json. Llama's keys serve for every family. A `draft_layer` is
    quantized as the config says, unless it is "dense". `packed_roles` are quantized although they are
    served in floats.
    """
    settings = language_settings(dtype, group_size, config_overrides)
    write_json(folder / "config.json", as_published(settings))
    roles = {"eos_token": SPECIAL_TOKENS[-1], "pad_token": SPECIAL_TOKENS[0]}
    write_text_files(folder, settings, SPECIAL_TOKENS, roles | {"chat_template": CHAT_TEMPLATE})
    config, rng = read_config(folder), np.random.default_rng(seed)
    tensors = dict(decoder_tensors(config, rng, packed_roles))
    if draft_layer:
        draft = draft_layer_of(replace(config, quantization=None) if draft_layer == "dense" else config)
        tensors |= decoder_tensors(draft, rng, packed_roles)
    write_shards(folder, tensors, shards)
    return folder


def language_settings(dtype: str, group_size: int | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    settings = {**CONFIG, "torch_dtype": dtype, **overrides}
    settings.setdefault("eos_token_id", settings["vocab_size"] - 1)
    if group_size is not None:
        settings["quantization_config"] = {**FORMATS["awq"], "group_size": group_size}
    return settings


def write_text_files(
    folder: Path, settings: Mapping[str, Any], special: Sequence[str], tokenizer_config: Mapping[str, str]
) -> None:
    write_json(folder / "generation_config.json", {"eos_token_id": settings["eos_token_id"]})
    write_json(folder / "tokenizer.json", tokenizer(settings["vocab_size"], special))
    write_json(folder / "tokenizer_config.json", tokenizer_config)


def as_published(settings: dict[str, Any]) -> dict[str, Any]:
    name = settings["model_type"]
    family, own = FAMILIES[name], dict(settings)
    if "head_dim" in (*family.defaults, *family.keys):
        own.setdefault("head_dim", own["hidden_size"] // own["num_attention_heads"])
    if name == "chatglm":
        own.setdefault("rope_ratio", own.pop("rope_theta") / 10000)
        renamed = {family.keys.get(key, key): value for key, value in own.items()}
        own = {"multi_query_attention": True, "add_qkv_bias": True} | renamed
    elif name == "internlm":
        own.setdefault("rotary", {"base": own.pop("rope_theta"), "type": "dynamic"})
    elif name.startswith("gemma"):
        del own["hidden_act"], own["rope_theta"]
        own = (GEMMA3 if "3" in name else GEMMA4 | {"vocab_size_per_layer_input": own["vocab_size"]}) | own
    elif name == "mixtral":
        own = {"num_local_experts": 4, "num_experts_per_tok": 2} | own
    elif "n_routed_experts" in family.defaults:
        own = SIGMOID_MOE | {"moe_intermediate_size": own["intermediate_size"]} | own
    elif name == "gpt_oss":
        own = GPT_OSS | {"rope_scaling": YARN} | own
    elif "_moe" in name:
        experts = {"num_experts": 4, "num_experts_per_tok": 2}
        own = experts | {"moe_intermediate_size": own["intermediate_size"]} | own
    if "q_lora_rank" in family.defaults:
        own = LATENT | {"q_lora_rank": min(own["hidden_size"], 128)} | own
    if name in ("mistral3", "ministral3"):
        own = {
            "rope_parameters": GROWING_QUERIES,
            "head_dim": own["hidden_size"] // own["num_attention_heads"],
        } | own
    if name.startswith("qwen3_5"):
        own = HYBRID | ({"shared_expert_intermediate_size": 128} if "_moe" in name else {}) | own
    if family.section:
        inner = family.wraps[-1] if family.wraps else f"{name}_text"
        outer: dict[str, Any] = {
            key: own.pop(key) for key in ("quantization_config", "torch_dtype") if key in own
        }
        return {"model_type": name, family.section: own | {"model_type": inner}, **outer}
    return own


def decoder_tensors(
    config: ModelConfig, rng: np.random.Generator, packed_roles: Sequence[str] = ()
) -> Iterator[tuple[str, NDArray[Any]]]:
    names, dtype = config.names, DTYPES[config.dtype]

    def matrix(outputs: int, inputs: int, gain: float) -> NDArray[np.float32]:
        return rng.standard_normal((outputs, inputs), np.float32) * np.float32(gain / inputs**0.5)

    def norm(location: GainLocation) -> tuple[str, NDArray[Any]]:
        gain = rng.uniform(0.6, 1.4, location.size)
        if config.family.startswith("gemma4") and location.module.endswith("k_norm"):
            gain *= location.size**-0.5  # its scores have no scale but what the gains have learnt
        return f"{location.module}.weight", (gain - location.offset).astype(dtype)

    def module(
        name: str, values: NDArray[np.float32], place: Place, seed: int = 0
    ) -> Iterator[tuple[str, NDArray[Any]]]:
        scheme = config.quantization and config.quantization.scheme_of(name, place)
        parts = quantized(name, values, scheme, seed) if scheme else {"weight": values.astype(dtype)}
        return ((f"{name}.{suffix}", tensor) for suffix, tensor in parts.items())

    table = config.vocab_size, config.hidden, LOGIT_DEVIATION
    if fed := draft_input_locations(config):
        yield from module(fed[0].module, matrix(*fed[0].shape, 1.0), "layer")
        yield from map(norm, fed[1:])
    else:
        yield from module(names.embedding, matrix(*table), "embedding")
    if not (fed or config.tied_embeddings):
        yield from module(names.head, matrix(*table), "head")
    for layer in range(len(config.layers)):
        yield from map(norm, gain_locations(config, layer).values())
        for role, shape in (item for block in config.layers[layer] for item in block.all_parameters.items()):
            yield names.of(layer, role), _parameter(rng, role, shape).astype(dtype)
        modules = {each.module: each for each in matrix_locations(config, layer)}
        for name in [
            name for name, each in modules.items() if each.matrix.dense and each.role not in packed_roles
        ]:
            location = modules.pop(name)
            yield f"{name}.weight", matrix(*location.shape, 1.0).astype(dtype)
            if location.matrix.biased:
                yield f"{name}.bias", rng.normal(0, 0.3, location.shape[0]).astype(dtype)
        for name, location in modules.items():
            values = matrix(
                *location.module_shape, QUERY_KEY_GAIN if location.role in ("q", "k", "q_ab", "q_b") else 1.0
            )
            yield from module(name, values, "layer", seed=4 * layer + INPUT_NUMBERS[location.role])
            if location.matrix.biased:
                yield f"{name}.bias", rng.normal(0, 0.3, len(values)).astype(dtype)
    yield norm(final_gain_location(config))
    if found := per_layer_locations(config):
        yield from ((f"{each.module}.weight", matrix(*each.shape, 1.0).astype(dtype)) for each in found[:2])
        yield norm(found[2])


def _parameter(rng: np.random.Generator, role: str, shape: tuple[int, ...]) -> NDArray[Any]:
    """Some heads forget within a few tokens and others over hundreds, so that a wrong state shows."""
    if role in ("layer_scalar", "router_scale", "expert_scales"):
        return rng.uniform(0.5, 1.5, shape) * (shape[0] ** 0.5 if role == "router_scale" else 1)
    return (
        rng.permutation(np.linspace(-5.5, -0.5, shape[0])) if role == "a_log" else rng.normal(0, 0.5, shape)
    )


def write_shards(folder: Path, tensors: dict[str, NDArray[Any]], shards: int) -> None:
    """Tensors go to the shards round-robin, so every layer spans several."""
    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" if shards > 1 else SINGLE for n in range(shards)]
    weight_map = dict(zip(tensors, cycle(files)))
    for n, file in enumerate(files):
        save_file(dict(islice(tensors.items(), n, None, shards)), folder / file, {"format": "pt"})
    if shards > 1:
        total = sum(tensor.nbytes for tensor in tensors.values())
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})


def tokenizer(vocab_size: int, special: Sequence[str] = SPECIAL_TOKENS) -> dict[str, Any]:
    """Byte-level BPE. Token b is byte b; short runs of common letters fill the ids up to the special ones."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    substitutes = count(256)  # GPT-2's spelling of the other bytes
    alphabet = [chr(byte if byte in printable else next(substitutes)) for byte in range(256)]
    letters = "etaoinshrdlu"
    runs = ("".join(run) for n in count(1) for run in product(alphabet[ord(" ")] + letters, *[letters] * n))
    ordinary = vocab_size - len(special)
    merged = list(islice(runs, max(ordinary - 256, 0)))
    tokens = [*alphabet[:ordinary], *merged, *special]

    exact = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": ordinary + n, "content": token, "special": True, **exact}
            for n, token in enumerate(special)
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {token: n for n, token in enumerate(tokens)},
            "merges": [[run[:-1], run[-1]] for run in merged],
        },
    }


def write_json(path: Path, value: Mapping[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=2) + "\n")
