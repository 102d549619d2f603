"""Each kind of ordinary file reads as a viewer shows it, and any other is refused by its cause."""

import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from nybble import load_image
from nybble.server.images.reading import ImageRefused, read_pixels, read_size
from nybble.server.images.sources import read_data_url
from support.drawings import data_url, noise, saved

RED, GREEN, BLUE, WHITE, BLACK = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255), (0, 0, 0)
QUARTERS = np.array([[RED, GREEN], [BLUE, BLACK]], np.uint8).repeat(16, 0).repeat(32, 1)


def png(width, height, depth, colour_type, rows=b"", **chunks):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    more = b"".join(chunk(kind.encode(), data) for kind, data in chunks.items())
    return (
        b"\x89PNG\r\n\x1a\n"
        + header
        + more
        + chunk(b"IDAT", zlib.compress(b"\0" + rows))
        + chunk(b"IEND", b"")
    )


def shows_the_quarters(image):
    assert (image.mode, image.size) == ("RGB", (64, 32))
    assert np.abs(np.asarray(image)[8::16, 16::32] - QUARTERS[8::16, 16::32].astype(int)).max() < 12


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        ("RGB", "JPEG", {}),
        ("RGB", "JPEG", {"progressive": True}),
        ("CMYK", "JPEG", {}),
        ("RGB", "PNG", {}),
        ("RGBA", "PNG", {}),
        ("P", "PNG", {}),
        ("RGB", "WEBP", {}),
        ("RGBA", "WEBP", {"lossless": True}),
        ("P", "GIF", {}),
        *(
            ("RGB", kind, {"save_all": True, "append_images": [noise(64, 32)]})
            for kind in ("GIF", "WEBP", "PNG", "MPO")
        ),
    ],
)
def test_formats_and_modes(mode, kind, options):
    shows_the_quarters(read_pixels(saved(Image.fromarray(QUARTERS).convert(mode), kind, **options)))


@pytest.mark.parametrize(
    ("file", "colours"),
    [
        (png(2, 1, 1, 0, b"\x40"), [BLACK, WHITE]),
        (png(2, 1, 8, 0, b"\x10\x80"), [(16,) * 3, (128,) * 3]),
        (png(3, 1, 16, 0, b"\x10\x10\x80\x80\xff\xff"), [(16,) * 3, (128,) * 3, WHITE]),
        (png(2, 1, 16, 0, b"\x10\x10\x00\x10", tRNS=b"\x00\x10"), [(16,) * 3, WHITE]),
        (png(1, 1, 16, 2, b"\xff\xff\x80\x80\x00\x00"), [(255, 128, 0)]),
        (png(2, 1, 16, 4, b"\x10\x10\xff\xff\x00\x00\x00\x00"), [(16,) * 3, WHITE]),
        (png(2, 1, 8, 4, b"\x00\xff\x00\x00"), [BLACK, WHITE]),
        (png(3, 1, 8, 6, bytes([*RED, 255, *BLACK, 0, *BLUE, 51])), [RED, WHITE, (204, 204, 255)]),
        (png(2, 1, 8, 2, bytes([*RED, *GREEN]), tRNS=struct.pack(">3H", *GREEN)), [RED, WHITE]),
        (png(2, 1, 8, 3, b"\0\1", PLTE=bytes([*RED, *BLUE]), tRNS=b"\0\x33"), [WHITE, (204, 204, 255)]),
        (saved(Image.frombytes("RGBA", (2, 1), bytes([*RED, 255, *BLACK, 0])), "GIF"), [RED, WHITE]),
    ],
    ids=lambda value: "",
)
def test_depths_and_transparency(file, colours):
    assert read_pixels(file).tobytes() == bytes(level for colour in colours for level in colour)


# What a camera stores, from EXIF's table of where the stored first row and first column belong.
STORED = {
    1: lambda seen: seen,
    2: lambda seen: seen[:, ::-1],
    3: lambda seen: seen[::-1, ::-1],
    4: lambda seen: seen[::-1],
    5: lambda seen: seen.swapaxes(0, 1),
    6: lambda seen: seen[:, ::-1].swapaxes(0, 1),
    7: lambda seen: seen[::-1, ::-1].swapaxes(0, 1),
    8: lambda seen: seen[::-1].swapaxes(0, 1),
    9: lambda seen: seen,  # which means nothing
}


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_every_orientation_is_undone_once(kind):
    for orientation, store in STORED.items():
        exif = Image.Exif()
        exif[0x112] = orientation
        file = saved(Image.fromarray(store(QUARTERS)), kind, exif=exif)
        assert read_size(file) == (64, 32)
        shows_the_quarters(read_pixels(file))
        shows_the_quarters(read_pixels(load_image(file)))
    shows_the_quarters(read_pixels(saved(Image.fromarray(QUARTERS), kind, exif=b"Exif\0\0nonsense")))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF"])
def test_a_size_is_read_without_decoding(kind, monkeypatch):
    file, loads = saved(noise(30, 20), kind), []
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: loads.append(image))
    assert (read_size(file), loads) == ((30, 20), [])


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (b"", "it is empty"),
        (b"<svg></svg>", "not a JPEG, PNG, WebP or GIF file: it begins with b'<svg>"),
        (b"RIFF\0\0\0\0WAVE", "not a JPEG"),
        *((saved(noise(8, 8), kind), "not a JPEG") for kind in ("BMP", "TIFF", "EPS", "ICO")),
        *((saved(noise(64, 64), kind)[:-200], "cut short") for kind in ("JPEG", "PNG", "WEBP", "GIF")),
        (png(8193, 8192, 1, 0), "8,193 x 8,192 pixels, and the limits are 67,108,864"),
        (png(2**31 - 1, 2**31 - 1, 1, 0), "limits"),
        (png(1, 32769, 1, 0), "32,768 on a side"),
        (saved(noise(8, 8), "JPEG") + b"\xff\xda" * 1000, "scans"),
        (b"\xff\xd8\xff" + bytes(1 << 20), "far more pieces"),
    ],
    ids=lambda value: "",
)
def test_refusals(file, words):
    with pytest.raises(ImageRefused, match=words):
        read_pixels(file)


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF"])
def test_a_damaged_file_is_read_at_its_stated_size_or_refused(kind):
    rng, whole, refused = random.Random(kind), saved(noise(16, 12), kind), 0
    for _ in range(150):
        file = bytearray(whole)
        file[rng.randrange(min(len(file), 200))] ^= 1 << rng.randrange(8)
        try:
            assert read_size(bytes(file)) == read_pixels(bytes(file)).size
        except ImageRefused:
            refused += 1
    assert refused


def test_the_spellings_of_a_data_url():
    data = b"\xfb\xff\xfe" * 30 + b"a"
    heading, letters = data_url(data).split(",")
    for url in [
        f" DATA:;BASE64,{letters}\n",
        f"{heading},{letters.rstrip('=')}",
        f"{heading},{letters[:76]}\r\n{letters[76:]}",
        f"{heading},{letters.replace('+', '-').replace('/', '_')}",
        f"{heading},{letters.replace('+', '%2B').replace('/', '%2f').replace('=', '%3D')}",
    ]:
        assert read_data_url(url) == data
    for url, words in [(f"{heading},a!b北", "not valid base64"), ("data:image/png,abcd", "neither")]:
        with pytest.raises(ImageRefused, match=words):
            read_data_url(url)
