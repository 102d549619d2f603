"""Each family's draft layer against the oracle. A wrong one would still give right answers, only slowly."""

import logging

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from nybble import NybbleError
from nybble.gpu.norm import Norm
from nybble.gpu.spans import Span
from nybble.models.checkpoint.reader import open_weights
from nybble.models.config import draft_layer_of, read_config
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.dev.synthetic.formats import FORMATS, SCALED_FORMATS
from support import draft_layers
from support.draft_layers import DRAFTS, IDS, errors, layer_logprobs, started
from support.oracle_draft import draft_logprobs

exhaustive = pytest.mark.exhaustive
EXPERTS = {"moe_intermediate_size": 64}
FAMILIES = {
    "qwen3_5": {},
    "qwen3_5_text": {"tie_word_embeddings": True},
    "qwen3_5_moe": EXPERTS,
    "glm4_moe": EXPERTS | {"use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": EXPERTS,
    "deepseek_v3": EXPERTS,
}
STORED = FORMATS | SCALED_FORMATS


def write(folder, family, format=None, draft_layer=True):
    how = {"quantization_config": STORED[format]} if format else {}
    return write_checkpoint(folder, model_type=family, draft_layer=draft_layer, **FAMILIES[family], **how)


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


@pytest.mark.parametrize("family", FAMILIES)
def test_first_and_later_passes_match_the_oracle(tmp_path, caplog, family):
    assert max(errors(write(tmp_path, family))) < 1e-4
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("family", "format", "stored"),
    [
        ("qwen3_5_moe", "awq", "dense"),  # and the config does not say so
        ("qwen3_5", "nvfp4-modelopt", "dense"),
        ("qwen3_5", "gptq-act-order", True),
        ("glm4_moe", "w4a16", True),
        ("deepseek_v3", "fp8", True),
    ],
)
def test_it_is_read_as_its_own_tensors_are_stored(tmp_path, family, format, stored):
    assert max(errors(write(tmp_path, family, format, stored))) < 1e-4


@pytest.mark.parametrize(
    ("family", "backend", "options", "bound"),
    [
        ("glm4_moe", "cpu", {}, 0.02),
        ("qwen3_5_moe", "cpu", {"tp": 2}, 0.02),
        ("deepseek_v3", "numpy", {"tp": 2}, 1e-4),
        pytest.param("qwen3_5", "emulator", {}, 0.05, marks=exhaustive),
        pytest.param("deepseek_v3", "emulator", {"tp": 2}, 0.05, marks=exhaustive),
    ],
)
def test_kernels_and_ranks_run_it(tmp_path, family, backend, options, bound):
    assert max(errors(write(tmp_path, family), backend, **options)) < bound


def test_the_comparison_sees_each_fault(tmp_path, monkeypatch):
    model, draft = started(folder := write(tmp_path, "qwen3_5"), speculate="mtp")
    fed, wanted = draft.decoder.loaded.draft_input, draft_logprobs(folder, IDS, DRAFTS)
    plain = Norm(np.ones(128, np.float32), 1e-5)
    faults = [  # and the first row that each spoils
        (fed, "halves", fed.halves[::-1], 0),
        (fed, "_norms", fed._norms[::-1], 0),
        (fed, "_final_norms", [plain, fed._final_norms[1]], 0),
        (fed, "_final_norms", [fed._final_norms[0], plain], len(IDS) - 1),
        (draft_layers, "Span", lambda slot, a, b, n: Span(slot, a - (a > 0), b - (a > 0), n), len(IDS) - 1),
    ]
    for owner, name, value, first in faults:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            found = np.abs(layer_logprobs(model, draft.decoder) - wanted).max(axis=1)
        assert found[:first].max(initial=0) < 1e-4 and found[first:].min() > 0.1, name


def test_stacked_experts_and_another_prefix_are_read(tmp_path):
    def stacked(tensors):
        def stack(*parts):
            name = "mtp.layers.0.mlp.experts.{}.{}_proj.weight".format
            return np.stack([np.vstack([tensors.pop(name(n, part)) for part in parts]) for n in range(4)])

        tensors["mtp.layers.0.mlp.experts.gate_up_proj"] = stack("gate", "up")
        tensors["mtp.layers.0.mlp.experts.down_proj"] = stack("down")
        return {name.replace("mtp.", "model.mtp."): each for name, each in tensors.items()}

    wanted = draft_logprobs(folder := write(tmp_path, "qwen3_5_moe"), IDS, DRAFTS)
    rewrite(folder, stacked)
    model, draft = started(folder, speculate="mtp")
    assert np.abs(layer_logprobs(model, draft.decoder) - wanted).max() < 1e-4


def test_copies_of_the_embedding_and_head_are_skipped_and_any_other_tensor_is_refused(tmp_path):
    config, extra = draft_layer_of(read_config(write(tmp_path, "glm4_moe"))), np.ones((320, 128), np.float16)
    copies = {f"model.layers.2.{name}.weight": extra for name in ("embed_tokens", "shared_head.head")}
    rewrite(tmp_path, lambda tensors: tensors | copies)
    open_weights(tmp_path, config)
    rewrite(tmp_path, lambda tensors: tensors | {"model.layers.2.self_attn.sinks": extra})
    with pytest.raises(NybbleError, match=r"layers.2.self_attn.sinks, of shape \[320, 128\], has no place"):
        open_weights(tmp_path, config)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "config.json describes none"),
        ({"model_type": "glm4_moe", "num_nextn_predict_layers": 0}, "config.json describes none"),
        ({"model_type": "qwen3_5", "mtp_num_hidden_layers": 0}, "config.json describes none"),
        ({"model_type": "glm4_moe"}, "model.layers.2.eh_proj is missing. Many quantizers"),
        ({"model_type": "qwen3_5"}, "mtp.fc is missing. Many quantizers"),
    ],
)
def test_a_checkpoint_without_one_is_refused_before_a_device_opens(tmp_path, monkeypatch, settings, message):
    monkeypatch.setattr(draft_layers.start, "backend_for", None)
    with pytest.raises(NybbleError, match=message):
        started(write_checkpoint(tmp_path, **settings), speculate="mtp")
