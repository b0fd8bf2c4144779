"""Adding to the log. Every change to what readers see ends here, except an import's bulk."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from sqlalchemy import Connection

from transcript import validation
from transcript.db.query import Row
from transcript.db.schema import entries
from transcript.db.steps import Effect, Insert, R, Step, T, Values
from transcript.ids import entry_id, new_nonce, now
from transcript.log import heads
from transcript.log.entries import keyed, to_entries
from transcript.log.heads import Head
from transcript.models import Entry, Json, Kind, SessionTarget, StoredEntry, StoredMessage


class Append(Step[R, T]):
    """Entries, and the head that follows them. Its request has `records`, `length` and `at`."""

    item = StoredMessage

    def items(self, request: Any) -> Sequence[StoredMessage]:
        records: list[StoredMessage] = request.records
        return records

    def moves(self, head: Any, asked: Any) -> Values:
        return {
            "head_seq": head.head_seq + asked.length,
            "head_nonce": asked.nonce,
            "updated_at": asked.at,
            "unswept": True,
        }

    def entries(self, head: Any, asked: Any, item: Any, kind: Any, aborted: Any) -> Insert:
        place = {"conversation_id": head.id, "seq": head.head_seq + item.position + 1}
        shared = {"nonce": asked.nonce, "kind": kind, "advancement_key": asked.advancement_key}
        own = {name: getattr(item, name) for name in StoredMessage._fields}
        flags = {"revision": 1, "aborted": aborted, "retracted": False}
        return Insert(entries, place | shared | own | flags)


def stored_as(
    conversation: int,
    after: int,
    nonce: int,
    kind: Kind,
    key: str | None,
    records: Sequence[StoredMessage],
    aborted: bool = False,
) -> list[StoredEntry]:
    """The rows that an append has written, without reading them back."""
    return [
        StoredEntry(
            conversation, seq, nonce, kind, role, key, at, 1, aborted, False, pin, size, body
        )
        for seq, (role, at, pin, size, body) in enumerate(records, after + 1)
    ]


class _Event(Struct):
    session_key: str
    advancement_key: str | None
    records: list[StoredMessage]
    nonce: int
    kind: Kind
    at: int
    session_id: str
    reset_seq: int
    last_key: str
    length: int = 1


class _AppendEvent(Append[_Event, None]):
    request = _Event

    def moves(self, head: Any, asked: Any) -> Values:
        changed = {name: getattr(asked, name) for name in ("session_id", "reset_seq", "last_key")}
        return {**super().moves(head, asked), **changed}

    def effects(self, head: Any, asked: Any, item: Any) -> Sequence[Effect]:
        return [self.entries(head, asked, item, asked.kind, False)]


APPEND_EVENT = _AppendEvent()


def append_event(
    connection: Connection,
    head: Head,
    kind: Kind,
    what: Json,
    *,
    key: str | None = None,
    at: int | None = None,
) -> Row:
    """Record that something happened in a locked conversation, and save the caller's `head`.

    It names entries by `seq`, which a fork keeps.
    """
    body, size = validation.body(what, f"The {kind}")
    at, nonce = now() if at is None else at, new_nonce()
    records = [StoredMessage(None, at, False, size, body)]
    [row] = stored_as(head.id, head.head_seq, nonce, kind, key, records)
    head.head_seq, head.head_nonce, head.updated_at = row.seq, nonce, at
    if kind in ("compaction", "reset"):
        head.session_id = entry_id(row.seq, nonce)
    session = head.session_id, head.reset_seq, head.last_key
    APPEND_EVENT.apply(
        connection, _Event(head.session_key, key, records, nonce, kind, at, *session)
    )
    return row


def add_note(connection: Connection, target: SessionTarget, note: Json, key: str | None) -> Entry:
    """A host's own bookkeeping, in order with the messages but never in a window."""
    created_at = now()
    head = heads.lock(connection, target.session_key, target.session_id, create_at=created_at)
    row = keyed(connection, head.id, "note", key)
    if row is None:
        heads.check_session(connection, head, target.session_id)
        row = append_event(connection, head, "note", note, key=key, at=created_at)
    return to_entries([row])[0]
