"""How many bytes of text a conversation holds. The database adds its indexes and free space."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Table,
    cast,
    func,
    literal_column,
    select,
)

from transcript.db import schema, upkeep
from transcript.db.expressions import Bytes
from transcript.db.paging import Paged
from transcript.log.scopes import Scope
from transcript.models import Model, to_datetime


def _sum(table: Table, size: ColumnElement[Any]) -> ColumnElement[int]:
    ours = table.c.conversation_id == schema.conversations.c.id
    return select(cast(func.coalesce(func.sum(size), 0), BigInteger)).where(ours).scalar_subquery()


# Each is a column of a query of the conversations.
PARTS = {
    "entries": _sum(schema.entries, schema.entries.c.size),
    "revisions": _sum(schema.revisions, Bytes(schema.revisions.c.body)),
    "drafts": _sum(schema.draft_messages, schema.draft_messages.c.size),
    "calls": _sum(schema.calls, Bytes(schema.calls.c.request))
    + _sum(schema.texts, Bytes(schema.texts.c.body)),
    "state": _sum(schema.state, Bytes(schema.state.c.body)),
}
_first, *_others = PARTS.values()
WHOLE: ColumnElement[int] = sum(_others, _first)


_DAY = 86_400_000_000  # microseconds
_LARGEST = 5
_PAGE = 1_000

_v, _c = schema.conversations.c, schema.calls.c


@dataclass(slots=True)
class CallTotals(Model):
    """The calls of one model, or of one day in UTC.

    `counted_tokens` is the hosts' own count of their requests. The others are the providers'.
    """

    name: str | None
    calls: int
    failed: int
    counted_tokens: int
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int


@dataclass(slots=True)
class Large(Model):
    """A conversation, and its bytes of text."""

    session_key: str
    size: int


@dataclass(slots=True)
class Stats(Model):
    """`sizes` are bytes of text, by kind. `database_size` is of the whole store on disk."""

    conversations: int
    turns: int
    messages: int
    entries: int
    sizes: dict[str, int]
    database_size: int
    largest: list[Large]
    by_model: list[CallTotals]
    by_day: list[CallTotals]
    window_tokens: int | None = None  # of the live session, for one conversation


def measure(connection: Connection, scope: Scope) -> Stats:
    """It reads every row in its scope."""
    inside = scope.inside
    day = _c.started_at // literal_column(str(_DAY), _c.started_at.type)
    by_day = _usage(connection, inside, day)
    for usage in by_day:
        usage.name = f"{to_datetime(int(usage.name or 0) * _DAY):%F}"
    by_model = sorted(_usage(connection, inside, _c.model), key=lambda usage: -usage.calls)
    empty = dict.fromkeys(PARTS, 0)
    found = Stats(0, 0, 0, 0, empty, upkeep.size(connection), [], by_model, by_day)
    rows = select(*_v["session_key", "turns", "messages", "head_seq"], *PARTS.values())
    for key, turns, messages, entries, *parts in Paged(rows.where(inside), _PAGE).rows(connection):
        found.conversations += 1
        found.turns += turns
        found.messages += messages
        found.entries += entries
        for name, size in zip(PARTS, parts, strict=True):
            found.sizes[name] += size
        largest = [*found.largest, Large(key, sum(parts))]
        found.largest = sorted(largest, key=lambda each: -each.size)[:_LARGEST]
    return found


def _usage(connection: Connection, inside: ColumnElement[bool], by: Any) -> list[CallTotals]:
    counts = (_c.tokens, *_c[tuple(CallTotals.__dataclass_fields__)[4:]])
    rows = (
        select(by, func.count(), func.count(_c.error), *map(func.sum, counts))
        .join_from(schema.conversations, schema.calls, _c.conversation_id == _v.id)
        .where(inside)
    )
    return [
        CallTotals(name, *(int(count or 0) for count in totals))
        for name, *totals in connection.execute(rows.group_by(by).order_by(by))
    ]
