import json
import tracemalloc

import numpy as np
import pytest

from nybble.gpu.formats.int4 import Int4Weight
from nybble.models.checkpoint.random_weights import RandomWeights
from nybble.models.config import read_config
from nybble.tools.dev.synthetic.decoder import CONFIG
from support import oracle
from support.blocks import by_role

AWQ = {"quantization_config": {"quant_method": "awq", "group_size": 128}}


def config_with(folder, settings):
    (folder / "config.json").write_text(json.dumps(CONFIG | settings))
    return read_config(folder)


def apply(weight, x):
    if isinstance(weight, Int4Weight):
        tensors = {"w.qweight": weight.codes, "w.qzeros": weight.zeros, "w.scales": weight.scales}
    else:
        tensors = {"w.weight": weight.values}
    return x @ oracle.matrix(tensors, "w").T + (0 if weight.bias is None else weight.bias)


@pytest.mark.parametrize("settings", [AWQ, {"torch_dtype": "bfloat16"}])
def test_a_72b_model_takes_a_few_megabytes(tmp_path, settings):
    sizes = {"hidden_size": 8192, "intermediate_size": 29696, "vocab_size": 152064, "num_hidden_layers": 80}
    heads = {"model_type": "qwen2", "num_attention_heads": 64, "num_key_value_heads": 8}
    weights = RandomWeights(config_with(tmp_path, sizes | heads | settings))
    tracemalloc.start()
    layer, head = by_role(weights.layer(79)), weights.head()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 << 20
    shapes = [(weight.outputs, weight.inputs) for weight in (layer.k, layer.down, head)]
    assert shapes == [(1024, 8192), (8192, 29696), (152064, 8192)]
    assert layer.k.bias.shape == (1024,) and layer.o.bias is None
    assert layer.down.group == 128 if settings is AWQ else layer.down.values.dtype.name == "bfloat16"


@pytest.mark.parametrize("settings", [AWQ, {"torch_dtype": "float16"}])
def test_activations_stay_small_over_80_layers(tmp_path, settings):
    weights = RandomWeights(
        config_with(tmp_path, {"num_hidden_layers": 80, "num_key_value_heads": 2} | settings)
    )
    x = weights.embedding().values[:8].astype(np.float64)
    for layer in map(
        by_role, map(weights.layer, range(80))
    ):  # a token attends to itself alone: the worst case
        x += apply(layer.o, apply(layer.v, x / x.std(axis=1, keepdims=True)))
        h = x / x.std(axis=1, keepdims=True)
        gate = apply(layer.gate, h)
        x += apply(layer.down, gate / (1 + np.exp(-gate)) * apply(layer.up, h))
    assert 5 < x.std() < 20  # about the square root of the 160 terms


def test_weights_follow_the_seed_and_not_the_order_of_reading(tmp_path):
    config = config_with(tmp_path, {"tie_word_embeddings": True})
    weights = RandomWeights(config)
    other = by_role(weights.layer(0)).q.values
    assert np.array_equal(
        by_role(weights.layer(1)).q.values, by_role(RandomWeights(config).layer(1)).q.values
    )
    assert not np.array_equal(other, by_role(RandomWeights(config, seed=1).layer(0)).q.values)
    assert weights.head() is None
