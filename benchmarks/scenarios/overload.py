"""Far more whole turns at once than a starved PostgreSQL can serve. They should queue, not fail."""

import asyncio
from collections import Counter
from multiprocessing.connection import Connection
from time import perf_counter
from typing import Any, NamedTuple

from benchmarks import servers
from benchmarks.bench import Bench
from benchmarks.contenders.base import WrongAnswer
from benchmarks.lines import RATE, Line, share
from benchmarks.measure import PROCESSES
from benchmarks.scenarios.hosts import play
from benchmarks.workload import Turn, fresh_conversations
from engines import Context, Host
from engines.testing import ScriptedModel
from transcript import Store

_CONNECTIONS = 5  # half of what a store would open
_DELAY = 0.002  # seconds, like all below, added to each round trip
_THINKING = 0.05  # short, or the model would bound the smallest crowd's rate and flatter the rest
_LEASE = 1.5  # a turn in a large crowd lasts longer, and so must renew it
_GRACE = 30  # for a process to start and warm up


class _Outcome(NamedTuple):
    rate: float  # of the turns that succeeded, until the last turn ended or the time was up
    failed: Counter[str]  # by cause


class _Slow(ScriptedModel):
    async def __call__(self, context: Context) -> Any:
        await asyncio.sleep(_THINKING)
        return await super().__call__(context)


async def starved_server(bench: Bench) -> list[Line]:
    """Each turn begins a conversation, and none is retried. One that is not done in time fails."""
    if not bench.server or not servers.is_local(bench.server):
        return []
    sizes, patience = bench.size((100, 1_000, 3_000), quick=(10, 30, 100)), bench.size(90, quick=10)
    outcomes, lines = {}, []
    with servers.detour(bench.server, _DELAY) as detour:
        for size in sizes:
            async with servers.rationed(bench, _CONNECTIONS) as location:
                outcomes[size] = await _apart(detour.to(location), size, patience)
    for size, (rate, failed) in outcomes.items():
        name = f"{size:,} turns at once"
        causes = tuple(f"{count:,} {cause}" for cause, count in failed.most_common())
        lines += [
            Line(name, RATE, rate),
            Line(f"{name}: failed turns", "", failed.total(), 0, notes=causes),
        ]
    few, *_, many = sizes
    name = f"{many:,} turns at once, over {few}"
    return [*lines, share(name, outcomes[many].rate, outcomes[few].rate, f"{few} at once", 0.5)]


async def _apart(url: str, size: int, patience: float) -> _Outcome:
    """In a process that is then killed, since a host that has collapsed may never close."""
    receiver, sender = PROCESSES.Pipe(duplex=False)
    process = PROCESSES.Process(target=_work, args=(url, size, patience, sender), daemon=True)
    with receiver:
        with sender:
            process.start()
        try:
            if not await asyncio.to_thread(receiver.poll, patience + _GRACE):
                return _Outcome(0, Counter({"were in a process that hung": size}))
            outcome: _Outcome = receiver.recv()
            return outcome
        finally:
            process.kill()
            process.join()


def _work(url: str, size: int, patience: float, sender: Connection) -> None:
    async def work() -> None:
        async with Store.open(url) as store, Host(store, lease=_LEASE) as host:
            await _crowd(host, 1, patience)  # the tokenizer
            await _crowd(host, 2 * _CONNECTIONS, patience)
            sender.send(await _crowd(host, size, patience))
            await asyncio.Event().wait()

    asyncio.run(work())


async def _crowd(host: Host, size: int, patience: float) -> _Outcome:
    async def take(key: str, turn: Turn) -> None:
        if (await play(host, key, turn, _Slow)).replies:
            raise WrongAnswer("The turn ended before its script did.")

    conversations = fresh_conversations(size, 1)
    start = perf_counter()
    tasks = [asyncio.create_task(take(key, turn)) for key, [turn] in conversations.items()]
    ended, late = await asyncio.wait(tasks, timeout=patience)
    failed = Counter(f"raised {type(e).__name__}" for task in ended if (e := task.exception()))
    failed += Counter({f"were not done in {patience} s": len(late)})
    return _Outcome((size - failed.total()) / (perf_counter() - start), failed)
