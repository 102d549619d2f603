"""Adapters in PEFT's files, and the float64 oracle with one applied. It shares no code with nybble."""

import json
import re
from unittest.mock import patch

import numpy as np
from safetensors.numpy import load_file, save_file

from support import oracle

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
PREFIX = "base_model.model."
UNADAPTED = (
    r"^mtp|embed|lm_head|^output$|output_layer|\.experts\.|kv_b_proj|conv1d|norm|model_projection"
    r"|vis(ion|ual)"
)


def llama_name(name):
    for theirs, llama in oracle.LLAMA_NAMES.items():
        name = re.sub(theirs, llama, f"{name}.weight").removesuffix(".weight")
    return name


def projections(base):
    """The shape of each of a checkpoint's matrices that can be adapted, by its name in the files."""
    model, shapes = oracle.Model(base, 1, 0, True), {}
    for path in sorted(base.glob("model*.safetensors")):
        for name, stored in sorted(oracle.deserialize(path.read_bytes()), key=lambda item: item[0]):
            module, _, suffix = name.rpartition(".")
            is_matrix = suffix in ("weight", "qweight", "weight_packed") and len(stored["shape"]) == 2
            if is_matrix and not re.search(UNADAPTED, module):
                how = model.config.get("quantization_config")
                shapes[module] = oracle.matrix(model.tensors, llama_name(module), how).shape
    return shapes


def write_adapter(folder, base, *, seed=0, r=8, only="", size=0.3, **settings):
    """For the matrices whose names match `only`. An update is about `size` times as large as its input."""
    rng, tensors = np.random.default_rng(seed), {}
    shapes = {module: shape for module, shape in projections(base).items() if re.search(only, module)}
    config = {"peft_type": "LORA", "r": r, "lora_alpha": 2 * r, "target_modules": list(shapes), **settings}
    for module, (outputs, inputs) in shapes.items():
        rank, scale = rank_and_scale(config, module)
        tensors[f"{PREFIX}{module}.lora_A.weight"] = rng.normal(0, inputs**-0.5, (rank, inputs))
        tensors[f"{PREFIX}{module}.lora_B.weight"] = rng.normal(0, size / scale / rank**0.5, (outputs, rank))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG).write_text(json.dumps(config))
    save_file({name: values.astype(np.float32) for name, values in tensors.items()}, folder / WEIGHTS)
    return folder


def rank_and_scale(config, module):
    rank, alpha = (
        next(
            (it for key, it in config.get(pattern, {}).items() if re.search(rf"(^|\.){key}$", module)), usual
        )
        for pattern, usual in (("rank_pattern", config["r"]), ("alpha_pattern", config["lora_alpha"]))
    )
    return rank, alpha / (rank**0.5 if config.get("use_rslora") else rank)


def logprobs(base, adapter, ids):
    """As `oracle.logprobs`. The adapter may be None."""
    updates, plain = {}, oracle.Model.linear
    if adapter:
        config, tensors = json.loads((adapter / CONFIG).read_text()), load_file(adapter / WEIGHTS)
        for name in (name for name in tensors if ".lora_A." in name):
            module = name.removeprefix(PREFIX).removesuffix(".lora_A.weight")
            a, b = tensors[name].astype(np.float64), tensors[name.replace("lora_A", "lora_B")]
            updates[llama_name(module)] = rank_and_scale(config, module)[1] * (b @ a)
    unused = set(updates)

    def linear(model, x, name):
        unused.discard(name)
        return plain(model, x, name) + (x @ updates[name].T if name in updates else 0)

    with patch.object(oracle.Model, "linear", linear):
        found = oracle.logprobs(base, ids)
    assert not unused
    return found
