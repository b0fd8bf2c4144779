"""Work that no turn waits for. One run per name, and requests made meanwhile merge into a rerun."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable

log = logging.getLogger("engines")

_AT_ONCE = 16

Work = Callable[[], Awaitable[object]]


class Background:
    def __init__(self) -> None:
        self._tasks: dict[Hashable, asyncio.Task[None]] = {}
        self._next: dict[Hashable, Work] = {}
        self._room = asyncio.Semaphore(_AT_ONCE)
        self._error: Exception | None = None

    def request(self, name: Hashable, work: Work) -> None:
        self._next[name] = work
        if name not in self._tasks:
            self._tasks[name] = asyncio.create_task(self._run(name))

    async def idle(self) -> None:
        """Wait until nothing runs. Raises the first error that any of it let out."""
        while self._tasks:
            await asyncio.wait(self._tasks.values())
        error, self._error = self._error, None
        if error is not None:
            raise error

    async def finished(self, name: Hashable) -> None:
        if task := self._tasks.get(name):
            await asyncio.wait([task])

    async def cancel(self) -> None:
        self._next.clear()
        tasks, self._tasks = self._tasks, {}
        for task in tasks.values():
            task.cancel()
        await asyncio.gather(*tasks.values(), return_exceptions=True)

    async def _run(self, name: Hashable) -> None:
        try:
            while name in self._next:
                async with self._room:
                    try:
                        await self._next.pop(name)()
                    except Exception as error:
                        log.error("Background work failed with %s", type(error).__name__)
                        self._error = self._error or error
        finally:
            self._tasks.pop(name, None)
