"""Image files, read as a person sees them: upright, in sRGB, and with anything transparent on white."""

import contextlib
import io
from collections.abc import Iterator

from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from tokenwire.errors import RequestError

MAX_IMAGE_BYTES = 24 << 20
MAX_IMAGE_PIXELS = 80_000_000

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # of an animation, the first frame counts
_TURNED_ON_ITS_SIDE = (5, 6, 7, 8)  # values of EXIF's orientation


def upright_size(data: bytes, field: str) -> tuple[int, int]:
    """The width and the height. The limits are checked on the header, before any pixel is decoded."""
    with _opened(data, field) as image:
        is_turned = image.getexif().get(ExifTags.Base.Orientation) in _TURNED_ON_ITS_SIDE
        return (image.height, image.width) if is_turned else image.size


def decode_image(data: bytes, field: str) -> Image.Image:
    """In RGB."""
    with _opened(data, field) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
            image = image.point(lambda value: value / 257).convert("L")
        alpha = None
        if image.has_transparency_data:
            image = image if image.mode == "LA" else image.convert("RGBA")
            alpha = image.getchannel("A")
        colours = _in_srgb(
            image.convert({"LA": "L", "L": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")), stored.info.get("icc_profile")
        )
        return Image.composite(colours, Image.new("RGB", image.size, "white"), alpha) if alpha else colours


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
