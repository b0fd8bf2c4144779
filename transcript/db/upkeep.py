"""What only the database itself can do: compact, check and measure its own storage."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Connection, inspect, text

from transcript.db import schema, search_index
from transcript.db.backend import Backend

TABLES = (*schema.metadata.tables, schema.VERSION_TABLE)

_READERS_PATIENCE = 2_000  # milliseconds; writers wait for as long as we wait for readers
_MOST_FAULTS = 20


async def vacuum(backend: Backend, *, full: bool = False) -> bool:
    """Free the space of removed rows. False means that a reader kept SQLite's old pages alive."""
    if backend.name == "sqlite":
        return await backend.maintain(_vacuum)
    namespace = await backend.read(schema_name)
    tables = ", ".join(f"{namespace}.{name}" for name in schema.metadata.tables)
    await backend.maintain(
        Connection.exec_driver_sql, f"VACUUM ({'FULL, ' * full}ANALYZE) {tables}"
    )
    return True


def schema_name(connection: Connection) -> str:
    """The PostgreSQL schema that holds the tables, quoted for SQL."""
    query = "SELECT relnamespace::regnamespace::text FROM pg_class WHERE oid = to_regclass(:name)"
    return str(connection.scalar(text(query), {"name": TABLES[0]}))


def _vacuum(connection: Connection) -> bool:
    run = connection.exec_driver_sql
    # `secure_delete` would not do: pages keep copies of what moved before it was deleted.
    search_index.scrub(connection)
    run("VACUUM")
    usual = run("PRAGMA busy_timeout").scalar_one()
    run(f"PRAGMA busy_timeout = {min(usual, _READERS_PATIENCE)}").all()
    try:
        return not run("PRAGMA wal_checkpoint(TRUNCATE)").one()[0]
    finally:
        run(f"PRAGMA busy_timeout = {usual}").all()


def size(connection: Connection) -> int:
    """The bytes that the store takes on disk, with its indexes and free space."""
    if connection.dialect.name == "sqlite":
        query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    else:
        query = "SELECT " + " + ".join(f"pg_total_relation_size('{name}')" for name in TABLES)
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
