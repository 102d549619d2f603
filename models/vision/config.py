"""A vision model's config.json, in its two halves: the language model's settings, and the encoder's.

An encoder is a tower, which is a vision transformer, and a connector that makes embeddings of its output.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from ... import NybbleError
from ..checkpoint.json_file import JsonSettings
from .families import LANGUAGE_FAMILIES, VISION_FAMILIES, Colour, VisionFamily

PREPROCESSOR = "preprocessor_config.json"
TANH_GELUS = ("gelu_pytorch_tanh", "gelu_new")
MAX_LAYERS, LARGEST_HEAD = 1024, 128
MAX_PATCHES = 3072  # twice any published tile's
RESAMPLER_HEAD = 128


@dataclass(frozen=True, slots=True)
class DynamicResolution:
    """An image is one tile, of any shape, and its number of tokens follows from its area."""

    min_pixels: int  # the processor scales an image's area into this range
    max_pixels: int
    frames: int  # of a video, in one patch. An image is repeated as often.
    rope_base: float  # of the tower
    sections: tuple[int, int, int]  # of the language model's pairs: those that turn by time, row and column


@dataclass(frozen=True, slots=True)
class EncoderConfig:
    """A tile is what the encoder takes at once: a part of an image, or all of it made small."""

    family: str  # a key of VISION_FAMILIES
    patch: int  # pixels on a side
    side: int  # of a tile, in pixels. With a resampler a tile has any shape, and about this square's area.
    tokens: int  # the embeddings that a tile becomes; with dynamic resolution, the most
    max_patches: int  # in a tile
    hidden: int  # of an embedding: the language model's width
    layers: int  # that are run
    stored_layers: int
    width: int
    intermediate: int
    heads: int
    table_side: int  # of the square of learned positions
    norm_eps: float
    tanh_gelu: bool
    mean: Colour  # of pixels that run from 0 to 1
    deviation: Colour
    fold: int = 0  # of the pixel shuffle: a token is a square of patches with this side; 0 with a resampler
    by_columns: bool = False  # tokens go down each column, not along each row
    rms_norm: bool = False  # in the layers, in place of LayerNorm
    qk_norm: bool = False  # queries and keys are normed, all heads as one
    qkv_bias: bool = True
    dynamic: DynamicResolution | None = None

    @property
    def layout(self) -> VisionFamily:
        return VISION_FAMILIES[self.family]

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def token_side(self) -> int:
        """In pixels, if patches are folded."""
        return self.fold * self.patch

    @property
    def square_tiles(self) -> bool:
        """Whether every tile has `side` pixels each way."""
        return bool(self.fold) and not self.dynamic

    @property
    def head_sizes(self) -> tuple[int, ...]:
        """Of the tower's attention, and of the resampler's if there is one."""
        return (self.head_size,) if self.fold else (self.head_size, RESAMPLER_HEAD)

    @property
    def class_rows(self) -> int:
        """1 if a class token comes before the patches, and otherwise 0."""
        return int(self.layout.tower.class_token is not None)

    @property
    def max_rows(self) -> int:
        return self.class_rows + self.max_patches

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """The rows and columns of patches in a tile of this many pixels."""
        rows, columns = height // self.patch, width // self.patch
        if self.square_tiles and (height, width) != (self.side, self.side):
            raise NybbleError(f"a tile is {width} x {height} pixels, expected {self.side} x {self.side}")
        if height % self.patch or width % self.patch or not 0 < rows * columns <= self.max_patches:
            raise NybbleError(
                f"a tile is {width} x {height} pixels, expected 1 to {self.max_patches} whole patches of "
                f"{self.patch} x {self.patch}"
            )
        if self.fold and (rows % self.fold or columns % self.fold):
            raise NybbleError(f"a tile is {width} x {height} pixels, expected multiples of {self.token_side}")
        return rows, columns


def language_settings(name: str, written: JsonSettings) -> JsonSettings:
    """As if the language model had a config.json of its own."""
    family = VISION_FAMILIES[name]
    if family.language_key is None:
        _require_minicpmv_2_5(written)
        return JsonSettings(
            {**family.language_defaults, **written.values, "model_type": "llama"}, written.place
        )
    own = written.section(family.language_key)
    # Tools differ on where they put the quantization. Idefics3's head lies outside its language model.
    outer = ["quantization_config", "compression_config", *["tie_word_embeddings"] * (not family.head_prefix)]
    values = {**family.language_defaults, **own.values}
    values |= {key: written.values[key] for key in outer if key in written}
    if (dtype := written.spelling("dtype", "torch_dtype")) in written:
        values["dtype"] = written.values[dtype]
    settings = JsonSettings(values, own.place)
    settings.choice("model_type", LANGUAGE_FAMILIES)
    return settings


def read_vision(folder: Path, name: str, written: JsonSettings, hidden: int) -> EncoderConfig:
    path, section = folder / PREPROCESSOR, written.section("vision_config")
    images = JsonSettings.read(path) if path.exists() else JsonSettings({}, f"{path}: ")
    tower = JsonSettings({**VISION_FAMILIES[name].tower_defaults, **section.values}, section.place)
    vision = read_tower(name, tower, images, hidden)
    if name == "internvl_chat":
        vision = _read_internvl(vision, written, tower)
    elif name == "minicpmv":
        vision = _read_minicpmv(vision, written, images)
    else:
        vision = _folded(vision, written.count("scale_factor", 2), written, "scale_factor")
    if vision.max_patches > MAX_PATCHES or vision.tokens > MAX_PATCHES:
        raise NybbleError(
            f"{written.place}a tile has {vision.max_patches} patches and {vision.tokens} tokens, "
            f"expected at most {MAX_PATCHES}"
        )
    return vision


def read_tower(name: str, tower: JsonSettings, images: JsonSettings, hidden: int) -> EncoderConfig:
    family = VISION_FAMILIES[name]
    heads_key = tower.spelling("num_attention_heads", "num_heads")
    width, heads = tower.count("hidden_size"), tower.count(heads_key)
    if width % (8 * heads) or width > LARGEST_HEAD * heads:
        raise NybbleError(
            f"{tower.place}hidden_size {width} / {heads_key} {heads} gives heads of "
            f"{width / heads:g}, expected a multiple of 8 up to {LARGEST_HEAD}"
        )
    if (intermediate := tower.count("intermediate_size")) % 8:
        raise tower.fault("intermediate_size", "a multiple of 8")
    if tower.count(channels := tower.spelling("num_channels", "in_channels"), 3) != 3:
        raise tower.fault(channels, "3")
    side = tower.count("image_size")
    layers = tower.count(tower.spelling("num_hidden_layers", "depth"), most=MAX_LAYERS)
    patch = tower.count("patch_size", most=min(side, 64))
    for step in ("do_normalize", "do_rescale"):
        if not images.flag(step, True):
            raise images.fault(step, "true")
    if abs(255 * images.positive("rescale_factor", 1 / 255) - 1) > 1e-3:
        raise images.fault("rescale_factor", "1 / 255")
    return EncoderConfig(
        family=name,
        patch=patch,
        side=side,
        tokens=(side // patch) ** 2,
        max_patches=(side // patch) ** 2,
        hidden=hidden,
        layers=layers,
        stored_layers=layers,
        width=width,
        intermediate=intermediate,
        heads=heads,
        table_side=side // patch,
        norm_eps=tower.positive("layer_norm_eps", 1e-6),
        tanh_gelu=tower.choice("hidden_act", ("gelu", *TANH_GELUS)) in TANH_GELUS,
        mean=_read_colour(images, images.spelling("image_mean", "norm_mean"), family.mean, least=0),
        deviation=_read_colour(images, images.spelling("image_std", "norm_std"), family.deviation, 0.01),
    )


def _read_colour(images: JsonSettings, key: str, default: Colour, least: float) -> Colour:
    value = images.values[key] if key in images else list(default)
    listed = value if isinstance(value, list) else [value] * 3
    if len(listed) != 3 or any(type(each) not in (int, float) or not least <= each <= 1 for each in listed):
        raise images.fault(key, f"three numbers from {least} to 1")
    return listed[0], listed[1], listed[2]


def _folded(vision: EncoderConfig, fold: int, written: JsonSettings, key: str) -> EncoderConfig:
    if vision.side % (fold * vision.patch):
        raise written.fault(key, f"a fold that divides {vision.side / vision.patch:g} patches on a side")
    return replace(vision, fold=fold, tokens=vision.max_patches // fold**2)


def _read_internvl(vision: EncoderConfig, written: JsonSettings, tower: JsonSettings) -> EncoderConfig:
    if written.count("force_image_size", vision.side) != vision.side:
        raise written.fault("force_image_size", f"{vision.side}, the size that the positions were learned at")
    if written.positive("downsample_ratio", 0.5) != 0.5:
        raise written.fault("downsample_ratio", "0.5")
    for adapter in ("use_backbone_lora", "use_llm_lora"):
        if written.values.get(adapter):
            raise written.fault(adapter, "0: merge the adapter into the model first")
    chosen = written.values.get("select_layer", -1)  # n is the output of layer n, and -1 of the last
    if type(chosen) is not int or not 0 < abs(chosen) <= vision.layers:
        raise written.fault("select_layer", f"one of the {vision.layers} layers")
    return replace(
        _folded(vision, 2, written, "downsample_ratio"),
        layers=chosen % (vision.layers + 1),
        by_columns=written.choice("ps_version", ("v1", "v2"), "v1") == "v1",
        rms_norm=tower.choice("norm_type", ("rms_norm", "layer_norm"), "rms_norm") == "rms_norm",
        qk_norm=tower.flag("qk_normalization", True),
        qkv_bias=tower.flag("qkv_bias", False),
    )


def _require_minicpmv_2_5(written: JsonSettings) -> None:
    """The first two versions do not say which they are, but only they scale their embeddings."""
    older = "scale_emb" in written or "vision_encoder" in written
    version = written.values.get("version") or ("1 or 2" if older else 2.5)
    if str(version) != "2.5":
        raise NybbleError(
            f"{written.place}this is MiniCPM-V {version}, and only 2.5 (MiniCPM-Llama3-V-2_5) is served"
        )


def _read_minicpmv(vision: EncoderConfig, written: JsonSettings, images: JsonSettings) -> EncoderConfig:
    if vision.hidden % RESAMPLER_HEAD:
        raise written.fault("hidden_size", f"a multiple of the resampler's heads, {RESAMPLER_HEAD}")
    side = images.count("scale_resolution", written.section("slice_config").count("scale_resolution", 448))
    return replace(
        vision,
        side=side,
        tokens=written.count("query_num", 64),
        # Sides are rounded to whole patches, which adds a third to a tile that is a patch and a half high.
        max_patches=-(-3 * side**2 // (2 * vision.patch**2)),
        layers=vision.layers - written.flag("drop_vision_last_layer", True),
    )
