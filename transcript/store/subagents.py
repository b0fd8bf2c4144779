"""The record of subagents. Hosts use it through `host.spawn`, which also tells the engine."""

from transcript.db.backend import Backend
from transcript.log import inputs, subagents
from transcript.log.inputs import Place
from transcript.models import Subagent

MODES = ("isolated", "fork")
REASONS = ("completed", "deleted", "swept", "released")


class Subagents:
    """`store.subagents`. An end stays due until it is acknowledged, so a crash loses none."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    async def get(self, child: Place) -> Subagent | None:
        """The record of a child, or None if the conversation is no subagent."""
        return await self._backend.read(subagents.find, inputs.session_key(child))

    async def children(self, parent: Place) -> list[Subagent]:
        """The subagents that a conversation spawned, ended or not, oldest first."""
        return await self._backend.read(subagents.children, inputs.session_key(parent))

    async def spawn(
        self, parent: Place, child: str, *, mode: str, ttl: float | None, engine: str | None = None
    ) -> bool:
        """Create the child. Returns False if this is a retry, and it is there already."""
        inputs.choice(mode, "mode", MODES)
        micros = None if ttl is None else inputs.micros(ttl, "ttl")
        keys = inputs.session_key(parent), inputs.key(child, "session key")
        return await self._backend.write(
            subagents.spawn, *keys, mode, micros, engine and inputs.label(engine)
        )

    async def end(self, child: Place, reason: str) -> Subagent | None:
        """Record why a child ended. Returns None if it had ended, unless it is now `deleted`."""
        inputs.choice(reason, "reason", REASONS)
        return await self._backend.write(subagents.end, inputs.session_key(child), reason)

    async def claim_due(self, engine: str) -> list[Subagent]:
        """An engine's expired children, now `swept`, and the ends that it never acknowledged."""
        if not await self._backend.read(subagents.any_due, inputs.label(engine), snapshot=False):
            return []
        return await self._backend.write(subagents.claim_due, inputs.label(engine))

    async def acknowledge(self, child: Place, engine: str) -> None:
        """Say that the engine has heard of a child's end, which is then due no more."""
        await self._backend.write(
            subagents.acknowledge, inputs.session_key(child), inputs.label(engine)
        )
