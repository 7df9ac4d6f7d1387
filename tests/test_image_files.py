"""Image files as phones and browsers save them."""

import random
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile, ImageOps

from tests.support.vision import file_of, noise_image
from tokenwire._common.images import decode_image, upright_size
from tokenwire.errors import RequestError

RED, WHITE, GREY = (255, 0, 0), (255, 255, 255), (128, 128, 128)


def flag():
    """Red on the left, and white on the right."""
    image = Image.new("RGB", (64, 32), WHITE)
    image.paste(RED, (0, 0, 32, 32))
    return image


def with_clear_right_half():
    image = Image.new("RGBA", (64, 32), (0, 0, 0, 0))
    image.paste((*RED, 255), (0, 0, 32, 32))
    return image


def exif_of(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Make] = orientation, "A phone"
    return exif


def turned(format, image=None):
    return file_of((image or flag()).rotate(90, expand=True), format, exif=exif_of(6))


def png_of_16_bits(left, right, clear=()):
    """Pillow writes only grey in 16 bits."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    colour_type, row = {1: 0, 2: 4, 3: 2, 4: 6}[len(left)], np.array([left] * 32 + [right] * 32, ">u2").tobytes()
    chunks = [
        chunk(b"IHDR", struct.pack(">2I5B", 64, 32, 16, colour_type, 0, 0, 0)),
        chunk(b"tRNS", np.array(clear, ">u2").tobytes()) if clear else b"",
        chunk(b"IDAT", zlib.compress((b"\0" + row) * 32)),
        chunk(b"IEND", b""),
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def linear_grey_profile():
    """An ICC profile in which 55 is as bright as sRGB's 128."""
    white = struct.pack(">3i", 63190, 65536, 54061)
    header = struct.pack(">I4xI4s4s4s12x4s28x", 192, 0x02100000, b"mntr", b"GRAY", b"XYZ ", b"acsp") + white
    tags = struct.pack(">I4s2I4s2I", 2, b"wtpt", 156, 20, b"kTRC", 176, 14)
    return header.ljust(128, b"\0") + tags + b"XYZ \0\0\0\0" + white + struct.pack(">4s4xIH2x", b"curv", 1, 256)


@pytest.mark.parametrize(
    ("data", "left", "right"),
    [
        *((turned(format), RED, WHITE) for format in ("JPEG", "PNG", "WEBP")),
        *((file_of(with_clear_right_half(), format), RED, WHITE) for format in ("PNG", "WEBP", "GIF")),
        (file_of(with_clear_right_half().quantize()), RED, WHITE),
        (file_of(flag().convert("CMYK"), "JPEG"), RED, WHITE),
        (file_of(Image.new("L", (64, 32), 128), "JPEG"), GREY, GREY),
        (file_of(Image.new("I;16", (64, 32), 128 * 257)), GREY, GREY),
        *((turned(format, with_clear_right_half()), RED, WHITE) for format in ("PNG", "WEBP")),
        (turned("JPEG", flag().convert("CMYK")), RED, WHITE),
        (turned("PNG", Image.new("I;16", (64, 32), 128 * 257)), GREY, GREY),
        *((file_of(flag(), format, exif=b"Exif\0\0damaged"), RED, WHITE) for format in ("JPEG", "PNG", "WEBP")),
        (file_of(flag(), "MPO", save_all=True, append_images=[noise_image(8, 8)]), RED, WHITE),
        (file_of(flag(), "JPEG", progressive=True, icc_profile=b"damaged"), RED, WHITE),
        (file_of(Image.new("L", (64, 32), 55), icc_profile=linear_grey_profile()), GREY, GREY),
        (file_of(Image.new("LA", (64, 32), (0, 127))), GREY, GREY),
        (png_of_16_bits([65535, 0, 0], [32896] * 3), RED, GREY),
        (png_of_16_bits([65535, 0, 0, 65535], [0] * 4), RED, WHITE),
        (png_of_16_bits([32896, 65535], [0, 0]), GREY, WHITE),
        (png_of_16_bits([32896], [128], clear=[128]), GREY, WHITE),
        (png_of_16_bits([65535, 0, 0], [1000, 2000, 3000], clear=[1000, 2000, 3000]), RED, WHITE),
    ],
    ids=lambda value: "file" if isinstance(value, bytes) else "",
)
def test_the_model_sees_what_a_person_does(data, left, right):
    image = decode_image(data, "field")
    assert image.size == upright_size(data, "field") == (64, 32)
    np.testing.assert_allclose([image.getpixel((8, 16)), image.getpixel((56, 16))], [left, right], atol=6)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (file_of(flag(), "BMP"), "not PNG"),
        (file_of(flag())[:-40], "broken"),
        (file_of(Image.new("1", (9000, 9000))), "pixels"),
    ],
    ids=["format", "cut", "huge"],
)
def test_a_bad_file_is_refused_with_its_field(data, problem):
    with pytest.raises(RequestError, match=f"field has .*{problem}"):
        decode_image(data, "field")


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_turned_as_pillow_turns_it(tmp_path, orientation):
    noise_image(6, 4).save(path := tmp_path / "image.png", exif=exif_of(orientation))
    with Image.open(path) as stored:
        expected = ImageOps.exif_transpose(stored)
    assert upright_size(path.read_bytes(), "field") == expected.size
    np.testing.assert_array_equal(decode_image(path.read_bytes(), "field"), expected)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_the_size_is_read_without_decoding(monkeypatch, format):
    data, loads = file_of(flag(), format), []
    monkeypatch.setattr(ImageFile.ImageFile, "load", loads.append)
    assert upright_size(data, "field") == (64, 32) and not loads


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_damaged_file_is_read_at_its_headers_size_or_refused(format):
    whole, rng, read = file_of(noise_image(16, 8), format, exif=exif_of(6)), random.Random(0), 0
    for place in range(len(whole)):
        data = whole[:place] + bytes([rng.choice([1, 2, 5, 255])]) + whole[place + 1 :]
        try:
            assert upright_size(data, "field") == decode_image(data, "field").size
            read += 1
        except RequestError as error:
            assert error.field == "field"
    assert 0 < read < len(whole)
