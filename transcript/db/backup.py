"""A copy of one moment of the store, taken while writers go on."""

import asyncio
import os
import shutil
import tempfile
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from sqlalchemy import Connection, text

from transcript.db.backend import Backend
from transcript.db.upkeep import TABLES
from transcript.errors import Conflict, StoreError

# The options of a URL that are for the client. Our driver takes any other as a server's setting.
_FOR_THE_CLIENT = ("host", "port", "user", "dbname", "passfile", "service", "target_session_attrs")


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
            await asyncio.to_thread(_sync, partial)
            size = partial.stat().st_size
            destination.touch(0o600, exist_ok=False)
            partial.replace(destination)
        await asyncio.to_thread(_sync, destination.parent)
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
    from transcript.db.postgres import Postgres

    assert isinstance(backend, Postgres)
    program = shutil.which("pg_dump")
    if program is None:
        raise StoreError("A backup of PostgreSQL needs pg_dump. Install its client programs.")
    url, password = _for_libpq(backend.url)
    namespace = await backend.read(_namespace)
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


def _namespace(connection: Connection) -> str:
    query = "SELECT relnamespace::regnamespace::text FROM pg_class WHERE oid = to_regclass(:name)"
    return str(connection.scalar(text(query), {"name": TABLES[0]}))


def _for_libpq(url: str) -> tuple[str, str]:
    """The URL and, apart, its password: any user can read a command line."""
    parts = urlsplit(url)
    options = dict(parse_qsl(parts.query))
    password = unquote(parts.password or "") or options.get("password", "")
    kept = {
        name: value
        for name, value in options.items()
        if name in _FOR_THE_CLIENT or (name.startswith("ssl") and name != "sslpassword")
    }
    user = f"{parts.username}@" if parts.username else ""
    query = f"?{urlencode(kept, quote_via=quote)}" if kept else ""
    return f"postgresql://{user}{parts.netloc.rpartition('@')[2]}{parts.path}{query}", password


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
