"""The user who wanted InternVL2 and MiniCPM-V in 4 and 8 bits, and got a KeyError from the wrong engine."""

import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from safetensors.numpy import load_file, save_file

from nybble import GenerationConfig, NybbleError, PytorchEngineConfig, TurbomindEngineConfig, pipeline
from nybble.models.config import read_config
from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.vision import write_vision_checkpoint
from nybble.tools.quantize.job import quantize
from support import oracle

IMAGES = [Image.new("RGB", (224, 168), colour) for colour in ("yellow", "navy")]  # of many tiles
ENCODERS = {"internvl_chat": ("vision_model.", "mlp1."), "minicpmv": ("vpm.", "resampler.")}
LOSSES = {"auto_awq": 0.6, "smooth_quant": 0.12}  # in nats, for two layers of random weights
ENGINES = {
    "turbomind": TurbomindEngineConfig(),
    "pytorch": PytorchEngineConfig(),
    "tp": PytorchEngineConfig(tp=2),
}


def tensors_of(folder):
    return {name: it for path in folder.glob("*.safetensors") for name, it in load_file(path).items()}


def unpacked(tensors, source, folder):
    """The source's folder, with the floats that the oracle reads from these AWQ tensors."""
    shutil.copytree(source, folder)
    floats = {name: tensors.get(name) for name in tensors_of(source)}
    for name in [name for name, tensor in floats.items() if tensor is None]:
        floats[name] = np.ascontiguousarray(oracle.matrix(tensors, name.removesuffix(".weight")), np.float32)
    save_file(floats, folder / "model.safetensors")
    return folder


def first_logprobs(folder, engine=None):
    """For each image, by token."""
    with pipeline(str(folder), engine, device="cpu") as pipe:
        asked = GenerationConfig(max_new_tokens=1, logprobs=20, ignore_eos=True)
        return [it.logprobs[0] for it in pipe([("What is this?", image) for image in IMAGES], asked)]


def distance(one, other):
    """A token that is not among the other's likeliest is at most as likely as the last of those."""
    return np.mean([abs(value - other.get(token, min(other.values()))) for token, value in one.items()])


@pytest.fixture(scope="module", params=ENCODERS)
def original(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    write_vision_checkpoint(folder, request.param)
    return folder, ENCODERS[request.param], first_logprobs(folder)


@pytest.mark.parametrize(
    ("command", "engine"),
    [
        ("auto_awq", "tp"),
        ("smooth_quant", "turbomind"),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [("auto_awq", "turbomind"), ("smooth_quant", "pytorch"), ("smooth_quant", "tp")]
        ),
    ],
)
def test_the_language_model_is_quantized_and_still_sees(original, tmp_path, command, engine):
    source, encoder, owed = original
    flags = f"--work-dir {tmp_path} --calib-seqlen 64 --device cpu"
    result = CliRunner().invoke(nybble, f"lite {command} {source} {flags}", catch_exceptions=False)
    assert result.exit_code == 0, result.output

    before, after = tensors_of(source), tensors_of(tmp_path)
    kept = [name for name in before if name.startswith(encoder)]
    assert kept and all(before[name].tobytes() == after[name].tobytes() for name in kept)
    assert sum(tensor.dtype.kind == "i" for tensor in after.values()) >= 5

    got = first_logprobs(tmp_path, ENGINES[engine])
    assert 0 < max(map(distance, got, owed)) < LOSSES[command]
    if command == "auto_awq":  # random weights lose as much to 4 bits as a change of image makes
        owed = first_logprobs(unpacked(after, source, tmp_path / "floats"))
    for own, other in ((0, 1), (1, 0)):
        assert distance(got[own], owed[own]) < 0.5 * distance(got[own], owed[other])


@pytest.mark.exhaustive
def test_qwens_tower_is_carried_over_and_served(tmp_path, options):
    source = write_vision_checkpoint(tmp_path / "source", "qwen3_5")
    quantize(str(source), out := tmp_path / "out", options)
    before, after = tensors_of(source), tensors_of(out)
    assert all(before[name].tobytes() == after[name].tobytes() for name in before if "visual" in name)
    assert read_config(out).vision == read_config(source).vision is not None


def test_a_quantized_language_model_is_refused(tmp_path, options):
    write_vision_checkpoint(source := tmp_path / "source", "internvl_chat")
    config = json.loads((source / "config.json").read_text())
    config["llm_config"]["quantization_config"] = {"quant_method": "awq"}
    (source / "config.json").write_text(json.dumps(config))
    with pytest.raises(NybbleError, match="already quantized, by awq"):
        quantize(str(source), tmp_path / "out", options)
