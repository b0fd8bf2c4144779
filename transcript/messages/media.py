"""What images and documents measure. Only their headers are read, and damage gives None."""

import math
from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from io import BytesIO
from typing import TypeVar

from transcript.messages.parts import Image, Media

PDF = "application/pdf"
FILE_TOKENS = 2_000  # an image of unknown size, and the least for any other file

# As Anthropic documents it, which is more than OpenAI charges for most images.
_PIXELS_PER_TOKEN, _LONGEST_SIDE, _LEAST_TOKENS = 750, 1568, 85
_PAGE_TOKENS = 2_500  # its text, and a picture of it
_BYTES_PER_TOKEN = {"text": 3, "audio": 500, "video": 500}  # size stands in for content
_BYTES_PER_OTHER_TOKEN = 25
_REMEMBERED = 1_000  # files

_T = TypeVar("_T")


def _read_once(read: Callable[[Media], _T]) -> Callable[[Media], _T]:
    """A message's traits and its tokens both ask. A file is known by its hash, and is not held."""
    known: dict[tuple[int, int, str], _T] = {}

    @wraps(read)
    def remembered(file: Media) -> _T:
        key = hash(file.data), len(file.data), file.media_type
        with suppress(KeyError):
            return known[key]
        if len(known) >= _REMEMBERED:
            known.clear()
        return known.setdefault(key, read(file))

    return remembered


def tokens_of(file: Media) -> int:
    if isinstance(file, Image):
        if (size := size_of(file)) is None:
            return FILE_TOKENS
        pixels = math.prod(size) * min(1, _LONGEST_SIDE / max(size)) ** 2
        return max(_LEAST_TOKENS, math.ceil(pixels / _PIXELS_PER_TOKEN))
    if pages := pages_of(file):
        return pages * _PAGE_TOKENS
    rate = _BYTES_PER_TOKEN.get(file.media_type.partition("/")[0], _BYTES_PER_OTHER_TOKEN)
    return max(FILE_TOKENS, decoded_bytes(file.data) // rate)


@_read_once
def size_of(image: Media) -> tuple[int, int] | None:
    """Its width and height, in pixels."""
    if not image.data:
        return None
    from PIL import GifImagePlugin, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

    try:
        data = b64decode(image.data)
    except ValueError:
        return None
    # The formats that providers take. `Image.open` would warn of a size that we never unpack.
    for reader in (
        PngImagePlugin.PngImageFile,
        JpegImagePlugin.JpegImageFile,
        GifImagePlugin.GifImageFile,
        WebPImagePlugin.WebPImageFile,
    ):
        with suppress(Exception):  # another format, or damage
            return reader(BytesIO(data)).size
    return None


def is_pdf(file: Media) -> bool:
    return file.media_type == PDF or file.data.startswith("JVBERi0")  # "%PDF-"


def decoded_bytes(base64: str) -> int:
    return len(base64) * 3 // 4


@_read_once
def pages_of(file: Media) -> int | None:
    if not is_pdf(file):
        return None
    from pypdf import PdfReader

    try:
        return len(PdfReader(BytesIO(b64decode(file.data))).pages)
    except Exception:
        return None
