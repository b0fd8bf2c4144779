"""`Worker`: a process that does the due work of every host that shares its store."""

import asyncio
from collections.abc import Iterable, Mapping
from typing import Any, Self, TypeVar

from engines.host.host import Host, Plugin
from engines.host.scheduler import Feed, Job, Scheduler
from engines.plugins.notices import report_worker
from transcript import InvalidInput, Json, Store, validation

F = TypeVar("F", Job, Feed)


class Worker:
    """Indexes, delivers turns to the engine, maintains, sweeps subagents, and runs jobs and feeds.

    A job is an async function of a turn and a lease, and a feed one of a `Change`. Each is named by
    its `__name__` or by its key in a mapping. Every conversation under `prefix` is served. Other
    options are those of `Host`.
    """

    def __init__(
        self,
        store: Store,
        engine: Plugin = None,
        *,
        jobs: Iterable[Job] | Mapping[str, Job] = (),
        feeds: Iterable[Feed] | Mapping[str, Feed] = (),
        concurrency: int = 4,
        prefix: str = "",
        grace: float = 30,
        **host_options: Any,
    ) -> None:
        if fixed := host_options.keys() & {"background", "strict"}:
            raise InvalidInput(f"A worker sets {min(fixed)} for itself. Leave it out.")
        self._store, self._prefix, self._grace = store, prefix, validation.seconds(grace, "grace")
        # Strict, since a worker that fell back to legacy would do none of its engine's work.
        self._host = Host(store, engine, background=False, strict=True, **host_options)
        store.check_writable()
        runtime = self._host._runtime
        self._scheduler = Scheduler(
            runtime,
            self._host._settings,
            jobs={**_named(jobs, "job"), **_named(feeds, "feed")},
            prefix=validation.closed_prefix(prefix),
            concurrency=validation.number(concurrency, "concurrency", 1, 1000),
        )
        runtime.defer = lambda *_: self._scheduler.wake()  # it is due, and keeps its turn
        self._stop = asyncio.Event()

    @property
    def done(self) -> int:
        """How many runs of an engine, a job or a feed on a conversation have succeeded."""
        return self._scheduler.done

    @property
    def failed(self) -> int:
        """How many such runs have failed. `transcript jobs` has their errors."""
        return self._scheduler.failed

    async def __aenter__(self) -> Self:
        await self._host.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Cancel what is running, which stays due, and dispose of the engine."""
        try:
            await self._scheduler.stop(0)
        finally:
            await self._host.close()

    async def run_once(self) -> None:
        """Do all that is due now, then return."""
        await self._until_stopped(once=True)

    async def run(self) -> None:
        """Work until `stop`, then let what is running finish, for up to `grace` seconds."""
        await self._until_stopped(once=False)

    def stop(self) -> None:
        """Ask `run` to return. It suits a signal handler."""
        self._stop.set()

    async def _until_stopped(self, *, once: bool) -> None:
        scheduler, names = self._scheduler, await self._scheduler.names()
        for name in names:
            await self._store.work.subscribe(name, prefix=self._prefix)

        def details() -> Json:
            counts = {"done": self.done, "failed": self.failed}
            return {"consumers": names, "prefix": self._prefix, **counts}

        scheduler.wake()
        poll = 1 if self._store.database == "postgresql" else 0.2
        work = asyncio.create_task(
            scheduler.drain() if once else scheduler.serve(poll, listen=True)
        )
        others: list[asyncio.Task[Any]] = [asyncio.create_task(self._stop.wait())]
        others += [] if once else [asyncio.create_task(report_worker(self._store, details))]
        try:
            await asyncio.wait([work, others[0]], return_when=asyncio.FIRST_COMPLETED)
            if self._stop.is_set():
                await scheduler.stop(self._grace)
            else:
                work.result()
        finally:
            for task in (work, *others):
                task.cancel()
            await asyncio.gather(work, *others, return_exceptions=True)


def _named(functions: Iterable[F] | Mapping[str, F], kind: str) -> dict[str, F]:
    """By the names of their consumers."""
    if not isinstance(functions, Iterable):
        raise InvalidInput(f"{kind}s is not a list of functions. Pass a list, even of one.")
    pairs: Iterable[tuple[str, F]] = (
        functions.items()
        if isinstance(functions, Mapping)
        else [(getattr(each, "__name__", ""), each) for each in functions]
    )
    named: dict[str, F] = {}
    for name, function in pairs:
        consumer = f"{kind}:{name}"
        lasting = name not in ("", "<lambda>") and "/" not in consumer
        if not callable(function) or not lasting or consumer in named:
            raise InvalidInput(
                f"The {kind} {name!r} needs to be a function with a lasting name of its own, "
                "without a slash, since its position is kept under it. "
                f"Pass {kind}s={{'name': function}}."
            )
        named[validation.key(consumer, f"{kind}'s name")] = function
    return named
