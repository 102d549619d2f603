"""Phi's fused matrices in published formats. test_longrope.py has its two sets of factors."""

import pytest

from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.dev.synthetic.formats import FORMATS, SCALED_FORMATS
from support.ranks import NUMPY, on_ranks
from support.scoring import worst_error

PARTIAL = {"hidden_size": 256, "partial_rotary_factor": 0.75}  # as in Phi-4-mini
HEADS_OF_96 = {"hidden_size": 192, "num_key_value_heads": 2, "sliding_window": 8}


@pytest.mark.parametrize(
    ("format", "sizes"),
    [("awq", PARTIAL), ("gptq-act-order", HEADS_OF_96), ("fp8", PARTIAL), ("fp8", HEADS_OF_96)],
)
def test_fused_matrices_are_split_as_they_are_read(tmp_path, format, sizes):
    how = {**FORMATS, **SCALED_FORMATS}[format]
    folder = write_checkpoint(
        tmp_path, model_type="phi3", num_hidden_layers=1, quantization_config=how, **sizes
    )
    with on_ranks(folder, 1, **NUMPY) as (runner, _):
        assert worst_error(runner, folder, prompt_lengths=(20,)) < 1e-4
