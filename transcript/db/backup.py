"""A copy of one moment of the store, taken while writers go on."""

import asyncio
import os
import shutil
import tempfile
from pathlib import Path

from sqlalchemy import Connection

from transcript.db import disk
from transcript.db.backend import Backend
from transcript.db.upkeep import TABLES, schema_name
from transcript.errors import Conflict, StoreError


async def back_up(backend: Backend, destination: Path) -> int:
    """Returns the size of the copy, which appears whole or not at all, with mode 0600."""
    taken = Conflict(f"{destination} exists already, and was left untouched. Name a new file.")
    if os.path.lexists(destination):
        raise taken
    try:
        with tempfile.TemporaryDirectory(prefix=".backup-", dir=destination.parent) as folder:
            partial = Path(folder, "partial").absolute()
            partial.touch(0o600)
            if backend.name == "sqlite":
                await backend.read(_copy, partial, snapshot=False)
            else:
                await _dump(backend, partial)
            await asyncio.to_thread(disk.sync, partial)
            size = partial.stat().st_size
            destination.touch(0o600, exist_ok=False)
            partial.replace(destination)
        await asyncio.to_thread(disk.sync_folder, destination.parent)
    except FileExistsError:
        raise taken from None
    except OSError as error:
        reason = error.strerror
        raise StoreError(f"Cannot write {destination}: {reason}. Check its folder.") from error
    return size


def _copy(connection: Connection, destination: Path) -> None:
    """Unlike a copy of the pages, this carries nothing of what was deleted."""
    connection.exec_driver_sql("PRAGMA query_only=OFF")
    try:
        connection.exec_driver_sql("VACUUM INTO ?", (str(destination),))
    finally:
        connection.exec_driver_sql("PRAGMA query_only=ON")


async def _dump(backend: Backend, destination: Path) -> None:
    from transcript.db.postgres.backend import Postgres

    assert isinstance(backend, Postgres)
    program = shutil.which("pg_dump")
    if program is None:
        raise StoreError("A backup of PostgreSQL needs pg_dump. Install its client programs.")
    if not backend.direct:
        raise StoreError(
            f"{backend.location} is a pooler, where pg_dump would leave its settings to other "
            "clients. Back up through the server's own URL."
        )
    # Any user can read a command line.
    url, password = backend.url.dsn(without=("sslpassword",)), backend.url.password
    namespace = await backend.read(schema_name)
    process = await asyncio.create_subprocess_exec(
        program,
        *("--format=custom", "--no-password", "--strict-names", f"--file={destination}"),
        *(f"--table={namespace}.{name}" for name in TABLES),
        f"--dbname={url}",
        env=os.environ | ({"PGPASSWORD": password} if password else {}),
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
