"""Reads the images of chat messages, within limits. Nothing is ever fetched."""

import base64
import io
import os
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unmask.errors import ParameterError, require_extra

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

PART_TYPES = ("image", "image_url")
DETAILS = ("auto", "low", "high", "original")  # OpenAI's. As in vLLM, every image gets the model's own resolution
MAX_IMAGES = 8  # in one conversation
MAX_BYTES = 20 * 2**20  # of one image's file
MAX_PIXELS = 64_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow runs other programs to read some formats


def read_image(part: Mapping[str, Any], number: int) -> "Picture":
    """The upright RGB picture of a content part. `number` names it in errors."""
    require_extra("vision", "PIL")
    from PIL import Image, UnidentifiedImageError

    try:
        source = part.get("image") if part["type"] == "image" else _url_of(part)
        picture = source if isinstance(source, Image.Image) else Image.open(io.BytesIO(_read(source)), formats=FORMATS)
        if not 0 < picture.width * picture.height <= MAX_PIXELS:  # only the header has been read
            raise ValueError(f"it is {picture.width} x {picture.height}, and the limit is 1 to {MAX_PIXELS:,} pixels")
        return _as_shown(picture)
    except UnidentifiedImageError:
        cause = f"it is damaged, or is none of {', '.join(FORMATS)}"
    except Image.DecompressionBombError:
        cause = f"it is past the limit of {MAX_PIXELS:,} pixels"
    except Exception as error:  # noqa: BLE001 - Pillow's decoders raise errors of many types on damaged files
        cause = str(error)
    raise ParameterError("messages", f"image {number} cannot be used: {cause}")


def _url_of(part: Mapping[str, Any]) -> str:
    url = part.get("image_url")
    if isinstance(url, Mapping):
        if url.get("detail") not in (None, *DETAILS):
            raise ValueError(f"detail must be one of {', '.join(DETAILS)}")
        url = url.get("url")
    if not _is_data_url(url):
        raise ValueError(f"image_url takes a data URL (data:image/png;base64,...), not {reprlib.repr(url)}")
    return str(url)


def _is_data_url(source: object) -> bool:
    return isinstance(source, str) and source[:5].lower() == "data:"


def _read(source: Any) -> bytes:
    if _is_data_url(source):
        header, _, payload = source.partition(",")
        if not header.lower().endswith(";base64"):
            raise ValueError("its data URL is not in base64")
        _check_size(len(payload) * 3 // 4 - payload[-2:].count("="))
        try:
            return base64.b64decode(payload)
        except ValueError:
            raise ValueError("its data URL is not valid base64") from None
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"an image is a path, a PIL image or a data URL; got {reprlib.repr(source)}")
    path = Path(source).expanduser()
    if not os.path.isfile(path):
        raise ValueError(f"{str(source)[:200]!r} is not a file, and nothing is fetched")
    _check_size(path.stat().st_size)
    return path.read_bytes()


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"it has {size:,} bytes, and the limit is {MAX_BYTES:,}")


def _as_shown(picture: "Picture") -> "Picture":
    """The picture as a viewer shows it: upright, with 8 bits a channel, and white where it was transparent."""
    from PIL import Image, ImageOps

    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):
        picture = picture.convert("I").point(lambda value: value / 257 + 0.5)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")
