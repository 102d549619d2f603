"""Gemma 3 and 4 for the float64 oracle, from its `Model`'s tensors."""

import numpy as np


def logits(model, ids):
    config, tensors, hidden = model.config, model.tensors, model.config["hidden_size"]
    x = tensors["model.embed_tokens.weight"][ids].astype(np.float64) * hidden**0.5
    layers, caches = config["num_hidden_layers"], {}
    if width := config.get("hidden_size_per_layer_input"):
        projected = (
            model.linear(x, "model.per_layer_model_projection").reshape(len(x), layers, -1) / hidden**0.5
        )
        table = (
            tensors["model.embed_tokens_per_layer.weight"][ids].astype(np.float64).reshape(projected.shape)
        )
        inputs = (model.norm(projected, "model.per_layer_projection_norm") + table * width**0.5) / 2**0.5
    for n in range(layers):
        at = f"model.layers.{n}."
        y = attention(model, model.norm(x, at + "input_layernorm"), n, caches)
        x = x + model.norm(y, at + "post_attention_layernorm")
        y = mlp(model, model.norm(x, at + "pre_feedforward_layernorm"), at + "mlp")
        if config.get("enable_moe_block"):
            y = model.norm(y, at + "post_feedforward_layernorm_1")
            y += model.norm(experts(model, x, at), at + "post_feedforward_layernorm_2")
        x = x + model.norm(y, at + "post_feedforward_layernorm")
        if width:
            y = gelu(model.linear(x, at + "per_layer_input_gate")) * inputs[:, n]
            x = x + model.norm(model.linear(y, at + "per_layer_projection"), at + "post_per_layer_input_norm")
        x = x * tensors.get(at + "layer_scalar", np.ones(1)).astype(np.float64)
    x = model.linear(model.norm(x, "model.norm"), "lm_head" if model.has("lm_head") else "model.embed_tokens")
    cap = config.get("final_logit_softcapping")
    return cap * np.tanh(x / cap) if cap else x


def attention(model, x, n, caches):
    config, name, third = model.config, f"model.layers.{n}.self_attn", "3" in model.family
    full = (n + 1) % config.get("sliding_window_pattern", 6) == 0
    full = config["layer_types"][n] == "full_attention" if "layer_types" in config else full
    full |= not third and n == config["num_hidden_layers"] - 1
    size = len(model.tensors[f"{name}.q_norm.weight"])
    frequencies = (1e6 if full else 1e4) ** (-np.arange(0, size, 2) / size)
    if full:
        frequencies /= config.get("rope_scaling", {}).get("factor", 1)
        frequencies[size // 2 if third else size // 8 :] = 0

    def heads(part):
        return model.linear(x, f"{name}.{part}_proj").reshape(len(x), -1, size).transpose(1, 0, 2)

    def turned(part):
        first, second = np.split(model.norm(heads(part), f"{name}.{part}_norm"), 2, axis=2)
        z = (first + 1j * second) * np.exp(1j * np.outer(range(len(x)), frequencies))
        return np.concatenate([z.real, z.imag], axis=2)

    if n < config["num_hidden_layers"] - config.get("num_kv_shared_layers", 0):
        v = heads("k" if full and config.get("attention_k_eq_v") else "v")
        caches[full] = turned("k"), v if third else unit_rms(model, v)
    k, v = (part.repeat(model.heads // len(part), axis=0) for part in caches[full])
    scores = (
        turned("q") @ k.transpose(0, 2, 1) / config.get("query_pre_attn_scalar", 256 if third else 1) ** 0.5
    )
    behind = np.subtract.outer(range(len(x)), range(len(x)))
    seen = (behind >= 0) & (full | (behind < config["sliding_window"]))
    attended = softmax(np.where(seen, scores, -np.inf)) @ v
    return model.linear(attended.transpose(1, 0, 2).reshape(len(x), -1), f"{name}.o_proj")


def mlp(model, x, name):
    if model.has(f"{name}.gate_up_proj"):
        gate, up = np.split(model.linear(x, f"{name}.gate_up_proj"), 2, axis=1)
    else:
        gate, up = model.linear(x, f"{name}.gate_proj"), model.linear(x, f"{name}.up_proj")
    return model.linear(gelu(gate) * up, f"{name}.down_proj")


def experts(model, x, at):
    scale, own = (
        model.tensors[f"{at}router.{it}"].astype(np.float64) for it in ("scale", "per_expert_scale")
    )
    scores = model.linear(unit_rms(model, x) * scale / len(scale) ** 0.5, at + "router.proj")
    least = np.sort(scores)[:, -model.config["top_k_experts"], None]
    routing, x = (
        softmax(np.where(scores < least, -np.inf, scores)) * own,
        model.norm(x, at + "pre_feedforward_layernorm_2"),
    )
    return sum(weight[:, None] * mlp(model, x, f"{at}experts.{n}") for n, weight in enumerate(routing.T))


def unit_rms(model, x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + model.config["rms_norm_eps"])


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def gelu(x):
    return x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2
