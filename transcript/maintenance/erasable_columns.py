"""Every column of a conversation that may hold what was said, and a walk through their values."""

from collections.abc import Iterator, Sequence
from operator import eq
from typing import Any, NamedTuple

from sqlalchemy import Connection, Table, bindparam, case, null, select, tuple_

from transcript.db import schema
from transcript.db.expressions import Among, Bytes
from transcript.db.query import Query

_PAGE = 500  # rows
SCREENED = 2_000  # rows, of many conversations
_SMALL = 8_192  # bytes; a larger value is fetched alone

Key = tuple[Any, ...]


class Column:
    """A column that may hold the text. A `label` beside it is a key, which cannot be changed."""

    def __init__(self, what: str, table: Table, name: str, label: str | None = None) -> None:
        self.what, self.table, self.name = what, table, name
        owner, *self._keys = table.primary_key
        self.start: Key = tuple("" if key.type.python_type is str else -1 for key in self._keys)
        self._owner, value = owner, table.c[name]
        rows = select(
            table.c.kind if table is schema.entries else null(),
            table.c[label] if label else null(),
            Bytes(value),
            case((Bytes(value) <= _SMALL, value)),
            *self._keys,
        )
        several = rows.add_columns(owner).where(Among(owner, bindparam("ids"))).order_by(owner)
        self.of_several = Query(several.limit(SCREENED))
        rows = rows.where(owner == bindparam("conversation"))
        if self._keys:
            after = [bindparam(f"k{n}", type_=key.type) for n, key in enumerate(self._keys)]
            rows = rows.where(tuple_(*self._keys) > tuple_(*after)).order_by(*self._keys)
        self._page = Query(rows.limit(_PAGE))

    def page(self, connection: Connection, conversation: int, after: Key) -> list[Sequence[Any]]:
        keys = {f"k{n}": value for n, value in enumerate(after)}
        return self._page.rows(connection, conversation=conversation, **keys)

    def get(self, connection: Connection, conversation: int, key: Key) -> str | None:
        one = select(self.table.c[self.name]).where(*self.at(conversation, key))
        value: str | None = connection.scalar(one)
        return value

    def at(self, conversation: int, key: Key) -> list[Any]:
        return [self._owner == conversation, *map(eq, self._keys, key)]


# Text moves only down this list (a draft commits, an entry becomes a revision), so a pass in this
# order cannot be sidestepped.
COLUMNS = (
    Column("partial text", schema.partials, "body"),
    Column("queued input", schema.queue, "body", "advancement_key"),
    Column("draft messages", schema.draft_messages, "body"),
    Column("metadata", schema.drafts, "metadata", "advancement_key"),
    Column("entries", schema.entries, "body", "advancement_key"),
    Column("revisions", schema.revisions, "body"),
    Column("metadata", schema.turns, "metadata"),
    Column("metadata", schema.conversations, "metadata", "forked_from"),
    Column("call records", schema.texts, "body"),
    Column("call records", schema.calls, "error", "advancement_key"),
    Column("call records", schema.calls, "model", "engine"),
    Column("call records", schema.calls, "request"),
    Column("derived values", schema.state, "body"),
    Column("consumer errors", schema.consumers, "error", "name"),
)
ENTRIES = next(number for number, each in enumerate(COLUMNS) if each.table is schema.entries)
LOGGED = (schema.entries, schema.revisions)  # their keys begin with a `seq`


class Cell(NamedTuple):
    """One of `COLUMNS`, by its index, and the key of a row within the conversation."""

    column: int
    key: Key


START = Cell(0, COLUMNS[0].start)


def walk(connection: Connection, conversation: int, after: Cell) -> Iterator[Any]:
    """Each later cell, with its entry's kind, its label, its size and, if small, its value."""
    for number, column in list(enumerate(COLUMNS))[after.column :]:
        key = after.key if number == after.column else column.start
        if not key and number == after.column:
            continue  # its one row was the last read
        while True:
            rows = column.page(connection, conversation, key)
            for row in rows:
                key = tuple(row[4:])
                yield Cell(number, key), *row[:4]
            if len(rows) < _PAGE:
                break
