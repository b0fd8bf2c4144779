"""Reading sessions. Each is the compaction or reset entry that began it; the first has none."""

from sqlalchemy import Connection, select

from transcript.db.query import Row
from transcript.db.schema import conversations
from transcript.log import entries, events, heads
from transcript.log.entries import END, KIND, RETRACTED, SEQ, TIME
from transcript.log.heads import Head
from transcript.models import Json, Session, to_datetime


def first_kept(began: Row | None) -> int:
    if began is None:
        return 1
    what = events.of_row(began)
    seq: int = began[SEQ] + 1 if began[KIND] == "reset" else what["first_kept_seq"]
    return seq


def live(connection: Connection, head: Head, *, before: int = END) -> Row | None:
    """What began the newest session in force whose summary covers nothing from `before` on."""
    for row in entries.walk(
        connection, head.id, after=head.reset_seq, kinds="compaction", newest_first=True
    ):
        if not row[RETRACTED] and first_kept(row) <= before:
            return row
    return entries.at(connection, head.id, head.reset_seq)


def live_id(connection: Connection, head: Head) -> str:
    """The live session's id by the log, which the head only repeats."""
    began = live(connection, head)
    return entries.id_of(began) if began else head.first_session_id


def sessions(connection: Connection, session_key: str) -> list[Session]:
    head = heads.find(connection, session_key)
    if head is None:
        return []
    rows = entries.scan(connection, head.id, kinds="compaction")
    rows += entries.scan(connection, head.id, kinds="reset")
    rows.sort(key=lambda row: row[SEQ])
    return [describe(connection, head, row) for row in (None, *rows)]


def describe(connection: Connection, head: Head, began: Row | None) -> Session:
    what: Json = {}
    if began is None:
        name, predecessor = head.first_session_id, None
        at = connection.execute(
            select(conversations.c.created_at).where(conversations.c.id == head.id)
        ).scalar_one()
    else:
        name, what, at = entries.id_of(began), events.of_row(began), began[TIME]
        predecessor = entries.id_at(connection, head.id, what["predecessor_seq"])
        predecessor = predecessor or head.first_session_id
    kept = first_kept(began)
    until = END if began is None else began[SEQ]
    first = entries.scan(connection, head.id, after=kept - 1, before=until, limit=1)
    return Session(
        head.session_key,
        name,
        name,
        predecessor_id=predecessor,
        reason="start" if began is None else began[KIND],
        summary=what.get("summary"),
        first_kept_seq=kept,
        first_kept_entry_id=entries.id_of(first[0]) if first else None,
        metadata=what.get("metadata", {}),
        created_at=to_datetime(at),
        live=name == head.session_id,
        retracted=began is not None and bool(began[RETRACTED]),
    )
