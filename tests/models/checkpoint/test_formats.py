"""Every family and format, read whole and in shards, against the oracle's own reading of the files."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from nybble import NybbleError
from nybble.gpu.formats import nibbles
from nybble.gpu.formats.dense import DenseWeight, as_dense
from nybble.gpu.formats.int4 import Int4Weight
from nybble.models.checkpoint.metadata import WeightMetadata
from nybble.models.checkpoint.reader import open_weights
from nybble.models.checkpoint.writer import layer_tensors, outer_tensors, quantization_config
from nybble.models.config import read_config
from nybble.models.families.table import FAMILIES
from nybble.models.sharding import split_model
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.dev.synthetic.formats import FORMATS
from support import oracle
from support.blocks import by_role

SIZES = {"num_hidden_layers": 1, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}
LAYER = "model.layers.0"
GPTQ_ENDS = ("qweight", "qzeros", "scales", "g_idx")
ROLES = ("q", "k", "v", "o", "gate", "up", "down")


def load(folder):
    config = read_config(folder)
    return config, open_weights(folder, config)


def write(folder, format, **options):
    return write_checkpoint(folder, **{"quantization_config": FORMATS.get(format), **SIZES, **options})


def edit(folder, changes):
    """Add, replace or, given None, remove tensors."""
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: t for name, t in tensors.items() if t is not None}, folder / "model.safetensors")
    return folder


def times(x, weight):
    """As a device would do it, rather than by `dequantize`."""
    if isinstance(weight, Int4Weight):
        tensors = {"w.qweight": weight.codes, "w.qzeros": weight.zeros, "w.scales": weight.scales}
        return (x if weight.order is None else x[:, weight.order]) @ oracle.matrix(tensors, "w").T
    return x @ as_dense(weight).values.astype(np.float64).T


def form(weight):
    order = getattr(weight, "order", None)
    reach = None if order is None else (len(order), order.max())
    return (
        type(weight),
        weight.outputs,
        weight.inputs,
        getattr(weight, "group", 0),
        reach,
        weight.bias is None,
    )


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("ranks", "width"), [(1, 256), (2, 192), (3, 64), (8, 256)])
def test_the_ranks_parts_add_up_to_the_stored_matrices(tmp_path, format, ranks, width):
    config, weights = load(write(tmp_path, format, intermediate_size=width))
    tensors, rng = load_file(tmp_path / "model.safetensors"), np.random.default_rng(0)
    modules = {role: f"{LAYER}.{'self_attn' if role in 'qkvo' else 'mlp'}.{role}_proj" for role in ROLES}
    stored = {role: oracle.matrix(tensors, name, FORMATS[format]) for role, name in modules.items()}
    x, attended = rng.normal(size=(3, 128)), rng.normal(size=(3, 512))

    mlp = output = 0
    for shard in split_model(config, ranks):
        layer = by_role(weights.layer(0, shard))
        for role in "qkv":
            wanted = x @ stored[role][shard.config.layers[0][0].matrices[role].cut.outputs].T
            np.testing.assert_allclose(times(x, getattr(layer, role)), wanted, atol=1e-5)
        output += times(attended[:, shard.config.layers[0][0].matrices["o"].cut.inputs], layer.o)
        mlp += times(np.tanh(times(x, layer.gate)) * times(x, layer.up), layer.down)
        assert getattr(layer.down, "order", None) is None
        for metadata in (weights.metadata(), WeightMetadata(config, tied=False)):
            blank = by_role(metadata.layer(0, shard))
            assert [form(getattr(blank, role)) for role in ROLES] == [
                form(getattr(layer, role)) for role in ROLES
            ]
    np.testing.assert_allclose(output, attended @ stored["o"].T, atol=1e-5)
    wanted = (np.tanh(x @ stored["gate"].T) * (x @ stored["up"].T)) @ stored["down"].T
    np.testing.assert_allclose(mlp, wanted, atol=1e-5)


@pytest.mark.parametrize(("ranks", "kind", "rows"), [(2, Int4Weight, 480), (8, DenseWeight, 64)])
def test_scattered_groups_are_padded_or_expanded_whichever_is_smaller(tmp_path, ranks, kind, rows):
    config, weights = load(write(tmp_path, "gptq-act-order"))
    o = by_role(weights.layer(0, split_model(config, ranks)[1])).o
    assert (type(o), o.inputs) == (kind, rows)


def test_a_gptq_matrix_may_end_in_a_short_group_and_have_large_ones(tmp_path):
    how = FORMATS["gptq"] | {"group_size": 256}
    write(tmp_path / "wide", None, quantization_config=how, hidden_size=256, intermediate_size=512)
    tensors, down = load_file(tmp_path / "wide/model.safetensors"), f"{LAYER}.mlp.down_proj"
    for name, tensor in tensors.items():  # keep 320 of the 512 channels
        if "gate_proj" in name or "up_proj" in name:
            tensors[name] = tensor if "g_idx" in name else tensor[:, : tensor.shape[1] * 5 // 8].copy()
    tensors |= {
        f"{down}.qweight": tensors[f"{down}.qweight"][:40],
        f"{down}.g_idx": tensors[f"{down}.g_idx"][:320],
    }
    save_file(tensors, tmp_path / "wide/model.safetensors")
    ((attention, mlp),) = (config := read_config(tmp_path / "wide")).layers
    config = replace(config, layers=((attention, replace(mlp, channels=range(320))),))
    layer = by_role(open_weights(tmp_path / "wide", config).layer(0))
    assert (layer.up.group, layer.down.group) == (128, 64)
    assert np.array_equal(layer.down.dequantize(), oracle.matrix(tensors, down, how))


def test_a_gptq_zero_of_0_was_borrowed_for(tmp_path):
    name = f"{LAYER}.mlp.up_proj.qzeros"
    stored = np.full((2, 32), 0x76543210 - 0x11111111, np.int32)
    zeros = by_role(load(edit(write(tmp_path, "gptq"), {name: stored}))[1].layer(0)).up.zeros
    assert (zeros == 0x75316420).all()


def test_repacking_works_across_blocks(monkeypatch):
    monkeypatch.setattr(nibbles, "BLOCK_WORDS", 1)
    words = np.random.default_rng(0).integers(1 << 32, size=(37, 24), dtype=np.uint32)
    same = {"w.scales": np.ones((1, 24)), "w.qzeros": np.zeros((1, 3), np.uint32)}
    gptq = oracle.matrix(same | {"w.qweight": words}, "w", FORMATS["gptq-v2-asymmetric"])
    assert np.array_equal(oracle.matrix(same | {"w.qweight": nibbles.to_awq(words)}, "w"), gptq)


@pytest.mark.parametrize(
    ("format", "module", "index", "message"),
    [
        ("gptq", "mlp.up_proj", np.arange(128) % 2, "scatters its groups.*set desc_act to true"),
        ("gptq-act-order", "mlp.up_proj", np.arange(128) % 3, "does not put 64 inputs in each of 2 groups"),
        ("gptq-act-order", "self_attn.v_proj", np.arange(128) % 2, "read one input, but differ in act-order"),
    ],
)
def test_a_group_index_that_cannot_be_followed_is_refused(tmp_path, format, module, index, message):
    _, weights = load(edit(write(tmp_path, format), {f"{LAYER}.{module}.g_idx": index.astype(np.int32)}))
    with pytest.raises(NybbleError, match=f"{module}.* {message}"):
        weights.layer(0)


def test_an_act_order_is_not_shared_with_a_matrix_of_floats(tmp_path):
    q = f"{LAYER}.self_attn.q_proj"
    changes = {f"{q}.{end}": None for end in GPTQ_ENDS} | {f"{q}.weight": np.ones((512, 128), np.float16)}
    with pytest.raises(NybbleError, match="differ in act-order"):
        load(edit(write(tmp_path, "gptq-act-order"), changes))[1].layer(0)


def test_a_head_with_an_act_order_is_expanded(tmp_path):
    tensors = load_file(write(tmp_path, "gptq-act-order", vocab_size=512) / "model.safetensors")
    head = {f"lm_head.{end}": tensors[f"{LAYER}.self_attn.q_proj.{end}"] for end in GPTQ_ENDS}
    _, weights = load(edit(tmp_path, head | {"lm_head.weight": None}))
    assert np.array_equal(weights.head().values, oracle.matrix(head, "lm_head", FORMATS["gptq"]))
    assert form(weights.metadata().head()) == form(weights.head())


@pytest.mark.parametrize("format", ["gptq", "w4a16", "w8a8", "smooth-quant"])
def test_quantized_tensors_need_their_own_config(tmp_path, format):
    config = read_config(write(tmp_path / "model", format))
    with pytest.raises(NybbleError, match=r"q_proj is quantized, but .* has no quantization_config"):
        open_weights(tmp_path / "model", replace(config, quantization=None))
    with pytest.raises(NybbleError, match=r"q_proj\.q?weight (is missing|is I8|has shape)"):
        open_weights(tmp_path / "model", read_config(write(tmp_path / "awq", "awq")))


@pytest.mark.parametrize("format", [None, "awq", "w8a8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_what_is_read_is_stored_as_it_was(tmp_path, family, format):
    layers = 2 if family.startswith("qwen3_5") else 1  # one of each kind
    sizes = {"num_attention_heads": 4, "num_hidden_layers": layers}
    config, weights = load(write(tmp_path, format, model_type=family, **sizes))
    wanted, tensors = load_file(tmp_path / "model.safetensors"), outer_tensors(config, weights)
    for index in range(layers):
        tensors |= layer_tensors(config, index, weights.layer(index))
    assert tensors.keys() == wanted.keys()
    for name, tensor in tensors.items():
        assert tensor.flags.c_contiguous and tensor.dtype == wanted[name].dtype
        assert np.array_equal(tensor, wanted[name]), name


@pytest.mark.parametrize(("bits", "text"), [(4, "AWQ 4-bit in groups of 32"), (8, "compressed-tensors W8A8")])
def test_the_written_config_reads_back(tmp_path, bits, text):
    config = read_config(write(tmp_path, None, model_type="mixtral"))
    section = quantization_config(config, bits, 32, ["kept"])
    assert ["lm_head", f"{LAYER}.block_sparse_moe.gate", "kept"] in section.values()
    assert str(read_config(write(tmp_path, None, quantization_config=section)).quantization) == text


def test_a_value_too_large_to_store_is_named(tmp_path):
    config, weights = load(write(tmp_path, None))
    with pytest.raises(NybbleError, match=r"input_layernorm\.weight .* does not fit float16"):
        layer_tensors(config, 0, [block.updated(np.full(128, 1e6, np.float32)) for block in weights.layer(0)])


@pytest.mark.parametrize("ranks", [1, 3])
def test_experts_and_plain_layers_each_split_by_their_own_width(tmp_path, ranks):
    sizes = {"moe_intermediate_size": 192, "intermediate_size": 320, "num_hidden_layers": 2}
    config, weights = load(write(tmp_path, "awq", model_type="qwen3_moe", mlp_only_layers=[0], **sizes))
    tensors, shards = load_file(tmp_path / "model.safetensors"), split_model(config, ranks)
    plain, routed = ([by_role(weights.layer(index, shard)) for shard in shards] for index in range(2))
    assert not hasattr(plain[0], "router") and not plain[0].experts and len(routed[0].experts) == 4
    assert np.array_equal(routed[-1].router.values, tensors["model.layers.1.mlp.gate.weight"])
    for name, mlps in {
        "0.mlp": list(map(vars, plain)),
        "1.mlp.experts.3": [layer.experts[-1] for layer in routed],
    }.items():
        for role, axis in (("gate", 0), ("up", 0), ("down", 1)):
            joined = np.concatenate([as_dense(mlp[role]).values for mlp in mlps], axis)
            assert np.array_equal(joined, oracle.matrix(tensors, f"model.layers.{name}.{role}_proj"))


def test_a_family_that_fuses_q_k_and_v_only_has_to_name_them_alike(tmp_path, monkeypatch):
    llama = FAMILIES["llama"]
    names = llama.names.plus(**dict.fromkeys("qkv", "self_attn.qkv_proj"))
    monkeypatch.setitem(FAMILIES, "fused_llama", replace(llama, names=names))
    layer = by_role(load(write(tmp_path, None, model_type="fused_llama"))[1].layer(0))
    fused = load_file(tmp_path / "model.safetensors")[f"{LAYER}.self_attn.qkv_proj.weight"]
    assert np.array_equal(np.concatenate([layer.q.values, layer.k.values, layer.v.values]), fused)
