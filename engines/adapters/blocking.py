"""The store and the host from synchronous code: threads, and worker processes that fork."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, Self, TypeVar

from engines import Host
from transcript import InvalidInput, Location, Store

T = TypeVar("T")

# What a forked child inherited. Freeing it would close connections that the parent still uses.
_inherited: list[object] = []


class _Running(NamedTuple):
    thread: threading.Thread
    loop: asyncio.AbstractEventLoop
    host: Host
    stop: asyncio.Event


class Blocking:
    """Runs async functions of a host, for any number of threads, on one event loop of its own.

    It can be made at import time: each process opens its own store on first use. The options are
    those of `Host`, and `redact` is the store's.
    """

    def __init__(
        self,
        location: Location,
        *arguments: Any,
        redact: Callable[[str], str] | None = None,
        **options: Any,
    ) -> None:
        self._redact = redact
        self._location, self._arguments, self._options = location, arguments, options
        self._running: dict[int, Future[_Running]] = {}  # by process

    def run(self, function: Callable[[Host], Awaitable[T]]) -> T:
        """Await `function(host)`. Blocking work inside it belongs in `asyncio.to_thread`."""
        result = self.submit(function)
        try:
            return result.result()
        finally:
            result.cancel()  # if this thread was interrupted, as by a task's time limit

    def submit(self, function: Callable[[Host], Awaitable[T]]) -> Future[T]:
        """Start `function(host)`, and do not wait for it."""
        running = self._start()
        if threading.current_thread() is running.thread:
            raise InvalidInput("run() was called from inside run(). Await the host directly there.")

        async def call() -> T:
            return await function(running.host)

        return asyncio.run_coroutine_threadsafe(call(), running.loop)

    def close(self) -> None:
        """Close this process's host and store. Using it again opens new ones."""
        starting = self._running.pop(os.getpid(), None)
        if starting is not None and starting.exception() is None:
            running = starting.result()
            running.loop.call_soon_threadsafe(running.stop.set)
            running.thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> _Running:
        mine: Future[_Running] = Future()
        starting = self._running.setdefault(os.getpid(), mine)
        if starting is mine:
            _inherited.extend(each for each in self._running.values() if each is not mine)
            serve = self._serve(mine)
            threading.Thread(
                target=asyncio.run, args=[serve], name="transcript", daemon=True
            ).start()
        return starting.result()

    async def _serve(self, starting: Future[_Running]) -> None:
        try:
            async with (
                Store.open(self._location, redact=self._redact) as store,
                Host(store, *self._arguments, **self._options) as host,
            ):
                stop, loop = asyncio.Event(), asyncio.get_running_loop()
                starting.set_result(_Running(threading.current_thread(), loop, host, stop))
                await stop.wait()
        except Exception as error:
            if starting.done():
                raise
            del self._running[os.getpid()]  # so that the next call tries again
            starting.set_exception(error)
