"""Adding to the log of a locked conversation. Every change to what readers see ends here."""

from collections.abc import Sequence

from sqlalchemy import Connection, insert

from transcript import validation
from transcript.db.query import Query, Row
from transcript.db.records import Record
from transcript.db.schema import entries
from transcript.ids import entry_id, new_nonce, now
from transcript.log import heads
from transcript.log.heads import Head
from transcript.models import Json, Kind

_INSERT = Query(insert(entries))


def rows_for(
    conversation: int,
    after: int,
    nonce: int,
    kind: Kind,
    key: str | None,
    records: Sequence[Record],
    aborted: bool = False,
) -> list[Row]:
    return [
        (conversation, seq, nonce, kind, role, key, at, 1, aborted, False, pinned, size, body)
        for seq, (role, at, pinned, size, body) in enumerate(records, after + 1)
    ]


def append(
    connection: Connection,
    head: Head,
    nonce: int,
    kind: Kind,
    key: str | None,
    records: Sequence[Record],
    aborted: bool = False,
) -> list[Row]:
    """Store the records and move the head, saving whatever else the caller changed in it."""
    rows = rows_for(head.id, head.head_seq, nonce, kind, key, records, aborted)
    head.head_seq += len(rows)
    head.head_nonce = nonce
    head.updated_at = records[-1].created_at
    if kind in ("compaction", "reset"):
        head.session_id = entry_id(head.head_seq, nonce)
    _INSERT.many(connection, rows)
    heads.save(connection, head)
    return rows


def append_event(
    connection: Connection,
    head: Head,
    kind: Kind,
    what: Json,
    *,
    key: str | None = None,
    at: int | None = None,
) -> Row:
    """Record that something happened. It names entries by `seq`, which a fork keeps."""
    body, size = validation.body(what, f"The {kind}")
    record = Record(None, now() if at is None else at, False, size, body)
    return append(connection, head, new_nonce(), kind, key, [record])[0]
