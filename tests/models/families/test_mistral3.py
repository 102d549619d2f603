"""The two decoders that `mistral3` wraps, and Ministral 3's published FP8."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from nybble import NybbleError
from nybble.models.config import read_config
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support.ranks import NUMPY, on_ranks
from support.scoring import worst_error


def read(folder, **inner):
    written = {"model_type": "mistral3", "text_config": inner, "vision_config": {}}
    (folder / "config.json").write_text(json.dumps(written))
    return read_config(folder)


def test_the_wrapped_decoder_has_its_own_defaults(tmp_path):
    config = read(tmp_path, model_type="ministral3")
    own = config.attention_blocks[0]
    assert (len(config.layers), own.position_beta, own.position_span, own.window) == (34, 0.1, 16384, None)
    assert (own.rope.kind, own.rope.attention_factor, config.skips_tower) == ("yarn", 1, True)
    sizes = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    own = read(tmp_path, vocab_size=8, **sizes).attention_blocks[0]
    assert (own.rope.kind, own.position_beta, own.window) == ("default", 0, 4096)
    with pytest.raises(
        NybbleError, match=r'text_config.model_type is "mistral4", expected mistral or ministral3'
    ):
        read(tmp_path, model_type="mistral4")


def test_fp8_with_a_scale_for_each_tensor_beside_a_tower(tmp_path):
    folder = write_checkpoint(tmp_path, model_type="mistral3", num_hidden_layers=1)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scale = np.array(np.abs(tensors[name]).max() / 440, ml_dtypes.bfloat16)
        tensors[name] = (tensors[name] / scale.astype(np.float32)).astype(ml_dtypes.float8_e4m3fn)
        tensors |= {f"{name}_scale_inv": scale, name.replace("weight", "activation_scale"): scale}
    save_file(tensors | {"vision_tower.ln_pre.weight": np.ones(8, np.float16)}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "static",
        "weight_block_size": None,
        "modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"],
    }
    (folder / "config.json").write_text(json.dumps(config))
    with on_ranks(folder, 1, **NUMPY) as (runner, ready):
        assert "FP8" in ready.summary and worst_error(runner, folder, prompt_lengths=(40,)) < 1e-4
