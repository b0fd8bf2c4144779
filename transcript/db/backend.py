"""What a backend does: choose where an operation runs, and under which transaction and lock."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, TypeVar, TypeVarTuple

from msgspec import Struct
from sqlalchemy import Connection

from transcript.db.backpressure import Backpressure
from transcript.db.encryption import Keys
from transcript.db.steps import R, Step
from transcript.errors import ReadOnly, StoreClosed, TranscriptError
from transcript.waits import Waiting

T = TypeVar("T")
Item = TypeVar("Item")
Args = TypeVarTuple("Args")


Landed = Callable[[Any, BaseException | None], None]


class Job(Struct):
    """An operation that waits its turn. For a step, it is the one that follows a miss."""

    future: asyncio.Future[Any]
    operation: Callable[..., Any]
    args: tuple[Any, ...]
    size: int = 0
    step: Step[Any, Any] | None = None
    landed: Landed | None = None
    meanwhile: Callable[[], None] | None = None
    begin: str | None = "BEGIN IMMEDIATE"  # on SQLite

    def finish(self, load: Backpressure, result: Any, error: BaseException | None) -> None:
        load.leave(self.size)
        if self.landed:
            self.landed(result, error)
        if self.future.cancelled():
            return
        if error is None:
            self.future.set_result(result)
        else:
            self.future.set_exception(error)


class Backend(ABC):
    """Runs operations: plain functions of a Core connection, with no effect outside it.

    A write may be run again after a rollback, so it must leave its arguments as they were.
    """

    name: ClassVar[str]
    overlap: ClassVar[int] = 1  # operations that one job gains by having under way together

    def __init__(self, location: str, *, read_only: bool, timeout: float, keys: Keys) -> None:
        self.location = location  # never holds a password
        self.path: Path | None = None  # of the database, where it is one file
        self.read_only = read_only
        self.timeout = timeout
        self.keys = keys
        self.reading, self.writing = Backpressure("reads"), Backpressure("writes")
        self._loop = asyncio.get_running_loop()
        self._process = os.getpid()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._closing: asyncio.Task[None] | None = None
        self._drained = False  # from then on, not even spawned work is served

    @abstractmethod
    async def connect(self) -> None:
        """Reach the database, and refuse one that cannot be ours."""

    @abstractmethod
    def fence(self, condition: str) -> None:
        """From now on, refuse a write in whose transaction this SQL is false. See `keys`."""

    async def read(
        self, operation: Callable[[Connection, *Args], T], *args: *Args, snapshot: bool = True
    ) -> T:
        """Run on one snapshot or, with `snapshot=False`, on one for each statement."""
        self.check(writing=False)
        self.reading.enter()
        with Waiting():
            result: T = await self._read(operation, args, snapshot)
        return result

    async def write(
        self, operation: Callable[[Connection, *Args], T], *args: *Args, size: int = 0
    ) -> T:
        """Run in a transaction, and return once it is on disk. Meanwhile it holds `size` bytes."""
        self.check(writing=True)
        self.writing.enter(size)
        with Waiting():
            result: T = await self._write(operation, args, size)
        return result

    async def step(
        self,
        step: Step[R, T],
        request: R,
        size: int = 0,
        landed: Landed | None = None,
        meanwhile: Callable[[], None] | None = None,
    ) -> T:
        """One conversation's steps run in the order asked, even if their callers are cancelled.

        `landed` is told the outcome first, exactly once, whatever becomes of the caller. Where
        the event loop would only wait for the database, it calls `meanwhile`.
        """
        with Waiting():
            job = Job(
                self._loop.create_future(), step.missed, (request,), size, step, landed, meanwhile
            )
            result: T = await self._submit(job, step)
        return result

    def step_unawaited(self, step: Step[R, Any], request: R, landed: Landed | None = None) -> None:
        """Only `landed` hears of a failure."""
        with suppress(TranscriptError):
            job = Job(self._loop.create_future(), step.missed, (request,), 0, step, landed)
            self._submit(job, step).cancel()

    def _submit(self, job: Job, step: Step[Any, Any]) -> asyncio.Future[Any]:
        try:
            self.check(writing=True, tidying=step.tidies)
            self.writing.enter(job.size)
        except TranscriptError as error:
            if job.landed:
                job.landed(None, error)
            raise
        self._queue(job)
        return job.future

    @abstractmethod
    def _read(self, operation: Callable[..., Any], args: Any, snapshot: bool) -> Awaitable[Any]:
        """Like the next two, it leaves the backpressure that its caller has entered."""

    @abstractmethod
    def _write(self, operation: Callable[..., Any], args: Any, size: int) -> Awaitable[Any]: ...

    @abstractmethod
    def _queue(self, job: Job) -> None: ...

    @abstractmethod
    async def vacuum(self, *, full: bool = False) -> bool:
        """Free the space of removed rows. False means that a reader kept old pages alive."""

    @abstractmethod
    async def copy(self, destination: Path) -> None:
        """Write one moment of the store into an empty file, while writers go on."""

    @abstractmethod
    async def _disconnect(self) -> None:
        """Let the operations under way finish, then free everything."""

    async def listen(self, channel: str, hear: Callable[[str], object]) -> bool:
        """Have `hear` called with each signal on a channel, where the database can tell.

        True means that none was lost since the last call, which also renews what was lost.
        """
        return False

    def drop_idle(self) -> None:  # noqa: B027
        """Give up the connections that are not in use, where a server counts them."""

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start work that outlives its caller's cancellation, and that closing waits for."""
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    async def shielded_cleanup(self, work: Coroutine[Any, Any, object]) -> None:
        """Tidy up even if the caller is cancelled again. A refusal by the store is let pass."""
        with suppress(TranscriptError):
            await asyncio.shield(self.spawn(work))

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

    def check(self, *, writing: bool, tidying: bool = False) -> None:
        self._check_owner()
        if self._closing and (
            self._drained or not (tidying or asyncio.current_task() in self._tasks)
        ):
            self.check_open()
        if writing and self.read_only:
            raise ReadOnly("The store was opened with read_only=True. Open it without to write.")

    def check_open(self) -> None:
        if self._closing:
            raise StoreClosed("The store is closed. Open it again with Store.open().")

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
