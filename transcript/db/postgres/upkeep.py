"""Vacuuming and dumping our tables alone, since the database may be the application's too."""

import asyncio
import os
import shutil
from pathlib import Path

from sqlalchemy import Connection, text

from transcript.db import schema
from transcript.db.postgres.url import Url
from transcript.errors import StoreError


def schema_name(connection: Connection) -> str:
    """The PostgreSQL schema that holds the tables, quoted for SQL."""
    query = "SELECT relnamespace::regnamespace::text FROM pg_class WHERE oid = to_regclass(:name)"
    return str(connection.scalar(text(query), {"name": schema.TABLES[0]}))


def vacuum_statement(namespace: str, *, full: bool) -> str:
    """Behind a pooler no setting applies to it, so each table is named with its schema."""
    tables = ", ".join(f"{namespace}.{name}" for name in schema.metadata.tables)
    return f"VACUUM ({'FULL, ' * full}ANALYZE) {tables}"


async def dump(url: Url, namespace: str, destination: Path) -> None:
    program = shutil.which("pg_dump")
    if program is None:
        raise StoreError("A backup of PostgreSQL needs pg_dump. Install its client programs.")
    # Any user can read a command line, and libpq knows sslnegotiation only from version 17.
    dsn = url.dsn(without=("sslpassword", "sslnegotiation"))
    told = {"PGPASSWORD": url.password, "PGCHANNELBINDING": "require" * url.binds_channel}
    process = await asyncio.create_subprocess_exec(
        program,
        *("--format=custom", "--no-password", "--strict-names", f"--file={destination}"),
        *(f"--table={namespace}.{name}" for name in schema.TABLES),
        f"--dbname={dsn}",
        env=os.environ | {name: value for name, value in told.items() if value},
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        _, said = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    if process.returncode:
        raise StoreError(f"No backup was made. {' '.join(said.decode(errors='replace').split())}")
