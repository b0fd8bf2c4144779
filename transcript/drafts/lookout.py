"""Noticing what other processes do to drafts. All that wait for one kind of change share a query.

Where the database passes signals on, a lookout looks when it gets one, and otherwise seldom.
"""

import asyncio
import math
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from sqlalchemy import Connection

from transcript.db.backend import Backend
from transcript.db.signals import DRAFTS
from transcript.errors import TranscriptError
from transcript.ids import tag

T = TypeVar("T")
Hear = Callable[[T | None, TranscriptError | None], None]


class Lookout(Generic[T]):
    """`look` reads something for each session key that has it, every `pace` seconds.

    With signals it is every `listening_pace`, or None if no signal tells of what it waits for.
    Someone is first looked for after a whole pace, so those that leave sooner cost no query.
    """

    def __init__(
        self,
        backend: Backend,
        look: Callable[[Connection, list[str]], Mapping[str, T]],
        pace: float,
        listening_pace: float | None = None,
    ) -> None:
        self._backend, self._look = backend, look
        self._pace, self._listening_pace = pace, listening_pace
        self._keys: dict[Hear[T], str] = {}
        self._settled: set[Hear[T]] = set()  # those that were here at the last tick
        self._signalled: set[str] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._looking = self._listening = False
        self._looked_at = -math.inf  # for all

    def add(self, session_key: str, hear: Hear[T], *, at_once: bool = False) -> None:
        """`hear` gets only what was read after this, or an error that will not pass."""
        self._keys[hear] = session_key
        if at_once:
            self._settled.add(hear)
        if self._timer is None and not self._looking:
            self._tick_in(self._pace)

    def remove(self, hear: Hear[T]) -> None:
        self._keys.pop(hear, None)
        self._settled.discard(hear)

    async def until(self, session_key: str, wanted: Callable[[T | None], object]) -> T | None:
        found: asyncio.Future[T | None] = asyncio.get_running_loop().create_future()

        def hear(seen: T | None, error: TranscriptError | None) -> None:
            if found.done():
                return
            if error:
                found.set_exception(error)
            elif wanted(seen):
                found.set_result(seen)

        self.add(session_key, hear, at_once=True)
        if self._listening_pace is not None:  # its signal may have come already
            self.wake(session_key)
        try:
            return await found
        finally:
            self.remove(hear)

    def wake(self, session_key: str) -> None:
        if self._keys:
            self._signal(tag(session_key))

    def _signal(self, name: str) -> None:
        if self._keys:
            self._signalled.add(name)
            if not self._looking:
                self._tick_in(0)

    def _tick_in(self, delay: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(delay, self._tick)

    def _tick(self) -> None:
        self._timer = None
        if self._settled or self._signalled:
            self._looking = True
            self._backend.spawn(self._pass())
        else:
            self._go_on()

    def _go_on(self) -> None:
        self._settled = set(self._keys)
        if self._keys:
            self._tick_in(0 if self._signalled else self._pace)

    async def _pass(self) -> None:
        try:
            self._backend.check_open()
            if due := await self._due():
                found = await self._backend.read(self._look, [*set(due.values())], snapshot=False)
                for hear in due.keys() & self._keys.keys():
                    hear(found.get(due[hear]), None)
        except TranscriptError as error:
            self._looked_at = -math.inf
            for hear in () if error.retryable else [*self._keys]:
                self.remove(hear)
                hear(None, error)
        finally:
            self._looking = False
            self._go_on()

    async def _due(self) -> dict[Hear[T], str]:
        was_listening, self._listening = self._listening, False
        if self._listening_pace is not None:
            self._listening = await self._backend.listen(DRAFTS, self._signal)
        signalled, self._signalled = self._signalled, set()
        now, patience = asyncio.get_running_loop().time(), self._listening_pace or 0
        if self._listening and not was_listening:  # signals before this were lost
            self._looked_at = now
            return self._keys.copy()
        regular: set[Hear[T]] = set()
        if now - self._looked_at >= (patience if self._listening else self._pace / 2):
            self._looked_at, regular = now, self._settled
        return {
            hear: key
            for hear, key in self._keys.items()
            if hear in regular or (signalled and tag(key) in signalled)
        }
