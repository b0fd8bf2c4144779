"""Taking a lease and keeping it, for drafts and consumers alike."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from transcript.db.backend import Backend
from transcript.errors import TranscriptError

T = TypeVar("T")

LEASE = 15.0  # seconds


class Leases:
    """One store's leases of one kind, by name.

    A cancelled caller's lease goes back after that caller has gone. The next claim waits for that,
    or a retry would be turned away by its own lease.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._returning: dict[Hashable, set[asyncio.Task[None]]] = {}

    async def take(
        self,
        name: Hashable,
        claim: Callable[[], Coroutine[Any, Any, T]],
        release: Callable[[], Awaitable[None]],
    ) -> T:
        """Claim a lease. If the caller is cancelled meanwhile, give it back once it is granted."""
        if returning := self._returning.get(name):
            await asyncio.wait(returning)
        self._backend.check(writing=True)
        claiming = self._backend.spawn(claim())

        async def undo() -> None:
            await claiming
            await release()

        try:
            return await asyncio.shield(claiming)
        except asyncio.CancelledError:
            self._return(name, undo)
            raise

    async def give_back(self, name: Hashable, release: Callable[[], Awaitable[None]]) -> None:
        """Release a lease even if the caller is cancelled again. Failing that, it runs out."""
        await asyncio.shield(self._return(name, release))

    def _return(self, name: Hashable, release: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        async def run() -> None:
            with suppress(TranscriptError):
                await release()

        def forget(task: asyncio.Task[None]) -> None:
            self._returning[name].remove(task)
            if not self._returning[name]:
                del self._returning[name]

        task = self._backend.spawn(run())
        self._returning.setdefault(name, set()).add(task)
        task.add_done_callback(forget)
        return task


async def let_go(backend: Backend, work: Coroutine[Any, Any, object]) -> None:
    """Tidy up even if the caller is cancelled again. A refusal by the store is let pass."""
    with suppress(TranscriptError):
        await asyncio.shield(backend.spawn(work))


@contextmanager
def renewing(renew: Callable[[], Awaitable[None]], lease: float) -> Iterator[None]:
    """Renew a lease for the length of a block. A holder learns of its loss at its next write."""

    async def keep() -> None:
        while True:
            await asyncio.sleep(lease / 3)
            try:
                await renew()
            except TranscriptError as error:
                if not error.retryable:
                    return

    keeper = asyncio.create_task(keep())
    try:
        yield
    finally:
        keeper.cancel()
