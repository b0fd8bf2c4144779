"""`Worker`: a process that does the due work of every host that shares its store."""

import asyncio
from collections.abc import Iterable, Mapping
from typing import Any, Self

from engines.host.host import Host, Plugin
from engines.host.scheduler import Job, Scheduler
from engines.plugins.notices import report_worker
from transcript import InvalidInput, Json, Store, validation


class Worker:
    """Indexes, delivers turns to the engine, maintains, sweeps subagents, and runs `jobs`.

    A job is an async function of a turn and a lease, named by its `__name__` or by its key in a
    mapping. Every conversation under `prefix` is served. Other options are those of `Host`.
    """

    def __init__(
        self,
        store: Store,
        engine: Plugin = None,
        *,
        jobs: Iterable[Job] | Mapping[str, Job] = (),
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
            jobs=_named(jobs),
            prefix=validation.prefix(prefix),
            concurrency=validation.number(concurrency, "concurrency", 1, 1000),
        )
        runtime.defer = lambda *_: self._scheduler.wake()  # it is due, and keeps its turn
        self._stop = asyncio.Event()

    @property
    def done(self) -> int:
        """How many runs of an engine or a job on a conversation have succeeded."""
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


def _named(jobs: Iterable[Job] | Mapping[str, Job]) -> dict[str, Job]:
    if callable(jobs):
        raise InvalidInput("jobs is one function. Pass a list, even of one.")
    pairs = (
        jobs.items()
        if isinstance(jobs, Mapping)
        else [(getattr(j, "__name__", ""), j) for j in jobs]
    )
    named: dict[str, Job] = {}
    for name, job in pairs:
        if not callable(job) or name in ("", "<lambda>") or "/" in name or f"job:{name}" in named:
            raise InvalidInput(
                f"Job {name!r} needs to be a function with a lasting name of its own, without a "
                "slash, since its position is kept under it. Pass jobs={'name': function}."
            )
        named[validation.key(f"job:{name}", "job's name")] = job
    return named
