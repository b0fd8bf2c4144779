"""SQLite: operations run whole in threads, so each crosses from the event loop once.

One thread writes. It takes all the writes that wait and gives them one transaction and one sync.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from transcript.db.backend import Backend, Job
from transcript.db.encryption import Keys
from transcript.db.sqlite import file, upkeep
from transcript.db.sqlite.thread import Outcome, Thread, no_fork
from transcript.db.sqlite.write_lock import WriteLock
from transcript.errors import Busy

_READERS = 4


class SQLite(Backend):
    name = "sqlite"
    path: Path

    def __init__(self, path: str, *, read_only: bool, timeout: float, keys: Keys) -> None:
        super().__init__(path, read_only=read_only, timeout=timeout, keys=keys)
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
        new = partial(Thread, self.path, self.read_only, self.timeout, self.keys)
        soon: Callable[..., object] = self._loop.call_soon_threadsafe
        answer = partial(soon, self._answer_reads)
        queues = [self._lone_reads] + [self._reads] * _READERS
        self._threads = [new(queue, answer, None) for queue in queues]
        if not self.read_only:
            lock = WriteLock(self.path)
            self._threads.append(new(self._writes, partial(soon, self._answer_writes), lock))
        for thread in self._threads:
            thread.start()

    def fence(self, condition: str) -> None:
        self._threads[-1].fence = condition

    def _read(self, operation: Callable[..., Any], args: Any, snapshot: bool) -> Awaitable[Any]:
        job = Job(self._loop.create_future(), operation, args, begin="BEGIN" if snapshot else None)
        (self._lone_reads if self.reading.operations == 1 else self._reads).put(job)
        return job.future

    def _write(self, operation: Callable[..., Any], args: Any, size: int) -> Awaitable[Any]:
        self._queue(job := Job(self._loop.create_future(), operation, args, size))
        return job.future

    async def vacuum(self, *, full: bool = False) -> bool:
        self.check(writing=True)
        self.writing.enter()
        self._queue(job := Job(self._loop.create_future(), upkeep.vacuum, (), begin=None))
        return bool(await job.future)

    async def copy(self, destination: Path) -> None:
        await self.read(upkeep.copy, destination, snapshot=False)

    def _queue(self, job: Job) -> None:
        if self._gathering is None:
            self._writes.put(job)
        else:
            self._gathering.append(job)
        if not self._unanswered:
            self._asked_at = time.monotonic()
        self._unanswered += 1
        if self._watching is None:
            self._watch()

    def _answer_reads(self, outcomes: list[Outcome]) -> None:
        for job, result, error in outcomes:
            job.finish(self.reading, result, error)

    def _answer_writes(self, outcomes: list[Outcome]) -> None:
        self._unanswered -= len(outcomes)
        for job, result, error in outcomes:
            job.finish(self.writing, result, error)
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
