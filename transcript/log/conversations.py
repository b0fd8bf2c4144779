"""Describing and listing conversations, and their metadata."""

import re
from itertools import accumulate, pairwise

from sqlalchemy import Connection, select, update

from transcript import limits, validation
from transcript.db.query import Row
from transcript.db.schema import conversations, drafts
from transcript.db.steps import lookup
from transcript.errors import InvalidCursor, KeyConflict
from transcript.ids import tag
from transcript.log import entries, heads, queue, scopes
from transcript.log.append import append_event
from transcript.log.heads import Head
from transcript.messages.codec import decode
from transcript.messages.quoting import brief
from transcript.models import Conversation, Json, Listing, SessionTarget, to_datetime

RECENT = 1_000  # conversations; a listing's pages are by time until it has given this many

_c = conversations.c
_DETAILS = _c["created_at", "metadata", "forked_from", "forked_at_seq"]
# A row that a discarded draft has left empty makes no conversation.
_described = select(*heads.COLUMNS, *_DETAILS).where(
    (_c.head_seq > 0)
    | _c.metadata.is_not(None)
    | lookup(drafts.c.token, {"conversation_id": _c.id}).is_not(None)
    | ~queue.is_empty(_c, queue.WAITS)
)
_NUMBER = "[0-9a-f]{1,15}"
_STEPS = f"{_NUMBER}(?:-{_NUMBER}){{0,{RECENT + limits.PAGE_ENTRIES}}}"
_CURSOR = re.compile(rf"l1\.([0-9a-f]{{12}})\.({_NUMBER})\.({_STEPS})")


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
    """A page of those that existed at the first page. Whatever is written, each comes once.

    Times cannot tell what was listed already: a clock steps back, an old draft ends, a commit lands
    later than its stamp. So the cursor names those listed by time, and once they are too many to
    carry, the rest follow by id, which never changes.
    """
    if cursor is None:
        below, listed = scopes.last_id(connection) + 1, set[int]()
    else:
        below, listed = _parse(cursor, prefix)
    by_time = len(listed) < RECENT
    ours = _described.where(scopes.for_a_page(connection, prefix, len(listed) + limit, below))
    ours = ours if since is None else ours.where(_c.updated_at >= since)
    ours = ours if until is None else ours.where(_c.created_at < until)
    if by_time:  # the sum keeps the planner on the index of times
        ours = ours.where(_c.id + 0 < below).order_by(_c.updated_at.desc(), _c.id.desc())
    else:
        ours = ours.where(_c.id < below).order_by(_c.id.desc())
    found = connection.execute(ours.limit(len(listed) + limit + 1))
    rows = [row for row in found if row.id not in listed]
    if not rows:
        return Listing([], cursor if isinstance(cursor, str) else None, False)
    page = rows[:limit]
    if by_time:
        listed |= {row.id for row in page}
    else:
        below = page[-1].id
    return Listing(list(map(_describe, page)), _cursor(prefix, below, listed), len(rows) > limit)


def update_metadata(
    connection: Connection,
    target: SessionTarget,
    changes: Json,
    key: str | None = None,
    replace: bool = False,
) -> Json:
    """With a key, a note of the changes tells a retry that they were made."""
    head = heads.enter(connection, target, create=True)
    ours, note = _c.id == head.id, {"metadata": changes}
    held = decode(connection.scalar(select(_c.metadata).where(ours)) or "{}")
    if key and (first := entries.keyed(connection, head.id, "note", key)):
        if decode(first[entries.BODY]) != note:
            raise KeyConflict(head.session_key, key)
        return held
    if key:
        append_event(connection, head, "note", note, key=key)
    merged = changes if replace else held | changes
    merged = {name: value for name, value in merged.items() if value is not None}
    connection.execute(
        update(conversations).where(ours).values(metadata=validation.metadata(merged))
    )
    return merged


def _cursor(prefix: str, below: int, listed: set[int]) -> str:
    """The ids are written as the steps between them, which are mostly one or two digits."""
    steps = [f"{high - low:x}" for low, high in pairwise([0, *sorted(listed)])]
    return f"l1.{tag(prefix)}.{below:x}.{'-'.join(steps)}"


def _parse(cursor: object, prefix: str) -> tuple[int, set[int]]:
    parsed = _CURSOR.fullmatch(cursor) if isinstance(cursor, str) else None
    if parsed is None or parsed[1] != tag(prefix):
        raise InvalidCursor(
            f"{brief(cursor)} is not a cursor of this listing. "
            "Pass the previous page's with the same prefix, or None."
        )
    return int(parsed[2], 16), set(accumulate(int(step, 16) for step in parsed[3].split("-")))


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
