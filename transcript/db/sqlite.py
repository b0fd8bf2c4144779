"""SQLite: operations run whole in threads, so each crosses from the event loop once.

One thread writes. It takes all the writes that wait and gives them one transaction and one sync.
"""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

from sqlalchemy import Connection, NullPool, create_engine

from transcript.db import sqlite_file
from transcript.db.backend import Appended, Args, Backend, NewTurn, T
from transcript.db.sqlite_batch import Appends
from transcript.db.write_lock import WriteLock
from transcript.errors import Busy

_READERS = 4
_BATCH = 256  # bounds how long other processes wait for the lock


class _Job(NamedTuple):
    future: asyncio.Future[Any]
    operation: Callable[..., Any]
    args: tuple[Any, ...]
    begin: str | None
    turn: NewTurn | None = None  # if it is a commit


_Outcome = tuple[asyncio.Future[Any], Any, BaseException | None]


class SQLite(Backend):
    name = "sqlite"

    def __init__(self, path: str, *, read_only: bool, timeout: float) -> None:
        super().__init__(path, read_only=read_only, timeout=timeout)
        self.path = Path(path)
        self._reads: SimpleQueue[_Job | None] = SimpleQueue()
        self._writes: SimpleQueue[_Job | None] = SimpleQueue()
        self._threads: list[_Thread] = []

    async def connect(self) -> None:
        await asyncio.to_thread(self._start)

    def _start(self) -> None:
        try:
            with _no_fork:
                # Every process must arrive at the same side files, whatever name it used.
                self.path = self.path.expanduser().resolve()
                sqlite_file.claim(self.path, create=not self.read_only)
        except Exception as error:
            raise sqlite_file.translate(error, self.path)  # noqa: B904
        self._threads = [_Thread(self, self._loop, self._reads, None) for _ in range(_READERS)]
        if not self.read_only:
            self._threads.append(_Thread(self, self._loop, self._writes, WriteLock(self.path)))
        with _no_fork:
            _threads.update(self._threads)
        for thread in self._threads:
            thread.start()

    async def read(
        self, operation: Callable[[Connection, *Args], T], *args: *Args, snapshot: bool = True
    ) -> T:
        self.check(writing=False)
        future: asyncio.Future[T] = self._loop.create_future()
        self._reads.put(_Job(future, operation, args, "BEGIN" if snapshot else None))
        return await future

    async def write(self, operation: Callable[[Connection, *Args], T], *args: *Args) -> T:
        self.check(writing=True)
        future: asyncio.Future[T] = self._loop.create_future()
        self._writes.put(_Job(future, operation, args, "BEGIN IMMEDIATE"))
        return await future

    async def commit(
        self, turn: NewTurn, operation: Callable[[Connection, NewTurn], T]
    ) -> T | Appended:
        self.check(writing=True)
        future: asyncio.Future[T | Appended] = self._loop.create_future()
        self._writes.put(_Job(future, operation, (turn,), "BEGIN IMMEDIATE", turn))
        return await future

    async def _disconnect(self) -> None:
        self._reads.put(None)
        self._writes.put(None)
        await asyncio.to_thread(self._stop)

    def _stop(self) -> None:
        for thread in self._threads:
            thread.join()
        # One at a time, so that the last knows it is, and folds the WAL into the file.
        for thread in self._threads:
            with thread.busy:
                thread.disconnect()
                if thread.lock:
                    thread.lock.close()


class _Thread(threading.Thread):
    """One connection and the thread that uses it. Given the lock, it is the writer."""

    def __init__(
        self,
        backend: SQLite,
        loop: asyncio.AbstractEventLoop,
        jobs: SimpleQueue[_Job | None],
        lock: WriteLock | None,
    ) -> None:
        super().__init__(name="transcript-writer" if lock else "transcript-reader", daemon=True)
        self.backend, self.loop, self.jobs, self.lock = backend, loop, jobs, lock
        self.busy = threading.Lock()
        self._connection: Connection | None = None

    def run(self) -> None:
        while batch := self._take():
            outcomes = self._serve(batch)
            if self.lock and isinstance(error := outcomes[-1][2], Busy):
                # Those behind would meet the same lock, each batch after a wait of its own.
                while not self.jobs.empty() and (batch := self._take()):
                    outcomes += [(job.future, None, error) for job in batch]
            with suppress(RuntimeError):  # the loop has closed, so nobody waits
                self.loop.call_soon_threadsafe(_settle, outcomes)
            del batch, outcomes  # an idle thread keeps no messages alive

    def disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _take(self) -> list[_Job]:
        batch: list[_Job] = []
        while (job := self.jobs.get()) is not None:
            batch.append(job)
            if not self.lock or self.jobs.empty() or len(batch) == _BATCH:
                return batch
        self.jobs.put(None)  # the signal to stop stays, for every thread of this queue
        return batch

    def _serve(self, batch: list[_Job]) -> list[_Outcome]:
        if self.lock is None:
            return self._attempt(batch)
        try:
            self.lock.acquire(self.backend.timeout)
        except Exception as error:
            return [(job.future, None, self._translate(error)) for job in batch]
        try:
            return self._attempt(batch)
        finally:
            self.lock.release()

    def _attempt(self, batch: list[_Job]) -> list[_Outcome]:
        try:
            with self.busy:
                return self._transact(batch)
        except BaseException as error:
            failure = self._translate(error)
            if len(batch) == 1 or isinstance(failure, Busy):  # a lock is no one member's fault
                return [(job.future, None, failure) for job in batch]
        # Savepoints would not do: a full disk rolls back the whole transaction.
        return [outcome for job in batch for outcome in self._attempt([job])]

    def _transact(self, batch: list[_Job]) -> list[_Outcome]:
        connection = self._connection or self._connect()
        driver: Any = connection.connection.dbapi_connection
        begin = batch[0].begin
        if begin:
            driver.execute(begin)
        try:
            outcomes: list[_Outcome] = []
            appends = Appends(driver)
            for future, operation, args, _, turn in batch:
                if turn is None or (result := appends.accept(turn)) is None:
                    appends.flush()
                    result = operation(connection, *args)
                outcomes.append((future, result, None))
            appends.flush()
            if begin:
                driver.execute("COMMIT")
        except BaseException:
            driver.rollback()
            raise
        return outcomes

    def _connect(self) -> Connection:
        creator = partial(
            sqlite_file.connect,
            self.backend.path,
            read_only=self.backend.read_only,
            writer=self.lock is not None,
            timeout=self.backend.timeout,
        )
        self._connection = create_engine(
            "sqlite://",
            creator=creator,
            poolclass=NullPool,
            isolation_level="AUTOCOMMIT",
            hide_parameters=True,
        ).connect()
        return self._connection

    def _translate(self, error: BaseException) -> BaseException:
        return sqlite_file.translate(error, self.backend.path)


def _settle(outcomes: list[_Outcome]) -> None:
    for future, result, error in outcomes:
        if future.cancelled():
            continue
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(error)


# SQLite keeps its record of locks per process. A child that inherited an open connection would
# believe that it holds locks which it does not, even through a store that it opens itself. So
# every connection is closed across a fork, and opens again when next needed.

_threads: weakref.WeakSet[_Thread] = weakref.WeakSet()
_paused: list[_Thread] = []
_no_fork = threading.Lock()


def _before_fork() -> None:
    _no_fork.acquire()
    for thread in list(_threads):
        thread.busy.acquire()
        _paused.append(thread)
        thread.disconnect()


def _after_fork(*, child: bool) -> None:
    while _paused:
        thread = _paused.pop()
        if child and thread.lock:
            thread.lock.close()
        thread.busy.release()
    _no_fork.release()


os.register_at_fork(
    before=_before_fork,
    after_in_parent=partial(_after_fork, child=False),
    after_in_child=partial(_after_fork, child=True),
)
