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
from transcript.models import Json, Message, Passage, Quote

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
    longest_first = sorted(dict.fromkeys(passages), key=lambda passage: -len(passage[0]))
    last, marked = dict(longest_first), [*zip(longest_first, marks, strict=False)]
    taken = {}
    for holder, name in places:
        before, _, recalled = holder[name].partition(OPENING)
        for (text, source), mark in marked:
            if text in recalled:  # sources that say the same get one place each; the last, the rest
                recalled = recalled.replace(text, mark, -1 if source == last[text] else 1)
                taken[mark] = [*source]
        holder[name] = before + OPENING + recalled
    return taken


def put_back(connection: Connection, head: Head, message: Message, taken: Json) -> list[Passage]:
    """Returns the passages that still have a source, in the message's order, with no `index`."""
    found = {mark: _passage(connection, head, Source(*at)) for mark, at in taken.items()}
    texts = {ord(mark): each.text if each else MARKER for mark, each in found.items()}
    passages = []
    for holder, name in strings(message) if found else ():
        marks = sorted((mark for mark in found if mark in holder[name]), key=holder[name].index)
        passages += [passage for mark in marks if (passage := found[mark])]
        holder[name] = holder[name].translate(texts)
    return passages


def located(quotes: Sequence[Quote], own_key: str) -> Iterator[tuple[str, Source]]:
    for quote in quotes:
        entry, whole = quote.entry, said(quote.entry.message)
        key = None if quote.session_key == own_key else quote.session_key
        for text in filter(None, quote.text.split(CLOSING)):
            if (at := whole.find(text)) >= 0:
                yield text, Source(key, entry.id, entry.revision, at, at + len(text), len(whole))


def _passage(connection: Connection, own: Head, source: Source) -> Passage | None:
    head = own if source.session_key is None else heads.find(connection, source.session_key)
    seq = seq_of(source.entry_id)
    if head is None or not seq or not heads.holds(connection, head, source.entry_id):
        return None
    whole = said(decode(entries.bodies(connection, head.id, seq, seq, source.revision)[0]))
    if len(whole) == source.length:
        text = whole[source.start : source.end]
    elif source.end - source.start == source.length:
        text = whole
    else:
        return None
    return Passage(0, head.session_key, source.entry_id, text, len(whole))
