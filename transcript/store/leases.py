"""Taking a lease and keeping it, for drafts and consumers alike."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from transcript.db.backend import Backend
from transcript.errors import TranscriptError

T = TypeVar("T")

LEASE = 15.0  # seconds


async def take(
    backend: Backend,
    claim: Callable[[], Coroutine[Any, Any, T]],
    release: Callable[[], Awaitable[None]],
) -> T:
    """Claim a lease. If the caller is cancelled meanwhile, give it back once it is granted."""
    backend.check(writing=True)
    claiming = backend.spawn(claim())

    async def give_back() -> None:
        with suppress(TranscriptError):
            await claiming
            await release()

    try:
        return await asyncio.shield(claiming)
    except asyncio.CancelledError:
        backend.spawn(give_back())
        raise


async def let_go(backend: Backend, release: Coroutine[Any, Any, object]) -> None:
    """Release a lease even if the caller is cancelled again. Failing that, it runs out."""
    with suppress(TranscriptError):
        await asyncio.shield(backend.spawn(release))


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
