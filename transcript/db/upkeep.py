"""Measuring and checking the database's own storage, below the log."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Connection, inspect, text

from transcript.db import schema

_MOST_FAULTS = 20


def size(connection: Connection) -> int:
    """The bytes that the store takes on disk, with its indexes and free space."""
    if connection.dialect.name == "sqlite":
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    else:
        query = "SELECT " + " + ".join(
            f"pg_total_relation_size('{name}')" for name in schema.TABLES
        )
    return int(connection.execute(text(query)).scalar_one())


def faults(connection: Connection) -> list[str]:
    """Missing tables and indexes and, on SQLite, damaged pages."""
    if connection.dialect.name == "sqlite":
        checked = connection.exec_driver_sql(f"PRAGMA integrity_check({_MOST_FAULTS})").scalars()
        found = [f"SQLite reports: {line}" for line in checked if line != "ok"]
        indexes = "SELECT name FROM sqlite_master"
    else:
        found = []
        indexes = (
            "SELECT relname FROM pg_index JOIN pg_class ON oid = indexrelid"
            " WHERE indisvalid AND pg_table_is_visible(oid)"
        )
    present = {*connection.scalars(text(indexes)), *inspect(connection).get_table_names()}
    for table in schema.metadata.tables.values():
        names = (table.name, *sorted(str(index.name) for index in table.indexes))
        found += [f"The schema lacks {name}." for name in names if name not in present]
    return found


@contextmanager
def leniently(connection: Connection) -> Iterator[None]:
    """Read text that is not UTF-8, which only SQLite can hold, with a surrogate for each byte."""
    if connection.dialect.name != "sqlite":
        yield
        return
    driver: Any = connection.connection.dbapi_connection
    driver.text_factory = lambda data: data.decode(errors="surrogateescape")
    try:
        yield
    finally:
        driver.text_factory = str
