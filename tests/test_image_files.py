"""Image files as phones and browsers save them."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.support.vision import file_of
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


def turned(format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return file_of(flag().rotate(90, expand=True), format, exif=exif)


@pytest.mark.parametrize(
    ("data", "left", "right"),
    [
        *((turned(format), RED, WHITE) for format in ("JPEG", "PNG", "WEBP")),
        *((file_of(with_clear_right_half(), format), RED, WHITE) for format in ("PNG", "WEBP", "GIF")),
        (file_of(with_clear_right_half().quantize()), RED, WHITE),
        (file_of(flag().convert("CMYK"), "JPEG"), RED, WHITE),
        (file_of(Image.new("L", (64, 32), 128), "JPEG"), GREY, GREY),
        (file_of(Image.new("I;16", (64, 32), 128 * 257)), GREY, GREY),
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
