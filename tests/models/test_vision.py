"""Reading vision models: their configs and tensors, what is refused, and their memory and graphs."""

import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from nybble import NybbleError
from nybble.gpu.counting import CountingCpuDevice, CountingKernelDevice
from nybble.gpu.cuda.device import KernelDevice
from nybble.gpu.driver import DeviceError
from nybble.gpu.emulator.driver import EmulatedDriver
from nybble.gpu.formats.int4 import Int4Weight
from nybble.models.checkpoint.metadata import WeightMetadata
from nybble.models.checkpoint.random_weights import RandomWeights
from nybble.models.checkpoint.reader import open_weights
from nybble.models.config import read_config
from nybble.models.vision.encoder import Encoder
from nybble.models.vision.families import VISION_FAMILIES
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.dev.synthetic.vision import write_vision_checkpoint
from support.blocks import by_role
from support.devices import CAPACITY, open_device

every_family = pytest.mark.parametrize("family", VISION_FAMILIES)


def edit(path, section=None, **changes):
    settings = json.loads(path.read_text())
    (settings[section] if section else settings).update(changes)
    path.write_text(json.dumps(settings))


def encoder_on(device, folder):
    config = read_config(folder)
    return Encoder(device, config, open_weights(folder, config))


def view(folder, seed=0):
    side = read_config(folder).vision.side
    return np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8)


@every_family
def test_a_quantized_language_model_leaves_the_encoder_in_floats(tmp_path, family, caplog):
    config = read_config(write_vision_checkpoint(tmp_path, family, group_size=64))
    weights, stored = open_weights(tmp_path, config), load_file(tmp_path / "model.safetensors")
    assert isinstance(by_role(weights.layer(1)).down, Int4Weight)
    language = {name for name in stored if name.startswith((config.names.body, config.names.head))}
    assert weights.encoder_tensors().keys() == stored.keys() - language
    assert not caplog.records


def test_layers_past_the_selected_one_are_kept_for_a_copy(tmp_path):
    config = read_config(write_vision_checkpoint(tmp_path, "internvl_chat", select_layer=-2))
    assert config.vision.layers == 1
    assert "vision_model.encoder.layers.1.ls1" in open_weights(tmp_path, config).encoder_tensors()


@pytest.mark.parametrize(
    ("family", "section", "changes", "message"),
    [
        ("minicpmv", None, {"version": 2.6}, "MiniCPM-V 2.6, and only 2.5"),
        ("minicpmv", None, {"version": None, "scale_emb": 12}, "MiniCPM-V 1 or 2,"),
        ("minicpmv", None, {"query_num": 10**9}, "at most 3072"),
        ("internvl_chat", "llm_config", {"model_type": "phi3"}, 'llm_config.model_type is "phi3"'),
        ("internvl_chat", "llm_config", {"hidden_act": "relu"}, "llm_config.hidden_act"),
        ("internvl_chat", None, {"force_image_size": 112}, "force_image_size is 112, expected 56"),
        ("internvl_chat", None, {"downsample_ratio": 0.25}, "downsample_ratio"),
        ("internvl_chat", None, {"select_layer": -3}, "one of the 2 layers"),
        ("internvl_chat", None, {"use_llm_lora": 16}, "merge the adapter"),
        ("internvl_chat", "vision_config", {"hidden_act": "quick_gelu"}, "vision_config.hidden_act"),
        ("idefics3", None, {"scale_factor": 3}, "divides 4 patches"),
        ("idefics3", None, {"vision_config": []}, "expected an object"),
        ("idefics3", "vision_config", {"num_attention_heads": 3}, "heads of 42.6"),
        ("idefics3", "vision_config", {"num_channels": 1}, "num_channels"),
        ("idefics3", "vision_config", {"num_hidden_layers": 1}, "layers.1.* has no place in the encoder"),
        ("idefics3", "vision_config", {"num_hidden_layers": 3}, "layers.2.* is missing"),
        ("idefics3", "vision_config", {"image_size": 96}, "position_embedding.weight has shape"),
    ],
)
def test_what_would_change_the_maths_is_refused_by_name(tmp_path, family, section, changes, message):
    edit(write_vision_checkpoint(tmp_path, family) / "config.json", section, **changes)
    with pytest.raises(NybbleError, match=message):
        open_weights(tmp_path, read_config(tmp_path))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("mlp1.1.qweight", 0, "runs only in 16 bits"), ("mlp1.0.bias", np.nan, "mlp1.0.bias holds nan")],
)
def test_a_quantized_or_damaged_encoder_is_refused(tmp_path, name, value, message):
    path = write_vision_checkpoint(tmp_path, "internvl_chat") / "model.safetensors"
    save_file(load_file(path) | {name: np.full(512, value, np.float16)}, path)
    with pytest.raises(NybbleError, match=message):
        encoder_on(open_device("cpu"), tmp_path)


def test_pixels_are_normalised_as_the_preprocessors_config_says(tmp_path):
    pixels = view(write_vision_checkpoint(tmp_path, "idefics3")) // 2 * 2
    wanted = encoder_on(open_device("cpu"), tmp_path).encode(pixels)
    edit(
        path := tmp_path / "preprocessor_config.json", image_mean=[0.25, 0.5, 0.5], image_std=[0.25, 0.5, 0.5]
    )
    pixels[..., 0] //= 2
    assert np.abs(encoder_on(open_device("cpu"), tmp_path).encode(pixels) - wanted).max() < 1e-4
    edit(path, image_std=[0, 1, 1])
    with pytest.raises(NybbleError, match="image_std"):
        read_config(tmp_path)


@pytest.mark.parametrize(
    ("family", "size"), [("idefics3", (64, 32)), ("minicpmv", (14, 15)), ("minicpmv", (70, 70))]
)
def test_a_view_of_the_wrong_size_is_refused(tmp_path, family, size):
    encoder = encoder_on(open_device("cpu"), write_vision_checkpoint(tmp_path, family))
    with pytest.raises(NybbleError, match=f"a tile is {size[1]} x {size[0]} pixels"):
        encoder.encode(np.zeros((*size, 3), np.uint8))


@every_family
def test_the_plan_counts_every_byte_from_the_config_alone(tmp_path, family):
    config, driver = read_config(write_vision_checkpoint(tmp_path, family)), EmulatedDriver()
    cpu, card = open_device("cpu"), KernelDevice(driver, np.float16, CAPACITY)
    dry_cpu, dry_card = CountingCpuDevice(CAPACITY), CountingKernelDevice(driver.card, np.float16, CAPACITY)
    for device, dry in ((cpu, dry_cpu), (card, dry_card)):
        encoder_on(device, tmp_path).encode(view(tmp_path))
        Encoder(dry, config, WeightMetadata(config, tied=False))
    assert (cpu.used_bytes, card.memory.used_bytes) == (dry_cpu.used_bytes, dry_card.used_bytes)
    assert np.isfinite(Encoder(cpu, config, RandomWeights(config)).encode(view(tmp_path))).all()


@pytest.mark.parametrize("fault", [None, "disagrees", "cannot be captured"])
def test_a_view_is_one_replay_unless_the_graph_is_at_fault(tmp_path, caplog, monkeypatch, fault):
    class Driver(EmulatedDriver):
        def capture(self, enqueue):
            if fault == "cannot be captured":
                raise DeviceError("out of memory")
            return super().capture((lambda: None) if fault else enqueue)

    write_vision_checkpoint(tmp_path, "idefics3", tower={"num_hidden_layers": 1})
    encoder = encoder_on(device := KernelDevice(Driver(), np.float16, CAPACITY), tmp_path)
    assert encoder.capture(checked=True) == (fault is None)
    assert fault in caplog.text if fault else not caplog.records
    if not fault:
        monkeypatch.setattr(device, "matmul", None)
    wanted = encoder_on(open_device("cpu"), tmp_path).encode(view(tmp_path, 5))
    assert np.abs(device.read(encoder.encode(view(tmp_path, 5))) - wanted).max() < 0.01


def test_a_text_only_engine_imports_nothing_for_images(tmp_path):
    script = """if True:
        import sys
        from nybble.server.engine.startup.start import EngineOptions, start_runner
        start_runner(EngineOptions(folder=sys.argv[1], device="cpu"))
        print([name for name in sys.modules if "vision" in name])
    """
    ran = subprocess.run([sys.executable, "-c", script, write_checkpoint(tmp_path)], capture_output=True)
    assert ran.stdout == b"[]\n", ran.stderr
