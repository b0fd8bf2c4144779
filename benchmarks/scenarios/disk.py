"""What a store takes on disk, its search index included, against its messages' JSON."""

import asyncio
from itertools import chain

from benchmarks.bench import Bench
from benchmarks.contenders import Ours
from benchmarks.lines import Line
from benchmarks.scenarios.commits import CONVERSATIONS, Tally
from benchmarks.scenarios.hosts import play
from benchmarks.workload import Turn, make_turns
from engines import Host
from transcript import Store
from transcript.db import upkeep
from transcript.messages.codec import encode

_ENGINES = ("legacy", "lossless", "retrieval")
_CONTEXT_WINDOW = 32_000  # small, so that there are many compactions
_FILLING = 40  # turns


async def space(bench: Bench) -> list[Line]:
    return [await _committed(bench), *[await _hosted(bench, engine) for engine in _ENGINES]]


async def _committed(bench: Bench) -> Line:
    turns = make_turns(bench.size(10_000, quick=640))
    async with bench.location() as location, Ours(location) as ours:
        keys = range(CONVERSATIONS)
        await asyncio.gather(
            *(Tally().write(ours, f"chat-{n}", turns[n::CONVERSATIONS]) for n in keys)
        )
        return Line(
            "disk over JSON, with the index", "x", await _size(ours.store) / _json(turns), 1.8
        )


async def _hosted(bench: Bench, engine: str) -> Line:
    """Whole turns, with call records and compactions. The last third may take no more room.

    The window is filled beforehand, since until then nothing is summarised or recalled.
    """
    count, costs = bench.size(200, quick=40), []
    async with (
        bench.location() as location,
        Store.open(location) as store,
        Host(store, engine, context_window=_CONTEXT_WINDOW) as host,
    ):
        for turn in make_turns(_FILLING, seed=3):
            await play(host, "chat", turn)
        for seed in range(3):
            before, turns = await _size(store), make_turns(count, seed)
            for turn in turns:
                await play(host, "chat", turn)
            await host.idle()
            costs.append((await _size(store) - before) / _json(turns))
        note = f"There were {len(await store.sessions('chat')) - 1} compactions."
    first, _, last = costs
    name, against = f"disk over JSON, {engine}: last {count} turns", f"first {count}"
    return Line(name, "x", last, 1.2, False, against, last / first, {against: first}, (note,))


async def _size(store: Store) -> int:
    """As it stands, with no vacuum. The write-ahead log is bounded, and is left out."""
    await store.index()
    return await store.backend.read(upkeep.size)


def _json(turns: list[Turn]) -> int:
    return sum(encode(message)[1] for message in chain(*turns))
