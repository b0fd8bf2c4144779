"""The SQLite file: making it, recognising it, connecting to it, and naming its failures."""

import errno
import os
import sqlite3
import weakref
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from sqlalchemy.exc import DBAPIError

from transcript.db import disk
from transcript.db.encryption import NO_KEYS
from transcript.db.sqlite import wal
from transcript.errors import (
    Busy,
    Damaged,
    LimitExceeded,
    NotFound,
    ReadOnly,
    SchemaMismatch,
    StoreError,
    Unavailable,
)

APPLICATION_ID = 0x5452_4E53  # "TRNS"

_PAGE_BYTES = 2048  # a commit changes a few bytes in each of five pages, and syncs them whole
_OLDEST = (3, 32)  # the first to allow 32,766 parameters
_PROBES = {
    "FTS5": "CREATE VIRTUAL TABLE probe USING fts5(text)",
    "JSON functions": "SELECT json_group_array(value) FROM json_each('[]')",
}
_PASSING = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EMFILE, errno.ENFILE)


class Driver(sqlite3.Connection):
    """A cursor that was not read to its end keeps its snapshot, through COMMIT and ROLLBACK.

    Every later read of the connection would then be stale, for as long as anything, such as an
    error's traceback, refers to that cursor.
    """

    keys = NO_KEYS
    fence = "1"  # SQL that must hold for a write

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._cursors: weakref.WeakSet[sqlite3.Cursor] = weakref.WeakSet()

    def cursor(self, *args: Any, **options: Any) -> Any:
        cursor = super().cursor(*args, **options)
        self._cursors.add(cursor)
        return cursor

    def close_cursors(self) -> None:
        while self._cursors:
            with suppress(KeyError):  # collected meanwhile
                self._cursors.pop().close()


def check_library() -> None:
    """Refuse an SQLite that would fail later, in the middle of some operation."""
    lacks = []
    if sqlite3.sqlite_version_info < _OLDEST:
        lacks.append("features of later versions")
    if not sqlite3.threadsafety:
        lacks.append("threads")
    with closing(sqlite3.connect(":memory:")) as probe:
        for feature, statement in _PROBES.items():
            try:
                probe.execute(statement)
            except sqlite3.OperationalError:
                lacks.append(feature)
    if lacks:
        raise StoreError(
            f"This Python's SQLite, {sqlite3.sqlite_version}, lacks {' and '.join(lacks)}. Use a "
            f"Python with a full build of {_OLDEST[0]}.{_OLDEST[1]} or later, or use PostgreSQL."
        )


def claim(path: Path, *, create: bool) -> None:
    """Make sure that `path` is our file or an empty one, without touching anyone else's.

    Only SQLite may open a file that exists: closing any other descriptor of it would drop every
    lock that this process holds on it.
    """
    if create:
        disk.make_folder(path.parent)
        with suppress(FileExistsError):
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
    if not path.exists():
        raise NotFound(f"There is no store at {path}. Check the path, or write to it first.")
    if not path.is_file() or (path.stat().st_size and _is_foreign(path)):
        raise SchemaMismatch(
            f"{path} is not a transcript store, and was left untouched. Name a new file; "
            "`transcript import` reads other programs' transcripts into it."
        )
    if create:
        _check_writable(path)


def _check_writable(path: Path) -> None:
    """SQLite would open it for reading alone, and stay so after its mode was mended."""
    for each in (path, Path(f"{path}-wal"), Path(f"{path}-shm")):
        # Side files come and go, so one that was missing may be there by now, or the reverse.
        if not any(os.access(each, os.W_OK) or not each.exists() for _ in range(3)):
            raise ReadOnly(
                f"{each} cannot be written. Make it writable, or open the store with "
                "read_only=True."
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


def connect(path: Path, *, read_only: bool, writer: bool, timeout: float) -> Driver:
    """A connection that begins no transaction by itself. A writer needs the write lock held."""
    driver = sqlite3.connect(
        f"{path.as_uri()}?mode={'ro' if read_only else 'rw'}",
        uri=True,
        timeout=timeout,
        isolation_level=None,
        check_same_thread=False,
        factory=Driver,
    )
    try:
        if not writer:
            driver.execute("PRAGMA query_only=ON")
            # Every commit empties a reader's cache, and a long scan is quicker through a small one.
            driver.execute("PRAGMA cache_size=-512")
        # Any connection may be the last to close, and so the one that checkpoints.
        driver.execute("PRAGMA synchronous=FULL")
        driver.execute("PRAGMA fullfsync=ON")  # on macOS, a plain sync stops short of the disk
        if writer:
            if driver.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
                driver.execute(f"PRAGMA page_size={_PAGE_BYTES}")
                driver.execute(f"PRAGMA application_id={APPLICATION_ID}")  # before WAL hides it
            driver.execute("PRAGMA journal_mode=WAL")
            driver.execute(f"PRAGMA wal_autocheckpoint={wal.CYCLE_BYTES // _PAGE_BYTES}")
            driver.execute(f"PRAGMA journal_size_limit={wal.KEPT_BYTES}")
    except BaseException:
        driver.close()
        raise
    return driver


def translate(error: BaseException, path: Path) -> BaseException:
    """The store's name for a failure of SQLite or of the disk. Other errors stay as they are."""
    cause = error.orig if isinstance(error, DBAPIError) else error
    if not isinstance(cause, sqlite3.Error | OSError):
        return error
    if str(cause).startswith("Could not decode to UTF-8"):  # it has no code, and quotes the text
        return Damaged("A stored record")
    kind: type[StoreError | LimitExceeded]
    match _code(cause, path):
        case sqlite3.SQLITE_BUSY | sqlite3.SQLITE_LOCKED | sqlite3.SQLITE_PROTOCOL:
            kind, advice = Busy, "Another program holds it; try again."
        case sqlite3.SQLITE_FULL | sqlite3.SQLITE_IOERR:
            kind, advice = Unavailable, "Check the disk and its free space, then retry."
        case sqlite3.SQLITE_READONLY:
            kind = ReadOnly
            advice = (
                "Make the file and its folder writable, or use a copy: even a reader makes side "
                "files. Only a backup can be read where nothing can be written."
            )
        case sqlite3.SQLITE_TOOBIG:
            kind, advice = LimitExceeded, "Nothing was written. Use a smaller value."
        case sqlite3.SQLITE_ERROR | sqlite3.SQLITE_CONSTRAINT:
            kind, advice = StoreError, "Run `transcript verify` to look for damage."
        case sqlite3.SQLITE_CORRUPT | sqlite3.SQLITE_NOTADB:
            kind, advice = StoreError, "The file is damaged; restore it from a backup."
        case _:
            kind, advice = StoreError, "Check the path, and who may use the file and its folder."
    failure = kind(f"Cannot use {path}: {cause}. {advice}")
    failure.__cause__ = cause
    return failure


def _code(cause: sqlite3.Error | OSError, path: Path) -> int:
    """SQLite's primary result code, or the one that best describes what went wrong."""
    if isinstance(cause, OSError):
        if cause.errno in _PASSING:
            return sqlite3.SQLITE_IOERR
        return sqlite3.SQLITE_READONLY if cause.errno == errno.EROFS else sqlite3.SQLITE_CANTOPEN
    code: int = getattr(cause, "sqlite_errorcode", 0) & 0xFF
    if code == sqlite3.SQLITE_CANTOPEN and os.access(path, os.R_OK):
        # It does not say why. With every right in place, descriptors or inodes have run out.
        sides = (Path(f"{path}{suffix}") for suffix in ("-wal", "-shm"))
        if not os.access(path.parent, os.W_OK):
            return sqlite3.SQLITE_READONLY
        if all(os.access(each, os.R_OK) or not each.exists() for each in sides):
            return sqlite3.SQLITE_IOERR
    return code
