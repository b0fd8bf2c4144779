"""What a backend does: choose where an operation runs, and under which transaction and lock."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, TypeVar, TypeVarTuple

from sqlalchemy import Connection

from transcript.db.backpressure import Load
from transcript.db.records import Appended, NewTurn
from transcript.errors import ReadOnly, StoreClosed

T = TypeVar("T")
Item = TypeVar("Item")
Args = TypeVarTuple("Args")


class Backend(ABC):
    """Runs operations: plain functions of a Core connection, with no effect outside it.

    A write may be run again after a rollback, so it must leave its arguments as they were.
    """

    name: ClassVar[str]
    overlap: ClassVar[int] = 1  # operations that one job gains by having under way together

    def __init__(self, location: str, *, read_only: bool, timeout: float) -> None:
        self.location = location  # never holds a password
        self.path: Path | None = None  # of the database, where it is one file
        self.read_only = read_only
        self.timeout = timeout
        self.reading, self.writing = Load("reads"), Load("writes")
        self._loop = asyncio.get_running_loop()
        self._process = os.getpid()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._closing: asyncio.Task[None] | None = None
        self._drained = False  # from then on, not even spawned work is served

    @abstractmethod
    async def connect(self) -> None:
        """Reach the database, and refuse one that cannot be ours."""

    @abstractmethod
    async def read(
        self, operation: Callable[[Connection, *Args], T], *args: *Args, snapshot: bool = True
    ) -> T:
        """Run on one snapshot or, with `snapshot=False`, on one for each statement."""

    @abstractmethod
    async def write(
        self, operation: Callable[[Connection, *Args], T], *args: *Args, size: int = 0
    ) -> T:
        """Run in a transaction, and return once it is on disk. Meanwhile it holds `size` bytes."""

    @abstractmethod
    async def commit(
        self, turn: NewTurn, operation: Callable[[Connection, NewTurn], T]
    ) -> T | Appended:
        """Write a turn by `operation`, or by a shorter way that has the same effect."""

    @abstractmethod
    async def vacuum(self, *, full: bool = False) -> bool:
        """Free the space of removed rows. False means that a reader kept old pages alive."""

    @abstractmethod
    async def copy(self, destination: Path) -> None:
        """Write one moment of the store into an empty file, while writers go on."""

    @abstractmethod
    async def _disconnect(self) -> None:
        """Let the operations under way finish, then free everything."""

    async def listen(self, wake: Callable[[], object]) -> None:  # noqa: B027
        """Call `wake` soon after any process commits, where the database can tell. It is a hint.

        Calling this again renews a subscription that was lost.
        """

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start work that outlives its caller's cancellation, and that closing waits for."""
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    async def carry(self, size: int, write: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run a write that holds `size` bytes. It outlives its caller, and counts until it ends."""
        self.check(writing=True)
        self.writing.enter(size)
        task = self.spawn(write())
        task.add_done_callback(lambda _: self.writing.leave(size))
        return await asyncio.shield(task)

    async def overlapping(
        self, work: Callable[[Item], Coroutine[Any, Any, T]], items: Iterable[Item]
    ) -> AsyncIterator[T]:
        """What `work` gives for each item, in order. It goes by groups of `overlap`, in turn."""
        waiting = iter(items)
        while some := list(islice(waiting, self.overlap)):
            for outcome in await asyncio.gather(*map(work, some), return_exceptions=True):
                if isinstance(outcome, BaseException):
                    raise outcome
                yield outcome

    async def close(self) -> None:
        self._check_owner()
        if self._closing is None:
            self._closing = self._loop.create_task(self._close())
        await asyncio.shield(self._closing)

    def check(self, *, writing: bool) -> None:
        self._check_owner()
        if self._closing and (self._drained or asyncio.current_task() not in self._tasks):
            raise StoreClosed("The store is closed. Open it again with Store.open().")
        if writing and self.read_only:
            raise ReadOnly("The store was opened with read_only=True. Open it without to write.")

    def _check_owner(self) -> None:
        if os.getpid() != self._process or asyncio.get_running_loop() is not self._loop:
            raise StoreClosed(
                "The store belongs to the process and event loop that opened it. "
                "Open another here with Store.open()."
            )

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # whoever still waits gets it; nobody else needs to

    async def _close(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)
        self._drained = True
        await self._disconnect()


def settle(future: asyncio.Future[Any], result: Any, error: BaseException | None) -> None:
    """Give a caller the outcome of its operation, unless it has stopped waiting."""
    if future.cancelled():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
