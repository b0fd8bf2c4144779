"""Telling operators, through the store, of a quarantine or a running worker.

A notice lives for a short time and is renewed, so that of a process that was killed soon lapses.
Failing to post one stops nothing.
"""

import asyncio
import os
import socket
import uuid
from collections.abc import Callable
from contextlib import suppress

from engines.errors import EngineError
from transcript import Json, Store, TranscriptError

_QUARANTINE_LIFE, _WORKER_LIFE = 60, 30  # seconds


class Quarantines:
    """The notices of one host's plugins that have failed."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._notices: dict[str, Json] = {}  # by name; empty once posted
        self._renewing: asyncio.Task[None] | None = None

    async def add(self, error: EngineError) -> None:
        if self._store.read_only:
            return
        what = {"engine_id": error.engine_id, "operation": error.operation, "reason": error.reason}
        self._notices[uuid.uuid4().hex] = what | _this_process()
        self._renewing = self._renewing or asyncio.create_task(self._renew())
        await self._post(_QUARANTINE_LIFE)

    async def close(self) -> None:
        if self._renewing is not None:
            self._renewing.cancel()
            await self._post(0)

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(_QUARANTINE_LIFE / 3)
            await self._post(_QUARANTINE_LIFE)

    async def _post(self, live_for: float) -> None:
        for name, details in list(self._notices.items()):
            with suppress(TranscriptError):
                if details:
                    await self._store.notices.post("quarantine", name, details, live_for=live_for)
                    self._notices[name] = {}  # posting it again would undo an erasure
                else:
                    await self._store.notices.renew("quarantine", name, live_for=live_for)


async def report_worker(store: Store, details: Callable[[], Json]) -> None:
    """Post a worker's latest `details` until cancelled, and then that it has ended."""
    name = uuid.uuid4().hex

    async def post(live_for: float) -> None:
        with suppress(TranscriptError):
            await store.notices.post("worker", name, _this_process() | details(), live_for=live_for)

    try:
        while True:
            await post(_WORKER_LIFE)
            await asyncio.sleep(_WORKER_LIFE / 3)
    finally:
        await post(0)


def _this_process() -> Json:
    return {"process": os.getpid(), "machine": socket.gethostname()}
