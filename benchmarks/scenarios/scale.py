"""Costs in a very long conversation, against those in a short one in another database."""

import math
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import cycle, islice

from benchmarks.bench import Bench
from benchmarks.contenders import Ours
from benchmarks.lines import Line, growth
from benchmarks.measure import interleave, timed
from benchmarks.scenarios.reads import Read
from benchmarks.workload import BUDGET, WINDOW, flatten, make_turns

SHORT = 1_000
_FILLER = 100  # messages in each turn of the distant past; ordinary turns would take minutes


async def long_conversation(bench: Bench) -> list[Line]:
    entries = bench.size(1_000_000, quick=10_000)
    recent = make_turns(SHORT // 4)  # both end alike, so both windows hold the same
    messages = flatten(recent)

    async def once(read: Read, ours: Ours) -> float:
        elapsed, loaded = await timed(read(ours, "chat"))
        ours.check(loaded, messages[-max(WINDOW, len(loaded)) :])
        return elapsed

    async def warm(read: Read, ours: Ours, _: int) -> list[float]:
        return [await once(read, ours) for _ in range(12)][2:]

    async def cold(read: Read, ours: Ours, _: int) -> list[float]:
        async with Ours(ours.location) as fresh:
            await fresh.prepare("chat")
            return [await once(read, fresh)]

    async def commit(ours: Ours, number: int) -> list[float]:
        return [(await timed(ours.commit("chat", turn)))[0] for turn in make_turns(10, number + 1)]

    last: Read = partial(Ours.load, last=WINDOW)
    budget: Read = partial(Ours.load_budget, tokens=BUDGET)
    samplers: dict[str, Callable[[Ours, int], Awaitable[list[float]]]] = {
        "last=, warm": partial(warm, last),
        "last=, cold": partial(cold, last),
        "token_budget=, warm": partial(warm, budget),
        "token_budget=, cold": partial(cold, budget),
        "commit": commit,  # after the reads, whose answers it would change
    }

    async with (
        bench.location() as here,
        bench.location() as there,
        Ours(here) as short,
        Ours(there) as long,
    ):
        filler = cycle(messages)
        for _ in range((entries - SHORT) // _FILLER):
            await long.commit("chat", list(islice(filler, _FILLER)))
        for turn in recent:
            await short.commit("chat", turn)
            await long.commit("chat", turn)
        lines = []
        for name, sample in samplers.items():
            pair = {"short": short, "long": long}
            ms = await interleave(pair, bench.size(15, quick=2), sample, patience=math.inf)
            title = f"at {entries:,}: {name}"
            lines.append(growth(title, ms["long"], ms["short"], f"at {SHORT:,}", 1.3))
    return lines
