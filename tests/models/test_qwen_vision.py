"""Qwen3.5's encoder against float64, and its settings."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from nybble import NybbleError
from nybble.models.checkpoint.reader import open_weights
from nybble.models.config import for_images, read_config
from nybble.models.vision.encoder import Encoder
from nybble.tools.dev.synthetic.decoder import write_checkpoint, write_shards
from nybble.tools.dev.synthetic.vision import write_vision_checkpoint
from support import qwen_vision
from support.devices import open_device, rounding

PREPROCESSOR = "preprocessor_config.json"


@pytest.fixture
def folder(tmp_path):
    return write_vision_checkpoint(tmp_path, "qwen3_5")


def edit(path, section=None, **changes):
    settings = json.loads(path.read_text())
    (settings[section] if section else settings).update(changes)
    path.write_text(json.dumps(settings))


@pytest.mark.parametrize("kind", ["cpu", pytest.param("float16-forward", marks=pytest.mark.exhaustive)])
def test_images_of_any_shape_up_to_the_limit(folder, kind):
    config, device = for_images(read_config(folder), 20), open_device(kind)
    encoder = Encoder(device, config, open_weights(folder, config))
    for size in ((32, 40), (8, 8), (56, 8)):
        pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
        wanted = qwen_vision.embeddings(folder, pixels).reshape(-1, config.hidden)
        error = np.abs(device.read(encoder.encode(pixels)) - wanted).max()
        assert error < (2e-5 if kind == "cpu" else 16 * rounding(device))
    for size, message in (((24, 56), "1 to 80 whole patches"), ((8, 12), "multiples of 8")):
        with pytest.raises(NybbleError, match=message):
            encoder.encode(np.zeros((*size, 3), np.uint8))


@pytest.mark.parametrize(
    ("file", "section", "changes", "message"),
    [
        ("config.json", "vision_config", {"num_position_embeddings": 35}, "a square number"),
        ("config.json", "vision_config", {"out_hidden_size": 8}, "out_hidden_size is 8"),
        ("config.json", "vision_config", {"num_heads": 4}, "num_heads 4 gives heads of 36"),
        ("config.json", "vision_config", {"in_channels": 1}, "in_channels"),
        ("config.json", "vision_config", {"temporal_patch_size": 1}, "patch_embed.proj.weight has shape"),
        ("config.json", "vision_config", {"rope_parameters": {"rope_type": "yarn"}}, "rope_type"),
        ("config.json", "text_config", {"rope_parameters": {"mrope_section": [4, 4]}}, "three counts"),
        (
            "config.json",
            "text_config",
            {"rope_parameters": {"mrope_interleaved": False}},
            "mrope_interleaved",
        ),
        (PREPROCESSOR, None, {"merge_size": 1}, "merge_size is 1, expected 2"),
        (PREPROCESSOR, None, {"do_resize": False}, "do_resize"),
        (PREPROCESSOR, "size", {"longest_edge": 0}, "size.longest_edge is 0"),
    ],
)
def test_what_would_change_the_maths_is_refused_by_name(folder, file, section, changes, message):
    edit(folder / file, section, **changes)
    with pytest.raises(NybbleError, match=message):
        open_weights(folder, read_config(folder))


def test_the_processors_settings_are_found_where_transformers_looks(folder):
    def area():
        dynamic = read_config(folder).vision.dynamic
        return dynamic.min_pixels, dynamic.max_pixels

    assert area() == (256, 16384)
    edit(folder / PREPROCESSOR, max_pixels=9000)
    (combined := folder / "processor_config.json").write_text('{"processor_class": "Qwen3VLProcessor"}')
    assert area() == (256, 9000)
    edit(
        combined, image_processor={"size": {"shortest_edge": 100, "longest_edge": 10**9}, "image_mean": 0.25}
    )
    assert area() == (100, 10**9)
    assert read_config(folder).vision.mean == (0.25,) * 3


def test_the_limit_is_the_flags_unless_the_processor_keeps_below_it(folder, tmp_path_factory):
    assert for_images(read_config(folder), 4096).vision.tokens == 256
    (folder / PREPROCESSOR).unlink()
    config = read_config(folder)
    assert [for_images(config, limit).vision.tokens for limit in (None, 1, 4096)] == [2048, 1, 4096]
    assert for_images(config, 0).vision is None
    with pytest.raises(NybbleError, match="expected 0 to 16384"):
        for_images(config, 16385)
    text = read_config(write_checkpoint(tmp_path_factory.mktemp("text")))
    tiled = read_config(write_vision_checkpoint(tmp_path_factory.mktemp("tiled"), "idefics3"))
    assert for_images(text, 0) is text
    for other in (text, tiled):
        with pytest.raises(NybbleError, match="leave --max-image-tokens out"):
            for_images(other, 64)


@pytest.mark.parametrize("shards", [0, 1, 2])
def test_a_checkpoint_with_no_tower_serves_text(folder, shards):
    if shards:
        tensors = load_file(folder / "model.safetensors")
        (folder / "model.safetensors").unlink()
        write_shards(folder, {name: each for name, each in tensors.items() if "visual" not in name}, shards)
    else:
        edit(folder / "config.json", language_model_only=True)
    assert (config := read_config(folder)).vision is None
    assert not open_weights(folder, config).encoder_tensors()
