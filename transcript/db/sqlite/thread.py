"""One SQLite connection and the thread that uses it, safe across a fork."""

import asyncio
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from msgspec import Struct
from sqlalchemy import Connection, NullPool, create_engine

from transcript.db.records import NewTurn
from transcript.db.sqlite import file
from transcript.db.sqlite.batch import append
from transcript.db.sqlite.wal import Wal
from transcript.db.sqlite.write_lock import WriteLock
from transcript.errors import Busy

_BATCH = 256  # bounds how long other processes wait for the lock


class Job(Struct):
    future: asyncio.Future[Any]
    operation: Callable[..., Any]
    args: tuple[Any, ...]
    begin: str | None
    turn: NewTurn | None = None  # if it is a commit
    size: int = 0  # what it counts for in its load


Outcome = tuple[Job, Any, BaseException | None]


class Thread(threading.Thread):
    """Takes jobs until it meets None, and answers them. Given the lock, it is the writer."""

    def __init__(
        self,
        path: Path,
        read_only: bool,
        timeout: float,
        jobs: SimpleQueue[Job | None],
        answer: Callable[[list[Outcome]], object],
        lock: WriteLock | None,
    ) -> None:
        super().__init__(name="transcript-writer" if lock else "transcript-reader", daemon=True)
        self.path, self.read_only, self.timeout = path, read_only, timeout
        self.jobs, self.answer, self.lock = jobs, answer, lock
        self.busy = threading.Lock()
        self.blocked_at: float | None = None  # since when it has waited for the lock
        self._waiting: list[list[Job]] = []  # its batch meanwhile, for whoever pops it first
        self._connection: Connection | None = None
        self._wal = Wal(path)
        with no_fork:
            _threads.add(self)

    def run(self) -> None:
        while batch := self._take():
            outcomes = self._serve(batch)
            if self.lock and outcomes and isinstance(error := outcomes[-1][2], Busy):
                # Those behind would meet the same lock, each batch after a wait of its own.
                outcomes += [(job, None, error) for job in self.surrender()]
            with suppress(RuntimeError):  # the loop has closed, so nobody waits
                self.answer(outcomes)
            del batch, outcomes  # an idle thread keeps no messages alive
        if self.lock:
            with self.busy:
                self.lock.close()

    def surrender(self) -> list[Job]:
        """Give up every job that has not begun."""
        jobs = self._reclaim()
        with suppress(Empty):
            while job := self.jobs.get_nowait():
                jobs.append(job)
        return jobs

    def disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _take(self) -> list[Job]:
        batch: list[Job] = []
        try:
            while (job := self.jobs.get(block=not batch)) is not None:
                batch.append(job)
                if not self.lock or self.jobs.empty() or len(batch) == _BATCH:
                    return batch
        except Empty:  # surrendered meanwhile
            return batch
        self.jobs.put(None)  # the signal to stop stays, for every thread of this queue
        return batch

    def _serve(self, batch: list[Job]) -> list[Outcome]:
        if self.lock is None:
            [job] = batch
            return [(job, None, None)] if job.future.cancelled() else self._attempt(batch)
        self._waiting.append(batch)
        self.blocked_at = time.monotonic()
        try:
            self.lock.acquire()
        except Exception as error:
            return [(job, None, self._translate(error)) for job in self._reclaim()]
        finally:
            self.blocked_at = None
        try:
            batch = self._reclaim()
            runs = groupby(batch, lambda job: job.begin or id(job))  # no transaction, no company
            return [outcome for _, run in runs for outcome in self._attempt(list(run))]
        finally:
            self.lock.release()

    def _reclaim(self) -> list[Job]:
        try:
            return self._waiting.pop()
        except IndexError:
            return []

    def _attempt(self, batch: list[Job]) -> list[Outcome]:
        try:
            with self.busy:
                return self._transact(batch)
        except BaseException as error:
            failure = self._translate(error)
            if len(batch) == 1 or isinstance(failure, Busy):  # a lock is no one member's fault
                return [(job, None, failure) for job in batch]
        # Savepoints would not do: a full disk rolls back the whole transaction.
        return [outcome for job in batch for outcome in self._attempt([job])]

    def _transact(self, batch: list[Job]) -> list[Outcome]:
        connection = self._connection or self._connect()
        driver: Any = connection.connection.dbapi_connection
        if self.lock:
            self._wal.tend(driver)
        begin = batch[0].begin
        if begin:
            driver.execute(begin)
        try:
            outcomes: list[Outcome] = []
            for run in _runs(batch):
                turns = [job.turn for job in run if job.turn]
                appended = append(driver, turns) if turns else {}
                for job in run:
                    if not (result := job.turn and appended.get(job.turn.session_key)):
                        try:
                            result = job.operation(connection, *job.args)
                        finally:
                            driver.close_cursors()
                    outcomes.append((job, result, None))
            if begin:
                driver.execute("COMMIT")
        except BaseException:
            driver.rollback()
            raise
        return outcomes

    def _connect(self) -> Connection:
        creator = partial(
            file.connect,
            self.path,
            read_only=self.read_only,
            writer=self.lock is not None,
            timeout=self.timeout,
        )
        connection = create_engine(
            "sqlite://",
            creator=creator,
            poolclass=NullPool,
            isolation_level="AUTOCOMMIT",
            hide_parameters=True,
        ).connect()
        try:
            if self.lock:
                self._wal.sync()
        except BaseException:
            connection.close()
            raise
        self._connection = connection
        return connection

    def _translate(self, error: BaseException) -> BaseException:
        return file.translate(error, self.path)


def _runs(batch: list[Job]) -> list[list[Job]]:
    """Commits to different conversations, whose order means nothing, or any other job alone."""
    runs: list[list[Job]] = []
    keys: set[str] = set()
    for job in batch:
        if job.turn and keys and job.turn.session_key not in keys:
            runs[-1].append(job)
            keys.add(job.turn.session_key)
        else:
            runs.append([job])
            keys = {job.turn.session_key} if job.turn else set()
    return runs


# SQLite keeps its record of locks per process. A child that inherited an open connection would
# believe that it holds locks which it does not, even through a store that it opens itself. So
# every connection is closed across a fork, and opens again when next needed.

_threads: weakref.WeakSet[Thread] = weakref.WeakSet()
_paused: list[Thread] = []
no_fork = threading.Lock()


def _before_fork() -> None:
    no_fork.acquire()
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
    no_fork.release()


os.register_at_fork(
    before=_before_fork,
    after_in_parent=partial(_after_fork, child=False),
    after_in_child=partial(_after_fork, child=True),
)
