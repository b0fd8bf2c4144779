"""Core statements compiled once and run on the driver, which halves the cost of a commit."""

from collections.abc import Callable, Sequence
from operator import call
from typing import Any, TypeVar, TypeVarTuple

from sqlalchemy import ClauseElement, Connection, Dialect
from sqlalchemy.sql.compiler import SQLCompiler

T = TypeVar("T")
Args = TypeVarTuple("Args")
Row = Sequence[Any]


def compute(connection: Connection, work: Callable[[*Args], T], *args: *Args) -> T:
    """Do long work within an operation. A backend that runs those on the event loop moves it."""
    result: T = connection.get_execution_options().get("compute", call)(work, *args)
    return result


class Query:
    """A statement of fixed shape. Values reach the driver as they are: SQLite's flags are ints."""

    def __init__(self, statement: ClauseElement) -> None:
        self.statement = statement
        self._ready: dict[str, tuple[str, Callable[[dict[str, Any]], list[Any]]]] = {}

    def rows(self, connection: Connection, **values: Any) -> list[Row]:
        sql, arrange = self._ready.get(connection.dialect.name) or self._compile(connection.dialect)
        driver: Any = connection.connection.dbapi_connection
        found: list[Row] = (
            driver.run_async(lambda raw: raw.fetch(sql, *arrange(values)))
            if connection.dialect.is_async
            else driver.execute(sql, arrange(values)).fetchall()
        )
        return found

    run = rows

    def first(self, connection: Connection, **values: Any) -> Row | None:
        found = self.rows(connection, **values)
        return found[0] if found else None

    def many(self, connection: Connection, rows: Sequence[Row]) -> None:
        """Run once for each row, whose values are in the order that the SQL names them."""
        sql, _ = self._ready.get(connection.dialect.name) or self._compile(connection.dialect)
        driver: Any = connection.connection.dbapi_connection
        if connection.dialect.is_async:
            driver.run_async(lambda raw: raw.executemany(sql, rows))
        else:
            driver.executemany(sql, rows)

    def _compile(self, dialect: Dialect) -> tuple[str, Callable[[dict[str, Any]], list[Any]]]:
        compiled = self.statement.compile(dialect=dialect)
        assert isinstance(compiled, SQLCompiler)
        names = compiled.positiontup or []
        fixed = {
            name: bind.value for bind, name in compiled.bind_names.items() if not bind.required
        }

        def arrange(values: dict[str, Any]) -> list[Any]:
            values.update(fixed)
            return [values[name] for name in names]

        self._ready[dialect.name] = ready = (compiled.string, arrange)
        return ready
