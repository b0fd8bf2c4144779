"""One connection that hears every channel. Whatever goes wrong with it, polling does without."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial

from transcript.db.postgres.driver import Driver

Hear = Callable[[str], object]

_TRY_AGAIN = 5  # seconds


class Listener:
    def __init__(self, dial: Callable[[], Awaitable[Driver]] | None, patience: float) -> None:
        self._dial, self._patience = dial, patience
        self._driver: Driver | None = None
        self._heard: set[tuple[str, Hear]] = set()
        self._busy = asyncio.Lock()
        self._not_before = 0.0

    async def listen(self, channel: str, hear: Hear) -> bool:
        if self._driver and self._driver.is_closed():
            self.close()
        if (channel, hear) in self._heard:
            return True
        if self._dial and not self._busy.locked() and time.monotonic() >= self._not_before:
            try:
                async with self._busy, asyncio.timeout(self._patience):
                    self._driver = self._driver or await self._dial()
                    await self._driver.add_listener(channel, partial(_heard, hear))
                self._heard.add((channel, hear))
            except BaseException as error:  # such as a server with no connection to spare
                self.close()
                self._not_before = time.monotonic() + _TRY_AGAIN
                if not isinstance(error, Exception):
                    raise
        return False

    def close(self) -> None:
        if self._driver:
            self._driver.terminate()
        self._driver, self._heard = None, set()


def _heard(hear: Hear, *event: object) -> None:
    hear(str(event[-1]))
