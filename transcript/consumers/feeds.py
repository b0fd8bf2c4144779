"""What a feed hears: each turn and event of the log, with the entries that it changed.

Entries are read as they are now. Whatever changes one later appends an event, which is heard
later, so a copy that takes every entry of every change ends equal to the log.
"""

from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from itertools import chain, groupby, islice

from sqlalchemy import Connection, bindparam, select

from transcript.consumers import positions
from transcript.consumers.positions import Hold
from transcript.db import schema
from transcript.db.backend import Backend
from transcript.db.expressions import Among, array_of
from transcript.db.query import Query
from transcript.log import entries
from transcript.log.events import event_of
from transcript.models import Change, Entry

_PART = 256  # positions that an event touched, to a change
_SEQ_BITS = 32  # of a version; the others have the conversation's id, which only grows

_seq = schema.entries.c.seq
_AT = Query(
    select(schema.entries).where(entries.OURS, Among(_seq, bindparam("seqs"))).order_by(_seq)
)


def page(connection: Connection, hold: Hold, position: int) -> list[tuple[int, Change]]:
    """The next changes, each with the position that follows it. An event has only its own entry."""
    head, key = positions.check(connection, hold, position), hold.session_key
    if position == positions.DELETED:
        last = ((-head.id + 1) << _SEQ_BITS) - 1
        return [(0, Change(f"{-head.id}.deletion", key, "deletion", [], last))]
    found, version = [], head.id << _SEQ_BITS | head.head_seq
    read = entries.to_entries(positions.rows_after(connection, head, position))
    for _, group in groupby(read, lambda e: e.advancement_key if e.kind == "message" else e.seq):
        first, *_ = own = [*group]
        kind = "turn" if first.kind == "message" else first.kind
        found.append((own[-1].seq, Change(f"{head.id}.{first.id}", key, kind, own, version)))
    return found


async def parts(
    backend: Backend, hold: Hold, position: int, change: Change
) -> AsyncIterator[Change]:
    """A change with the entries that it touched: as several, if those are many."""
    touched = iter(()) if change.kind in ("turn", "deletion") else _touched(change.entries[0])
    number = 0
    while seqs := [*islice(touched, _PART)]:
        number += 1
        found = await backend.read(_part, hold, position, change.entries[0], seqs)
        name = change.id if number == 1 else f"{change.id}.{number}"
        if found or number == 1:
            yield replace(change, id=name, entries=found + change.entries)
    if not number:
        yield change


def _touched(event: Entry) -> Iterator[int]:
    what = event_of(event)
    if event.kind == "retraction":
        alone = what.get("seqs", []) + what.get("hidden_summaries", [])
        return iter(alone or range(what["from_seq"], event.seq))
    if event.kind == "switch":
        ranges = sorted(what["hidden"] + what["revived"])
        messages = chain.from_iterable(range(first, last + 1) for first, last in ranges)
        return chain(messages, what["hidden_summaries"], what["revived_summaries"])
    if event.kind in ("rewrite", "erasure"):
        return iter(what["seqs"] if "seqs" in what else [what["seq"]])
    return iter(())


def _part(
    connection: Connection, hold: Hold, position: int, event: Entry, seqs: list[int]
) -> list[Entry]:
    head = positions.check(connection, hold, position)
    rows = _AT.rows(connection, conversation=head.id, seqs=array_of(connection, seqs))
    found = entries.to_entries(rows)
    if event.kind == "retraction":
        found = [each for each in found if each.retracted]
    elif event.kind == "switch":
        found = [each for each in found if each.kind in ("message", "compaction")]
    return found
