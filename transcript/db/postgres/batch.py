"""Sending steps together. Each conversation's stay in the order asked, and wait for no other's."""

import logging
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from transcript import limits
from transcript.db.backend import Job
from transcript.db.postgres.errors import is_outage
from transcript.db.query import Row
from transcript.db.steps import Step
from transcript.errors import Unavailable

log = logging.getLogger("transcript")

_BYTES = 4 * limits.MIB  # to a statement
_IN_FLIGHT = 3  # statements of one kind


class Batcher:
    def __init__(
        self,
        run: Callable[[Step[Any, Any], list[Any]], Awaitable[list[Row | None]]],
        write: Callable[..., Awaitable[Any]],
        finish: Callable[[Job, Any, BaseException | None], None],
        spawn: Callable[[Coroutine[Any, Any, None]], object],
    ) -> None:
        self._run, self._write, self._answer, self._spawn = run, write, finish, spawn
        self._lines: dict[str, deque[Job]] = {}  # only the first of a line is under way
        self._ready: dict[Step[Any, Any], deque[Job]] = defaultdict(deque)
        self._senders: dict[Step[Any, Any], int] = defaultdict(int)

    def add(self, job: Job) -> None:
        key = job.args[0].session_key
        if line := self._lines.get(key):
            line.append(job)
        else:
            self._lines[key] = deque([job])
            self._start(job)

    def _start(self, job: Job) -> None:
        step = job.step
        if step is None or not step.is_usual(*job.args):
            self._spawn(self._alone(job))
            return
        ready = self._ready[step]
        ready.append(job)
        if self._senders[step] < _IN_FLIGHT and len(ready) % step.together == 1:
            self._senders[step] += 1
            self._spawn(self._send_all(step, ready))

    async def _send_all(self, step: Step[Any, Any], ready: deque[Job]) -> None:
        try:
            while ready:
                batch: list[Job] = []
                size = 0
                while ready and len(batch) < step.together and size < _BYTES:
                    batch.append(ready.popleft())
                    size += batch[-1].size
                await self._send(step, batch)
        finally:
            self._senders[step] -= 1

    async def _send(self, step: Step[Any, Any], batch: list[Job]) -> None:
        if len(batch) == 1 and (meanwhile := batch[0].meanwhile):
            batch[0].future.get_loop().call_soon(meanwhile)
        try:
            found = await self._run(step, [job.args[0] for job in batch])
        except Exception as error:
            if is_outage(error):  # it may have landed, which only the caller's retry can tell
                for job in batch:
                    self._finish(job, None, error)
                return
            # The error's text may quote a message.
            cause = getattr(error.__cause__, "sqlstate", None) or type(error).__name__
            name, count = type(step).__name__, len(batch)
            log.warning("%s failed for %d at once (%s), so each is tried alone", name, count, cause)
            found = [None] * len(batch)
        for job, row in zip(batch, found, strict=True):
            if row is None:
                self._spawn(self._alone(job))
            else:
                self._finish(job, step.outcome(job.args[0], row), None)

    async def _alone(self, job: Job) -> None:
        try:
            result = await self._write(job.operation, *job.args)
        except Exception as error:
            self._finish(job, None, error)
        else:
            self._finish(job, result, None)

    def _finish(self, job: Job, result: Any, error: Exception | None) -> None:
        key = job.args[0].session_key
        line = self._lines[key]
        # Those behind it would meet the same lock or outage, each after a wait of its own.
        ended = [line.popleft() for _ in range(len(line) if isinstance(error, Unavailable) else 1)]
        if line:
            self._start(line[0])
        else:
            del self._lines[key]
        for each in ended:
            self._answer(each, result, error)
