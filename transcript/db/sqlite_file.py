"""The SQLite file: making it, recognising it, connecting to it, and naming its failures."""

import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from sqlalchemy.exc import DBAPIError

from transcript.errors import Busy, NotFound, ReadOnly, SchemaMismatch, StoreError, Unavailable

APPLICATION_ID = 0x5452_4E53  # "TRNS"


def claim(path: Path, *, create: bool) -> None:
    """Make sure that `path` is our file or an empty one, without touching anyone else's.

    Only SQLite may open a file that exists: closing any other descriptor of it would drop every
    lock that this process holds on it.
    """
    if create:
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    if not path.exists():
        raise NotFound(f"There is no store at {path}. Check the path, or write to it first.")
    if not path.is_file() or (path.stat().st_size and _is_foreign(path)):
        raise SchemaMismatch(
            f"{path} is not a transcript store, and was left untouched. Name a new file; "
            "`transcript import` reads other programs' transcripts into it."
        )


def _is_foreign(path: Path) -> bool:
    # `immutable` reads the header with no lock, no recovery and no side file.
    with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as peek:
        peek.execute("PRAGMA writable_schema=ON")  # accept a file caught in mid-checkpoint
        try:
            return bool(peek.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID)
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_NOTADB:
                raise
            return True


def connect(path: Path, *, read_only: bool, writer: bool, timeout: float) -> sqlite3.Connection:
    """A connection that begins no transaction by itself. A writer needs the write lock held."""
    driver = sqlite3.connect(
        f"{path.as_uri()}?mode={'ro' if read_only else 'rw'}",
        uri=True,
        timeout=timeout,
        isolation_level=None,
        check_same_thread=False,
    )
    try:
        if not writer:
            driver.execute("PRAGMA query_only=ON")
        # Any connection may be the last to close, and so the one that checkpoints.
        driver.execute("PRAGMA synchronous=FULL")
        driver.execute("PRAGMA fullfsync=ON")  # on macOS, a plain sync stops short of the disk
        if writer:
            if driver.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
                # A commit changes a few bytes in each of five pages, and syncs them whole.
                driver.execute("PRAGMA page_size=2048")
                driver.execute(f"PRAGMA application_id={APPLICATION_ID}")  # before WAL hides it
            driver.execute("PRAGMA journal_mode=WAL")
            driver.execute("PRAGMA wal_autocheckpoint=2000")  # SQLite's usual 4 MB, in our pages
            driver.execute(f"PRAGMA journal_size_limit={64 << 20}")
    except BaseException:
        driver.close()
        raise
    return driver


def translate(error: BaseException, path: Path) -> BaseException:
    """The store's name for a failure of SQLite or of the disk. Other errors stay as they are."""
    cause = error.orig if isinstance(error, DBAPIError) else error
    if not isinstance(cause, sqlite3.Error | OSError):
        return error
    kind: type[StoreError]
    match getattr(cause, "sqlite_errorcode", 0) & 0xFF:
        case sqlite3.SQLITE_BUSY | sqlite3.SQLITE_LOCKED | sqlite3.SQLITE_PROTOCOL:
            kind, advice = Busy, "Another program holds it; try again."
        case sqlite3.SQLITE_FULL | sqlite3.SQLITE_IOERR:
            kind, advice = Unavailable, "Check the disk and its free space, then retry."
        case sqlite3.SQLITE_READONLY:
            kind, advice = ReadOnly, "Make the file and its folder writable, or use a copy."
        case sqlite3.SQLITE_CORRUPT | sqlite3.SQLITE_NOTADB:
            kind, advice = StoreError, "The file is damaged; restore it from a backup."
        case _:
            kind, advice = StoreError, "Check the path, and who may use the file and its folder."
    failure = kind(f"Cannot use {path}: {cause}. {advice}")
    failure.__cause__ = cause
    return failure
