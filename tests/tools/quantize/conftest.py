import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.quantize.job import Options


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("text") / "text.txt"
    words = ["".join(rng.choice(list("etaoinshrdlucmfwyp"), rng.integers(1, 7))) for _ in range(300)]
    path.write_text("".join(" ".join(rng.choice(words, 12)) + "\n" for _ in range(150)))
    return path


@pytest.fixture(scope="session")
def options(text):
    return Options(calib_dataset=str(text), calib_samples=8, calib_seqlen=64, device="cpu")


@pytest.fixture(scope="session")
def edit():
    def edit(folder, change):
        tensors = load_file(folder / "model.safetensors")
        change(tensors)
        save_file(tensors, folder / "model.safetensors")
        return str(folder)

    return edit


@pytest.fixture(scope="session")
def model(tmp_path_factory, edit):
    """As in trained models, a few channels of each input are far larger than the rest."""

    def add_outliers(tensors):
        for layer in ("model.layers.0", "model.layers.1"):
            for maker, takers in {
                "input_layernorm": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
                "post_attention_layernorm": ["mlp.gate_proj", "mlp.up_proj"],
                "self_attn.v_proj": ["self_attn.o_proj"],
                "mlp.up_proj": ["mlp.down_proj"],
            }.items():
                tensors[f"{layer}.{maker}.weight"][::32] *= 16
                for taker in takers:
                    tensors[f"{layer}.{taker}.weight"][:, ::32] /= 16

    return edit(write_checkpoint(tmp_path_factory.mktemp("model")), add_outliers)
