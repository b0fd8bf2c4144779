"""Reads beside the peers. What each returns is checked, outside the timing."""

import gc
import math
from collections.abc import Awaitable, Callable
from typing import Any

from benchmarks.bench import Bench
from benchmarks.contenders import Contender, Ours
from benchmarks.lines import Line, versus
from benchmarks.measure import interleave, timed, within
from benchmarks.workload import WINDOW, flatten, make_turns

Read = Callable[[Any, str], Awaitable[list[Any]]]  # of a contender and a key

_PRELOAD = 10  # seconds that a peer gets to take in a long history


async def read_then_commit(bench: Bench) -> list[Line]:
    history = make_turns(bench.size(250, quick=110))

    async with bench.contenders() as contenders:
        committed = {name: flatten(history) for name in contenders}
        for contender in contenders.values():
            await contender.seed("chat", history)

        async def sample(contender: Contender, number: int) -> list[float]:
            times, log = [], committed[contender.name]
            for turn in within(0.3, make_turns(20, number + 1)):
                reading, loaded = await timed(contender.load("chat", WINDOW))
                writing, _ = await timed(contender.commit("chat", turn))
                times.append(reading + writing)
                contender.check(loaded, log[-WINDOW:])
                log += turn
            return times

        figures = await bench.compare(contenders, sample)
    target = bench.target(sqlite=3, postgres=4)
    return [versus(f"read the last {WINDOW}, then commit", "ms", figures, target)]


async def nothing_cached(bench: Bench) -> list[Line]:
    """Each read is the first of a newly opened store. The operating system's cache is warm."""
    history = make_turns(bench.size(2_500, quick=100))
    expected = flatten(history)

    async def sample(entrant: tuple[Contender, Read], _: int) -> list[float]:
        seeded, read = entrant
        async with type(seeded)(seeded.location) as fresh:
            await fresh.prepare("chat")
            gc.collect()  # so that nobody pays for another's garbage
            elapsed, loaded = await timed(read(fresh, "chat"))
        fresh.check(loaded, expected)
        return [elapsed]

    async with bench.contenders() as contenders:
        entrants: dict[str, tuple[Contender, Read]] = {}
        notes = []
        for name, contender in contenders.items():
            if await contender.seed("chat", history, math.inf if name == Ours.name else _PRELOAD):
                entrants[name] = contender, type(contender).load
            else:
                notes.append(f"{name} is left out: it could not be filled in {_PRELOAD} s.")
        entrants["pages"] = contenders[Ours.name], Ours.load_pages
        figures = await interleave(entrants, bench.rounds, sample)
    paged = {Ours.name: figures.pop("pages")}
    name = f"read {len(expected):,} cold"
    return [
        versus(f"{name}, as a window", "ms", figures, 1.5, tuple(notes)),
        versus(f"{name}, in pages", "ms", figures | paged, 1.5),
    ]
