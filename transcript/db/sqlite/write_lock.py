"""One writer at a time among all the processes that share an SQLite file.

Most SQLite builds (before 3.51.3) can lose commits when one connection checkpoints while another
writes. Checkpoints happen inside a commit, so holding this lock around each commit rules it out.
It is also fair, which SQLite's own busy handler is not: a writer passes a turnstile first, and
holds it while it waits, so the one that has just finished cannot go again ahead of it.
"""

import fcntl
import os
from pathlib import Path


class WriteLock:
    def __init__(self, database: Path) -> None:
        self._database = database
        self._descriptors: list[int] = []

    def acquire(self) -> None:
        """Wait in the kernel, which hands over sooner than polling does but has no deadline."""
        while len(self._descriptors) < 2:
            self._descriptors.append(self._open(("-turnstile", "-lock")[len(self._descriptors)]))
        turnstile, lock = self._descriptors
        fcntl.flock(turnstile, fcntl.LOCK_EX)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
        finally:
            fcntl.flock(turnstile, fcntl.LOCK_UN)

    def release(self) -> None:
        fcntl.flock(self._descriptors[1], fcntl.LOCK_UN)

    def close(self) -> None:
        """Drop our descriptors. In a forked child this leaves the parent's hold as it is."""
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _open(self, suffix: str) -> int:
        database = self._database.stat()
        flags = os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW
        descriptor = os.open(f"{self._database}{suffix}", flags, database.st_mode & 0o666)
        if os.geteuid() == 0 and os.fstat(descriptor).st_uid != database.st_uid:
            os.fchown(descriptor, database.st_uid, database.st_gid)  # or root locks the owner out
        return descriptor
