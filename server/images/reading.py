"""An image's file, to what a viewer would show: upright, in RGB, on white."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from io import BytesIO

from PIL import ExifTags, GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from ... import NybbleError

MAX_PIXELS = 8192 * 8192
MAX_SIDE = 32_768  # resizing takes memory by the side, however thin the image
MAX_JPEG_SCANS = 1000  # each is a pass over every pixel, and encoders write about ten
MAX_READS = 200_000  # Pillow walks a file's chunks in Python, which holds up every other thread

Size = tuple[int, int]  # width and height
Content = bytes | Image.Image  # a file, or what a caller in Python has opened

# By how a file begins, whatever its name or type claims. No other decoder of Pillow's sees a client's bytes.
_DECODERS: dict[bytes, Callable[[BytesIO], Image.Image]] = {
    b"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
    b"\x89PNG\r\n\x1a\n": PngImagePlugin.PngImageFile,
    b"RIFF": WebPImagePlugin.WebPImageFile,
    b"GIF8": GifImagePlugin.GifImageFile,
}
_TRANSPOSES = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)
_TOO_LARGE = f"and the limits are {MAX_PIXELS:,} in all and {MAX_SIDE:,} on a side; scale it down"


class ImageRefused(NybbleError):
    """The message continues the image's name, as in "Image 2 ..."."""


class _File(BytesIO):
    """Counts a decoder's reads, to hold it to MAX_READS."""

    reads = 0

    def read(self, size: int | None = -1) -> bytes:
        self.reads += 1
        if self.reads > MAX_READS:
            raise ValueError("it is in far more pieces than any encoder writes")
        return super().read(size)


def read_size(content: Content) -> Size:
    """Of the upright image. Only the header is read."""
    image = _open(content)
    return (image.height, image.width) if _orientation(image) in _SIDEWAYS else image.size


def read_pixels(content: Content) -> Image.Image:
    """Of an animation, the first frame."""
    image = _open(content)
    transpose = _TRANSPOSES.get(_orientation(image))
    try:
        image.load()
        image = _as_rgb(image)
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ImageRefused(f"is corrupt or cut short: {error}") from None
    return image if transpose is None else image.transpose(transpose)


def _open(content: Content) -> Image.Image:
    image = _open_file(content) if isinstance(content, bytes) else content
    width, height = image.size
    if not width * height:
        raise ImageRefused("has no pixels")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise ImageRefused(f"is {width:,} x {height:,} pixels, {_TOO_LARGE}")
    return image


def _open_file(data: bytes) -> Image.Image:
    decoder = next((each for start, each in _DECODERS.items() if data.startswith(start)), None)
    if decoder is None or (data.startswith(b"RIFF") and data[8:12] != b"WEBP"):
        found = f"it begins with {data[:12]!r}" if data else "it is empty"
        raise ImageRefused(f"is not a JPEG, PNG, WebP or GIF file: {found}")
    if decoder is JpegImagePlugin.JpegImageFile and data.count(b"\xff\xda") > MAX_JPEG_SCANS:
        raise ImageRefused(f"is a JPEG of more than {MAX_JPEG_SCANS} scans; save it again")
    try:
        return decoder(_File(data))
    except Image.DecompressionBombError:
        raise ImageRefused(f"has too many pixels, {_TOO_LARGE}") from None
    except Exception as error:
        raise ImageRefused(f"is corrupt or cut short: {error}") from None


def _orientation(image: Image.Image) -> int:
    """Viewers pass over a broken tag. A PNG's own `getexif` would decode it all, to look after the pixels."""
    with suppress(Exception):
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    return 1


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        image = _to_8_bits(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=image)
    return white


def _to_8_bits(grey: Image.Image) -> Image.Image:
    """Pillow's `convert` would clip every level above 255 to white."""
    levels = [round(level / 257) for level in range(1 << 16)]
    if isinstance(clear := grey.info.get("transparency"), int):
        levels[clear] = 255
    scaled = grey.convert("I").point(levels, "L")
    scaled.info.pop("transparency", None)
    return scaled
