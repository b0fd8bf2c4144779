"""What SQLite leaves undone for its WAL: syncing what it recovers, and keeping its size."""

import sqlite3
import time
from contextlib import suppress
from pathlib import Path

from transcript import limits
from transcript.db import disk

# Of pages, after which it is checkpointed and starts over. Twice SQLite's usual, so that a page
# which many commits changed is copied half as often.
CYCLE_BYTES = 8_000_000
KEPT_BYTES = 16 * limits.MIB  # of the file, once it starts over
_RESERVE_AFTER = 32  # transactions, whose growing has cost about half as much as reserving does
# Seconds:
_LOOK_EVERY = 0.1
_LEAST_WAIT, LONGEST_WAIT = 0.25, 2.0  # for readers, while every writer waits for us


class Wal:
    """For the writer, while it holds the write lock."""

    def __init__(self, database: Path) -> None:
        self._path = Path(f"{database}-wal")
        self._transactions = 0
        self._next_look = 0.0
        self._resisted_at = 0  # the size at which a reader last outlasted us

    def sync(self) -> None:
        """Call it on each new connection, after its first read.

        A process killed between its write and its sync leaves a commit that the next to open the
        file recovers from the kernel's cache. A retry would be told `duplicate`, which writes
        nothing and so syncs nothing. SQLite holds no lock on this file, so we may open it.
        """
        with suppress(FileNotFoundError):
            if self._path.stat().st_size:
                disk.sync(self._path)

    def tend(self, driver: sqlite3.Connection) -> None:
        """Call it before each transaction."""
        self._transactions += 1
        if self._transactions == _RESERVE_AFTER:
            self._reserve()
        if time.monotonic() >= self._next_look:
            self._trim(driver)
            self._next_look = time.monotonic() + _LOOK_EVERY

    def _reserve(self) -> None:
        """A sync takes twice as long when the file has grown, so grow it once, for a whole cycle.

        Appending overwrites nobody's frames, and zeros fail their checksum as stale frames do.
        """
        with suppress(OSError):
            if (short := CYCLE_BYTES - self._path.stat().st_size) > 0:
                with self._path.open("ab") as file:
                    file.write(bytes(short))

    def _trim(self, driver: sqlite3.Connection) -> None:
        """The WAL starts over only when nobody reads it, which under load may be never.

        So writers pause until the reads under way have ended. One that lasts, such as a backup,
        is waited for again only when the file has doubled.
        """
        with suppress(OSError, sqlite3.OperationalError):  # the write that follows will tell
            size = self._path.stat().st_size
            if size < self._resisted_at:
                self._resisted_at = 0
            if size > 2 * max(KEPT_BYTES, self._resisted_at):
                self._resisted_at = size
                if empty(driver, min(_LEAST_WAIT * size / KEPT_BYTES, LONGEST_WAIT)):
                    self._resisted_at = 0


def empty(driver: sqlite3.Connection, patience: float) -> bool:
    """In short tries: a long one can wait on a reader's slot that newer readers have taken over."""
    deadline = time.monotonic() + patience
    [(usual,)] = driver.execute("PRAGMA busy_timeout")
    driver.execute("PRAGMA busy_timeout=20").fetchall()
    try:
        while driver.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0]:
            if time.monotonic() > deadline:
                return False
        return True
    finally:
        driver.execute(f"PRAGMA busy_timeout={usual}").fetchall()
