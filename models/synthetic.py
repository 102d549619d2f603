"""Tiny, complete checkpoints made from a seed, so that tests and the GPU check need no download."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from itertools import count, islice, product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from .config import DTYPES, ModelConfig, read_config
from .families import FAMILIES
from .quantization import count_groups
from .tensor_files import INDEX, SINGLE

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


def write_checkpoint(
    folder: Path,
    *,
    seed: int = 0,
    dtype: str = "float16",
    group_size: int | None = None,
    shards: int = 1,
    **config_overrides: Any,
) -> Path:
    """Write a model, in AWQ's format if it has a `group_size`. The overrides are keys of config.json."""
    folder.mkdir(parents=True, exist_ok=True)
    settings = {**CONFIG, "torch_dtype": dtype, **config_overrides}
    settings.setdefault("eos_token_id", settings["vocab_size"] - 1)
    if group_size is not None:
        awq = {"quant_method": "awq", "bits": 4, "version": "gemm", "zero_point": True}
        settings["quantization_config"] = awq | {"group_size": group_size}
    _write_json(folder / "config.json", settings)
    _write_json(folder / "generation_config.json", {"eos_token_id": settings["eos_token_id"]})
    _write_json(folder / "tokenizer.json", _tokenizer(settings["vocab_size"]))
    _write_json(
        folder / "tokenizer_config.json",
        {"eos_token": SPECIAL_TOKENS[-1], "pad_token": SPECIAL_TOKENS[0], "chat_template": CHAT_TEMPLATE},
    )
    _write_shards(folder, dict(_tensors(read_config(folder), np.random.default_rng(seed))), shards)
    return folder


def _tensors(config: ModelConfig, rng: np.random.Generator) -> Iterator[tuple[str, NDArray[Any]]]:
    names, dtype = FAMILIES[config.family].names, DTYPES[config.dtype]

    def matrix(outputs: int, inputs: int, gain: float) -> NDArray[np.float32]:
        return rng.standard_normal((outputs, inputs), np.float32) * np.float32(gain / inputs**0.5)

    def norm() -> NDArray[Any]:
        return rng.uniform(0.6, 1.4, config.hidden).astype(dtype)

    for name in (names.embedding,) if config.tied_embeddings else (names.embedding, names.head):
        yield f"{name}.weight", matrix(config.vocab_size, config.hidden, LOGIT_DEVIATION).astype(dtype)
    for layer in range(config.layers):
        for role in ("attention_norm", "mlp_norm"):
            yield f"{names.of(layer, role)}.weight", norm()
        for role, (outputs, inputs) in config.linear_shapes.items():
            name = names.of(layer, role)
            values = matrix(outputs, inputs, QUERY_KEY_GAIN if role in ("q", "k") else 1.0)
            if config.group_size is None:
                yield f"{name}.weight", values.astype(dtype)
            else:
                yield from _quantize(name, values, config.group_size)
            if role in config.biases:
                yield f"{name}.bias", rng.normal(0, 0.3, outputs).astype(dtype)
    yield f"{names.final_norm}.weight", norm()


def _quantize(name: str, values: NDArray[np.float32], group_size: int) -> Iterator[tuple[str, NDArray[Any]]]:
    """Round to the nearest of 16 levels that span each group."""
    outputs, inputs = values.shape
    groups = values.T.reshape(count_groups(name, outputs, inputs, group_size), group_size, outputs)
    scales = (np.ptp(groups, axis=1) / 15).astype(np.float16, order="C")
    zeros = np.round(-groups.min(axis=1) / scales).clip(0, 15)
    codes = (np.round(groups / scales[:, None]) + zeros[:, None]).clip(0, 15)
    yield f"{name}.qweight", _pack(codes.reshape(inputs, outputs))
    yield f"{name}.qzeros", _pack(zeros)
    yield f"{name}.scales", scales


def _pack(nibbles: NDArray[Any]) -> NDArray[np.int32]:
    shifts = 4 * np.array([0, 4, 1, 5, 2, 6, 3, 7], np.uint32)  # of each output in a run of eight
    runs = nibbles.astype(np.uint32).reshape(len(nibbles), -1, 8)
    return np.ascontiguousarray(np.bitwise_or.reduce(runs << shifts, axis=2)).view(np.int32)


def _write_shards(folder: Path, tensors: dict[str, NDArray[Any]], shards: int) -> None:
    """Tensors are dealt out in turn, so every layer spans several shards."""
    files = (
        [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)] if shards > 1 else [SINGLE]
    )
    homes = {name: files[n % shards] for n, name in enumerate(tensors)}
    for file in files:
        save_file(
            {name: tensors[name] for name in tensors if homes[name] == file}, folder / file, {"format": "pt"}
        )
    if shards > 1:
        total = sum(tensor.nbytes for tensor in tensors.values())
        _write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": homes})


def _tokenizer(vocab_size: int) -> dict[str, Any]:
    """Byte-level BPE. Token b is byte b; short runs of common letters fill the ids up to the special ones."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = count(256)  # GPT-2's spelling of the other bytes
    alphabet = [chr(byte if byte in printable else next(stand_ins)) for byte in range(256)]
    letters = "etaoinshrdlu"
    runs = ("".join(run) for n in count(1) for run in product(alphabet[ord(" ")] + letters, *[letters] * n))
    ordinary = vocab_size - len(SPECIAL_TOKENS)
    merged = list(islice(runs, max(ordinary - 256, 0)))
    tokens = [*alphabet[:ordinary], *merged, *SPECIAL_TOKENS]

    exact = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": ordinary + n, "content": token, "special": True, **exact}
            for n, token in enumerate(SPECIAL_TOKENS)
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {token: n for n, token in enumerate(tokens)},
            "merges": [[run[:-1], run[-1]] for run in merged],
        },
    }


def _write_json(path: Path, value: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
