"""How long a task has been waiting for a store, so that a stalled database is not its fault."""

import time
from contextvars import ContextVar


class Waits:
    """The store's operations that a task, and the tasks that it starts, are now awaiting."""

    def __init__(self) -> None:
        self._since: list[float] = []

    def watch(self) -> None:
        """Call it from the task."""
        _watching.set(self._since)

    @property
    def longest(self) -> float:
        """For how many seconds the oldest has been under way, or 0."""
        return time.monotonic() - self._since[0] if self._since else 0


class Waiting:
    """Goes around each of those operations."""

    __slots__ = ("_began", "_since")

    def __enter__(self) -> None:
        self._since = _watching.get()
        if self._since is not None:
            self._began = time.monotonic()
            self._since.append(self._began)

    def __exit__(self, *_: object) -> None:
        if self._since is not None:
            self._since.remove(self._began)


_watching: ContextVar[list[float] | None] = ContextVar("transcript.waits", default=None)
