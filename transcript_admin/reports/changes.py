"""What one revision of a message changed in the one before it."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import Literal

Change = tuple[Literal["same", "removed", "added"], str]

_WORD = re.compile(r"\s*\S+|\s+")
_MOST_WORDS = 600  # on each side; matching is cubic at worst, so more are one replacement


def changes(old: str, new: str) -> list[Change]:
    """Word by word. What is the same or removed spells `old`; the same or added, `new`."""
    before, after = _WORD.findall(old), _WORD.findall(new)
    start = _shared(before, after)
    end = _shared(before[start:][::-1], after[start:][::-1])
    found: list[Change] = [
        ("same", "".join(before[:start])),
        *_between(before[start : len(before) - end], after[start : len(after) - end]),
        ("same", "".join(before[len(before) - end :])),
    ]
    return [change for change in found if change[1]]


def _shared(before: list[str], after: list[str]) -> int:
    """How many words both begin with."""
    pairs = enumerate(zip(before, after, strict=False))
    return next((index for index, (old, new) in pairs if old != new), min(len(before), len(after)))


def _between(before: list[str], after: list[str]) -> Iterator[Change]:
    steps = [("replace", 0, len(before), 0, len(after))]
    if max(len(before), len(after)) <= _MOST_WORDS:
        steps = [*SequenceMatcher(None, before, after).get_opcodes()]
    for step, old_start, old_end, new_start, new_end in steps:
        yield "same" if step == "equal" else "removed", "".join(before[old_start:old_end])
        if step != "equal":
            yield "added", "".join(after[new_start:new_end])
