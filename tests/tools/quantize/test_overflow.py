"""Numbers that are not finite end a run with the layer's name, and leave nothing that passes for a model."""

import numpy as np
import pytest

from nybble import NybbleError
from nybble.quant.weights.stepper import Stepper
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.quantize.job import quantize


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("method", ["awq", "smooth", "rtn"])
@pytest.mark.parametrize("name", ["post_attention_layernorm", "mlp.down_proj"])
def test_finite_weights_whose_every_loss_is_nan(method, name, options, edit, tmp_path):
    def swell(tensors):
        tensors[f"model.layers.1.{name}.weight"][:] = 1e38

    model = edit(write_checkpoint(tmp_path / "model", dtype="bfloat16"), swell)
    with pytest.raises(NybbleError, match=r"layers\.1"):
        quantize(
            model, tmp_path / "out", options, method=method, group_size=None if method == "smooth" else 64
        )
    assert not (tmp_path / "out/config.json").exists()


def test_a_nan_in_the_last_layer_is_refused_before_the_first_is_run(options, edit, tmp_path, monkeypatch):
    def spoil(tensors):
        tensors["model.layers.1.mlp.down_proj.weight"][0, 0] = np.nan

    monkeypatch.setattr(Stepper, "run", lambda *_: pytest.fail("calibration began"))
    with pytest.raises(NybbleError, match=r"down_proj\S* holds nan"):
        quantize(edit(write_checkpoint(tmp_path / "model"), spoil), tmp_path / "out", options)
