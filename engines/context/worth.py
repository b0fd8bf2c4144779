"""Which long texts of a tool loop the model is most likely to need again.

Only the shape of the history decides: what is recent, what later calls name again, and what later
messages repeat. No rule knows a tool's name.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from transcript.messages import Call, as_text

Kind = Literal["result", "argument", "reasoning"]

LONG = 200  # characters; a shorter text is never pruned, and a shorter argument may be a subject

_USE = 2  # what being named again counts for, beside being recent
# Beside a result, the worth of an argument that the model wrote, and is likely to come back to;
# and of one that only copies earlier lines, such as the text to replace.
_WRITTEN, _QUOTED = 4, 0.2
_BULK = 0.5  # a text four times as long is only twice as likely to be needed
_REPEATED = 0.85  # of a text's lines
# A line, less its indent, its mark in a diff and its number in a listing.
_LINE = re.compile(r"^[^\w\n]*+(?:\d++[^\w\n]++)?+(\w.*)", re.MULTILINE)


class Made(NamedTuple):
    """A call, and the place of its message."""

    place: int
    call: Call


@dataclass(eq=False, slots=True)
class Text:
    """A long result, argument or unsigned reasoning. `rank` fills in the last two fields."""

    kind: Kind
    place: int
    made: Made | None
    length: int
    lines: frozenset[str]
    named_at: int | None = None  # the place of the newest later call that has its subject
    worth: float = 0  # which is none if a later call has asked the same again


def lines_of(text: str) -> frozenset[str]:
    return frozenset(map(str.rstrip, _LINE.findall(text) or [text]))


def strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from strings(each)


def rank(texts: Sequence[Text], calls: Sequence[Made], end: int) -> list[Text]:
    """The likeliest first. Both lists are in order, and `end` is past their last place."""
    named = _subjects(calls)
    questions = [(_question(made.call), made) for made in calls]
    asked = {question: made.place for question, made in questions}
    again = {id(made.call) for question, made in questions if asked[question] > made.place}
    lasts = {
        id(call): max([named.get(each, place) for each in strings(call.arguments)], default=place)
        for place, call in calls
    }
    seen = set[str]()
    for text in texts:
        weight = 1 if text.kind != "argument" else _QUOTED if text.lines <= seen else _WRITTEN
        seen |= text.lines
        if text.made is None:
            continue
        place, call = text.made
        if text.kind == "result" and id(call) in again:
            continue
        last = lasts[id(call)]
        text.named_at = last if last > place else None
        text.worth = weight * (1 / (end - text.place) + _USE / (end - max(last, text.place)))
        text.worth /= max(text.length, LONG) ** _BULK
    return sorted(texts, key=lambda text: text.worth)[::-1]


class Shown:
    """The lines of the texts that are kept."""

    def __init__(self) -> None:
        self._places: dict[str, int] = {}

    def add(self, text: Text) -> None:
        for line in text.lines:
            self._places[line] = max(text.place, self._places.get(line, text.place))

    def supersedes(self, text: Text) -> bool:
        """Whether they say nearly all of this one again, and no earlier than it does."""
        never = text.place - 1
        repeated = sum(self._places.get(line, never) > never for line in text.lines)
        return repeated >= _REPEATED * len(text.lines)


def _question(call: Call) -> tuple[str, str]:
    return call.name, as_text(call.arguments)


def _subjects(calls: Sequence[Made]) -> dict[str, int]:
    """The things that the calls work on, such as paths and ids, and where each was last named.

    A value that only one tool is given, or that nearly every call has, is more likely a setting.
    """
    tools, counts, last = defaultdict[str, set[str]](set), Counter[str](), dict[str, int]()
    for place, call in calls:
        for value in {each for each in strings(call.arguments) if 0 < len(each) <= LONG}:
            tools[value].add(call.name)
            counts[value] += 1
            last[value] = place
    common = max(10, 0.9 * len(calls))
    return {v: place for v, place in last.items() if len(tools[v]) > 1 and counts[v] <= common}
