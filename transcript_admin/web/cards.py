"""An entry cut down to what a page shows of it. The rest is one link away."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime

from transcript import Entry, Message
from transcript.messages import Extra, Media, as_text, dialect_of, role_of
from transcript_admin.reports.entries import IMAGE_TYPES, Fragment, fragments
from transcript_admin.web.query import link
from transcript_admin.web.rendering import clip, pretty

ROOM = 8_000  # characters of one message, on a page of many
_PIECES = 24
_LEAST = 200  # characters of a piece, when the message's room is used up
_GIST = 140

Address = Mapping[str, object]  # the parameters that name a message; see `pages.contents`


@dataclass(slots=True)
class RequestMessage:
    kind: str  # said, thinking, call, result, error, image, file, summary or details
    label: str
    text: str
    hidden: int  # characters
    url: str | None  # of the whole text, or of the image

    @property
    def gist(self) -> str:
        return clip(" ".join(self.text[: 4 * _GIST].split()), _GIST)


@dataclass(slots=True)
class Card:
    entry: Entry
    address: Address
    pieces: list[RequestMessage] = field(default_factory=list)
    hidden: int = 0  # pieces


def unstored(message: Message, at: datetime) -> Entry:
    """A message of a draft or of a request, in the form that reports read."""
    return Entry("", 0, "message", role_of(message), message, 1, at, None, False, False, False)


def texts(entry: Entry) -> list[Fragment]:
    """Its fragments, and whatever else a model is sent of it. It is never empty."""
    found = list(fragments(entry))
    if entry.kind == "message":
        if not found and dialect_of(entry.message).signed(entry.message):
            found.append(Fragment("thinking", "Encrypted: only the provider can read it."))
        for part in dialect_of(entry.message).all_parts(entry.message):
            if isinstance(part, Extra):
                found.append(Fragment("details", as_text(part.value)))
            elif type(part) is Media:
                found.append(Fragment("file", part.media_type or part.url))
    return found or [Fragment("details", pretty(entry.message))]


def cards(addressed: Iterable[tuple[Entry, Address]], room: int = ROOM) -> Iterator[Card]:
    tools: dict[str, str] = {}  # by the id of the call, to label its result
    for entry, address in addressed:
        dialect = dialect_of(entry.message)
        tools |= {call.id: call.name for call in dialect.calls(entry.message)}
        answered = (tools.get(result.call_id, "") for result in dialect.results(entry.message))
        images = enumerate(dialect.images(entry.message))
        found, left = texts(entry), room
        card = Card(entry, address, hidden=max(0, len(found) - _PIECES))
        for number, (kind, text, subject) in enumerate(found[:_PIECES]):
            if kind == "image":
                index, image = next(images)
                held = image.data and image.media_type in IMAGE_TYPES
                url = link("/image", **address, n=index) if held else None
                card.pieces.append(
                    RequestMessage(kind, "", clip(image.url or image.media_type), 0, url)
                )
                continue
            if kind in ("result", "error"):
                subject = next(answered, "")
            shown = text[: max(_LEAST, left if kind in ("said", "summary") else left // 3)]
            left -= len(shown)
            url = link("/text", **address, n=number)
            card.pieces.append(
                RequestMessage(kind, clip(subject, 80), shown, len(text) - len(shown), url)
            )
        yield card


def stored(key: str, entries: Iterable[Entry], room: int = ROOM) -> list[Card]:
    return list(cards(((entry, {"key": key, "at": entry.id}) for entry in entries), room))
