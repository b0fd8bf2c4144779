"""Thousands of rows at once, by the quickest way that each database has."""

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Table, bindparam, insert, literal_column

from transcript.db.encryption import encrypted_among, keys_of
from transcript.db.query import Query

_WORTH_A_COPY = 100  # rows; it takes one more round trip


class Insert:
    """Each row has the table's columns in order, less those whose value is `fixed`."""

    def __init__(self, table: Table, fixed: Mapping[str, int | bool] = {}) -> None:
        given = [name for name, _ in table.c.items() if name not in fixed]
        # Fixed values are spelled out, since `sqlite3` takes longer to bind a flag than a body.
        spelled = {
            name: literal_column(str(value), table.c[name].type) for name, value in fixed.items()
        }
        self._each = Query(
            insert(table).values({name: bindparam(name) for name in given} | spelled)
        )
        self._table, self._columns, self._fixed = table.name, [*given, *fixed], (*fixed.values(),)
        self._encrypts = encrypted_among(table.c[name] for name in given)

    def __call__(self, connection: Connection, rows: Sequence[tuple[Any, ...]]) -> None:
        if connection.dialect.name == "sqlite" or len(rows) < _WORTH_A_COPY:
            self._each.many(connection, rows)
            return
        if (keys := keys_of(connection)).first:
            rows = [keys.encrypted(row, self._encrypts) for row in rows]
        records = [row + self._fixed for row in rows]
        driver: Any = connection.connection.dbapi_connection
        driver.run_async(
            lambda raw: raw.copy_records_to_table(
                self._table, records=records, columns=self._columns
            )
        )
