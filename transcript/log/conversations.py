"""Describing and listing conversations, and their metadata."""

import re
import reprlib

from sqlalchemy import ColumnElement, Connection, case, func, select, tuple_, update

from transcript.db.query import Row
from transcript.db.schema import conversations, entries, turns
from transcript.errors import InvalidCursor
from transcript.log import heads, inputs
from transcript.log.cursors import tag
from transcript.log.heads import Head
from transcript.log.prefixes import under
from transcript.messages.codec import decode
from transcript.models import Conversation, Json, Listing, SessionTarget, to_datetime

_c = conversations.c
_DETAILS = _c["created_at", "metadata", "forked_from", "forked_at_seq"]
# A draft alone, which readers do not see, makes no conversation.
_described = select(*heads.COLUMNS, *_DETAILS).where((_c.head_seq > 0) | _c.metadata.is_not(None))
_CURSOR = re.compile(r"l1\.([0-9a-f]{12})" + r"\.(-?[0-9]{1,18})" * 3)


def find(connection: Connection, session_key: str) -> Conversation | None:
    row = connection.execute(_described.where(_c.session_key == session_key)).first()
    return _describe(row) if row else None


def forks(connection: Connection, session_key: str, limit: int) -> list[Conversation]:
    head = heads.find(connection, session_key)
    if head is None:
        return []
    query = _described.where(_c.parent_id == head.id).order_by(_c.id.desc()).limit(limit)
    return [_describe(row) for row in connection.execute(query)]


def listing(
    connection: Connection,
    prefix: str,
    cursor: object,
    limit: int,
    since: int | None = None,
    until: int | None = None,
) -> Listing:
    """A page of conversations, in the order that their activity had when the first page was read.

    One that is written to meanwhile keeps its place, so paging neither skips nor repeats it.
    """
    ours = _described.where(under(_c.session_key, prefix))
    ours = ours if since is None else ours.where(_c.updated_at >= since)
    ours = ours if until is None else ours.where(_c.created_at < until)
    by_time = ours.add_columns(_c.updated_at.label("place"))
    if cursor is None:
        parts, as_of = [by_time], None
    else:
        parsed = _CURSOR.fullmatch(cursor) if isinstance(cursor, str) else None
        if parsed is None or parsed[1] != tag(prefix):
            raise InvalidCursor(
                f"{reprlib.repr(cursor)} is not a cursor of this listing. "
                "Pass the previous page's with the same prefix, or None."
            )
        as_of, *last = map(int, parsed.groups()[1:])
        then = _updated_as_of(as_of)
        parts = [
            by_time.where(tuple_(_c.updated_at, _c.id) < tuple(last)),
            ours.add_columns(then.label("place")).where(
                _c.updated_at > as_of, tuple_(then, _c.id) < tuple(last)
            ),
        ]
    rows = [
        row
        for part in parts
        for row in connection.execute(
            part.order_by(part.selected_columns.place.desc(), _c.id.desc()).limit(limit + 1)
        )
    ]
    rows.sort(key=lambda row: (row.place, row.id), reverse=True)
    items = [_describe(row[:-1]) for row in rows[:limit]]
    if not items:
        return Listing([], cursor if isinstance(cursor, str) else None, False)
    end = rows[len(items) - 1]
    as_of = rows[0].place if as_of is None else as_of
    return Listing(items, f"l1.{tag(prefix)}.{as_of}.{end.place}.{end.id}", len(rows) > limit)


def update_metadata(connection: Connection, target: SessionTarget, changes: Json) -> Json:
    ours = _c.id == heads.enter(connection, target, create=True).id
    merged = decode(connection.scalar(select(_c.metadata).where(ours)) or "{}") | changes
    merged = {name: value for name, value in merged.items() if value is not None}
    connection.execute(update(conversations).where(ours).values(metadata=inputs.metadata(merged)))
    return merged


def _updated_as_of(moment: int) -> ColumnElement[int]:
    """What `updated_at` was then, or NULL if the conversation is younger."""
    e = entries.c
    # A draft's steps bear the times at which they were added, but entered the log with its last.
    in_mid_turn = select(turns.c.last_seq).where(
        turns.c.conversation_id == e.conversation_id,
        turns.c.advancement_key == e.advancement_key,
        e.seq.between(turns.c.first_seq, turns.c.last_seq - 1),
    )
    written = select(e.created_at).where(
        e.conversation_id == _c.id,
        e.seq > func.coalesce(_c.forked_at_seq, 0),  # what a fork copied is older than the fork
        e.created_at <= moment,
        in_mid_turn.scalar_subquery().is_(None),
    )
    return func.coalesce(
        written.order_by(e.seq.desc()).limit(1).scalar_subquery(),
        case((_c.created_at <= moment, _c.created_at)),
    )


def _describe(row: Row) -> Conversation:
    head = Head(*row[: len(heads.COLUMNS)])
    created_at, metadata, forked_from, forked_at_seq = row[len(heads.COLUMNS) :]
    return Conversation(
        head.session_key,
        head.target,
        head.head_seq,
        head.messages,
        head.turns,
        to_datetime(created_at),
        to_datetime(head.updated_at),
        decode(metadata or "{}"),
        forked_from,
        forked_at_seq,
    )
