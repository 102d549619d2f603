import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from nybble import NybbleError
from nybble.gpu.formats.dense import DenseWeight
from nybble.gpu.formats.int4 import Int4Weight
from nybble.models.checkpoint.reader import open_weights
from nybble.models.config import read_config
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support.blocks import by_role

EMBEDDING = "model.embed_tokens.weight"
Q = "model.layers.1.self_attn.q_proj"
MODULES = {role: f"self_attn.{role}_proj" for role in "qkvo"}
MODULES |= {role: f"mlp.{role}_proj" for role in ("gate", "up", "down")}


def load(folder):
    return open_weights(folder, read_config(folder))


def stored(folder):
    return {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


def edit(folder, changes):
    """Add, replace or, given None, remove tensors."""
    tensors = {name: value for name, value in (stored(folder) | changes).items() if value is not None}
    save_file(tensors, folder / "model.safetensors")
    return folder


def half(*shape, value=1):
    return np.full(shape, value, np.float16)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "float32", "attention_bias": True, "mlp_bias": True, "vocab_size": 257},
        {"dtype": "bfloat16", "model_type": "qwen2", "shards": 3, "head_dim": 128},
        {"group_size": 32, "model_type": "qwen2", "shards": 2},
        {"group_size": 128, "intermediate_size": 384},
    ],
)
def test_each_role_gets_its_own_tensor(tmp_path, options):
    weights, tensors = load(write_checkpoint(tmp_path, **options)), stored(tmp_path)

    def check(array, name, dtype=None):
        wanted = tensors.pop(name)
        assert array.dtype == (dtype or wanted.dtype)
        assert np.array_equal(array, wanted.astype(array.dtype))

    check(weights.embedding().values, EMBEDDING)
    check(weights.head().values, "lm_head.weight")
    check(weights.final_norm(), "model.norm.weight", np.float32)
    for index in range(2):
        layer, prefix = by_role(weights.layer(index)), f"model.layers.{index}"
        check(layer.attention_norm, f"{prefix}.input_layernorm.weight", np.float32)
        check(layer.mlp_norm, f"{prefix}.post_attention_layernorm.weight", np.float32)
        for role, module in MODULES.items():
            weight = getattr(layer, role)
            if "group_size" in options:
                assert weight.group == options["group_size"]
                check(weight.codes, f"{prefix}.{module}.qweight", np.uint32)
                check(weight.zeros, f"{prefix}.{module}.qzeros", np.uint32)
                check(weight.scales, f"{prefix}.{module}.scales")
            else:
                check(weight.values, f"{prefix}.{module}.weight")
            if weight.bias is not None:
                check(weight.bias, f"{prefix}.{module}.bias", np.float32)
    assert not tensors


def test_matrices_are_views_of_the_file(tmp_path):
    weights = load(write_checkpoint(tmp_path, group_size=64))
    q = by_role(weights.layer(1)).q
    arrays = weights.embedding().values, q.codes, q.zeros, q.scales
    path = tmp_path / "model.safetensors"
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert not any(array.any() or array.flags.writeable for array in arrays)


@pytest.mark.parametrize("kept", [[EMBEDDING], ["lm_head.weight"], [EMBEDDING, "lm_head.weight"]])
def test_a_tied_model_may_store_either_name_or_both(tmp_path, kept):
    table = stored(write_checkpoint(tmp_path, tie_word_embeddings=True))[EMBEDDING]
    weights = load(edit(tmp_path, {EMBEDDING: None} | dict.fromkeys(kept, table)))
    assert weights.head() is None and np.array_equal(weights.embedding().values, table)


def test_a_tuned_head_is_used_although_the_config_ties_it(tmp_path, caplog):
    head = stored(write_checkpoint(tmp_path, tie_word_embeddings=True, vocab_size=1500))[EMBEDDING]
    head[-1, -1] += 1
    assert np.array_equal(load(edit(tmp_path, {"lm_head.weight": head})).head().values, head)
    assert "lm_head differs" in caplog.text


def test_names_may_lack_the_prefix(tmp_path):
    tensors = stored(write_checkpoint(tmp_path))
    save_file({name.removeprefix("model."): t for name, t in tensors.items()}, tmp_path / "model.safetensors")
    assert np.array_equal(by_role(load(tmp_path).layer(1)).q.values, tensors[f"{Q}.weight"])


def test_buffers_and_other_heads_are_left_alone(tmp_path, caplog):
    spare = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(32),
        "v_head.summary.weight": half(1, 128),
    }
    load(edit(write_checkpoint(tmp_path), spare))
    assert "v_head" in caplog.text and "inv_freq" not in caplog.text


def test_an_undeclared_bias_counts_unless_it_is_zero(tmp_path, caplog):
    biases = {f"{Q}.bias": half(128, value=0.5), "model.layers.1.mlp.up_proj.bias": half(256, value=0)}
    layer = by_role(load(edit(write_checkpoint(tmp_path, group_size=64), biases)).layer(1))
    assert layer.up.bias is None and (layer.q.bias == 0.5).all()
    assert f"{Q}.bias" in caplog.text and "up_proj" not in caplog.text


def test_each_layer_says_for_itself_whether_it_is_quantized(tmp_path):
    tensors = stored(write_checkpoint(tmp_path, group_size=64, vocab_size=128))
    parts = ("qweight", "qzeros", "scales")
    changes = {f"{Q}.{part}": None for part in parts} | {f"{Q}.weight": half(128, 128)}
    changes |= {f"lm_head.{part}": tensors[f"{Q}.{part}"] for part in parts} | {"lm_head.weight": None}
    weights = load(edit(tmp_path, changes))
    kinds = type(by_role(weights.layer(0)).q), type(by_role(weights.layer(1)).q), type(weights.head())
    assert kinds == (Int4Weight, DenseWeight, Int4Weight)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
def test_wide_scales_are_narrowed(tmp_path, dtype):
    scales = np.full((2, 128), 3 / 256, dtype)
    scales[0, 0] = 1e-12  # a dead group
    narrowed = by_role(
        load(edit(write_checkpoint(tmp_path, group_size=64), {f"{Q}.scales": scales})).layer(1)
    ).q.scales
    assert narrowed.dtype == np.float16 and narrowed[0, 0] == 0 and (narrowed[1] == 3 / 256).all()


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        (f"{Q}.scales", np.full((2, 128), 1e6, np.float32), r"1e\+06, which is inf"),
        (f"{Q}.scales", np.full((2, 128), 1e-9, np.float32), "1e-09, which is 0"),
        (f"{Q}.scales", half(2, 128, value=np.nan), "nan"),
        ("model.layers.1.input_layernorm.weight", half(128, value=np.inf), "inf"),
    ],
)
def test_values_that_would_give_garbage_are_refused(tmp_path, name, values, message):
    weights = load(edit(write_checkpoint(tmp_path, group_size=64), {name: values}))
    with pytest.raises(NybbleError, match=f"{name} holds {message}"):
        weights.layer(1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{Q}.qzeros": None}, rf"{Q}.qzeros is missing.*\[2, 16\]"),
        ({f"{Q}.bias": None}, f"{Q}.bias is missing"),
        ({"lm_head.weight": None}, "lm_head.weight is missing.*tie_word_embeddings"),
        ({EMBEDDING: half(321, 128)}, rf"{EMBEDDING} has shape \[321, 128\].*\[320, 128\]"),
        ({f"{Q}.scales": half(4, 128)}, r"scales has shape \[4, 128\].*\[2, 128\]"),
        ({f"{Q}.qweight": np.ones((16, 128), np.int32)}, r"qweight has shape \[16, 128\].*\[128, 16\]"),
        ({"lm_head.weight": np.ones((320, 128), np.int8)}, "lm_head.weight is I8, expected F16"),
        ({f"{Q}.g_idx": np.ones(128, np.int32)}, f"{Q}.g_idx.* no place"),
        ({"model.layers.0.self_attn.q_norm.weight": half(64)}, "q_norm.weight.* no place"),
        ({"model.layers.2.input_layernorm.weight": half(128)}, "3 layers.*config.json has 2"),
    ],
)
def test_a_wrong_tensor_is_named_before_anything_loads(tmp_path, changes, message):
    edit(write_checkpoint(tmp_path, group_size=64, model_type="qwen2"), changes)
    with pytest.raises(NybbleError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": None}, "q_proj is quantized, but config.json has no quantization_config"),
        ({"quantization_config": {"quant_method": "awq", "group_size": 128}}, "192 inputs.*group size, 128"),
        ({"num_hidden_layers": 1000}, r"model\.layers\.2\..* is missing"),
    ],
)
def test_a_config_that_describes_other_weights_is_refused(tmp_path, changes, message):
    path = write_checkpoint(tmp_path, group_size=64, hidden_size=192, head_dim=64) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(NybbleError, match=message):
        load(tmp_path)
