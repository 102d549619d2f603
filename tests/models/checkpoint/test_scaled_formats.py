"""FP8, FP4 and W8A16 checkpoints and mixes of them, against a float64 reading of the same files."""

import json
import logging
from itertools import permutations, product

import numpy as np
import pytest
from click.testing import CliRunner

from nybble import NybbleError
from nybble.gpu.formats.dense import common_format
from nybble.gpu.formats.fp4 import MXFP4, NVFP4
from nybble.gpu.formats.fp8 import Fp8Format
from nybble.gpu.formats.int4 import Int4Format
from nybble.gpu.formats.int8 import CHANNEL_INT8, Int8Format
from nybble.models.checkpoint.metadata import WeightMetadata
from nybble.models.checkpoint.methods import rules
from nybble.models.checkpoint.random_weights import RandomWeights
from nybble.models.checkpoint.reader import open_weights
from nybble.models.config import read_config
from nybble.models.sharding import split_model
from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.dev.synthetic.formats import FORMATS, SCALED_FORMATS
from support.blocks import by_role
from support.ranks import BACKENDS, on_ranks
from support.scoring import worst_error
from support.stored_formats import edit, expanded, load, matrix, with_config

SIZES = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
ROLES = ("q", "k", "v", "o", "gate", "up", "down")
MODULES = {role: f"model.layers.0.{'self_attn' if role in 'qkvo' else 'mlp'}.{role}_proj" for role in ROLES}
UP = MODULES["up"]


def group(name, *targets, **weights):
    section = (FORMATS | SCALED_FORMATS)[name]
    own = section["config_groups"]["group_0"]
    return own | {"format": section["format"], "targets": targets, "weights": own["weights"] | weights}


def compressed(*groups, ignore=()):
    named = {f"group_{n}": each for n, each in enumerate(groups)}
    return {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision",
        "config_groups": named,
        "ignore": ignore,
    }


BLOCKS = {"strategy": "block", "block_structure": [128, 128]}
MODELOPT_LAYERS = {
    "model.layers.0.mlp": {"quant_algo": "NVFP4", "group_size": 16},
    **{MODULES[role]: {"quant_algo": "FP8_PB_WO", "group_size": 128} for role in "qkv"},
    MODULES["o"]: {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
    "lm_head": {"quant_algo": "W4A16_MXFP4"},
}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "sym": False}
# Each with the formats of q, o, gate, down, the embedding and the head. None is unquantized.
MIXES = {
    "compressed-tensors": (
        compressed(
            group("fp8-per-channel", "Linear", **BLOCKS),
            group("nvfp4", r"re:.*\.(gate|down)_proj$"),
            group("mxfp4", r"re:.*mlp\.up", "Embedding"),
            group("fp8-per-channel", MODULES["k"]),
            group("w8a16", MODULES["down"], "lm_head"),
            ignore=["re:.*o_proj", "model.layers.0.mlp"],
        ),
        (Fp8Format(), None, NVFP4, Int8Format(64), MXFP4, Int8Format(64)),
    ),
    "modelopt": (
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": MODELOPT_LAYERS},
        (Fp8Format(), Fp8Format(), NVFP4, NVFP4, None, MXFP4),
    ),
    "gptq": (
        FORMATS["gptq"]
        | {
            "lm_head": True,
            "dynamic": {"-:.*down": {}, "+:.*[vo]_proj": {"bits": 8}, ".*(up|down)": {"group_size": 32}},
        },
        (Int8Format(64), Int8Format(64), Int4Format(32), None, None, Int4Format(64)),
    ),
    "auto-round": (
        AUTO_ROUND
        | {"packing_format": "auto_round"}
        | {
            "extra_config": {
                MODULES["k"]: {"bits": 8, "group_size": 32},
                ".*o_proj.*": {"bits": 16},
                "lm_head": {"bits": 8},
            }
        },
        (Int8Format(32), None, Int4Format(), Int4Format(), None, CHANNEL_INT8),
    ),
}
SECTIONS = SCALED_FORMATS | {name: section for name, (section, _) in MIXES.items()}


def write(folder, section, **options):
    section = SECTIONS[section] if isinstance(section, str) else section
    return write_checkpoint(folder, quantization_config=section, **SIZES | options)


def opened(folder):
    return open_weights(folder, read_config(folder))


def matrices(weights, shard=None):
    layer = by_role(weights.layer(0, shard))
    return [*(getattr(layer, role) for role in ROLES), weights.embedding(shard), weights.head(shard)]


def form(weight):
    return weight.format, weight.outputs, weight.inputs, weight.order is None


@pytest.mark.parametrize(("format", "ranks"), list(product(SECTIONS, (1, 4))))
def test_each_ranks_part_is_that_of_the_stored_matrix_and_was_planned(tmp_path, format, ranks):
    """Four ranks cut within blocks and groups."""
    weights, tensors = opened(write(tmp_path, format, intermediate_size=256)), load(tmp_path)
    config, less_one = weights.config, format != "auto-round"
    modules = (*MODULES.values(), "model.embed_tokens", "lm_head")
    whole = [
        matrix(tensors, name, 256 if "o_" in name or "down" in name else 128, less_one) for name in modules
    ]
    if "act-order" in format:  # the MLP's channels go in the order of down's groups
        order = np.argsort(tensors[f"{MODULES['down']}.g_idx"], kind="stable")
        whole[4:7] = whole[4][order], whole[5][order], whole[6][:, order]
    for shard in split_model(config, ranks):
        cuts = {role: each.cut for block in shard.config.layers[0] for role, each in block.matrices.items()}
        read = matrices(weights, shard)
        for weight, values, cut in zip(
            read, whole, [*map(cuts.get, ROLES), *[shard.vocab_cut] * 2], strict=True
        ):
            np.testing.assert_allclose(
                weight.dequantize(), values[cut.slices], rtol=3e-7, err_msg=weight.name
            )
        sources = weights.metadata(), WeightMetadata(config, tied=False), RandomWeights(config)
        for source in sources[: 2 if "act-order" in format else 3]:
            assert list(map(form, matrices(source, shard))) == list(map(form, read))
        if format in SCALED_FORMATS and "act-order" not in format:
            assert all(weight.format.group_size for weight in read[:7])


@pytest.mark.parametrize("name", MIXES)
def test_a_mix_has_the_formats_that_its_config_gives_and_its_projections_stay_packed(tmp_path, name):
    q, k, v, o, gate, up, down, embedding, head = matrices(opened(write(tmp_path, name)))
    found = map(common_format, ([q, k, v], [o], [gate, up], [down], [embedding], [head]))
    assert tuple(format if format.group_size else None for format in found) == MIXES[name][1]


@pytest.mark.parametrize(
    ("format", "family", "tp", "text"),
    [
        ("compressed-tensors", "llama", 1, "compressed-tensors FP8 in blocks of 128 x 128 and "),
        ("int8-act-order", "glm", 2, "GPTQ 8-bit in groups of 64 with act-order"),
        ("fp8", "qwen3_5_moe", 1, "FP8 in blocks of 128 x 128"),
    ],
)
def test_they_are_served(tmp_path, format, family, tp, text):
    options = {"model_type": family, "num_hidden_layers": 2 if "3_5" in family else 1}
    folder = write(tmp_path / "packed", format, **options)
    plain = expanded(folder, write(tmp_path / "plain", None, **options))
    with on_ranks(folder, tp, dtype="float32") as (runner, ready):
        assert worst_error(runner, plain, prompt_lengths=(12,)) < 1e-4 and text in ready.summary


@pytest.mark.parametrize(
    ("backend", "bound"), [("cpu", 0.007), pytest.param("emulator", 0.05, marks=pytest.mark.exhaustive)]
)
def test_a_mix_is_served_packed_from_its_embedding_to_its_head(tmp_path, backend, bound):
    folder = write(tmp_path / "packed", "compressed-tensors")
    plain = expanded(folder, write(tmp_path / "plain", None))
    with on_ranks(folder, 1, **BACKENDS[backend]) as (runner, _):
        assert worst_error(runner, plain, prompt_lengths=(12,)) < bound


@pytest.mark.parametrize(
    ("backend", "family", "tp", "bound"),
    [
        ("cpu", "qwen2", 1, 0.007),
        pytest.param("cpu", "qwen3_5_moe", 2, 0.007, marks=pytest.mark.exhaustive),
        pytest.param("emulator", "qwen2", 1, 0.05, marks=pytest.mark.exhaustive),
    ],
)
def test_parts_that_no_one_format_holds_stay_packed(tmp_path, backend, family, tp, bound):
    floats = group("nvfp4", "re:.*(k_proj|in_proj_z|(mlp|shared_expert).up_proj)")
    section = compressed(group("fp8-per-channel", "Linear"), floats, ignore=["re:.*v_proj", "lm_head"])
    options = {"model_type": family, "num_hidden_layers": 2 if "3_5" in family else 1}
    folder = write(tmp_path / "packed", section, **options)
    plain = expanded(folder, write(tmp_path / "plain", None, **options))
    with on_ranks(folder, tp, **BACKENDS[backend]) as (runner, _):
        assert worst_error(runner, plain, prompt_lengths=(12,)) < bound
        if tp == 1:
            loaded = {
                name: each.format for block in runner.decoder.blocks for name, each in block.matrices.items()
            }
            assert [loaded[role] for role in ("q", "k", "gate", "up")] == [Fp8Format(), NVFP4] * 2


@pytest.mark.exhaustive
def test_w8a8_in_only_some_matrices_has_room_for_its_inputs(tmp_path):
    section = compressed(group("nvfp4", "Linear"), group("w8a8", "re:.*down_proj"))
    folder = write(tmp_path / "packed", section)
    plain = expanded(folder, write(tmp_path / "plain", None))
    with on_ranks(folder, 1, **BACKENDS["emulator"]) as (runner, _):
        assert worst_error(runner, plain, prompt_lengths=(12,)) < 0.3


def test_the_last_fp8_block_may_be_short_on_both_sides(tmp_path):
    layer = by_role(opened(write(tmp_path, "fp8", hidden_size=192, intermediate_size=320)).layer(0))
    tensors = load(tmp_path)
    assert tensors[f"{UP}.weight_scale_inv"].shape == (3, 2) and layer.up.format == Fp8Format()
    np.testing.assert_allclose(layer.up.dequantize(), matrix(tensors, UP, 192), rtol=1e-7)
    np.testing.assert_allclose(layer.down.dequantize(), matrix(tensors, MODULES["down"], 320), rtol=1e-7)


def test_other_spellings_of_fp8_scales(tmp_path):
    tensors, name = load(folder := write(tmp_path / "fp8", "fp8")), f"{UP}.weight_scale_inv"
    powers = np.arange(110, 110 + tensors[name].size, dtype=np.uint8).reshape(tensors[name].shape)
    wanted = matrix(tensors | {name: powers}, UP, 128)
    for changes in (
        {name: powers},
        {name: None, f"{UP}.weight_scale": 2 ** (powers[:, None, :, None] - np.float32(127))},
    ):
        assert np.array_equal(by_role(opened(edit(folder, changes)).layer(0)).up.dequantize(), wanted)


def test_4_bit_outputs_that_do_not_fill_a_word(tmp_path):
    section = compressed(group("w4a16", "Linear", "Embedding", symmetric=False))
    weights = opened(write(tmp_path, section, vocab_size=301, tie_word_embeddings=True))
    assert np.array_equal(weights.embedding().dequantize(), matrix(load(tmp_path), "model.embed_tokens", 128))
    assert weights.head() is None and form(weights.metadata().embedding()) == form(weights.embedding())


def test_a_tied_head_that_was_quantized_is_used_without_a_warning(tmp_path, caplog):
    config = json.loads((write(tmp_path, "modelopt") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    assert opened(tmp_path).head().format == MXFP4 and not caplog.records


def test_a_folder_with_only_hf_quant_config_and_scales_that_we_do_not_need(tmp_path, caplog):
    folder = with_config(write(tmp_path / "new", "nvfp4-modelopt"), tmp_path / "old", None)
    side = {
        "quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_*"]}
    }
    (folder / "hf_quant_config.json").write_text(json.dumps(side))
    unused = f"{UP}.input_scale", f"{MODULES['k']}.k_scale", "model.layers.0.self_attn.v_scale"
    with caplog.at_level(logging.INFO):
        weights = opened(edit(folder, dict.fromkeys(unused, np.float32(2))))
    assert not caplog.records and str(weights.config.quantization) == "ModelOpt NVFP4"
    assert list(map(form, matrices(WeightMetadata(weights.config, tied=False)))) == list(
        map(form, matrices(weights))
    )


def test_tensors_settle_a_scheme_where_the_config_names_other_modules(tmp_path):
    section = SECTIONS["modelopt"] | {
        "quantized_layers": {f"old.{name}": own for name, own in MODELOPT_LAYERS.items()}
    }
    del section["quantized_layers"][f"old.{MODULES['o']}"], section["quantized_layers"]["old.lm_head"]
    layers = {name.removeprefix("old."): own for name, own in section["quantized_layers"].items()}
    folder = write(tmp_path / "a", section | {"quantized_layers": layers})
    one, other = (matrices(opened(each)) for each in (folder, with_config(folder, tmp_path / "b", section)))
    assert list(map(form, one)) == list(map(form, other))


def spoiled(value):
    def spoil(tensor):
        bits = tensor.copy().reshape(-1)
        bits.view(np.uint8 if isinstance(value, int) else tensor.dtype)[-1] = value
        return bits.reshape(tensor.shape)

    return spoil


@pytest.mark.parametrize(
    ("format", "suffix", "change", "message"),
    [
        ("fp8", "weight", spoiled(0x7F), "holds a NaN code"),
        ("fp8", "weight", spoiled(0xFF), "holds a NaN code"),
        ("fp8", "weight", lambda codes: codes.view(np.uint8), "is U8, expected F8_E4M3"),
        ("fp8", "weight_scale_inv", spoiled(np.inf), "holds inf"),
        ("fp8", "weight_scale_inv", np.transpose, "has shape"),
        ("fp8", "weight_scale_inv", lambda _: None, "is missing"),
        ("fp8-per-channel", "weight_scale", lambda scales: scales[0], "has shape"),
        ("nvfp4", "weight_scale", spoiled(0x7F), "holds a NaN code"),
        ("nvfp4", "weight_scale", spoiled(0xC0), "holds a negative scale"),
        ("nvfp4", "weight_scale", lambda scales: scales[:, ::2], "has shape"),
        ("nvfp4", "weight_global_scale", spoiled(0.0), "holds 0, expected a scale"),
        ("nvfp4-modelopt", "weight_scale_2", spoiled(np.nan), "holds nan"),
        ("nvfp4-modelopt", "pre_quant_scale", lambda _: np.ones(128, np.float32), ".* has no place"),
        ("mxfp4", "weight_scale", spoiled(0xFF), "holds a NaN code"),
        ("int8", "scales", spoiled(np.nan), "holds nan"),
        ("w8a16", "weight_zero_point", np.transpose, "has shape"),
    ],
)
def test_a_faulty_tensor_is_refused_by_name(tmp_path, format, suffix, change, message):
    name = f"{UP}.{suffix}"
    edit(tmp_path, {name: change(load(write(tmp_path, format, intermediate_size=256)).get(name))})
    with pytest.raises(NybbleError, match=f"{name},? {message}"):
        opened(tmp_path).layer(0)


@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_stacked_experts_are_those_stored_one_by_one(tmp_path, format):
    sizes = {"model_type": "qwen3_moe", "num_experts": 3, "moe_intermediate_size": 256}
    folder, stem = write(tmp_path / "a", format, **sizes), "model.layers.0.mlp.experts"
    tensors, section = load(folder), SCALED_FORMATS["fp8"] if format == "fp8" else {"quant_method": "mxfp4"}
    ends = {
        "weight": "",
        "weight_scale_inv": "_scale_inv",
        "weight_packed": "_blocks",
        "weight_scale": "_scales",
    }
    changes = {name: None for name in tensors if stem in name}
    for (stack, roles), end in product({"gate_up": ("gate", "up"), "down": ("down",)}.items(), ends):
        if f"{stem}.0.down_proj.{end}" in tensors:
            values = np.stack(
                [np.vstack([tensors[f"{stem}.{n}.{role}_proj.{end}"] for role in roles]) for n in range(3)]
            )
            shape = (*values.shape[:2], -1, 16) if end == "weight_packed" else values.shape
            changes[f"{stem}.{stack}_proj{ends[end]}"] = values.reshape(shape)
    weights = opened(edit(with_config(folder, tmp_path / "b", section), changes))
    for (n, expert), role in product(enumerate(by_role(weights.layer(0)).experts), ("gate", "up", "down")):
        wanted = matrix(tensors, f"{stem}.{n}.{role}_proj", expert[role].inputs)
        np.testing.assert_allclose(expert[role].dequantize(), wanted, rtol=1e-7)


def test_convert_keeps_every_byte_and_finds_a_nan_code_in_the_head(tmp_path):
    def convert(name):
        return CliRunner().invoke(nybble, ["convert", str(folder), "--dst-path", str(tmp_path / name)])

    tensors = load(folder := write(tmp_path / "source", "modelopt"))
    assert "ModelOpt FP8 in blocks of 128 x 128 and NVFP4" in convert("copy").output
    copy = load(tmp_path / "copy")
    assert copy.keys() == tensors.keys()
    assert all(
        (copy[name].dtype, copy[name].tobytes()) == (each.dtype, each.tobytes())
        for name, each in tensors.items()
    )
    edit(folder, {"lm_head.weight_scale": spoiled(0xFF)(tensors["lm_head.weight_scale"])})
    result = convert("other")
    assert "lm_head.weight_scale holds a NaN code" in result.output + str(result.exception)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("packings", list(permutations(["auto_round", "auto_round:auto_gptq"])))
def test_symmetric_zeros_are_right_where_the_config_misstates_their_offset(tmp_path, bits, packings):
    true, stated = (AUTO_ROUND | {"bits": bits, "sym": True, "packing_format": each} for each in packings)
    folder = write(tmp_path / "a", true)
    up = by_role(opened(with_config(folder, tmp_path / "b", stated)).layer(0)).up
    assert np.array_equal(up.dequantize(), matrix(load(folder), UP, 128, packings[0] != "auto_round"))


@pytest.mark.parametrize(
    "section",
    [
        {"quant_method": "fp8", "fmt": "float8_e4m3fn", "weight_block_size": [128, 128]},
        {"quant_algo": "FP8_PB"},
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"layers": {"quant_algo": "FP8_BLOCK_SCALES"}}},
    ],
)
def test_other_names_for_fp8_in_blocks(tmp_path, section):
    folder = write(tmp_path / "a", "fp8", intermediate_size=256)
    up = by_role(opened(with_config(folder, tmp_path / "b", section)).layer(0)).up
    np.testing.assert_allclose(up.dequantize(), matrix(load(folder), UP, 128), rtol=1e-7)


def test_a_pattern_that_backtracks_for_ever_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(rules, "MAX_MATCH_SECONDS", 0.02)
    section = FORMATS["gptq"] | {"dynamic": {"-:(.|.|.)*!": {}}}
    config = read_config(with_config(write(tmp_path / "a", None), tmp_path / "b", section))
    with pytest.raises(NybbleError, match=r"pattern .*!' takes over .* to match model\.layers"):
        WeightMetadata(config, tied=False).layer(0)
