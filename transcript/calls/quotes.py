"""Recalled passages in the record of a request: references, which last as long as their sources.

In the record's text, a character that it does not otherwise use stands for each passage. The
request maps that character to a `Source`.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from sqlalchemy import Connection

from transcript.ids import seq_of
from transcript.log import entries, heads
from transcript.log.heads import Head
from transcript.messages import said
from transcript.messages.codec import decode
from transcript.messages.eraser import MARKER
from transcript.messages.parts import strings
from transcript.models import Json, Message, Quote

OPENING, CLOSING = "<recalled>\n", "</recalled>"  # the host breaks up a closing in a passage
_PRIVATE_USE = range(0xF0000, 0x110000)


class Source(NamedTuple):
    session_key: str | None  # None for the call's own conversation, which an import may rename
    entry_id: str
    revision: int
    start: int
    end: int
    length: int  # of all that the message says, by which to tell that an erasure has moved it


def take_out(message: Message, passages: Iterable[tuple[str, Source]]) -> Json:
    """Replace the passages in a message, if it has any. Returns the source of each mark."""
    places = [(holder, name) for holder, name in strings(message) if OPENING in holder[name]]
    if not places:
        return {}
    used = {character for holder, name in strings(message) for character in set(holder[name])}
    marks = (mark for mark in map(chr, _PRIVATE_USE) if mark not in used)
    sources = dict(passages)
    longest_first = [*zip(sorted(sources, key=len, reverse=True), marks, strict=False)]
    taken = {}
    for holder, name in places:
        before, _, recalled = holder[name].partition(OPENING)
        for text, mark in longest_first:
            if text in recalled:
                recalled, taken[mark] = recalled.replace(text, mark), [*sources[text]]
        holder[name] = before + OPENING + recalled
    return taken


def put_back(connection: Connection, head: Head, message: Message, taken: Json) -> None:
    passages = {ord(mark): _passage(connection, head, Source(*at)) for mark, at in taken.items()}
    for holder, name in strings(message) if passages else ():
        holder[name] = holder[name].translate(passages)


def located(quotes: Sequence[Quote], own_key: str) -> Iterator[tuple[str, Source]]:
    for quote in quotes:
        entry, whole = quote.entry, said(quote.entry.message)
        key = None if quote.session_key == own_key else quote.session_key
        for text in filter(None, quote.text.split(CLOSING)):
            if (at := whole.find(text)) >= 0:
                yield text, Source(key, entry.id, entry.revision, at, at + len(text), len(whole))


def _passage(connection: Connection, own: Head, source: Source) -> str:
    head = own if source.session_key is None else heads.find(connection, source.session_key)
    seq = seq_of(source.entry_id)
    if head is None or not seq or not heads.holds(connection, head, source.entry_id):
        return MARKER
    whole = said(decode(entries.bodies(connection, head.id, seq, seq, source.revision)[0]))
    if len(whole) == source.length:
        return whole[source.start : source.end]
    return whole if source.end - source.start == source.length else MARKER
