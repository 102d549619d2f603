"""Formats, head sizes and RoPE's options, served on the CPU against the float64 oracle."""

import json

import pytest
from click.testing import CliRunner

from nybble import NybbleError
from nybble.models.families.table import FAMILIES
from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.dev.synthetic.formats import FORMATS
from support.ranks import on_ranks
from support.scoring import worst_error

HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}


@pytest.mark.parametrize("format", [name for name in FORMATS if name not in ("w8a8", "smooth-quant")])
@pytest.mark.parametrize("family", ["chatglm", "internlm2"])
def test_4_bit_formats_in_fused_layouts(tmp_path, family, format):
    folder = write_checkpoint(tmp_path, model_type=family, quantization_config=FORMATS[format], **HEADS)
    with on_ranks(folder, 1, dtype="float32") as (runner, _):
        assert worst_error(runner, folder, prompt_lengths=(12,)) < 1e-4


def test_act_order_on_two_ranks(tmp_path):
    folder = write_checkpoint(
        tmp_path, model_type="glm", quantization_config=FORMATS["gptq-act-order"], **HEADS
    )
    with on_ranks(folder, 2, dtype="float32") as (runner, _):
        assert worst_error(runner, folder, prompt_lengths=(12,)) < 1e-4


@pytest.mark.parametrize("format", ["w8a8", "smooth-quant"])
def test_8_bit_formats_in_a_fused_layout(tmp_path, format):
    folder = write_checkpoint(tmp_path, model_type="chatglm", quantization_config=FORMATS[format], **HEADS)
    with on_ranks(folder, 1, dtype="float32") as (
        runner,
        _,
    ):  # a rounding that falls the other way is felt by later tokens
        assert worst_error(runner, folder, prompt_lengths=(12,)) < 0.3


@pytest.mark.parametrize(("family", "size"), [("qwen3", 80), ("glm", 96), ("llama", 256)])
def test_head_sizes(tmp_path, family, size):
    folder = write_checkpoint(tmp_path, model_type=family, head_dim=size)
    with on_ranks(folder, 1, dtype="float32") as (runner, _):
        assert worst_error(runner, folder, prompt_lengths=(12,)) < 1e-4


def test_a_contradicted_format_stops_serving_and_planning(tmp_path):
    folder = write_checkpoint(tmp_path, quantization_config=FORMATS["gptq"])
    with pytest.raises(NybbleError, match="the weights are GPTQ"), on_ranks(folder, 1, model_format="awq"):
        pass
    result = CliRunner().invoke(nybble, ["plan", str(folder), "--model-format", "awq"])
    assert result.exit_code and "the weights are GPTQ" in result.output + str(result.exception)


def test_real_configs_can_be_planned(fixtures):
    """Of the families that are served. The fixtures have others too."""
    configs = sorted(fixtures.glob("shapes/*/config.json"))
    folders = [each.parent for each in configs if json.loads(each.read_text())["model_type"] in FAMILIES]
    assert folders
    for folder in folders:
        result = CliRunner().invoke(nybble, ["plan", str(folder), "--tp", "4", "--gpu-memory-gib", "80"])
        assert result.exit_code == 0, result.output
