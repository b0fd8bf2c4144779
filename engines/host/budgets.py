"""The budget that a conversation's host uses, for background work that runs without that host."""

from contextlib import suppress

from engines.host.pruning_state import OWNER
from transcript import SessionTarget, Store, TranscriptError

_NAME = "budget"


async def last(store: Store, session_key: str) -> int | None:
    """That of its last model call or, if none is recorded, of its last assembly."""
    for call in await store.calls.list(session_key, limit=1):
        return call.budget
    noted: int | None = await store.consumers.state(SessionTarget(session_key), OWNER).get(_NAME)
    return noted


async def note(store: Store, read: SessionTarget, budget: int) -> None:
    """For an assembly outside a turn, which leaves no record of a call."""
    state = store.consumers.state(read, OWNER)
    if read.head and not store.backend.read_only and await state.get(_NAME) != budget:
        state.put(_NAME, budget)
        with suppress(TranscriptError):  # the next assembly notes it
            await state.save()
