"""How throughput grows with processes and falls with distance, and what each turn costs whom."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import dataclass
from multiprocessing.managers import SyncManager
from statistics import median
from threading import Barrier
from time import perf_counter, process_time
from typing import Literal

from benchmarks import servers
from benchmarks.bench import Bench
from benchmarks.contenders.base import WrongAnswer
from benchmarks.lines import RATE, Line
from benchmarks.measure import PROCESSES, timed
from benchmarks.scenarios.hosts import play
from benchmarks.workload import Turn, make_turns
from engines import Host, Worker
from transcript import Store

_CREWS = (1, 2, 4)  # processes
_CONVERSATIONS = 32  # at once, in each process
_LENGTH = 8  # turns in each
_DELAY = 0.001
_PATIENCE = 300  # seconds, for a process to be ready

Task = Literal["bare commits", "whole turns", "workers indexing"]
_Take = Callable[[str, Turn], Awaitable[object]]


@dataclass(frozen=True)
class _Run:
    rate: float
    client: float  # these two are milliseconds of CPU, and like `wal` are for one turn
    server: float | None
    wal: float | None


async def sizing(bench: Bench) -> list[Line]:
    """Whole turns are those of a default host, and their time includes indexing them."""
    lines: list[Line] = []
    with ProcessPoolExecutor(max(_CREWS), PROCESSES) as pool, PROCESSES.Manager() as manager:
        crew = _Crew(bench, pool, manager)
        runs: dict[Task, dict[int, _Run]] = {}
        for size in _CREWS:
            for tasks in (("bare commits", "workers indexing"), ("whole turns",)):
                async with bench.location() as location:
                    for task in tasks:
                        runs.setdefault(task, {})[size] = await crew.run(task, size, location)
        for name, by_size in runs.items():
            lines += [Line(f"{name}: {_of(n)}", RATE, run.rate) for n, run in by_size.items()]
            lines += _costs(name, by_size)
        if bench.server and servers.is_local(bench.server):
            with servers.detour(bench.server, _DELAY) as detour:
                lines += await _at_a_distance(bench, crew, detour)
    return lines


def _of(size: int) -> str:
    return f"{size} process{'es' * (size > 1)}"


def _costs(task: Task, by_size: dict[int, _Run]) -> list[Line]:
    lines = []
    for size in (_CREWS[0], _CREWS[-1]):
        run = by_size[size]
        lines.append(Line(f"{task}: client CPU a turn, {_of(size)}", "ms", run.client))
        if run.server is not None:
            lines.append(Line(f"{task}: server CPU a turn, {_of(size)}", "ms", run.server))
    return lines + ([Line(f"{task}: WAL a turn", "KB", run.wal / 1000)] if run.wal else [])


async def _at_a_distance(bench: Bench, crew: "_Crew", detour: servers.Detour) -> list[Line]:
    assert bench.server
    near, far = [await servers.round_trip(url) for url in (bench.server, detour.to(bench.server))]
    lines = [Line("round trip: near", "ms", near), Line("round trip: far", "ms", far)]
    tasks: tuple[Task, ...] = ("bare commits", "whole turns")
    for task in tasks:
        async with bench.location() as location:
            near, _ = await _alone(bench, task, location, detour)
            far, round_trips = await _alone(bench, task, detour.to(location), detour)
        lines += [
            Line(f"{task}: round trips of one alone", "", round_trips),
            Line(f"{task}: one alone, near", "ms", near),
            Line(f"{task}: one alone, far", "ms", far),
        ]
        for size in (_CREWS[0], _CREWS[-1]):
            async with bench.location() as location:
                run = await crew.run(task, size, detour.to(location))
            lines.append(Line(f"{task}: {_of(size)}, far", RATE, run.rate))
    return lines


async def _alone(bench: Bench, task: Task, url: str, detour: servers.Detour) -> tuple[float, float]:
    """The median time of a turn, and its round trips. No background work adds to them."""
    times, trips, key = [], [], uuid.uuid4().hex
    async with Store.open(url) as store, Host(store, background=False) as host:
        take = _taking(task, host)
        for turn in make_turns(bench.size(30, quick=10)):
            before = detour.round_trips
            times.append((await timed(take(key, turn)))[0])
            trips.append(detour.round_trips - before)
    return median(times), median(trips)


@dataclass
class _Crew:
    bench: Bench
    pool: ProcessPoolExecutor
    manager: SyncManager

    async def run(self, task: Task, size: int, location: str) -> _Run:
        """Workers are given the backlog that as many processes left with their bare commits."""
        each = self.bench.size(_LENGTH, quick=2) * (1 if task == "whole turns" else 8)
        turns, ready = size * _CONVERSATIONS * each, self.manager.Barrier(size + 1)
        async with Store.open(location) as store:
            futures = [
                asyncio.wrap_future(self.pool.submit(_work, task, location, n, each, ready))
                for n in range(size)
            ]
            await asyncio.to_thread(ready.wait, _PATIENCE)
            before = await self._spent()
            await asyncio.to_thread(ready.wait, _PATIENCE)
            start = perf_counter()
            client = sum(await asyncio.gather(*futures))
            took, after = perf_counter() - start, await self._spent()
            listing = await store.conversations(prefix="chat/", limit=turns)
            if sum(item.turns for item in listing.items) != turns:
                raise WrongAnswer(f"{task} did not store {turns} turns.")
            if task != "bare commits" and await store.index():
                raise WrongAnswer(f"{task} left messages to index.")
        cpu, wal = (
            None if then is None or now is None else (now - then) / turns
            for then, now in zip(before, after, strict=True)
        )
        return _Run(turns / took, client / turns * 1000, cpu and cpu * 1000, wal)

    async def _spent(self) -> tuple[float | None, float | None]:
        if (url := self.bench.server) is None:
            return None, None
        return await servers.cpu_seconds(url), await servers.wal_bytes(url)


def _work(task: Task, location: str, number: int, each: int, ready: Barrier) -> float:
    """Returns the seconds of CPU that it took, once every process was ready."""

    async def work() -> float:
        turns = make_turns(_CONVERSATIONS * each, number)

        async def converse(n: int) -> None:
            for count, turn in enumerate(turns[n::_CONVERSATIONS]):
                await take(f"chat/{number}/{n}/{count // _LENGTH}", turn)

        async with AsyncExitStack() as stack:
            store = await stack.enter_async_context(Store.open(location))
            host = await stack.enter_async_context(Host(store, background=task == "whole turns"))
            take = _taking(task, host)
            if task != "workers indexing":
                await asyncio.gather(*(take(f"warm/{number}/{n}", turns[n]) for n in range(10)))
            for _ in range(2):  # between the two, the server's counters are read
                await asyncio.to_thread(ready.wait, _PATIENCE)
            start = process_time()
            if task == "workers indexing":
                await (await stack.enter_async_context(Worker(store))).run_once()
            else:
                await asyncio.gather(*map(converse, range(_CONVERSATIONS)))
                await host.idle()
            return process_time() - start

    return asyncio.run(work())


def _taking(task: Task, host: Host) -> _Take:
    if task == "whole turns":
        return lambda key, turn: play(host, key, turn)
    return lambda key, turn: host.store.commit_turn(key, turn, advancement_key=uuid.uuid4().hex)
