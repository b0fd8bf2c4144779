"""Real PNG and PDF files, as each API carries them, and what a provider reads from them."""

import base64
import random
import re
import struct
import zlib

IMAGES = ("image", "image_url", "input_image")
DOCUMENTS = ("document", "file", "input_file")
_FULL_PAGE = 1_600  # tokens, for the largest image that a model is shown


def png(width, height, *, noise=None):
    """Black or, given a seed for `noise`, about a byte a pixel."""
    row = bytes if noise is None else random.Random(noise).randbytes
    pixels = b"".join(b"\0" + row(width) for _ in range(height))
    header = struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(pixels, int(noise is None)), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each))
        for each in chunks
    )


def pdf(pages):
    kids = " ".join(f"{3 + n} 0 R" for n in range(pages))
    objects = [
        "/Type /Catalog /Pages 2 0 R",
        f"/Type /Pages /Kids [{kids}] /Count {pages}",
        *["/Type /Page /Parent 2 0 R /MediaBox [0 0 612 792]"] * pages,
    ]
    text, table = "%PDF-1.4\n", "0000000000 65535 f \n"
    for number, each in enumerate(objects, 1):
        table += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n<< {each} >>\nendobj\n"
    size = len(objects) + 1
    trailer = f"trailer\n<< /Size {size} /Root 1 0 R >>\nstartxref\n{len(text)}\n%%EOF\n"
    return f"{text}xref\n0 {size}\n{table}{trailer}".encode()


def showing(dialect, text, *files):
    """A user's message with these files, and then the text."""
    words = {"type": "input_text" if dialect == "openai-responses" else "text", "text": text}
    return {"role": "user", "content": [*(block(dialect, each) for each in files), words]}


def block(dialect, file):
    is_pdf, data = file.startswith(b"%PDF"), base64.b64encode(file).decode()
    media_type = "application/pdf" if is_pdf else "image/png"
    if dialect == "anthropic":
        source = {"type": "base64", "media_type": media_type, "data": data}
        return {"type": "document" if is_pdf else "image", "source": source}
    url, is_chat = f"data:{media_type};base64,{data}", dialect == "openai-chat"
    if is_pdf:
        named = {"filename": "report.pdf", "file_data": url}
        return {"type": "file", "file": named} if is_chat else {"type": "input_file", **named}
    if is_chat:
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": "input_image", "image_url": url, "detail": "auto"}


def is_media(value):
    return value.get("type") in IMAGES + DOCUMENTS


def found(value, kinds):
    """The blocks of these kinds in messages, also inside tool results."""
    if isinstance(value, list):
        return [each for part in value for each in found(part, kinds)]
    if not isinstance(value, dict):
        return []
    if value.get("type") in kinds:
        return [value]
    return found([value.get("content"), value.get("output")], kinds)


def encoded(value):
    """A block's base64, or nothing if it only points to a file."""
    if isinstance(value, str):
        return value.partition(";base64,")[2]
    if value.get("type") == "base64":
        return value["data"]
    places = ("source", "image_url", "url", "file", "file_data")
    return next((encoded(value[key]) for key in places if value.get(key)), "")


def sides(image):
    """Of a PNG. Any other image passes for one of a megapixel."""
    head = base64.b64decode(encoded(image)[:32])
    return struct.unpack(">II", head[16:24]) if head.startswith(b"\x89PNG") else (1_000, 1_000)


def pages(document):
    return len(re.findall(rb"/Type\s*/Page\b", base64.b64decode(encoded(document))))


def tokens(media):
    if media["type"] in DOCUMENTS:
        return pages(media) * _FULL_PAGE
    width, height = sides(media)
    return min(_FULL_PAGE, 1 + width * height // 750)
