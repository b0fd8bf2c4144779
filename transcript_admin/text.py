"""Text for people, in a terminal or a page. It imports nothing of ours, so help stays instant."""

import re

_UNSAFE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def cut(text: str, most: int) -> str:
    return text if len(text) <= most else text[:most] + "…"


def safe(text: str) -> str:
    """Text that cannot steer a terminal: whatever could is spelled out."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def safe_line(text: str) -> str:
    return safe(text).replace("\n", "\\n")
