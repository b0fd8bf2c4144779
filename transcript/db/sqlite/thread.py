"""One SQLite connection and the thread that uses it, safe across a fork."""

import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import groupby
from operator import call
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from sqlalchemy import Connection, NullPool, create_engine

from transcript.db.backend import Job
from transcript.db.encryption import Keys, give_keys
from transcript.db.sqlite import file, steps
from transcript.db.sqlite.wal import Wal
from transcript.db.sqlite.write_lock import WriteLock
from transcript.db.steps import Step
from transcript.errors import Busy, TranscriptError, WrongEncryptionKey

_BATCH = 256  # bounds how long other processes wait for the lock


Outcome = tuple[Job, Any, BaseException | None]


class Thread(threading.Thread):
    """Takes jobs until it meets None, and answers them. Given the lock, it is the writer."""

    def __init__(
        self,
        path: Path,
        read_only: bool,
        timeout: float,
        keys: Keys,
        jobs: SimpleQueue[Job | None],
        answer: Callable[[list[Outcome]], object],
        lock: WriteLock | None,
    ) -> None:
        super().__init__(name="transcript-writer" if lock else "transcript-reader", daemon=True)
        self.path, self.read_only, self.timeout = path, read_only, timeout
        self.jobs, self.answer, self.lock = jobs, answer, lock
        self.keys, self.fence = keys, file.Driver.fence
        self.busy = threading.Lock()
        self.blocked_at: float | None = None  # since when it has waited for the lock
        self._waiting: list[list[Job]] = []  # its batch meanwhile, for whoever pops it first
        self._connection: Connection | None = None
        self._wal = Wal(path)
        self._synced = True  # whether the connection's commits are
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
        # A driver's error, such as a full disk, may have undone the savepoints too.
        return [outcome for job in batch for outcome in self._attempt([job])]

    def _transact(self, batch: list[Job]) -> list[Outcome]:
        connection = self._connection or self._connect()
        driver: Any = connection.connection.dbapi_connection
        if self.lock:
            driver.keys, driver.fence = self.keys, self.fence
            synced = any(job.step is None or job.step.synced for job in batch)
            if synced != self._synced:  # never OFF, which would checkpoint without a sync
                driver.execute(f"PRAGMA synchronous={'FULL' if synced else 'NORMAL'}")
                self._synced = synced
            self._wal.tend(driver)
        begin = batch[0].begin
        if begin:
            driver.execute(begin)
        try:
            outcomes: list[Outcome] = []
            for step, jobs in _runs(batch):
                requests = [job.args[0] for job in jobs] if step else []
                found = steps.run(driver, step, requests) if step else [None]
                for job, row in zip(jobs, found, strict=True):
                    if step and row:
                        outcomes.append((job, step.outcome(job.args[0], row), None))
                    else:
                        outcomes.append(self._call(connection, job, alone=len(batch) == 1))
            if meanwhile := [job.meanwhile for job in batch if job.meanwhile]:
                with suppress(RuntimeError):  # the loop has closed
                    batch[0].future.get_loop().call_soon_threadsafe(list, map(call, meanwhile))
            if begin:
                driver.execute("COMMIT")
        except BaseException:
            driver.rollback()
            raise
        return outcomes

    def _call(self, connection: Connection, job: Job, alone: bool) -> Outcome:
        """Among others, an operation that refuses is undone by itself."""
        driver: Any = connection.connection.dbapi_connection
        if not alone:
            driver.execute("SAVEPOINT job")
        outcome: Outcome
        try:
            if self.lock and not driver.execute(f"SELECT {self.fence}").fetchall()[0][0]:
                raise WrongEncryptionKey.outdated()
            outcome = job, job.operation(connection, *job.args), None
        except TranscriptError as refusal:
            if alone or not driver.in_transaction:
                raise
            outcome = job, None, refusal
        finally:
            driver.close_cursors()
        if outcome[2]:
            driver.execute("ROLLBACK TO job")
        if not alone:
            driver.execute("RELEASE job")
        return outcome

    def _connect(self) -> Connection:
        creator = partial(
            file.connect,
            self.path,
            read_only=self.read_only,
            writer=self.lock is not None,
            timeout=self.timeout,
        )
        engine = create_engine(
            "sqlite://",
            creator=creator,
            poolclass=NullPool,
            isolation_level="AUTOCOMMIT",
            hide_parameters=True,
            execution_options={"step": steps.apply},
        )
        give_keys(engine.dialect, self.keys)
        connection = engine.connect()
        try:
            if self.lock:
                self._wal.sync()
        except BaseException:
            connection.close()
            raise
        self._connection, self._synced = connection, True
        return connection

    def _translate(self, error: BaseException) -> BaseException:
        return file.translate(error, self.path)


def _runs(batch: list[Job]) -> list[tuple[Step[Any, Any] | None, list[Job]]]:
    """Steps of one kind together, as far as each conversation keeps its order. Others go alone."""
    runs: list[tuple[Step[Any, Any] | None, list[Job]]] = []
    growing: dict[Step[Any, Any], list[Job]] = {}
    keys: set[str] = set()
    for job in batch:
        step = job.step
        if step is None or not step.is_usual(*job.args):
            runs.append((None, [job]))
            growing, keys = {}, set()
            continue
        if (key := job.args[0].session_key) in keys:
            growing, keys = {}, set()
        keys.add(key)
        if step not in growing:
            runs.append((step, growing.setdefault(step, [])))
        growing[step].append(job)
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
