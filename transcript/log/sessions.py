"""Starting a successor: one entry, so that the old session or the new one is live, never both."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from sqlalchemy import Connection

from transcript.db.query import Row
from transcript.errors import InvalidInput, StaleTarget
from transcript.ids import now, seq_of
from transcript.log import commit, entries, events, heads, lineage, provisional
from transcript.log.append import append_event
from transcript.log.entries import BODY, RETRACTED, SEQ
from transcript.log.heads import Head
from transcript.messages.codec import decode
from transcript.messages.cuts import nearest_cuts
from transcript.messages.pairing import Links, links_of
from transcript.models import Json, Session, SessionTarget


class Compaction(NamedTuple):
    summary: str
    first_kept_entry_id: str | None
    metadata: Json
    key: str | None = None
    at: int | None = None


def create_successor(connection: Connection, target: SessionTarget, new: Compaction) -> Session:
    head = heads.lock(connection, target.session_key, target.session_id)
    if stored := entries.keyed(connection, head.id, "compaction", new.key):
        return lineage.describe(connection, head, stored)
    heads.check_session(connection, head, target.session_id)
    if target.session_id is None:
        target = head.target
    began_at = seq_of(target.session_id) or 0
    heads.check_read(connection, head, target)
    read_at = seq_of(target.head) or began_at
    began = entries.at(connection, head.id, began_at)
    cut = _cut(connection, head, lineage.first_kept(began), read_at, new.first_kept_entry_id)

    if repeated := _repeated(connection, head, began_at, cut, new.summary):
        return lineage.describe(connection, head, repeated)
    if target.session_id != head.session_id:
        raise StaleTarget(head.session_key, f"its live session is now {head.session_id}")
    _check_unchanged(connection, head, read_at, cut)
    what = {"summary": new.summary, "first_kept_seq": cut, "predecessor_seq": began_at}
    what["metadata"] = new.metadata
    row = append_event(connection, head, "compaction", what, key=new.key, at=new.at)
    return provisional.restate(connection, head, lineage.describe(connection, head, row))


def reset(
    connection: Connection,
    target: SessionTarget,
    metadata: Json,
    key: str | None = None,
    at: int | None = None,
) -> Session:
    created_at = now() if at is None else at
    head = heads.lock(connection, target.session_key, target.session_id, create_at=created_at)
    row = entries.keyed(connection, head.id, "reset", key)
    if row is None:
        heads.check_session(connection, head, target.session_id)
        head = commit.abort_any(connection, head)  # or its end would land in the empty successor
        head.reset_seq = head.head_seq + 1
        what = {"predecessor_seq": seq_of(head.session_id), "metadata": metadata}
        row = append_event(connection, head, "reset", what, key=key, at=at)
        provisional.restate(connection, head)
    return lineage.describe(connection, head, row)


def _cut(connection: Connection, head: Head, floor: int, read_at: int, kept: str | None) -> int:
    """The first position that the successor keeps: as asked, or back at the start of its group."""
    cut = read_at + 1 if kept is None else entries.get(connection, head.id, kept)[SEQ]
    if cut < floor:
        raise InvalidInput(
            f"Entry {kept} lies before this session, so a successor cannot keep it. "
            "Name an entry of the window."
        )

    def behind() -> Iterator[Row]:
        return entries.walk(connection, head.id, after=floor - 1, before=cut, newest_first=True)

    ahead = entries.walk(connection, head.id, after=cut - 1)
    back, _ = nearest_cuts(_links(behind()), _links(ahead))
    return next(islice(behind(), back - 1, None))[SEQ] if back else cut


def _repeated(
    connection: Connection, head: Head, began_at: int, cut: int, summary: str
) -> Row | None:
    """What a first try stored with this cut: the session's successor or, by now, the session."""
    for row in entries.walk(connection, head.id, after=began_at - 1, kinds="compaction"):
        what = events.of_row(row)
        if row[SEQ] == began_at:
            same = what["summary"] == summary
        else:
            same = what["predecessor_seq"] == began_at
        if same and what["first_kept_seq"] == cut and not row[RETRACTED]:
            return row
    return None


def _links(rows: Iterable[Row]) -> Iterator[Links]:
    return (links_of(decode(row[BODY])) for row in rows)


def _check_unchanged(connection: Connection, head: Head, read_at: int, cut: int) -> None:
    for kind in events.CHANGES:
        for row in entries.walk(connection, head.id, after=read_at, kinds=kind):
            # An erasure counts wherever it fell: the summary that this one extends may be its.
            if kind == "erasure" or events.of_row(row).get("from_seq", cut) < cut:
                reason = f"what it summarises has changed since (the {kind} at entry {row[SEQ]})"
                raise StaleTarget(head.session_key, reason)
