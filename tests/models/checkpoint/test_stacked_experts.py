"""Experts as transformers 5 saves them give what the same weights give one by one."""

import re

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file, save_file

from nybble import NybbleError
from nybble.models.checkpoint.reader import open_weights
from nybble.models.config import read_config
from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.dev.synthetic.formats import FORMATS
from nybble.tools.quantize.job import Options, quantize
from support.blocks import by_role
from support.ranks import on_ranks
from support.scoring import worst_error
from support.torch_saving import saved, tensor, torch_names

SIZES = {"num_experts_per_tok": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
MODELS = {
    "mixtral": ({"num_local_experts": 3, "intermediate_size": 96}, ("w1", "w3", "w2")),
    "qwen3_moe": (
        {"num_experts": 3, "moe_intermediate_size": 64, "mlp_only_layers": [0]},
        ("gate_proj", "up_proj", "down_proj"),
    ),
}


def stacked(folder, family):
    """The tensors of the model in `folder`, as `save_pretrained(save_original_format=False)` has them."""
    tensors = load_file(folder / "model.safetensors")
    for stem in {name.partition(".experts.")[0] + ".experts" for name in tensors if ".experts." in name}:
        gate, up, down = (
            np.stack([tensors.pop(f"{stem}.{n}.{role}.weight") for n in range(3)])
            for role in MODELS[family][1]
        )
        tensors |= {f"{stem}.gate_up_proj": np.concatenate([gate, up], 1), f"{stem}.down_proj": down}
    return {name.replace("block_sparse_moe", "mlp"): values for name, values in tensors.items()}


def write_pair(place, family):
    plain, stack = (
        write_checkpoint(place / name, model_type=family, **SIZES, **MODELS[family][0]) for name in "ab"
    )
    save_file(stacked(plain, family), stack / "model.safetensors")
    return plain, stack


@pytest.mark.parametrize(("family", "tp"), [("mixtral", 1), ("qwen3_moe", 1), ("mixtral", 2)])
def test_they_are_served_and_planned(family, tp, tmp_path):
    plain, stack = write_pair(tmp_path, family)
    with on_ranks(stack, tp, dtype="float32") as (runner, _):
        assert worst_error(runner, plain, prompt_lengths=(12,)) < 1e-4
    flags = ["--tp", str(tp), "--gpu-memory-gib", "8", "--json"]
    one, other = (CliRunner().invoke(nybble, ["plan", str(folder), *flags]) for folder in (plain, stack))
    assert other.exit_code == 0 and other.stdout.replace(str(stack), str(plain)) == one.stdout


@pytest.mark.parametrize("family", MODELS)
def test_they_quantize_to_the_same_bytes(family, tmp_path):
    (text := tmp_path / "text.txt").write_text("the river runs down to the sea " * 9)
    options = Options(calib_dataset=str(text), calib_samples=2, calib_seqlen=16, eval_samples=1, device="cpu")
    shards = []
    for folder in write_pair(tmp_path, family):
        quantize(str(folder), folder / "out", options)
        shards.append({path.name: path.read_bytes() for path in folder.glob("out/model*")})
    assert shards[0] and shards[0] == shards[1]


def test_stacks_of_packed_integers(tmp_path):
    settings = {"model_type": "qwen3_moe", "quantization_config": FORMATS["w4a16"], **MODELS["qwen3_moe"][0]}
    plain, stack = (write_checkpoint(tmp_path / name, **SIZES, **settings) for name in "ab")
    tensors, stem = load_file(plain / "model.safetensors"), "model.layers.1.mlp.experts"
    changed = {name: values for name, values in tensors.items() if not name.startswith(stem)}
    for suffix in ("packed", "scale"):
        gate, up, down = (
            np.stack([tensors[f"{stem}.{n}.{role}.weight_{suffix}"] for n in range(3)])
            for role in MODELS["qwen3_moe"][1]
        )
        changed |= {
            f"{stem}.gate_up_proj_{suffix}": np.hstack([gate, up]),
            f"{stem}.down_proj_{suffix}": down,
        }
    save_file(changed, stack / "model.safetensors")
    with on_ranks(stack, 1, dtype="float32") as (runner, _):
        assert worst_error(runner, plain, prompt_lengths=(12,)) < 1e-4


def test_a_stack_that_torch_saved_transposed(tmp_path):
    plain, stack = write_pair(tmp_path, "mixtral")
    (stack / "model.safetensors").unlink()
    with torch_names():
        views = {
            name: tensor(
                storage := np.ascontiguousarray(x.T), x.shape, tuple(s // 2 for s in storage.T.strides)
            )
            for name, x in stacked(plain, "mixtral").items()
        }
        (stack / "pytorch_model.bin").write_bytes(saved(views))
    one, other = (
        by_role(open_weights(folder, read_config(folder)).layer(1)).experts[2] for folder in (plain, stack)
    )
    for role in ("gate", "up", "down"):
        np.testing.assert_array_equal(other[role].values, one[role].values)


def test_a_wrong_stack_is_named(tmp_path):
    plain, stack = write_pair(tmp_path, "qwen3_moe")
    tensors, name = stacked(plain, "qwen3_moe"), "model.layers.1.mlp.experts.down_proj"
    faults = {
        f"{name} has shape [2, 128, 64], the config needs [3, 128, 64]": {name: tensors[name][:2]},
        "are one weight, stored twice": load_file(plain / "model.safetensors"),
    }
    for message, change in faults.items():
        save_file(tensors | change, stack / "model.safetensors")
        with pytest.raises(NybbleError, match=re.escape(message)):
            open_weights(stack, read_config(stack))
