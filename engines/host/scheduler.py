"""Finding due work and doing it. A worker and a host's background both run this."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

from engines.errors import EngineError, JobError, UnmetRequirements
from engines.host import budgets, delivery, subagents
from engines.host.scope import Runtime, Scope
from engines.host.settings import Settings
from engines.plugins.guard import guarded
from transcript import Lease, Progress, StoreClosed, TranscriptError, Turn
from transcript.consumers.due import INDEX

log = logging.getLogger("engines")

Job = Callable[[Turn, Lease], Awaitable[object]]

_BATCHES = 1  # of one conversation at a time, so that a long backlog holds up no other


class Duties:
    def __init__(
        self,
        runtime: Runtime,
        settings: Settings,
        *,
        jobs: Mapping[str, Job],
        prefix: str | None,
        concurrency: int,
    ) -> None:
        """With no `prefix`, only for the conversations that this runtime has served.

        Another host on the store may run the same engine with another summariser or budget.
        """
        self._runtime, self._settings = runtime, settings
        self._jobs, self._prefix, self._concurrency = jobs, prefix, concurrency
        self._round = asyncio.Lock()
        self._wake = asyncio.Event()
        self._running: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._outage: Exception | None = None
        self.stopping = False
        self.done = self.failed = 0  # runs of a consumer on a conversation

    async def names(self) -> list[str]:
        """The consumers that this process can run."""
        names = [*self._jobs]
        with suppress(UnmetRequirements):
            engine, _ = await self._runtime.slots.select("agent-run")
            names += [engine.consumer] if engine.takes_turns else []
            names += [engine.maintainer] if engine.in_background else []
        return names

    async def drain(self) -> None:
        """Work until nothing is due. What is backing off or held elsewhere is not waited for."""
        while not self.stopping and (await self._start(0) or self._running):
            if self._running:
                await asyncio.wait(self._running.values(), return_when=asyncio.FIRST_COMPLETED)
            self._raise_outage()

    async def serve(self, poll: float, *, waited: float = 0, listen: bool = False) -> None:
        """Work until stopped, sitting out the store's outages."""
        backend, pause = self._runtime.store.backend, poll
        while not self.stopping:
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._wake.wait()
            self._wake.clear()
            try:
                self._raise_outage()
                if listen:
                    await backend.listen(self._wake.set)
                await self._start(waited)
                pause = poll
            except StoreClosed:
                return
            except TranscriptError as error:
                log.warning("Background work is held up by %s", type(error).__name__)
                await asyncio.sleep(pause := min(max(1, pause * 2), 10))

    def wake(self) -> None:
        self._wake.set()

    async def stop(self, grace: float) -> None:
        """Take no more work, and let what runs finish. Cancelled work frees its lease."""
        self.stopping = True
        self._wake.set()
        try:
            async with self._round:
                if self._running and grace:
                    await asyncio.wait(self._running.values(), timeout=grace)
        finally:
            for task in self._running.values():
                task.cancel()
            await asyncio.gather(*self._running.values(), return_exceptions=True)

    async def _start(self, waited: float) -> bool:
        """Start what is due, as room comes free. Returns whether there was anything."""
        store = self._runtime.store
        async with self._round:
            if self.stopping:
                return False
            names = [INDEX, *await self.names()]
            served = self._runtime.memos if self._prefix is None else None
            due = await store.work.due(
                names, prefix=self._prefix or "", among=served, waited=waited
            )
            random.shuffle(due)  # every worker sees the same list
            work: dict[tuple[str, str], Callable[[], Awaitable[object]]] = {}
            if any(name == INDEX for _, name in due):
                work["", INDEX] = partial(
                    store.index.share, waited=waited, lease=self._runtime.lease
                )
            work |= {each: partial(self._consume, *each) for each in due if each[1] != INDEX}
            await subagents.sweep(self._runtime, blame=False)
            for name in [name for name in work if name not in self._running]:
                while len(self._running) >= self._concurrency and not self.stopping:
                    await self._one_ends()
                if self.stopping or self._outage:
                    break
                self._running[name] = asyncio.create_task(self._run(name, work[name]))
            return bool(work)

    async def _one_ends(self) -> None:
        self._wake.clear()
        await self._wake.wait()

    async def _run(self, name: tuple[str, str], work: Callable[[], Awaitable[object]]) -> None:
        try:
            await work()
        except Exception as error:
            self._outage = error
        finally:
            del self._running[name]
            self._wake.set()

    def _raise_outage(self) -> None:
        error, self._outage = self._outage, None
        if error is not None:
            raise error

    async def _consume(self, key: str, name: str) -> None:
        if name in self._jobs:
            progress = await self._job(key, name)
        else:
            scope = await self._scope(key)
            if name == scope.engine.consumer:
                progress = await delivery.deliver(scope, batches=_BATCHES)
                if progress.last is not None:
                    await delivery.follow_up(scope, progress.last)
                    self.failed += name != scope.engine.consumer  # it fell back
            elif name == scope.engine.maintainer:
                progress = await delivery.maintain_deferred(scope)
            else:
                return  # the engine has been quarantined since
        self.done += progress.ran and not progress.error
        if progress.error:
            self.failed += 1
            log.warning("%s failed in %r; `transcript jobs` has the error", name, key)

    async def _job(self, key: str, name: str) -> Progress:
        runtime = self._runtime

        async def apply(turn: Turn, lease: Lease) -> None:
            run = partial(self._jobs[name], turn, lease)
            try:
                await guarded(name, "its run", run, runtime.maintenance_timeout)
            except EngineError as error:
                advice = "Repair the job, then run `transcript jobs --retry`."
                raise JobError(f"{error.reason.rstrip('.')}. {advice}") from error

        consumers = runtime.store.consumers
        return await consumers.catch_up(key, name, apply, lease=runtime.lease, batches=_BATCHES)

    async def _scope(self, key: str) -> Scope:
        """With the budget that the conversation's own host used last, if it has had one."""
        settings = self._settings
        if budget := await budgets.last(self._runtime.store, key):
            settings = replace(settings, token_budget=budget)
        scope = await self._runtime.scope("agent-run", key, settings)
        scope.unattended = True
        return scope
