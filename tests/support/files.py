"""Real images and PDFs, as Anthropic's blocks."""

import base64
import random
from io import BytesIO

from PIL import Image


def _source(data, media_type):
    return {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}


def _picture(width, height, seed):
    if seed is None:
        return Image.new("RGB", (width, height))
    return Image.frombytes(
        "RGB", (width, height), random.Random(seed).randbytes(3 * width * height)
    )


def image(width=10, height=10, *, kind="png", seed=None):
    """With a seed it is noise, which does not compress."""
    _picture(width, height, seed).save(data := BytesIO(), kind)
    return {"type": "image", "source": _source(data.getvalue(), f"image/{kind}")}


def pdf(pages=1, *, side=10, seed=None):
    first, *rest = [_picture(side, side, seed)] * pages
    first.save(data := BytesIO(), "pdf", save_all=True, append_images=rest, quality=100)
    return {"type": "document", "source": _source(data.getvalue(), "application/pdf")}
