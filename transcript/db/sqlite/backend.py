"""SQLite: operations run whole in threads, so each crosses from the event loop once.

One thread writes. It takes all the writes that wait and gives them one transaction and one sync.
"""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from sqlalchemy import Connection

from transcript.db.backend import Args, Backend, T, settle
from transcript.db.backpressure import Load
from transcript.db.records import Appended, NewTurn
from transcript.db.sqlite import file, upkeep
from transcript.db.sqlite.thread import Job, Outcome, Thread, no_fork
from transcript.db.sqlite.write_lock import WriteLock
from transcript.errors import Busy

_READERS = 4


class SQLite(Backend):
    name = "sqlite"
    path: Path

    def __init__(self, path: str, *, read_only: bool, timeout: float) -> None:
        super().__init__(path, read_only=read_only, timeout=timeout)
        self.path = Path(path)
        self._reads: SimpleQueue[Job | None] = SimpleQueue()
        # A read with no other beside it always goes to one thread, whose caches then stay warm.
        self._lone_reads: SimpleQueue[Job | None] = SimpleQueue()
        self._writes: SimpleQueue[Job | None] = SimpleQueue()
        self._threads: list[Thread] = []
        self._gathering: list[Job] | None = None  # writes that are to reach the writer together
        self._unanswered = 0  # writes
        self._asked_at = 0.0  # when that last rose from none
        self._watching: asyncio.TimerHandle | None = None

    async def connect(self) -> None:
        await asyncio.shield(self.spawn(asyncio.to_thread(self._start)))

    def _start(self) -> None:
        try:
            with no_fork:
                file.check_library()
                # Every process must arrive at the same side files, whatever name it used.
                self.path = self.path.expanduser().resolve()
                file.claim(self.path, create=not self.read_only)
        except Exception as error:
            raise file.translate(error, self.path)  # noqa: B904
        new = partial(Thread, self.path, self.read_only, self.timeout)
        soon: Callable[..., object] = self._loop.call_soon_threadsafe
        answer = partial(soon, self._answer_reads)
        queues = [self._lone_reads] + [self._reads] * _READERS
        self._threads = [new(queue, answer, None) for queue in queues]
        if not self.read_only:
            lock = WriteLock(self.path)
            self._threads.append(new(self._writes, partial(soon, self._answer_writes), lock))
        for thread in self._threads:
            thread.start()

    async def read(
        self, operation: Callable[[Connection, *Args], T], *args: *Args, snapshot: bool = True
    ) -> T:
        self.check(writing=False)
        self.reading.enter()
        future: asyncio.Future[T] = self._loop.create_future()
        queue = self._lone_reads if self.reading.operations == 1 else self._reads
        queue.put(Job(future, operation, args, "BEGIN" if snapshot else None))
        return await future

    async def write(
        self, operation: Callable[[Connection, *Args], T], *args: *Args, size: int = 0
    ) -> T:
        result: T = await self._submit(operation, args, size)
        return result

    async def commit(
        self, turn: NewTurn, operation: Callable[[Connection, NewTurn], T]
    ) -> T | Appended:
        result: T | Appended = await self._submit(operation, (turn,), turn.weight, turn)
        return result

    async def vacuum(self, *, full: bool = False) -> bool:
        freed: bool = await self._submit(upkeep.vacuum, (), 0, begin=None)
        return freed

    async def copy(self, destination: Path) -> None:
        await self.read(upkeep.copy, destination, snapshot=False)

    def _submit(
        self,
        operation: Callable[..., Any],
        args: tuple[Any, ...],
        size: int,
        turn: NewTurn | None = None,
        begin: str | None = "BEGIN IMMEDIATE",
    ) -> asyncio.Future[Any]:
        self.check(writing=True)
        self.writing.enter(size)
        future = self._loop.create_future()
        job = Job(future, operation, args, begin, turn, size)
        if self._gathering is None:
            self._writes.put(job)
        else:
            self._gathering.append(job)
        if not self._unanswered:
            self._asked_at = time.monotonic()
        self._unanswered += 1
        if self._watching is None:
            self._watch()
        return future

    def _answer_reads(self, outcomes: list[Outcome]) -> None:
        _answer(outcomes, self.reading)

    def _answer_writes(self, outcomes: list[Outcome]) -> None:
        self._unanswered -= len(outcomes)
        _answer(outcomes, self.writing)
        # These callers run next, and many write again. A writer that set off with the first of
        # them would spend a sync on it, and fight the rest for the GIL.
        if len(outcomes) > 1 and self._gathering is None:
            self._gathering = []
            self._loop.call_soon(self._hand_over, self._gathering)

    def _hand_over(self, jobs: list[Job]) -> None:
        self._gathering = None
        for job in jobs:
            self._writes.put(job)

    def _watch(self) -> None:
        """The writer cannot stop waiting for the lock, so its jobs are taken from it and failed."""
        writer, self._watching = self._threads[-1], None
        since = writer.blocked_at
        if since is not None and time.monotonic() - max(since, self._asked_at) > self.timeout:
            error = Busy(
                f"Another process has been writing to {self.path} for {self.timeout:g} s. "
                "Try again, and look for a stopped process if it lasts."
            )
            self._answer_writes([(job, None, error) for job in writer.surrender()])
        if self._unanswered:
            self._watching = self._loop.call_later(min(self.timeout / 4, 1), self._watch)

    async def _disconnect(self) -> None:
        while self._unanswered:
            await asyncio.sleep(0.001)
        if self._watching is not None:
            self._watching.cancel()
        for queue in (self._lone_reads, self._reads, self._writes):
            queue.put(None)
        await asyncio.to_thread(self._stop)

    def _stop(self) -> None:
        for thread in self._threads:
            if thread.blocked_at is None:  # one that still waits has no job, and ends by itself
                thread.join()
        # One at a time, so that the last knows it is, and folds the WAL into the file.
        for thread in self._threads:
            with thread.busy:
                thread.disconnect()


def _answer(outcomes: list[Outcome], load: Load) -> None:
    for job, result, error in outcomes:
        load.leave(job.size)
        settle(job.future, result, error)
