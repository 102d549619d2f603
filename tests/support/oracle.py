"""A decoder in float64, written from the equations. It shares no code with nybble."""

import json
from pathlib import Path

import ml_dtypes  # noqa: F401 (safetensors reads bfloat16 only once this is imported)
import numpy as np
from safetensors.numpy import load_file


def logprobs(folder, ids):
    """[len(ids)][vocab]: row t is the distribution of the token that follows ids[: t + 1]."""
    config = json.loads((Path(folder) / "config.json").read_text())
    tensors = {}
    for path in Path(folder).glob("model*.safetensors"):
        tensors |= load_file(path)
    heads = config["num_attention_heads"]
    size = config.get("head_dim") or config["hidden_size"] // heads
    frequencies, gain = rope_frequencies(config, size)
    turn = gain * np.exp(1j * np.arange(len(ids))[:, None] * frequencies)

    def norm(x, name):
        rms = np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"])
        return x / rms * tensors[f"{name}.weight"].astype(np.float64)

    def linear(x, name):
        return x @ matrix(tensors, name).T + tensors.get(f"{name}.bias", np.zeros(1)).astype(np.float64)

    def split_heads(x):
        x = x.reshape(len(ids), -1, size).transpose(1, 0, 2)
        return x.repeat(heads // len(x), axis=0)

    def rotate(x):
        z = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * turn
        return np.concatenate([z.real, z.imag], -1)

    x = tensors["model.embed_tokens.weight"][list(ids)].astype(np.float64)
    for layer in (f"model.layers.{n}" for n in range(config["num_hidden_layers"])):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (split_heads(linear(h, f"{layer}.self_attn.{part}_proj")) for part in "qkv")
        scores = rotate(q) @ rotate(k).transpose(0, 2, 1) / np.sqrt(size)
        weights = np.exp(log_softmax(np.where(np.tri(len(ids), dtype=bool), scores, -np.inf)))
        x = x + linear((weights @ v).transpose(1, 0, 2).reshape(len(ids), -1), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = linear(h, f"{layer}.mlp.gate_proj"), linear(h, f"{layer}.mlp.up_proj")
        x = x + linear(gate * (1 + np.tanh(gate / 2)) / 2 * up, f"{layer}.mlp.down_proj")
    head = "model.embed_tokens" if config.get("tie_word_embeddings") else "lm_head"
    return log_softmax(linear(norm(x, "model.norm"), head))


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def matrix(tensors, name):
    """[outputs][inputs], from a plain weight or from AWQ's three tensors."""
    if f"{name}.weight" in tensors:
        return tensors[f"{name}.weight"].astype(np.float64)

    def unpack(words):
        values = np.empty((len(words), words.shape[1] * 8))
        for nibble, column in enumerate([0, 2, 4, 6, 1, 3, 5, 7]):
            values[:, column::8] = (words >> (4 * nibble)) & 15
        return values

    codes, zeros = unpack(tensors[f"{name}.qweight"]), unpack(tensors[f"{name}.qzeros"])
    group = np.arange(len(codes)) // (len(codes) // len(zeros))
    return ((codes - zeros[group]) * tensors[f"{name}.scales"].astype(np.float64)[group]).T


def rope_frequencies(config, size):
    """The radians that each pair turns by in one position, and the factor on cos and sin."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    base = rope.get("rope_theta", config.get("rope_theta", 10000))
    kind, factor = rope.get("rope_type", rope.get("type", "default")), rope.get("factor")
    original = rope.get("original_max_position_embeddings", config["max_position_embeddings"])
    plain = base ** (-np.arange(0, size, 2) / size)
    if kind == "default":
        return plain, 1
    if kind == "linear":
        return plain / factor, 1
    if kind == "llama3":
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((original * plain / (2 * np.pi) - low) / (high - low), 0, 1)
        return plain * kept + plain / factor * (1 - kept), 1
    assert kind == "yarn"
    betas = np.array([rope.get("beta_fast", 32), rope.get("beta_slow", 1)])
    low, high = size * np.log(original / (2 * np.pi * betas)) / (2 * np.log(base))
    if rope.get("truncate", True):
        low, high = np.floor(low), np.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    slowed = np.clip((np.arange(size // 2) - low) / (high - low), 0, 1)
    gain = 1 + 0.1 * np.log(factor)
    return plain * (1 - slowed) + plain / factor * slowed, rope.get("attention_factor", gain)
