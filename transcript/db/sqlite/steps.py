"""Steps on SQLite: each request's guard, then each effect for all that passed."""

import re
import sqlite3
from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain
from operator import attrgetter, itemgetter
from types import SimpleNamespace
from typing import Any

from sqlalchemy import ClauseElement, Connection, delete, exists, literal_column, update
from sqlalchemy.dialects import sqlite

from transcript.db.query import Row
from transcript.db.schema import conversations
from transcript.db.sqlite.file import Driver
from transcript.db.steps import (
    Effect,
    Encrypting,
    Fields,
    Insert,
    Step,
    Update,
    matching,
    row_of,
    sql_of,
)

_PLACE = re.compile(r"\?([\w.]+)")
_VALUES = re.compile(r"(?<= VALUES )\(.*?\)(?= ON CONFLICT|$)", re.DOTALL)
_ROWS = 64  # to a statement


class _Statements:
    """Each picks its parameters from one tuple: the request, the guard's row, then the item."""

    def __init__(self, step: Step[Any, Any], fence: str) -> None:
        asked, item = Fields(step.request, _place("asked")), Fields(step.item, _place("item"))
        guard = step.guarding(asked).where(literal_column(fence))
        given = {each.name: _place("head")(each.name, each.type) for each in guard.selected_columns}
        effects = [*step.effects(SimpleNamespace(**given), asked, item)]
        moves, ours = dict(step.moves(conversations.c, asked)), {"id": given["id"]}
        if moves.pop("unswept", False):  # an index is rewritten whenever its column is named
            effects.append(
                Update(conversations, ours, {"unswept": True}, [~conversations.c.unswept])
            )
        if moves:
            effects.append(Update(conversations, ours, moves))
        creating = _creating(step, asked, fence)
        self._places = [
            *(f"asked.{name}" for name in asked.used),
            *(f"head.{name}" for name in given),
            *(f"item.{name}" for name in (*getattr(step.item, "_fields", ()), "position")),
        ]
        self.values = attrgetter(*asked.used)
        self.encrypting = Encrypting(step, [*asked.used])
        self.guard = self._compile(guard)
        self.create = None if creating is None else self._compile(creating)
        self.effects = [self._compile(_statement(effect)) for effect in effects]

    def _compile(self, statement: ClauseElement) -> tuple[str, Callable[[Any], Any], bool]:
        """Its SQL, how to pick its parameters, and whether it runs for each item."""
        sql = sql_of(statement, sqlite.dialect())
        names = _PLACE.findall(sql)
        first, *rest = map(self._places.index, names)
        pick = itemgetter(first, *rest) if rest else itemgetter(slice(first, first + 1))
        return _PLACE.sub("?", sql), pick, any(name.startswith("item.") for name in names)


_statements = cache(_Statements)


def run(driver: Driver, step: Step[Any, Any], requests: Sequence[Any]) -> list[Row | None]:
    """Of requests for different conversations, what the guard gave for each, or None."""
    statements, keys = _statements(step, driver.fence), driver.keys
    encrypting = keys.first and statements.encrypting
    (guard, pick, _), create = statements.guard, statements.create
    found, passed, items = [], [], []
    for request in requests:
        values = statements.values(request)
        if encrypting:
            values = encrypting.asked(keys, values)
        head = driver.execute(guard, pick(values)).fetchone()
        if head is None and create and driver.execute(create[0], create[1](values)).rowcount:
            head = driver.execute(guard, pick(values)).fetchone()
        found.append(head)
        if head is not None:
            passed.append(values := values + head)
            own = encrypting.items(keys, step.items(request)) if encrypting else step.items(request)
            items += [(*values, *item, at) for at, item in enumerate(own)]
    for sql, pick, for_each_item in statements.effects:
        rows = items if for_each_item else passed
        if len(rows) == 1:
            driver.execute(sql, pick(rows[0]))
        elif sql.startswith("INSERT"):
            _insert(driver, sql, [*map(pick, rows)])
        elif rows:
            driver.executemany(sql, map(pick, rows))
    return encrypting.found(keys, found) if encrypting else found


def _insert(driver: sqlite3.Connection, sql: str, rows: list[Row]) -> None:
    """Many rows to a statement, in few shapes, so that all of those stay prepared."""
    start = 0
    while left := len(rows) - start:
        count = min(_ROWS, 1 << left.bit_length() - 1)
        driver.execute(_repeated(sql, count), [*chain(*rows[start : start + count])])
        start += count


@cache
def _repeated(sql: str, count: int) -> str:
    """OR FAIL spares the statement a journal of its own. Any error undoes the transaction."""
    many = _VALUES.sub(lambda row: ", ".join([row[0]] * count), sql)
    return many.replace("INSERT", "INSERT OR FAIL", 1)


def apply(connection: Connection, step: Step[Any, Any], request: Any) -> Row | None:
    driver: Any = connection.connection.dbapi_connection
    return run(driver, step, [request])[0]


def _place(part: str) -> Callable[[str, Any], Any]:
    return lambda name, kind: literal_column(f"?{part}.{name}", kind)


def _creating(step: Step[Any, Any], asked: Any, fence: str) -> ClauseElement | None:
    if (creates := step.creates(asked)) is None:
        return None
    when, blank = creates
    # Not ON CONFLICT, which would use up an id whenever the guard misses.
    missing = ~exists().where(conversations.c.session_key == asked.session_key)
    rows = row_of(blank).where(*when, missing, literal_column(fence))
    return conversations.insert().from_select([*blank], rows)


def _statement(effect: Effect) -> ClauseElement:
    if isinstance(effect, Insert):
        return effect.into().values(effect.values)
    table, where = effect.table, matching(effect.table, effect.key)
    change = update(table).values(effect.values) if isinstance(effect, Update) else delete(table)
    return change.where(*where, *effect.where)
