"""Decoding the first packs of a read while the database fetches the rest."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from transcript import limits
from transcript.log.packs import Pack

T = TypeVar("T")

_INLINE_BYTES = 4 * limits.MIB


class Ahead(Generic[T]):
    """Makes something of each pack on the event loop, while a read goes on to fetch the next.

    That also keeps each pause of the loop to one pack's worth. A heavy pack is left for a thread.
    """

    def __init__(self, make: Callable[[Pack], T]) -> None:
        self.made: dict[Pack, T] = {}
        self._make, self._loop = make, asyncio.get_running_loop()

    def __call__(self, pack: Pack) -> None:
        if sum(pack.sizes) <= _INLINE_BYTES:
            with suppress(RuntimeError):  # the loop has closed, so nobody waits
                self._loop.call_soon_threadsafe(self._try, pack)

    async def of(self, pack: Pack) -> T:
        return self.made[pack] if pack in self.made else await asyncio.to_thread(self._make, pack)

    def _try(self, pack: Pack) -> None:
        with suppress(Exception):  # whoever asks for it will meet the error
            self.made[pack] = self._make(pack)
