"""An entry cut down to what a page shows of it. The rest is one link away."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from markupsafe import Markup

from transcript import Entry
from transcript.messages import dialect_of
from transcript_admin.reports.entries import Fragment, fragments
from transcript_admin.reports.search import divided
from transcript_admin.text import safe
from transcript_admin.web.query import link
from transcript_admin.web.rendering import clip

ROOM = 8_000  # characters of one message, on a page of many
_PIECES = 24
_LEAST = 200  # characters of a piece, when the message's room is used up
_GIST = 140

Span = tuple[int, int]
Address = Mapping[str, object]  # the parameters that name a message; see `pages.contents`


class Found(NamedTuple):
    """The message that a search led to, and its `reports.search.matches`."""

    seq: int
    matches: list[tuple[int, int, int]]


@dataclass(slots=True)
class Piece:
    kind: str  # a fragment's, or picture
    label: str
    text: str
    skipped: int  # characters before the text, to reach a match
    hidden: int  # characters after it
    url: str  # of the whole text, or of the picture
    marked: Markup | None  # the text, if a search matched in this piece

    @property
    def gist(self) -> str:
        return clip(" ".join(self.text[: 4 * _GIST].split()), _GIST)


@dataclass(slots=True)
class Card:
    entry: Entry
    address: Address
    pieces: list[Piece] = field(default_factory=list)
    hidden: int = 0  # pieces


def cards(
    addressed: Iterable[tuple[Entry, Address]], room: int = ROOM, hit: Found | None = None
) -> Iterator[Card]:
    tools: dict[str, str] = {}  # by the id of the call, to label its result
    for entry, address in addressed:
        dialect = dialect_of(entry.message)
        tools |= {call.id: call.name for call in dialect.calls(entry.message)}
        answered = (tools.get(result.call_id, "") for result in dialect.results(entry.message))
        card, left = Card(entry, address), room
        matches = hit.matches if hit and hit.seq == entry.seq else []
        for number, fragment in enumerate(fragments(entry)):
            if fragment.kind in ("result", "error"):
                fragment = fragment._replace(subject=next(answered, ""))
            spans = [(start, end) for where, start, end in matches if where == number]
            is_best = bool(spans) and matches[0][0] == number
            if number >= _PIECES and not is_best:
                card.hidden += 1
                continue
            share = left if fragment.kind in ("said", "summary") else left // 3
            url = link("/image" if fragment.picture else "/text", **address, n=number)
            piece = _piece(fragment, url, room if is_best else max(_LEAST, share), spans, is_best)
            card.pieces.append(piece)
            left -= len(piece.text)
        yield card


def stored(
    key: str, entries: Iterable[Entry], room: int = ROOM, hit: Found | None = None
) -> list[Card]:
    return list(cards(((entry, {"key": key, "at": entry.id}) for entry in entries), room, hit))


def _piece(fragment: Fragment, url: str, room: int, spans: list[Span], is_best: bool) -> Piece:
    """Its beginning or, where that would miss the first of the spans, the stretch around it."""
    first = max(0, spans[0][0] - room // 3) if spans and spans[0][1] > room else 0
    text, label = fragment.text[first : first + room], clip(fragment.subject, 80)
    within = [(max(0, start - first), max(0, end - first)) for start, end in spans]
    is_named = any(start < 0 for start, _ in spans)
    return Piece(
        kind="picture" if fragment.picture else fragment.kind,
        label=_marked(label, [(0, len(label))], is_best) if is_named else label,
        text=text,
        skipped=first,
        hidden=len(fragment.text) - first - len(text),
        url=url,
        marked=_marked(text, within, is_best) if spans else None,
    )


def _marked(text: str, spans: list[Span], is_best: bool) -> Markup:
    """With `is_best`, the first of the spans is where the page opens."""
    html, done = Markup(), 0
    for part, is_match in divided(text, sorted(spans)):
        mark = '<mark class="best">' if is_best and done == spans[0][0] else "<mark>"
        html += Markup(mark + "{}</mark>").format(safe(part)) if is_match and part else safe(part)
        done += len(part)
    return html
