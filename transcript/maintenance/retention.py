"""Choosing the conversations that have been idle longest, and taking those that still are."""

from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import Connection, func, select, tuple_

from transcript import validation
from transcript.db.backend import Backend
from transcript.db.expressions import under
from transcript.db.schema import conversations, draft_messages, drafts, removals
from transcript.errors import InvalidInput
from transcript.ids import now
from transcript.log import heads
from transcript.log.entries import END
from transcript.log.turns import RUNNING
from transcript.maintenance import deletion, stats
from transcript.models import Pruned, PruneResult, to_datetime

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


def _total_size(connection: Connection, prefix: str) -> int:
    each = select(_c.id, stats.WHOLE.label("size")).where(under(_c.session_key, prefix))
    return int(connection.scalar(select(func.sum(each.subquery().c.size))) or 0)


def oldest(
    connection: Connection, prefix: str, before: int, after: Activity | None
) -> list[tuple[Activity, int]]:
    """The next conversations last written to before a time, each with its size."""
    rows = _activity.add_columns(stats.WHOLE)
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


_NEVER = -(1 << 80)  # earlier than any time


async def prune(
    backend: Backend, older_than: object, max_bytes: int | None, prefix: str, dry_run: bool
) -> PruneResult:
    if older_than is None and max_bytes is None:
        raise InvalidInput("Nothing says what to prune. Give older_than, max_bytes or both.")
    began, cutoff, by_age = now(), _NEVER, ""
    if older_than is not None:
        if not isinstance(older_than, timedelta) or older_than <= timedelta(0):
            raise InvalidInput("older_than is a timedelta above zero, such as timedelta(days=90).")
        cutoff = began - older_than // timedelta(microseconds=1)
        by_age = f"idle for over {str(older_than).removesuffix(', 0:00:00')}"
    validation.prefix(prefix)
    backend.check(writing=not dry_run)
    excess = 0
    if max_bytes is not None:
        excess = -validation.number(max_bytes, "max_bytes", 0)
        excess += await backend.read(_total_size, prefix)
    if not dry_run:
        await deletion.purge(backend)

    result, chosen = PruneResult([], [], dry_run), None
    before = began if excess > 0 else max(cutoff, -END)  # since each one read has its size summed
    while page := await backend.read(oldest, prefix, before, chosen):
        for chosen, size in page:
            if excess <= 0 and chosen.updated_at >= cutoff:
                return result
            aged = max(chosen.updated_at, chosen.drafted_at or _NEVER) < cutoff
            rule = by_age if aged else f"oldest, with over {max_bytes or 0:,} bytes stored"
            # A waiting draft may be an approval that is yet to come. Only its own age rules it out.
            free = not chosen.running and (aged or chosen.drafted_at is None)
            if free and (dry_run or await backend.write(take, chosen, rule, size)):
                excess -= size
                result.pruned.append(_described(chosen, size, rule, dry_run))
                if not dry_run:
                    await deletion.purge(backend)
            else:
                result.spared.append(chosen.session_key)
    return result


def _described(chosen: Activity, size: int, rule: str, dry_run: bool) -> Pruned:
    updated_at, pruned_at = to_datetime(chosen.updated_at), None if dry_run else to_datetime(now())
    return Pruned(chosen.session_key, chosen.head_seq, size, updated_at, rule, pruned_at)
