"""Selecting keys by how they begin."""

from typing import Any

from sqlalchemy import ColumnElement, true


def under(key: ColumnElement[Any], prefix: str) -> ColumnElement[bool]:
    """Keys that begin with `prefix`, as a range: it uses the index, and has no wildcards."""
    stem = prefix.rstrip(chr(0x10FFFF))
    if not stem:
        return key >= prefix if prefix else true()
    following = ord(stem[-1]) + 1
    return (key >= prefix) & (key < stem[:-1] + chr(0xE000 if following == 0xD800 else following))
