"""Give a checkpoint the key bias of Qwen2: far larger than its keys, in the first and last layers."""

import json

import ml_dtypes  # noqa: F401 (lets safetensors read bfloat16)
import numpy as np
from safetensors.numpy import load_file, save_file


def add_key_bias(folder, size, *, slow_only=True):
    """`size` is the bias's RMS over a head. Qwen2's lies in the channels that RoPE turns most slowly."""
    config, tensors = (
        json.loads((folder / "config.json").read_text()),
        load_file(folder / "model.safetensors"),
    )
    rng = np.random.default_rng(0)
    for layer in (0, config["num_hidden_layers"] - 1):
        bias = rng.standard_normal((config["num_key_value_heads"], 2, 32))
        if slow_only:
            bias[:, :, :28] = 0
        bias *= size / np.sqrt(np.square(bias).mean())
        tensors[f"model.layers.{layer}.self_attn.k_proj.bias"] = bias.ravel().astype(np.float32)
    save_file(tensors, folder / "model.safetensors")
    return folder
