"""Tiles, pixel for pixel, at the published models' sizes.

The table is what the publishers' code made of the same noise: `dynamic_preprocess` of OpenGVLab/InternVL,
`slice_image` of OpenBMB/MiniCPM-V, and `Idefics3ImageProcessorPil` and `Qwen2VLImageProcessorPil`
of transformers 5.27.
"""

import hashlib
import json
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from nybble import NybbleError
from nybble.models.config import read_config
from nybble.server.images.tiling import Idefics3, InternVl, MiniCpm, Qwen, read_tiling
from nybble.tools.dev.synthetic.vision import write_vision_checkpoint
from support.drawings import noise

TILINGS = {
    "internvl": InternVl(448, 1, 12, thumbnail=True),
    "minicpm": MiniCpm(448, 14, 1536, 9),
    "idefics": Idefics3(512, 2048, True, Image.Resampling.LANCZOS),
    "qwen": Qwen(32, 256**2, 4096**2, 2048),
}
PUBLISHED = [
    ("internvl", (1, 1), "1 of 448x448", "e04f7f3b8a2c"),
    ("internvl", (5, 3), "7 of 448x448", "3cdd893da8e9"),
    ("internvl", (1, 3000), "13 of 448x448", "a3445e321fc6"),
    ("internvl", (32768, 1), "13 of 448x448", "5cb06acdbe4a"),
    ("internvl", (9000, 20), "13 of 448x448", "ed9fb74a6ca1"),
    ("internvl", (448, 448), "1 of 448x448", "ad09e5bcae19"),
    ("internvl", (449, 448), "1 of 448x448", "3671df9e09b8"),
    ("internvl", (800, 600), "13 of 448x448", "a30ec5f7d028"),
    ("internvl", (1080, 2400), "11 of 448x448", "3ba5aa6dcbce"),
    ("internvl", (1000, 1000), "10 of 448x448", "685385e986bb"),
    ("minicpm", (1, 1), "1 of 448x448", "e04f7f3b8a2c"),
    ("minicpm", (5, 3), "1 of 574x350", "081d65bf659e"),
    ("minicpm", (9000, 20), "1 of 9450x28", "df219dadfe27"),
    ("minicpm", (448, 448), "1 of 448x448", "ad09e5bcae19"),
    ("minicpm", (449, 448), "1 of 448x448 + 2 of 322x630", "c51f7eebe813"),
    ("minicpm", (800, 600), "5 of 518x392", "9b5bd7cc5b1d"),
    ("minicpm", (1080, 2400), "1 of 294x672 + 8 of 420x476", "85b366192594"),
    ("minicpm", (1000, 1000), "5 of 448x448", "ee3874ea459f"),
    ("idefics", (1, 1), "17 of 512x512", "8969d2aef55b"),
    ("idefics", (5, 3), "13 of 512x512", "003a955b0546"),
    ("idefics", (1, 3000), "5 of 512x512", "6ca8b0288d04"),
    ("idefics", (32768, 1), "5 of 512x512", "f4eafabaff68"),
    ("idefics", (9000, 20), "5 of 512x512", "87b71c8f0906"),
    ("idefics", (448, 448), "17 of 512x512", "c03bec42740a"),
    ("idefics", (449, 448), "17 of 512x512", "ae2f91015d60"),
    ("idefics", (800, 600), "13 of 512x512", "c5f6ad887853"),
    ("idefics", (1080, 2400), "9 of 512x512", "f0a6d98aec20"),
    ("idefics", (1000, 1000), "17 of 512x512", "828ec03e2a22"),
    ("qwen", (1, 1), "1 of 256x256", "d5cc31b1c69a"),
    ("qwen", (5, 3), "1 of 352x224", "e5fee6cb6e29"),
    ("qwen", (3, 600), "1 of 32x3648", "1b1eb06cf005"),
    ("qwen", (4000, 20), "1 of 4000x32", "a1d7c86286a0"),
    ("qwen", (272, 304), "1 of 256x320", "ef64652af0a8"),
    ("qwen", (800, 600), "1 of 800x608", "0d56a1afaee4"),
    ("qwen", (1920, 1080), "1 of 1920x1088", "b8285816f922"),
    ("qwen", (1080, 2400), "1 of 960x2144", "2223111a3dea"),
]
SIDES = st.floats(0, 15).map(lambda power: int(2**power))


@pytest.mark.parametrize(("family", "size", "shapes", "digest"), PUBLISHED)
def test_tiles_are_the_publishers(family, size, shapes, digest):
    tiles = TILINGS[family].layout(size).cut(noise(*size))
    runs = groupby(f"{tile.width}x{tile.height}" for tile in tiles)
    assert " + ".join(f"{len(list(run))} of {shape}" for shape, run in runs) == shapes
    assert hashlib.sha256(b"".join(tile.pixels for tile in tiles)).hexdigest()[:12] == digest


@given(st.sampled_from(list(TILINGS.values())), SIDES, SIDES, st.none() | st.integers(1, 128))
def test_any_size_gives_tiles_that_the_encoder_takes(tiling, width, height, most):
    layout = tiling.layout((width, height), most)
    tiles = sum(grid.columns * grid.rows for grid in layout.grids)
    assert layout.text.count(tiling.markers[0]) == tiles <= (1 if most == 1 else (most or 16) + 1)
    for grid in layout.grids:
        assert min(map(min, grid.sizes)) > 0
        across, down = grid.sizes[-1][0] / grid.columns, grid.sizes[-1][1] / grid.rows
        if isinstance(tiling, MiniCpm):
            assert (across % 14, down % 14) == (0, 0) and across * down <= 1536 * 14**2
        elif isinstance(tiling, Qwen):
            assert (across % 32, down % 32) == (0, 0)
            assert across * down / 32**2 == layout.tile_tokens <= min(256 * (most or 8), 2048)
        else:
            assert across == down == tiling.side


def test_a_tiles_digest_covers_its_shape_and_every_pixel():
    def digest(image):
        return TILINGS["minicpm"].layout(image.size).cut(image)[0].digest

    wide, tall, marked = (Image.new("RGB", size) for size in ((896, 224), (224, 896), (896, 224)))
    marked.putpixel((895, 223), (0, 0, 1))
    assert len({digest(wide), digest(wide.copy()), digest(tall), digest(marked)}) == 3


@pytest.mark.parametrize(
    ("family", "config", "processor", "expected"),
    [
        ("internvl_chat", {"max_dynamic_patch": 6, "min_dynamic_patch": 2}, {}, InternVl(56, 2, 6, True)),
        (
            "internvl_chat",
            {"dynamic_image_size": False, "use_thumbnail": False},
            {},
            InternVl(56, 1, 1, False),
        ),
        ("internvl_chat", {"max_dynamic_patch": 0}, {}, "max_dynamic_patch is 0"),
        ("minicpmv", {}, {"max_slice_nums": 4}, MiniCpm(56, 14, 24, 4)),
        ("minicpmv", {"slice_mode": False}, {}, MiniCpm(56, 14, 24, 1)),
        ("idefics3", {}, {"size": {"longest_edge": 192}, "resample": 3}, Idefics3(64, 192, True, 3)),
        ("idefics3", {}, {"do_resize": False, "do_image_splitting": False}, Idefics3(64, None, False, 1)),
        ("idefics3", {}, {"max_image_size": {"longest_edge": 32}}, "longest_edge is 32, expected 64"),
        ("idefics3", {}, {"resample": 9}, "resample is 9"),
        ("qwen3_5", {}, {"min_pixels": 64, "resample": 2}, Qwen(8, 64, 16384, 256, 2)),
    ],
)
def test_a_checkpoints_settings_are_honoured_or_refused(tmp_path, family, config, processor, expected):
    write_vision_checkpoint(tmp_path, family, **config)
    path = tmp_path / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | processor))
    if isinstance(expected, str):
        with pytest.raises(NybbleError, match=expected):
            read_tiling(tmp_path, read_config(tmp_path).vision)
    else:
        assert read_tiling(tmp_path, read_config(tmp_path).vision) == expected
