"""A host's own bookkeeping, in order with the messages but never in a window."""

from sqlalchemy import Connection

from transcript.ids import now
from transcript.log import entries, heads
from transcript.log.append import append_event
from transcript.models import Entry, Json, SessionTarget


def add(connection: Connection, target: SessionTarget, note: Json, key: str | None) -> Entry:
    created_at = now()
    head = heads.lock(connection, target.session_key, target.session_id, create_at=created_at)
    row = entries.keyed(connection, head.id, "note", key)
    if row is None:
        heads.check_session(connection, head, target.session_id)
        row = append_event(connection, head, "note", note, key=key, at=created_at)
    return entries.to_entries([row])[0]
