"""The work that is due across conversations, for workers and operators."""

from collections.abc import Collection

from transcript import limits
from transcript.db.backend import Backend
from transcript.log import due, inputs
from transcript.models import Consumer

_SWEEP = 500  # conversations to a transaction


class Work:
    """`store.work`."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    async def subscribe(self, name: str, *, prefix: str = "") -> None:
        """Make a consumer due in every conversation under a prefix that it trails, from now on."""
        prefix = inputs.key(prefix, "prefix", may_be_empty=True)
        await self._backend.write(due.subscribe, inputs.key(name, "consumer's name"), prefix)

    async def forget(self, name: str) -> int:
        """Remove a consumer that is no longer run, with its state. Returns in how many it was."""
        return await self._backend.write(due.forget, inputs.key(name, "consumer's name"))

    async def due(
        self,
        names: Collection[str],
        *,
        prefix: str = "",
        among: Collection[str] | None = None,
        limit: int = 256,
        waited: float = 0,
    ) -> list[tuple[str, str]]:
        """Session keys and names of work that has been due for `waited` seconds, oldest first.

        `prefix` and `among` narrow the conversations, for every consumer but the index.
        """
        read = self._backend.read
        while await read(due.any_changed, snapshot=False):
            swept = await self._backend.write(due.sweep, _SWEEP)
            if swept < _SWEEP:
                break
        if not await read(due.any_due, names, snapshot=False):
            return []
        keys = None if among is None else [*among]
        return await read(due.due, names, prefix, limit, round(waited * 1e6), keys)

    async def list(self, *, prefix: str = "", limit: int = 1000) -> list[Consumer]:
        """The consumers that are failing or parked, then those that are running or due."""
        prefix = inputs.key(prefix, "prefix", may_be_empty=True)
        limit = inputs.number(limit, "limit", 1, limits.PAGE_ENTRIES)
        return await self._backend.read(due.listing, prefix, limit)
