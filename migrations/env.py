"""Migrations run as any write does: in one transaction, under the store's own locks."""

import asyncio
import os

from alembic import context
from alembic.util import CommandError
from sqlalchemy import Connection, func, select

from transcript.db import schema
from transcript.db.location import Location, backend_for
from transcript.db.migrate import stored_revision

ADVISORY_LOCK = 0x5452_4E53


def migrate(connection: Connection) -> None:
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(ADVISORY_LOCK)))
    stored_revision(connection)
    context.configure(
        connection,
        target_metadata=schema.metadata,
        version_table=schema.VERSION_TABLE,
        transactional_ddl=True,
        include_name=lambda name, kind, _: kind != "table" or name in schema.metadata.tables,
        # On SQLite the search index is an FTS5 table, which Alembic would take for a missing index.
        include_object=lambda _, name, *__: (
            connection.dialect.name != "sqlite" or name != "transcript_search"
        ),
    )
    context.run_migrations()


async def main(location: Location, timeout: float) -> None:
    backend = backend_for(location, timeout=timeout)
    try:
        await backend.connect()
        await backend.write(migrate)
    finally:
        await backend.close()


if context.is_offline_mode():
    raise CommandError("Migrations need a database to lock and inspect. Run without --sql.")
settings = context.config.attributes
named = settings.get("location") or context.get_x_argument(as_dictionary=True).get("db")
asyncio.run(
    main(named or os.environ.get("TRANSCRIPT_DB") or "transcript.db", settings.get("timeout", 30))
)
