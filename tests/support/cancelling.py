"""Cancelling an operation at each of its awaits in turn, and looking at what it leaves behind."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from contextlib import asynccontextmanager
from contextvars import ContextVar

PATIENCE = 60  # seconds, for what should take a few milliseconds

_plan = ContextVar("plan", default=None)


class Plan:
    """Cancels an operation at the nth suspension of its task, or of any task that it starts.

    With `late`, what was awaited there completes first, and its result is lost. `again` picks the
    operation's own later suspensions, counted from 1, at which it is cancelled once more.
    """

    def __init__(self, n, *, late=False, again=()):
        self.n, self.late, self.again = n, late, again
        self.suspensions = self.since = self.cancellations = 0

    def __repr__(self):
        return f"Plan({self.n}, late={self.late}, again={self.again})"

    async def run(self, operation):
        """Await a coroutine under this plan. A cancellation must come out of it, and soon."""
        loop = asyncio.get_running_loop()
        loop.set_task_factory(_task)
        token = _plan.set(self)
        self._task = loop.create_task(operation)
        _plan.reset(token)
        await asyncio.wait([self._task], timeout=PATIENCE)
        assert self._task.done(), f"it hangs: {self._task}"
        if not self._task.cancelled():
            self._task.result()
            assert not self.cancellations, "it swallowed the cancellation"

    def suspended(self, awaited):
        if self._task.done():
            return
        self.suspensions += 1
        if self.suspensions == self.n:
            if self.late and awaited is not None:
                awaited.add_done_callback(self._cancel)  # ahead of the task's own callback
            else:
                self._cancel()
        elif self.cancellations and asyncio.current_task() is self._task:
            self.since += 1
            if self.since in self.again:
                self._cancel()

    def _cancel(self, *_):
        self.cancellations += self._task.cancel()


class _Watched(Coroutine):
    def __init__(self, inner, plan):
        self._inner, self._plan = inner, plan

    def __repr__(self):
        return repr(self._inner)

    def __await__(self):
        raise TypeError("only a task drives it")

    def send(self, value):
        return self._seen(self._inner.send(value))

    def throw(self, *error):
        return self._seen(self._inner.throw(*error))

    def _seen(self, awaited):
        self._plan.suspended(awaited)
        return awaited


def _task(loop, work, **options):
    plan = _plan.get()
    return asyncio.Task(_Watched(work, plan) if plan else work, loop=loop, **options)


# As a cancel scope of AnyIO does, which is what a web framework's request runs in.
ALWAYS = range(1, 1000)


async def at_every_await(trial, *, first=1, step=1, pairs=False, **how):
    """Await `trial(plan)` for each suspension, until a run ends sooner. Returns the cancelled runs.

    With `pairs`, each is also followed by a second at every suspension of the clean-up.
    """

    async def tried(plan):
        try:
            await trial(plan)
        except BaseException as error:
            error.add_note(f"under {plan}")
            raise
        return plan

    runs, n = 0, first
    while (plan := await tried(Plan(n, **how))).suspensions >= n:
        runs += bool(plan.cancellations)
        for second in range(1, plan.since + 1) if pairs else ():
            runs += bool((await tried(Plan(n, **how, again=[second]))).cancellations)
        n += step
    return runs


def _resources():
    """A connection is a descriptor. The loop's own pool keeps its threads."""
    threads = [each for each in threading.enumerate() if not each.name.startswith("asyncio_")]
    descriptors = os.listdir("/dev/fd")  # noqa: PTH208
    return {*asyncio.all_tasks(), *threads} - {asyncio.current_task()}, len(descriptors)


@asynccontextmanager
async def nothing_left():
    """Soon after the block, no more tasks, threads or descriptors exist, and none failed unseen."""
    loop, unseen = asyncio.get_running_loop(), []
    loop.set_exception_handler(lambda _, context: unseen.append(context))
    running, descriptors = _resources()
    yield
    deadline = loop.time() + PATIENCE
    while (now := _resources())[0] - running or now[1] > descriptors:
        left = now[0] - running, now[1] - descriptors
        assert loop.time() < deadline, f"left running, and descriptors: {left}"
        await asyncio.sleep(0.002)
    # asyncpg logs this when it is cancelled just as its socket connects. Nothing stays open.
    assert [each for each in unseen if "unexpected connection_lost()" not in repr(each)] == []
