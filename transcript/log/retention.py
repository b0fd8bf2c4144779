"""Choosing the conversations that have been idle longest, and taking those that still are."""

from typing import NamedTuple

from sqlalchemy import Connection, func, select, tuple_

from transcript.db.expressions import under
from transcript.db.schema import conversations, draft_messages, drafts, removals
from transcript.log import deletion, heads, sizes
from transcript.log.drafts import RUNNING
from transcript.models import Pruned, to_datetime

_PAGE = 100
_c, _r = conversations.c, removals.c


class Activity(NamedTuple):
    """All that a write to a conversation, or to its draft, would change."""

    updated_at: int
    id: int
    session_key: str
    head_seq: int
    metadata: str | None
    drafted_at: int | None  # the time of its draft's last step
    running: bool | None


_activity = select(
    *_c[Activity._fields[:-2]],
    select(func.max(draft_messages.c.created_at))
    .where(draft_messages.c.conversation_id == _c.id)
    .scalar_subquery(),
    select(RUNNING).where(drafts.c.conversation_id == _c.id).scalar_subquery(),
)


def size(connection: Connection, prefix: str) -> int:
    each = select(_c.id, sizes.WHOLE.label("size")).where(under(_c.session_key, prefix))
    return int(connection.scalar(select(func.sum(each.subquery().c.size))) or 0)


def oldest(
    connection: Connection, prefix: str, before: int, after: Activity | None
) -> list[tuple[Activity, int]]:
    """The next conversations last written to before a time, each with its size."""
    rows = _activity.add_columns(sizes.WHOLE)
    rows = rows.where(under(_c.session_key, prefix), _c.updated_at < before)
    if after:
        rows = rows.where(tuple_(_c.updated_at, _c.id) > after[:2])
    found = connection.execute(rows.order_by(_c.updated_at, _c.id).limit(_PAGE))
    return [(Activity(*row[:-1]), row[-1]) for row in found]


def take(connection: Connection, chosen: Activity, rule: str, size: int) -> bool:
    """Remove a conversation and record why, unless it was written to since it was chosen."""
    head = heads.find(connection, chosen.session_key, locked=True)
    if head is None or connection.execute(_activity.where(_c.id == head.id)).one() != chosen:
        return False
    deletion.unlink(connection, head, rule, size)
    return True


def record(connection: Connection, prefix: str, limit: int) -> list[Pruned]:
    rows = select(*_r["session_key", "entries", "size", "updated_at", "rule", "removed_at"])
    rows = rows.where(_r.rule.is_not(None), under(_r.session_key, prefix))
    return [
        Pruned(key, entries, size, to_datetime(updated_at), rule, to_datetime(removed_at))
        for key, entries, size, updated_at, rule, removed_at in connection.execute(
            rows.order_by(_r.removed_at.desc(), _r.id.desc()).limit(limit)
        )
    ]
