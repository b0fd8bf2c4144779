"""Filling a store, and looking under it."""

import asyncio
import re
from contextlib import asynccontextmanager, closing
from pathlib import Path

from sqlalchemy import Text, cast, literal, select, text, tuple_, type_coerce

from tests.support.messages import exchange
from transcript.db import schema, upkeep
from transcript.db.encryption import Encrypted
from transcript.db.sqlite.write_lock import WriteLock


async def fill(store, count, *, key="chat", make=exchange, start=0):
    """Commit `make(n)` as turn-n, for `count` values of n. Returns all their entries."""
    results = await asyncio.gather(
        *(
            store.commit_turn(key, make(n), advancement_key=f"turn-{n}")
            for n in range(start, start + count)
        )
    )
    return [entry for result in results for entry in result.entries]


def messages_of(entries):
    return [entry.message for entry in entries]


async def stored(store, key="chat"):
    return messages_of((await store.read(key, limit=100_000)).entries)


async def dump(store):
    """Every row of every table, to show that nothing was written."""

    def tables(connection):
        return {
            name: connection.execute(select(table).order_by(*table.primary_key)).all()
            for name, table in schema.metadata.tables.items()
            if table is not schema.keys
        }

    return await store.backend.read(tables)


def definitions(connection):
    """What Alembic does not compare: index conditions, primary keys, collations, table options."""
    if connection.dialect.name == "sqlite":
        query = "SELECT name, sql FROM sqlite_master WHERE sql IS NOT NULL"
    else:
        query = """
            SELECT indexname, replace(indexdef, schemaname, '') FROM pg_indexes
            WHERE schemaname = current_schema()
            UNION ALL
            SELECT table_name || '.' || column_name,
                   concat(ordinal_position, data_type, collation_name)
            FROM information_schema.columns WHERE table_schema = current_schema()
        """
    return {name: re.sub(r"\s+", " ", sql) for name, sql in connection.execute(text(query))}


async def run_sql(store, *statements):
    """Statements that `replace` within a text find it decrypted."""
    keys = store.backend.keys
    looks_inside = keys.first and any("replace(" in statement for statement in statements)

    def run(connection):
        if looks_inside:
            _recode(connection, keys.decrypt)
        for statement in statements:
            connection.execute(text(statement))
        if looks_inside:
            with upkeep.leniently(connection):
                _recode(connection, keys.encrypt)

    await store.backend.write(run)


def encrypted_columns():
    tables = schema.metadata.tables.values()
    return [each for table in tables for each in table.c if isinstance(each.type, Encrypted)]


def _recode(connection, change):
    for column in encrypted_columns():
        key = [*column.table.primary_key]
        for value, *place in connection.execute(select(type_coerce(column, Text), *key)).all():
            one = column.table.update().where(tuple_(*key) == tuple(place))
            connection.execute(one.values({column: cast(literal(change(value), Text), Text)}))


@asynccontextmanager
async def stalled(location):
    """Another process has stopped in the middle of a write to each conversation."""
    if "://" not in location:
        with closing(WriteLock(Path(location))) as lock:
            lock.acquire()
            yield
        return
    import asyncpg

    theirs = await asyncpg.connect(location)
    try:
        await theirs.execute("BEGIN; SELECT FROM transcript_conversations FOR UPDATE")
        yield
    finally:
        await theirs.close()


async def until(condition):
    """Wait for an async condition, with more patience than a loaded machine needs."""
    async with asyncio.timeout(30):
        while not await condition():
            await asyncio.sleep(0.005)
