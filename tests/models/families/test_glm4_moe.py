"""GLM-4.5's config, its draft layer, and the two ways in which its shared expert runs."""

import json
import logging
import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from nybble import NybbleError
from nybble.gpu.routing import Router
from nybble.models.checkpoint.reader import open_weights
from nybble.models.config import read_config
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.dev.synthetic.formats import FORMATS
from support.ranks import BACKENDS, on_ranks
from support.scoring import worst_error

SIZES = {"model_type": "glm4_moe", "moe_intermediate_size": 64, "first_k_dense_replace": 0}
SHARED_IN_FLOATS = FORMATS["awq"] | {"modules_to_not_convert": ["layers.0.mlp.shared_experts"]}


@pytest.fixture
def read(tmp_path):
    def read(**settings):
        (tmp_path / "config.json").write_text(
            json.dumps({"model_type": "glm4_moe", "head_dim": 128, **settings})
        )
        return read_config(tmp_path)

    return read


def test_the_defaults_are_those_of_transformers(read):
    config = read()
    (attention, dense), (_, moe) = config.layers[:2]
    assert (len(config.layers), len(dense.channels), dense.experts) == (46, 10944, ())
    assert (attention.rope.pairs, attention.qk_norm, attention.biases) == (32, False, set())
    assert (moe.count, moe.top_k, len(moe.shared.channels), moe.router) == (
        128,
        8,
        1408,
        Router(sigmoid=True),
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_group": 5}, "n_group is 5, expected a number that divides the 128 experts"),
        ({"n_group": 64}, "n_group is 64, expected at most 32"),
        ({"n_group": 4, "topk_group": 5}, "topk_group is 5, expected at most 4"),
        ({"n_group": 32}, "num_experts_per_tok is 8, expected at most 4"),
        ({"scoring_func": "softmax"}, 'scoring_func is "softmax", expected sigmoid'),
        ({"topk_method": "greedy"}, 'topk_method is "greedy", expected noaux_tc'),
        ({"moe_layer_freq": 2}, "moe_layer_freq is 2, expected 1"),
        ({"mlp_layer_types": ["dense"]}, "expected a list of dense or sparse for each of 46 layers"),
        ({"n_shared_experts": 0.5}, "n_shared_experts is 0.5, expected a whole number"),
    ],
)
def test_a_router_that_we_do_not_run_is_refused(read, settings, message):
    with pytest.raises(NybbleError, match=re.escape(message)):
        read(**settings)


@pytest.mark.parametrize(
    ("settings", "backend", "bound", "matmuls"),
    [
        ({}, "numpy", 1e-4, 0),  # it is one more of the stack
        ({"n_shared_experts": 0, "norm_topk_prob": False}, "numpy", 1e-4, 0),
        ({"n_shared_experts": 2}, "numpy", 1e-4, 4),
        ({"quantization_config": SHARED_IN_FLOATS}, "numpy", 1e-4, 2),
        pytest.param(
            {"quantization_config": SHARED_IN_FLOATS}, "emulator", 0.05, 2, marks=pytest.mark.exhaustive
        ),
    ],
)
def test_a_shared_expert_runs_apart_only_if_it_differs(tmp_path, caplog, settings, backend, bound, matmuls):
    folder = write_checkpoint(tmp_path, **SIZES | settings)
    with on_ranks(folder, 1, **BACKENDS[backend]) as (runner, _):
        assert worst_error(runner, folder, prompt_lengths=(20, 2)) < bound
        calls = [call.operation for call in runner.decoder.trace(1)]
    assert calls.count("matmul") == 2 * 3 + 1 + matmuls  # qkv, o and the router of each layer, and the head
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_only_the_draft_layers_that_the_config_names_are_skipped(tmp_path):
    for drafts in (0, 1):
        path = write_checkpoint(tmp_path, **SIZES, num_nextn_predict_layers=drafts) / "model.safetensors"
        save_file(load_file(path) | {"model.layers.2.eh_proj.weight": np.ones((4, 4), np.float16)}, path)
        if drafts:
            open_weights(tmp_path, read_config(tmp_path))
        else:
            with pytest.raises(NybbleError, match="the weights have 3 layers"):
                open_weights(tmp_path, read_config(tmp_path))
