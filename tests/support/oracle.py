"""A decoder in float64, written from the equations. It shares no code with nybble."""

import json
import re
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import deserialize

from support import oracle_gemma

LLAMA_NAMES = {  # for those of Qwen3.5, InternLM2, ChatGLM and Mixtral
    r"^model\.language_model\.": "model.",
    r"^language_model\.": "",
    r"transformer\.(embedding\.|encoder\.)": "model.",
    r"^(output|transformer\.output_layer)\.": "lm_head.",
    r"tok_embeddings|word_embeddings": "embed_tokens",
    r"final_layernorm": "norm",
    r"\.attention_norm": ".input_layernorm",
    r"ffn_norm": "post_attention_layernorm",
    r"attention\.wqkv|self_attention\.query_key_value": "self_attn.qkv_proj",
    r"attention\.wo|self_attention\.dense": "self_attn.o_proj",
    r"feed_forward|block_sparse_moe": "mlp",
    r"mlp\.router\.(?=weight|bias)": "mlp.gate.",
    r"dense_h_to_4h": "gate_up_proj",
    r"w1": "gate_proj",
    r"w3": "up_proj",
    r"w2|dense_4h_to_h": "down_proj",
}
DTYPES = {"BF16": ml_dtypes.bfloat16, "F8_E4M3": ml_dtypes.float8_e4m3fn, "F16": "f2", "F32": "f4"}
DTYPES |= {"U8": "u1", "I8": "i1", "I32": "i4", "U32": "u4", "I64": "i8"}
GEMMA3_DEFAULTS = {"rms_norm_eps": 1e-6, "head_dim": 256}
E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()


def logprobs(folder, ids, contexts=0, weights_only=False, embeddings=None, places=None):
    """[len(ids)][vocab]: row t is the distribution of the token that follows ids[: t + 1].

    `contexts` has the length that picks LongRoPE's factors, or sets dynamic RoPE's base, for all positions or
    for each. With `weights_only`, W8A8 leaves its activations unrounded. `embeddings` stand in for some
    tokens', by index, and `places` has each token's time, row and column.
    """
    model = Model(Path(folder), len(ids), contexts, weights_only, places)
    if model.family.startswith("gemma"):
        return log_softmax(oracle_gemma.logits(model, list(ids)))
    x = model.tensors["model.embed_tokens.weight"][list(ids)].astype(np.float64)
    for index, embedding in (embeddings or {}).items():
        x[index] = embedding
    return model.head(model.hidden(x))


class Model:
    def __init__(self, folder, tokens, contexts, weights_only, places=None):
        self.weights_only = weights_only
        self.config = config = with_llama_keys(json.loads((folder / "config.json").read_text()))
        self.tensors = {}
        for path in folder.glob("model*.safetensors"):
            for name, stored in deserialize(path.read_bytes()):
                tensor = np.frombuffer(stored["data"], DTYPES[stored["dtype"]]).reshape(stored["shape"])
                for theirs, llama in LLAMA_NAMES.items():
                    name = re.sub(theirs, llama, name)
                if stack := re.fullmatch(r"(.*\.experts)\.(\w+_proj)", name):
                    self.tensors |= {f"{stack[1]}.{n}.{stack[2]}.weight": own for n, own in enumerate(tensor)}
                elif stack := re.fullmatch(r"(.*\.experts)\.(\w+_proj)_(blocks|scales|bias)", name):
                    self.tensors |= dict(gpt_oss_experts(tensor, *stack.groups()))
                else:
                    self.tensors[name] = tensor
        self.family, self.heads = config["model_type"], config["num_attention_heads"]
        self.size = config.get("head_dim") or config["hidden_size"] // self.heads
        self.hybrid = self.family.startswith("qwen3_5")
        share = 0.5 if "glm" in self.family else 0.25 if self.hybrid else 1
        turned = self.size * (config | config.get("rope_parameters", {})).get("partial_rotary_factor", share)
        turned = 64 if "qk_nope_head_dim" in config else turned
        frequencies, gain = rope_frequencies(config, int(turned), contexts)
        positions = np.arange(tokens)[:, None]
        if places is not None:
            positions = places[:, [0] * int(turned // 2)]
            for axis, count in enumerate(
                config.get("rope_parameters", {}).get("mrope_section", [11, 11, 10])
            ):
                positions[:, axis : 3 * count : 3] = places[:, [axis]]
        self.turn = gain * np.exp(1j * positions * frequencies)

    def hidden(self, x):
        """From the embeddings to after the final norm."""
        for n in range(self.config["num_hidden_layers"]):
            x = self.layer(x, f"model.layers.{n}", n)
        return self.norm(x, "model.norm")

    def layer(self, x, layer, n):
        normed = self.norm(x, f"{layer}.input_layernorm")
        if self.has(f"{layer}.linear_attn"):
            x = x + self.delta_net(normed, f"{layer}.linear_attn")
        elif self.has(f"{layer}.self_attn.kv_b_proj"):
            x = x + self.latent_attention(normed, f"{layer}.self_attn")
        else:
            y = self.attention(normed, f"{layer}.self_attn", n)
            x = x + (self.norm(y, f"{layer}.post_self_attn_layernorm") if self.family == "glm4" else y)
        y = self.mlp(self.norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
        return x + (self.norm(y, f"{layer}.post_mlp_layernorm") if self.family == "glm4" else y)

    def head(self, x):
        head = "model.embed_tokens" if self.config.get("tie_word_embeddings") else "lm_head"
        return log_softmax(self.linear(x, head))

    def has(self, module):
        return any(name.startswith(f"{module}.") for name in self.tensors)

    def norm(self, x, name):
        rms = np.sqrt((x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"])
        one = (self.hybrid and not name.endswith("linear_attn.norm")) or self.family.startswith("gemma3")
        return x / rms * (one + self.tensors[f"{name}.weight"].astype(np.float64))

    def linear(self, x, name):
        if self.tensors.get(f"{name}.weight", x).dtype == np.int8 and not self.weights_only:
            step = np.abs(x).max(-1, keepdims=True).clip(1e-300) / 127.5  # a row may be all zeros
            x = np.clip(np.round(x / step), -128, 127) * step
        weight = matrix(self.tensors, name, self.config.get("quantization_config"))
        return x @ weight.T + self.tensors.get(f"{name}.bias", np.zeros(1)).astype(np.float64)

    def attention(self, x, name, layer):
        q, k, v = (part.reshape(len(x), -1, self.size).transpose(1, 0, 2) for part in self.project(x, name))
        q, gate = (q[0::2], sigmoid(q[1::2])) if self.hybrid else (q, 1)
        if self.family.startswith("qwen3") or self.config.get("use_qk_norm"):
            q, k = self.norm(q, f"{name}.q_norm"), self.norm(k, f"{name}.k_norm")
        k, v = (part.repeat(self.heads // len(part), axis=0) for part in (k, v))
        if self.family != "smollm3" or self.config.get("no_rope_layers", [1, 1, 1, 0] * 9)[layer]:
            q, k = self.rotate(q), self.rotate(k)
        if beta := (rope := self.config.get("rope_parameters", {})).get("llama_4_scaling_beta"):
            q = q * (
                1 + beta * np.log1p(np.arange(len(x))[:, None] // rope["original_max_position_embeddings"])
            )
        scores = q @ k.transpose(0, 2, 1) / np.sqrt(self.size)
        behind = np.subtract.outer(range(len(x)), range(len(x)))
        scores = np.where((behind >= 0) & (behind < self.window(layer)), scores, -np.inf)
        sinks = self.tensors.get(f"{name}.sinks", np.full(self.heads, -np.inf)).astype(np.float64)
        scores = np.dstack([scores, np.broadcast_to(sinks[:, None], scores.shape[:2])])
        weights = np.exp(log_softmax(scores))[..., :-1]
        return self.linear((weights @ v * gate).transpose(1, 0, 2).reshape(len(x), -1), f"{name}.o_proj")

    def latent_attention(self, x, name):
        """With every head's keys and values expanded."""

        def normed(y, module):
            return (
                y / np.sqrt((y * y).mean(-1, keepdims=True) + 1e-6) * self.tensors[f"{name}.{module}.weight"]
            )

        def heads(y, module):
            return self.linear(y, f"{name}.{module}").reshape(len(x), self.heads, -1).transpose(1, 0, 2)

        def turned(y):
            pairs = (y[..., ::2], y[..., 1::2]) if config.get("rope_interleave", True) else np.split(y, 2, -1)
            return (pairs[0] + 1j * pairs[1]) * self.turn

        config, plain = self.config, self.config["qk_nope_head_dim"]
        if config["q_lora_rank"]:
            q = heads(normed(self.linear(x, f"{name}.q_a_proj"), "q_a_layernorm"), "q_b_proj")
        else:
            q = heads(x, "q_proj")
        latent, key = np.split(self.linear(x, f"{name}.kv_a_proj_with_mqa"), [512], axis=1)
        k, v = np.split(heads(normed(latent, "kv_a_layernorm"), "kv_b_proj"), [plain], axis=2)
        scores = q[..., :plain] @ k.transpose(0, 2, 1) + (turned(q[..., plain:]) @ turned(key).conj().T).real
        rope = config.get("rope_scaling") or {}
        scores *= (1 + 0.1 * rope.get("mscale_all_dim", 0) * np.log(rope.get("factor", 1))) ** 2
        weights = np.exp(log_softmax(np.where(np.tri(len(x)), scores / np.sqrt(plain + 64), -np.inf)))
        return self.linear((weights @ v).transpose(1, 0, 2).reshape(len(x), -1), f"{name}.o_proj")

    def delta_net(self, x, name):
        taps, a_log, dt_bias = (
            self.tensors[f"{name}.{part}"].astype(np.float64)
            for part in ("conv1d.weight", "A_log", "dt_bias")
        )
        qkv, z, a, b = (self.linear(x, f"{name}.in_proj_{part}") for part in ("qkv", "z", "a", "b"))
        padded = np.pad(qkv, ((taps.shape[2] - 1, 0), (0, 0)))
        mixed = silu(sum(padded[n : n + len(x)] * tap for n, tap in enumerate(taps[:, 0].T)))
        values, size = len(a_log), z.shape[1] // len(a_log)
        heads = mixed.reshape(len(x), -1, size)
        unit = heads[:, :-values] / np.sqrt((heads[:, :-values] ** 2).sum(-1, keepdims=True) + 1e-6)
        q, k = (part.repeat(values // part.shape[1], axis=1) for part in np.split(unit, 2, axis=1))
        alpha, beta = np.exp(-np.exp(a_log) * np.logaddexp(0, a + dt_bias)), sigmoid(b)
        state, out = np.zeros((values, size, size)), np.empty(q.shape)
        for t, v in enumerate(heads[:, -values:]):
            state *= alpha[t, :, None, None]
            state += k[t, :, :, None] * (beta[t, :, None, None] * (v[:, None] - k[t, :, None] @ state))
            out[t] = (q[t, :, None] @ state)[:, 0] / np.sqrt(size)
        return self.linear(self.norm(out, f"{name}.norm").reshape(z.shape) * silu(z), f"{name}.out_proj")

    def project(self, x, name):
        if not self.has(f"{name}.qkv_proj"):
            return [self.linear(x, f"{name}.{part}_proj") for part in "qkv"]
        heads = self.linear(x, f"{name}.qkv_proj").reshape(len(x), -1, self.size)
        kv_heads = (heads.shape[1] - self.heads) // 2
        if self.family in ("chatglm", "phi3"):
            return np.split(heads, [self.heads, self.heads + kv_heads], axis=1)
        blocks = heads.reshape(len(x), kv_heads, -1, self.size)
        return blocks[:, :, :-2], blocks[:, :, -2], blocks[:, :, -1]

    def rotate(self, x):
        pairs = self.turn.shape[1]
        if "glm" in self.family and self.family != "glm4_moe":
            first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
        else:
            first, second = slice(0, pairs), slice(pairs, 2 * pairs)
        z, x = (x[..., first] + 1j * x[..., second]) * self.turn, x.copy()
        x[..., first], x[..., second] = z.real, z.imag
        return x

    def window(self, layer):
        config = self.config
        if self.family.startswith("qwen") and not config.get("use_sliding_window"):
            return np.inf
        if config.get("layer_types"):
            slides = config["layer_types"][layer] == "sliding_attention"
        elif self.family == "gpt_oss":
            slides = layer % 2 == 0
        else:
            slides = self.family not in ("qwen2", "qwen3") or layer >= config["max_window_layers"]
        return (slides and config.get("sliding_window")) or np.inf

    def mlp(self, x, name):
        if self.has(f"{name}.gate"):
            return self.mixture(x, name)
        if self.has(f"{name}.gate_up_proj"):
            gate, up = np.split(self.linear(x, f"{name}.gate_up_proj"), 2, axis=1)
        else:
            gate, up = self.linear(x, f"{name}.gate_proj"), self.linear(x, f"{name}.up_proj")
        if self.family == "gpt_oss":
            gate = np.minimum(gate, 7)
            return self.linear(gate * sigmoid(1.702 * gate) * (up.clip(-7, 7) + 1), f"{name}.down_proj")
        return self.linear(silu(gate) * up, f"{name}.down_proj")

    def sigmoid_mixture(self, x, name):
        config, y = self.config, np.zeros_like(x)
        scores = sigmoid(self.linear(x, f"{name}.gate"))
        routing, bias = np.zeros_like(scores), self.tensors[f"{name}.gate.e_score_correction_bias"]
        for own, row in zip(routing, scores, strict=True):
            keys = row + bias.astype(np.float64)
            groups = sorted(
                np.split(np.arange(len(row)), config["n_group"]), key=lambda g: -sum(sorted(keys[g])[-2:])
            )
            allowed = np.concatenate(groups[: config["topk_group"]])
            top = allowed[np.argsort(-keys[allowed])][: config["num_experts_per_tok"]]
            own[top] = (
                config["routed_scaling_factor"]
                * row[top]
                / (row[top].sum() if config["norm_topk_prob"] else 1)
            )
        if config["n_shared_experts"]:
            y = self.mlp(x, f"{name}.shared_experts")
        return y + sum(
            weight[:, None] * self.mlp(x, f"{name}.experts.{n}") for n, weight in enumerate(routing.T)
        )

    def mixture(self, x, name):
        if "n_routed_experts" in self.config:
            return self.sigmoid_mixture(x, name)
        routing = np.exp(log_softmax(self.linear(x, f"{name}.gate")))
        routing[routing < np.sort(routing)[:, -self.config["num_experts_per_tok"], None]] = 0
        if self.family in ("mixtral", "gpt_oss") or self.hybrid or self.config.get("norm_topk_prob"):
            routing /= routing.sum(-1, keepdims=True)
        y = sum(weight[:, None] * self.mlp(x, f"{name}.experts.{n}") for n, weight in enumerate(routing.T))
        if self.hybrid:
            y += sigmoid(self.linear(x, f"{name}.shared_expert_gate")) * self.mlp(x, f"{name}.shared_expert")
        return y


def gpt_oss_experts(stack, module, projection, kind):
    """Each expert's tensor, named as other MXFP4 checkpoints name it. Gate and up rows alternate."""
    suffix = {"blocks": "weight_packed", "scales": "weight_scale", "bias": "bias"}[kind]
    parts = ("gate_proj", "up_proj") if projection == "gate_up_proj" else (projection,)
    for n, own in enumerate(stack.reshape(*stack.shape[:2], -1) if kind == "blocks" else stack):
        for first, part in enumerate(parts):
            yield f"{module}.{n}.{part}.{suffix}", own[first :: len(parts)]


def with_llama_keys(config):
    if config["model_type"].startswith("gemma3"):
        return GEMMA3_DEFAULTS | config | config.get("text_config", {})
    if config["model_type"] in ("qwen3_5", "qwen3_5_moe", "gemma4", "mistral3"):
        return config | config["text_config"]
    if config["model_type"] == "chatglm":
        return config | {
            "num_hidden_layers": config["num_layers"],
            "head_dim": config["kv_channels"],
            "rms_norm_eps": config["layernorm_epsilon"],
            "max_position_embeddings": config["seq_length"],
            "rope_theta": 10000 * config.get("rope_ratio", 1),
        }
    if config["model_type"] == "internlm":
        rotary = config.get("rotary", {"base": 10000, "type": "dynamic"})
        scaling = {"type": "dynamic", "factor": 1} if rotary["type"] == "dynamic" else None
        return config | {"rope_theta": rotary["base"], "rope_scaling": scaling}
    return config


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def silu(x):
    return x * sigmoid(x)


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def matrix(tensors, name, quantization=None):
    """[outputs][inputs], from a plain weight or from the tensors of a format. AWQ needs no `quantization`."""
    own = {key[len(name) + 1 :]: tensor for key, tensor in tensors.items() if key.startswith(f"{name}.")}
    codes = own.get("weight", own.get("weight_packed"))
    if codes is not None and codes.dtype == np.uint8:  # FP4
        values = E2M1[np.stack([codes & 15, codes >> 4], axis=2)].reshape(len(codes), -1)
        if own["weight_scale"].dtype == np.uint8:
            return values * np.exp2(own["weight_scale"] - 127.0).repeat(32, axis=1)
        values *= own["weight_scale"].astype(np.float64).repeat(16, axis=1)
        return values * own.get("weight_scale_2", 1) / own.get("weight_global_scale", 1)
    if "weight_scale_inv" in own:  # FP8 in blocks, or with one scale
        if not quantization["weight_block_size"]:
            return codes.astype(np.float64) * own["weight_scale_inv"].astype(np.float64)
        scales = np.kron(
            own["weight_scale_inv"].astype(np.float64), np.ones(quantization["weight_block_size"])
        )
        return codes.astype(np.float64) * scales[: len(codes), : codes.shape[1]]
    if "weight" in own:
        scale = own.get("weight_scale", own.get("scale", np.ones(1)))
        return own["weight"].astype(np.float64) * scale.astype(np.float64)

    def unpack(words, columns=range(8)):
        values = np.empty((len(words), words.shape[1] * 8))
        for nibble, column in enumerate(columns):
            values[:, column::8] = (words >> (4 * nibble)) & 15
        return values

    # Codes are [inputs][outputs]; zeros and scales are [groups][outputs].
    if "weight_packed" in own:
        codes, scales = unpack(own["weight_packed"]).T, own["weight_scale"].T
        zeros = unpack(own["weight_zero_point"].T) if "weight_zero_point" in own else np.full(scales.shape, 8)
    elif quantization and quantization["quant_method"] == "gptq":
        codes, scales = unpack(own["qweight"].T).T, own["scales"]
        zeros = unpack(own["qzeros"]) + (quantization.get("checkpoint_format") != "gptq_v2")
    else:
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        codes, zeros, scales = unpack(own["qweight"], order), unpack(own["qzeros"], order), own["scales"]
    group = own.get("g_idx", own.get("weight_g_idx", np.arange(len(codes)) // (len(codes) // len(zeros))))
    return ((codes - zeros[group]) * scales.astype(np.float64)[group]).T


def rope_frequencies(config, size, contexts=0):
    """The radians that each pair turns by in one position, and the factor on cos and sin."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    base = rope.get("rope_theta", config.get("rope_theta", 10000))
    kind, factor = rope.get("rope_type", rope.get("type", "default")), rope.get("factor")
    original = rope.get("original_max_position_embeddings", config["max_position_embeddings"])
    plain = base ** (-np.arange(0, size, 2) / size)
    if kind == "default":
        return plain, 1
    if kind == "dynamic":
        growth = factor * np.maximum(contexts, original)[..., None] / original - (factor - 1)
        return (base * growth ** (size / (size - 2))) ** (-np.arange(0, size, 2) / size), 1
    if kind in ("longrope", "su"):
        original = config["original_max_position_embeddings"]
        gain = np.sqrt(1 + np.log(config["max_position_embeddings"] / original) / np.log(original))
        return plain / rope["long_factor" if contexts > original else "short_factor"], gain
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
    if "mscale_all_dim" in rope:
        gain = (1 + (gain - 1) * rope["mscale"]) / (1 + (gain - 1) * rope["mscale_all_dim"])
    return plain * (1 - slowed) + plain / factor * slowed, rope.get("attention_factor", gain)
