"""Keeping erased text out of what a repeated import adds.

The store keeps nothing of an erased text, not even a digest, which would confirm a guess. But the
file still has the records that it was erased from, and an import compares those with the stored
ones before it reaches anything new. What stands where they have the marker is the text.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from transcript.errors import InvalidInput
from transcript.messages.codec import encode
from transcript.messages.eraser import MARKER, Eraser
from transcript.models import Json

_SHORTEST = 6  # characters; less may be an edit of the file, and would match in ordinary words


class Content(NamedTuple):
    """A message, a note, or a session's metadata and summary."""

    is_message: bool
    value: Json
    summary: str = ""


class Erased:
    """What one import has learnt. It is only ever in memory."""

    def __init__(self) -> None:
        self._erasers: dict[str, Eraser] = {}
        self._records: dict[tuple[str, str], Content] = {}  # those that the texts do not explain

    def __bool__(self) -> bool:
        return bool(self._erasers or self._records)

    def learn(self, original: Content, stored: Content) -> None:
        for text in _texts([*original], [*stored]):
            if len(text) >= _SHORTEST and text not in self._erasers:
                with suppress(InvalidInput):  # no erasure would have taken it
                    self._erasers[text] = Eraser(text)
        if self.applied_to(original) != stored:
            self._records[_name(original)] = stored

    def applied_to(self, record: Content) -> Content:
        if self._records and (copy := self._records.get(_name(record))):
            return copy
        is_message, value, summary = record
        for eraser in self._erasers.values():
            value = eraser.message(value) if is_message else eraser.value(value)
            summary = eraser.text(summary)
        return Content(is_message, value, summary)


def _name(record: Content) -> tuple[str, str]:
    return encode(record.value)[0], record.summary


def _texts(original: Any, stored: Any) -> Iterator[str]:
    if isinstance(original, dict) and isinstance(stored, dict):
        original, stored = [*map(list, original.items())], [*map(list, stored.items())]
    if isinstance(original, list) and isinstance(stored, list) and len(original) == len(stored):
        for pair in zip(original, stored, strict=True):
            yield from _texts(*pair)
    elif isinstance(original, str) and isinstance(stored, str) and MARKER in stored:
        pieces = stored.split(MARKER)
        earliest = _gaps(original, pieces)
        latest = _gaps(original[::-1], [piece[::-1] for piece in reversed(pieces)])
        # Where a piece fits in two places, the gaps beside it are in doubt.
        for (start, end), (after, back) in zip(earliest, reversed(latest), strict=False):
            if (start, end) == (len(original) - back, len(original) - after):
                yield original[start:end]


def _gaps(text: str, pieces: list[str]) -> list[tuple[int, int]]:
    """The spans between the pieces, with each placed as early as it can be. Empty if none fit."""
    first, *middle, last = pieces
    if not (text.startswith(first) and text.endswith(last)):
        return []
    gaps, start, stop = [], len(first), len(text) - len(last)
    for piece in middle:
        end = text.find(piece, start + 1, stop)
        if end < 0:
            return []
        gaps.append((start, end))
        start = end + len(piece)
    return [*gaps, (start, stop)]
