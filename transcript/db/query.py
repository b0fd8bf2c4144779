"""Core statements compiled once and run on the driver, which halves the cost of a commit."""

from collections.abc import Callable, Sequence
from operator import call
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

from sqlalchemy import ClauseElement, Connection, Dialect
from sqlalchemy.sql.compiler import SQLCompiler

from transcript.db.encryption import encrypted_among, keys_of

T = TypeVar("T")
Args = TypeVarTuple("Args")
Row = Sequence[Any]


def compute(connection: Connection, work: Callable[[*Args], T], *args: *Args) -> T:
    """Do long work within an operation. A backend that runs those on the event loop moves it."""
    result: T = connection.get_execution_options().get("compute", call)(work, *args)
    return result


class _Ready(NamedTuple):
    sql: str
    names: list[str]  # of its parameters, in order
    fixed: dict[str, Any]
    encrypts: list[int]  # the places of parameters
    decrypts: list[int]  # and of results


class Query:
    """A statement of fixed shape. Values reach the driver as they are: SQLite's flags are ints."""

    def __init__(self, statement: ClauseElement) -> None:
        self.statement = statement
        self._ready: dict[tuple[str, bool], _Ready] = {}

    def rows(self, connection: Connection, **values: Any) -> list[Row]:
        dialect = connection.dialect
        sql, names, fixed, encrypts, decrypts = self._for(dialect)
        values.update(fixed)
        given: Row = [values[name] for name in names]
        if encrypts:
            given = keys_of(dialect).encrypted(given, encrypts)
        driver: Any = connection.connection.dbapi_connection
        found: list[Row] = (
            driver.run_async(lambda raw: raw.fetch(sql, *given))
            if dialect.is_async
            else driver.execute(sql, given).fetchall()
        )
        if decrypts:
            decrypted = keys_of(dialect).decrypted
            return [decrypted(row, decrypts) for row in found]
        return found

    run = rows

    def first(self, connection: Connection, **values: Any) -> Row | None:
        found = self.rows(connection, **values)
        return found[0] if found else None

    def many(self, connection: Connection, rows: Sequence[Row]) -> None:
        """Run once for each row, whose values are in the order that the SQL names them."""
        ready = self._for(connection.dialect)
        if ready.encrypts:
            encrypted = keys_of(connection).encrypted
            rows = [encrypted(row, ready.encrypts) for row in rows]
        driver: Any = connection.connection.dbapi_connection
        if connection.dialect.is_async:
            driver.run_async(lambda raw: raw.executemany(ready.sql, rows))
        else:
            driver.executemany(ready.sql, rows)

    def _for(self, dialect: Dialect) -> _Ready:
        kind = dialect.name, keys_of(dialect).first is not None
        return self._ready.get(kind) or self._ready.setdefault(kind, self._compile(dialect))

    def _compile(self, dialect: Dialect) -> _Ready:
        compiled = self.statement.compile(dialect=dialect)
        assert isinstance(compiled, SQLCompiler)
        names = compiled.positiontup or []
        fixed = {
            name: bind.value for bind, name in compiled.bind_names.items() if not bind.required
        }
        if keys_of(dialect).first is None:
            return _Ready(compiled.string, names, fixed, [], [])
        encrypts = encrypted_among(compiled.binds[name] for name in names)
        decrypts = encrypted_among(getattr(self.statement, "exported_columns", ()))
        return _Ready(compiled.string, names, fixed, encrypts, decrypts)
