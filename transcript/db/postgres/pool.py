"""Connections, opened as they are needed. Where the server allows fewer, work queues for those.

The libraries' pools fail the caller whose connection is refused.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NamedTuple

import asyncpg
from sqlalchemy.ext.asyncio import AsyncConnection

from transcript.db.postgres.driver import Driver
from transcript.db.postgres.errors import cause_of

_TRY_AGAIN = 5  # seconds after which a connection that was refused is asked for again
_LINGERING = 2  # seconds for which the server may still count a connection that was dropped


class Pooled(NamedTuple):
    connection: AsyncConnection
    driver: Driver


class Pool:
    def __init__(
        self,
        size: int,
        connect: Callable[[], Coroutine[Any, Any, Pooled]],
        spawn: Callable[[Coroutine[Any, Any, None]], object],
    ) -> None:
        self._connect, self._spawn = connect, spawn
        self._size, self._slots, self._spared = size, asyncio.Semaphore(size), False
        self._idle: list[Pooled] = []
        self._taken = 0  # slots whose connection is in use, or being opened
        self._waiting = 0  # for a slot
        self._full_since: float | None = None  # the first refusal since a connection was opened

    async def take(self) -> Pooled:
        while True:
            self._waiting += 1
            try:
                await self._slots.acquire()
            finally:
                self._waiting -= 1
            self._taken += 1
            try:
                while self._idle:
                    if not (pooled := self._idle.pop()).driver.is_closed():
                        return pooled
                    self._drop(pooled)
                return await self._open()
            except BaseException as error:
                self._taken -= 1
                refused = isinstance(cause_of(error), asyncpg.PostgresError)
                if not refused or not (self._taken or self._idle):
                    self._slots.release()
                    raise
                asyncio.get_running_loop().call_later(_TRY_AGAIN, self._slots.release)

    def give_back(self, pooled: Pooled, *, trusted: bool) -> None:
        (self._idle.append if trusted else self._drop)(pooled)
        self._taken -= 1
        self._slots.release()

    async def spare_one(self) -> None:
        """Leave room for one connection outside the pool, from now on."""
        if not self._spared:
            await self._slots.acquire()
            self._spared = True
            if len(self._idle) + self._taken >= self._size:
                self._drop(self._idle.pop(0))

    def drop_idle(self) -> None:
        while self._idle:
            self._drop(self._idle.pop())

    async def close(self) -> None:
        while self._taken or self._waiting:
            await asyncio.sleep(0.001)
        self.drop_idle()

    async def _open(self) -> Pooled:
        """With no other connection to queue for, it gives a full server a moment to make room."""
        while True:
            try:
                pooled = await self._connect()
            except Exception as error:
                full = isinstance(cause_of(error), asyncpg.TooManyConnectionsError)
                if not full or self._taken > 1 or self._idle:
                    raise
                self._full_since = self._full_since or time.monotonic()
                if time.monotonic() - self._full_since > _LINGERING:
                    raise
                await asyncio.sleep(0.05)
            else:
                self._full_since = None
                return pooled

    def _drop(self, pooled: Pooled) -> None:
        async def forget() -> None:
            with suppress(Exception):
                await pooled.connection.invalidate()
                await pooled.connection.close()

        pooled.driver.terminate()
        self._spawn(forget())
