"""Choosing the conversations that have been idle longest, and taking those that still are."""

from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import Connection, case, func, select, union

from transcript import validation
from transcript.db.backend import Backend
from transcript.db.expressions import under
from transcript.db.schema import IS_EVENT, conversations, draft_messages, drafts, entries, removals
from transcript.errors import InvalidInput
from transcript.ids import now
from transcript.log import heads
from transcript.log.entries import END
from transcript.log.turns import RUNNING
from transcript.maintenance import deletion, stats
from transcript.models import Pruned, PruneResult, to_datetime

_PAGE = 100
_c, _e, _r = conversations.c, entries.c, removals.c


class Activity(NamedTuple):
    """All that a write to a conversation, or to its draft, would change."""

    said_at: int
    id: int
    session_key: str
    head_seq: int
    metadata: str | None
    drafted_at: int | None  # the time of its draft's last step
    running: bool | None


# Housekeeping appends entries too, and must not make a conversation young. A new fork is young.
_times = select(case((_e.created_at > _c.created_at, _e.created_at), else_=_c.created_at)).where(
    _e.conversation_id == _c.id, _e.kind == "message"
)
_newest = _times.with_only_columns(func.max(*_times.selected_columns))
_SAID_AT = func.coalesce(_newest.scalar_subquery(), _c.updated_at)
# One row's time rules most out. It is not the age, since an import can add old messages.
_AT_LEAST = func.coalesce(_times.order_by(_e.seq.desc()).limit(1).scalar_subquery(), _c.updated_at)
_activity = select(
    _SAID_AT,
    *_c[Activity._fields[1:-2]],
    select(func.max(draft_messages.c.created_at))
    .where(draft_messages.c.conversation_id == _c.id)
    .scalar_subquery(),
    select(RUNNING).where(drafts.c.conversation_id == _c.id).scalar_subquery(),
)


def _total_size(connection: Connection, prefix: str) -> int:
    each = select(_c.id, stats.WHOLE.label("size")).where(under(_c.session_key, prefix))
    return int(connection.scalar(select(func.sum(each.subquery().c.size))) or 0)


def _idle(connection: Connection, prefix: str, before: int) -> list[int]:
    """The conversations in which nothing was said since a time, the longest idle first."""
    unwritten = select(_c.id).where(_c.updated_at < before)
    kept_up = select(_e.conversation_id).where(IS_EVENT)  # both come from an index
    begun = select(_c.id, _SAID_AT.label("said_at")).where(
        _c.id.in_(union(unwritten, kept_up)), before > _AT_LEAST, under(_c.session_key, prefix)
    )
    each = begun.subquery().c
    idle = select(each.id).where(each.said_at < before).order_by(each.said_at, each.id)
    return list(connection.scalars(idle))


def oldest(connection: Connection, ids: list[int], before: int) -> list[tuple[Activity, int]]:
    """Those of these conversations that are still idle, each with its size."""
    rows = connection.execute(_activity.add_columns(stats.WHOLE).where(_c.id.in_(ids)))
    return sorted((Activity(*row[:-1]), row[-1]) for row in rows if row[0] < before)


def take(connection: Connection, chosen: Activity, rule: str, size: int) -> bool:
    """Remove a conversation and record why, unless it was written to since it was chosen."""
    head = heads.find(connection, chosen.session_key, locked=True)
    if head is None or connection.execute(_activity.where(_c.id == head.id)).one() != chosen:
        return False
    deletion.unlink(connection, replace(head, updated_at=chosen.said_at), rule, size)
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
    validation.closed_prefix(prefix)
    backend.check(writing=not dry_run)
    excess = 0
    if max_bytes is not None:
        excess = -validation.number(max_bytes, "max_bytes", 0)
        excess += await backend.read(_total_size, prefix)
    if not dry_run:
        await deletion.purge(backend)

    result = PruneResult([], [], dry_run)
    before = began if excess > 0 else max(cutoff, -END)  # since each one read has its size summed
    idle = await backend.read(_idle, prefix, before)
    for start in range(0, len(idle), _PAGE):
        for chosen, size in await backend.read(oldest, idle[start : start + _PAGE], before):
            if excess <= 0 and chosen.said_at >= cutoff:
                return result
            aged = max(chosen.said_at, chosen.drafted_at or _NEVER) < cutoff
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
    said_at, pruned_at = to_datetime(chosen.said_at), None if dry_run else to_datetime(now())
    return Pruned(chosen.session_key, chosen.head_seq, size, said_at, rule, pruned_at)
