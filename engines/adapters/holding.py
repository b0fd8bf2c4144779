"""Keeping a turn open across the hooks of a framework that has no hook around a whole run."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Hashable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from typing import Any

from engines import Turn
from transcript import Store, TranscriptError


class Held:
    """One attempt, shared by all hooks that are at work on its turn."""

    turn: Turn

    def __init__(self) -> None:
        self.block = AsyncExitStack()
        self.locks: defaultdict[Hashable, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.entering = asyncio.Lock()
        self.hooks = 0
        self.wanted = asyncio.Event()  # by the next hook
        self.error: BaseException | None = None
        self.in_doubt: set[str] = set()  # the calls that an earlier attempt may have run
        self.memo: dict[str, Any] = {}  # what the adapter keeps between hooks


class Holder:
    """Nothing tells of a run that fails or pauses between two hooks. So a turn's block is left as
    soon as a hook fails, or when none has come for `grace` seconds. A later one enters it again.
    """

    def __init__(self, grace: float) -> None:
        self._grace = grace
        self.held: dict[Hashable, Held] = {}

    @asynccontextmanager
    async def hold(
        self, store: Store, name: Hashable, block: AbstractAsyncContextManager[Turn], step: Hashable
    ) -> AsyncIterator[Held]:
        """Enter `block` unless the turn is held. Hooks for the same `step` go one at a time."""
        held = self.held.setdefault(name, Held())
        held.hooks += 1
        held.wanted.set()
        try:
            async with held.entering:
                if not hasattr(held, "turn"):
                    held.turn = await held.block.enter_async_context(block)
                    held.in_doubt = {c.id for c in held.turn.pending_calls if c.may_have_run}
            async with held.locks[step]:
                yield held
        except BaseException as error:
            held.error = error
            raise
        finally:
            held.hooks -= 1
            if not held.hooks and self.held.get(name) is held:
                if held.error:
                    await self.leave(name, held)
                else:
                    held.wanted = asyncio.Event()
                    store.shielded(self._lapse(name, held, held.wanted))

    async def leave(self, name: Hashable, held: Held) -> None:
        """Leave the turn's block, which commits it if it is done."""
        if self.held.get(name) is held:
            del self.held[name]
        if error := held.error:
            await held.block.__aexit__(type(error), error, error.__traceback__)
        else:
            await held.block.aclose()

    async def _lapse(self, name: Hashable, held: Held, wanted: asyncio.Event) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(wanted.wait(), self._grace)
        if not wanted.is_set():
            with suppress(TranscriptError):  # the next hook, if one comes, meets it again
                await self.leave(name, held)
