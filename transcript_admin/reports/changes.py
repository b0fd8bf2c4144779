"""What one revision of a message changed in the one before it.

From each difference it looks for the nearest place at which both texts agree again. That takes time
in proportion to what differs, where the shortest diff, or `difflib`'s, takes the square or more.
"""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Literal

Change = tuple[Literal["same", "removed", "added"], str]

_WORD = re.compile(r"\s*(?:\w+|\S)|\s+")
_RUNS = (24, 6, 1)  # words that must agree. What lies between is compared again, by the next.
_EFFORT = 200_000  # words of difference; what is left after that is shown as replaced


def changes(old: str, new: str) -> list[Change]:
    """Word by word. What is the same or removed spells `old`; the same or added, `new`."""
    found = _compare(_WORD.findall(old), _WORD.findall(new), _RUNS, iter(range(_EFFORT)))
    runs = groupby((change for change in found if change[1]), lambda change: change[0])
    return [(step, "".join(text for _, text in run)) for step, run in runs]


def _compare(
    old: list[str], new: list[str], runs: tuple[int, ...], effort: Iterator[int]
) -> Iterator[Change]:
    ending = []
    while old and new and old[-1] == new[-1]:
        ending.append(old.pop())
        new.pop()
    here = there = 0
    while runs and here < len(old) and there < len(new):
        if old[here] == new[there]:
            yield "same", old[here]
            here, there = here + 1, there + 1
        else:
            ends = _agreement(old, here, new, there, runs[0], effort)
            yield from _compare(old[here : ends[0]], new[there : ends[1]], runs[1:], effort)
            here, there = ends
    yield "removed", "".join(old[here:])
    yield "added", "".join(new[there:])
    yield "same", "".join(reversed(ending))


def _agreement(
    old: list[str], here: int, new: list[str], there: int, run: int, effort: Iterator[int]
) -> tuple[int, int]:
    """The nearest places from which `run` words are the same, or else both ends."""
    in_old: dict[tuple[str, ...], int] = {}
    in_new: dict[tuple[str, ...], int] = {}
    for ahead, _ in zip(range(max(len(old) - here, len(new) - there)), effort, strict=False):
        left, right = here + ahead, there + ahead
        ours, theirs = tuple(old[left : left + run]), tuple(new[right : right + run])
        if ours == theirs:
            return left, right
        if ours in in_new:
            return left, in_new[ours]
        if theirs in in_old:
            return in_old[theirs], right
        in_old.setdefault(ours, left)
        in_new.setdefault(theirs, right)
    return len(old), len(new)
