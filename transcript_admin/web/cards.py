"""An entry cut down to what a page shows of it. The rest is one link away."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime

from transcript import Entry, Message
from transcript.messages import dialect_of, role_of
from transcript_admin.reports.entries import fragments
from transcript_admin.web.query import link
from transcript_admin.web.rendering import clip

ROOM = 8_000  # characters of one message, on a page of many
_PIECES = 24
_LEAST = 200  # characters of a piece, when the message's room is used up
_GIST = 140

Address = Mapping[str, object]  # the parameters that name a message; see `pages.contents`


@dataclass(slots=True)
class Piece:
    kind: str  # a fragment's, or picture
    label: str
    text: str
    hidden: int  # characters
    url: str  # of the whole text, or of the picture

    @property
    def gist(self) -> str:
        return clip(" ".join(self.text[: 4 * _GIST].split()), _GIST)


@dataclass(slots=True)
class Card:
    entry: Entry
    address: Address
    pieces: list[Piece] = field(default_factory=list)
    hidden: int = 0  # pieces


def unstored(message: Message, at: datetime) -> Entry:
    """A message of a draft or of a request, in the form that reports read."""
    return Entry("", 0, "message", role_of(message), message, 1, at, None, False, False, False)


def cards(addressed: Iterable[tuple[Entry, Address]], room: int = ROOM) -> Iterator[Card]:
    tools: dict[str, str] = {}  # by the id of the call, to label its result
    for entry, address in addressed:
        dialect = dialect_of(entry.message)
        tools |= {call.id: call.name for call in dialect.calls(entry.message)}
        answered = (tools.get(result.call_id, "") for result in dialect.results(entry.message))
        found, left = list(fragments(entry)), room
        card = Card(entry, address, hidden=max(0, len(found) - _PIECES))
        for number, (kind, text, subject, picture) in enumerate(found[:_PIECES]):
            if kind in ("result", "error"):
                subject = next(answered, "")
            shown = text[: max(_LEAST, left if kind in ("said", "summary") else left // 3)]
            left -= len(shown)
            url = link("/image" if picture else "/text", **address, n=number)
            kind = "picture" if picture else kind
            card.pieces.append(Piece(kind, clip(subject, 80), shown, len(text) - len(shown), url))
        yield card


def stored(key: str, entries: Iterable[Entry], room: int = ROOM) -> list[Card]:
    return list(cards(((entry, {"key": key, "at": entry.id}) for entry in entries), room))
