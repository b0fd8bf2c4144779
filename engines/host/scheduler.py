"""All background work, of a host or a worker: what a turn asks for, and what is found due."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from engines.errors import EngineError, JobError, UnmetRequirements
from engines.host import delivery, pruning_state, subagents
from engines.host.scope import Runtime, Scope
from engines.host.settings import Settings
from engines.plugins.guard import guarded
from transcript import (
    INDEX,
    SUMMARISER,
    Change,
    Lease,
    Progress,
    StoreClosed,
    TranscriptError,
    Turn,
)

log = logging.getLogger("engines")

Job = Callable[[Turn, Lease], Awaitable[object]]
Feed = Callable[[Change], Awaitable[object]]
Name = tuple[str, str]  # a session key and a consumer
Work = Callable[[], Awaitable[object]]

_ASKED_AT_ONCE = 16
_BATCHES = 1  # of one conversation at a time, so that a long backlog holds up no other


class Scheduler:
    """One run at a time for each name. What is asked for meanwhile merges into one more."""

    def __init__(
        self,
        runtime: Runtime,
        settings: Settings,
        *,
        jobs: Mapping[str, Job | Feed],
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
        self._running: dict[Name, asyncio.Task[None]] = {}
        self._found: set[Name] = set()  # those of them that a round started
        self._asked: dict[Name, Work] = {}
        self._room = asyncio.Semaphore(_ASKED_AT_ONCE)
        self._outage: Exception | None = None  # of work that was found, for the next round
        self._error: Exception | None = None  # of work that was asked for, for `settle`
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

    def request(self, name: Name, work: Work) -> None:
        self._asked[name] = work
        if name not in self._running:
            self._running[name] = asyncio.create_task(self._run(name, None))

    async def maintained(self, scope: Scope) -> None:
        """Wait for the background maintenance of one conversation, if any runs."""
        if task := self._running.get((scope.key, scope.engine.maintainer)):
            await asyncio.wait([task])

    async def settle(self) -> None:
        """Wait until nothing runs. Raises the first error that requested work let out."""
        while self._running:
            await asyncio.wait(self._running.values())
        error, self._error = self._error, None
        if error is not None:
            raise error

    async def drain(self) -> None:
        """Work until nothing is due. What is backing off or held elsewhere is not waited for."""
        while not self.stopping:
            busy = bool(self._running)  # a run that ends during the round may leave more due
            if not (await self._start(0) or busy or self._running):
                return
            if self._running:
                await asyncio.wait(self._running.values(), return_when=asyncio.FIRST_COMPLETED)
            self._raise_outage()

    async def serve(self, poll: float, *, waited: float = 0, listen: bool = False) -> None:
        """Work until stopped, sitting out the store's outages."""
        pause = poll
        while not self.stopping:
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._wake.wait()
            self._wake.clear()
            try:
                self._raise_outage()
                if listen:
                    await self._runtime.store.work.listen(self._wake.set)
                await self._start(waited)
                pause = poll
            except StoreClosed:
                return
            except TranscriptError as error:
                log.warning("Background work is held up by %s", type(error).__name__)
                await asyncio.sleep(pause := min(max(1, pause * 2), 10))

    def wake(self) -> None:
        self._wake.set()

    async def stop_finding(self) -> None:
        self.stopping = True
        self._wake.set()
        async with self._round:
            pass

    async def stop(self, grace: float) -> None:
        """Take no more work, and give what runs a while. Cancelled work frees its lease."""
        try:
            await self.stop_finding()
            if self._running and grace:
                await asyncio.wait(self._running.values(), timeout=grace)
        finally:
            self._asked.clear()
            running, self._running = self._running, {}
            for task in running.values():
                task.cancel()
            await asyncio.gather(*running.values(), return_exceptions=True)

    async def _start(self, waited: float) -> bool:
        """Start what is due, as room comes free. Returns whether there was anything."""
        store = self._runtime.store
        async with self._round:
            if self.stopping:
                return False
            names = [INDEX, *await self.names()]
            names += [SUMMARISER] if self._runtime.summariser else []  # it needs no subscription
            served = self._runtime.memos if self._prefix is None else None
            due = await store.work.due(
                names, prefix=self._prefix or "", among=served, waited=waited
            )
            random.shuffle(due)  # every worker sees the same list
            work: dict[Name, Work] = {}
            if any(name == INDEX for _, name in due):
                work["", INDEX] = partial(
                    store.index.claim, waited=waited, lease=self._runtime.lease
                )
            work |= {each: partial(self._consume, *each) for each in due if each[1] != INDEX}
            await subagents.sweep(self._runtime, blame=False)
            for name in [name for name in work if name not in self._running]:
                while len(self._found) >= self._concurrency and not self.stopping:
                    self._wake.clear()
                    await self._wake.wait()
                if self.stopping or self._outage:
                    break
                if name not in self._running:
                    self._found.add(name)
                    self._running[name] = asyncio.create_task(self._run(name, work[name]))
            return bool(work)

    async def _run(self, name: Name, found: Work | None) -> None:
        try:
            if found:
                try:
                    await found()
                except Exception as error:
                    self._outage = error
                self._found.discard(name)
                self._wake.set()
            while name in self._asked:
                async with self._room:
                    try:
                        await self._asked.pop(name)()
                    except Exception as error:
                        log.error("Background work failed with %s", type(error).__name__)
                        self._error = self._error or error
        finally:
            self._running.pop(name, None)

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
            elif name == SUMMARISER:
                progress = await scope.compactor.remake(self._runtime.lease)
            elif name == scope.engine.maintainer:
                progress = await delivery.maintain_deferred(scope)
            else:
                return  # the engine has been quarantined since
        self.done += progress.ran and not progress.error
        if progress.error:
            self.failed += 1
            log.warning("%s failed in %r; `transcript jobs` has the error", name, key)

    async def _job(self, key: str, name: str) -> Progress:
        """Or a feed."""
        runtime, consumers = self._runtime, self._runtime.store.consumers
        kind = name.partition(":")[0]

        async def call(*arguments: Any) -> None:
            run = partial(self._jobs[name], *arguments)
            try:
                await guarded(name, "its run", run, runtime.maintenance_timeout)
            except EngineError as error:
                advice = f"Repair the {kind}, then run `transcript jobs --retry`."
                raise JobError(f"{error.reason.rstrip('.')}. {advice}") from error

        if kind == "feed":
            return await consumers.feed(key, name, call, lease=runtime.lease)
        return await consumers.catch_up(key, name, call, lease=runtime.lease, batches=_BATCHES)

    async def _scope(self, key: str) -> Scope:
        """With the budget that the conversation's own host used last, if it has had one."""
        settings = self._settings
        if budget := await pruning_state.last_budget(self._runtime.store, key):
            settings = replace(settings, token_budget=budget)
        scope = await self._runtime.scope("agent-run", key, settings)
        scope.unattended = True
        return scope
