"""How many bytes of text a conversation holds. The database adds its indexes and free space."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Connection, Table, cast, func, select

from transcript.db import schema, upkeep
from transcript.db.expressions import Bytes
from transcript.db.paging import Paged
from transcript.log.scopes import Scope
from transcript.models import Model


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


_LARGEST = 5
_PAGE = 1_000

_v = schema.conversations.c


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
    window_tokens: int | None = None  # of the live session, for one conversation


def measure(connection: Connection, scope: Scope) -> Stats:
    """It reads every row in its scope."""
    empty = dict.fromkeys(PARTS, 0)
    found = Stats(0, 0, 0, 0, empty, upkeep.size(connection), [])
    rows = select(*_v["session_key", "turns", "messages", "head_seq"], *PARTS.values())
    rows = rows.where(scope.inside)
    for key, turns, messages, entries, *parts in Paged(rows, _PAGE).rows(connection):
        found.conversations += 1
        found.turns += turns
        found.messages += messages
        found.entries += entries
        for name, size in zip(PARTS, parts, strict=True):
            found.sizes[name] += size
        largest = [*found.largest, Large(key, sum(parts))]
        found.largest = sorted(largest, key=lambda each: -each.size)[:_LARGEST]
    return found
