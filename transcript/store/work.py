"""The work that is due across conversations, for workers and operators."""

from collections.abc import Collection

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
        await self._backend.write(due.subscribe, inputs.consumer(name), inputs.prefix(prefix))

    async def forget(self, name: str) -> int:
        """Remove a consumer that is no longer run, with its state. Returns in how many it was."""
        return await self._backend.write(due.forget, inputs.consumer(name))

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
        read, micros = self._backend.read, inputs.micros(waited, "waited", may_be_zero=True)
        names = [inputs.consumer(name) for name in inputs.listed(names, "names")]
        prefix, limit = inputs.prefix(prefix), inputs.limit(limit)
        await sweep(self._backend)
        if not await read(due.any_due, names, snapshot=False):
            return []
        keys = None if among is None else [*map(inputs.session_key, inputs.listed(among, "among"))]
        return await read(due.due, names, prefix, limit, micros, keys)

    async def list(self, *, prefix: str = "", limit: int = 1000) -> list[Consumer]:
        """The consumers that are failing or parked, then those that are running or due."""
        return await self._backend.read(due.listing, inputs.prefix(prefix), inputs.limit(limit))


async def sweep(backend: Backend) -> None:
    """Make due the consumers of the conversations that have changed."""
    while await backend.read(due.any_changed, snapshot=False):
        if await backend.write(due.sweep, _SWEEP) < _SWEEP:
            break
