"""Image files, read as a person sees them: upright, in sRGB, and with anything transparent on white."""

import contextlib
import io
from collections.abc import Iterator

from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from tokenwire.errors import RequestError

MAX_IMAGE_BYTES = 24 << 20
MAX_IMAGE_PIXELS = 80_000_000

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # of an animation, the first frame counts
# By EXIF's orientation.
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TURNED_ON_ITS_SIDE = (5, 6, 7, 8)


def upright_size(data: bytes, field: str) -> tuple[int, int]:
    """The width and the height. The limits are checked on the header, before any pixel is decoded."""
    with _opened(data, field) as image:
        is_turned = _orientation(image) in _TURNED_ON_ITS_SIDE
        return (image.height, image.width) if is_turned else image.size


def decode_image(data: bytes, field: str) -> Image.Image:
    """In RGB."""
    with _opened(data, field) as stored:
        turn = _TO_UPRIGHT.get(_orientation(stored))
        image = _in_8_bits(stored if turn is None else stored.transpose(turn))
        alpha = None
        if image.has_transparency_data:
            image = image if image.mode == "LA" else image.convert("RGBA")
            alpha = image.getchannel("A")
        colours = _in_srgb(
            image.convert({"LA": "L", "L": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")), stored.info.get("icc_profile")
        )
        return Image.composite(colours, Image.new("RGB", image.size, "white"), alpha) if alpha else colours


def _orientation(unread: Image.Image) -> int:
    """From the header. Browsers, too, ignore EXIF that is damaged, or that follows a PNG's pixels."""
    try:
        value = Image.Image.getexif(unread).get(ExifTags.Base.Orientation)  # a PNG's own method decodes the pixels
    except Exception:  # Pillow raises many kinds
        return 1
    return value if isinstance(value, int) else 1


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip 16-bit grey, and it leaves a 16-bit PNG's transparent colour unscaled."""
    clear = image.info.get("transparency")
    if image.mode == "RGB" and isinstance(clear, tuple) and max(clear) > 255:
        image.info["transparency"] = tuple(value >> 8 for value in clear)
    if not image.mode.startswith("I"):
        return image
    levels = image.convert("I")
    grey = levels.point([value >> 8 for value in range(1 << 16)], "L")
    if clear is not None:
        grey.putalpha(levels.point([255 * (value != clear) for value in range(1 << 16)], "L"))
    return grey


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    with contextlib.suppress(ImageCms.PyCMSError):  # viewers, too, ignore a profile that does not fit
        if profile and (
            converted := ImageCms.profileToProfile(
                image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
        ):
            return converted
    return image.convert("RGB")


@contextlib.contextmanager
def _opened(data: bytes, field: str) -> Iterator[Image.Image]:
    if len(data) > MAX_IMAGE_BYTES:
        raise too_many_bytes(field)
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        message = f"{field} has an image of more than {MAX_IMAGE_PIXELS:,} pixels: make it smaller"
        raise RequestError(message, field=field) from None
    except UnidentifiedImageError:
        raise RequestError(f"{field} has an image that is not PNG, JPEG, WebP or GIF", field=field) from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise RequestError(f"{field} has a broken image: {str(error)[:100]}", field=field) from None


def too_many_bytes(field: str) -> RequestError:
    return RequestError(f"{field} has an image of more than {MAX_IMAGE_BYTES >> 20} MiB: make it smaller", field=field)
