"""The bare store's `commit`, `concurrent` and `loop`, while a default host is open on that store.

A host indexes a turn one to two seconds after its commit, which is longer than a sample lasts. So
each of our rounds repeats the sample: for two seconds that are not counted, then for one that is.

On our clock are the calls that those scenarios time, and whatever the host's polls, sweeps and
indexing take from them meanwhile. On nobody's clock is the indexing that is left at the end of our
round, which is finished before the next contender starts. So a line gives a writer's speed while
indexing runs, and not a rate that indexing could keep up with. On a peer's clock is only the idle
host's poll, once a second. `concurrent` repeats its texts, which may make them cheaper to index.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import count, cycle

from benchmarks.bench import Bench, Sample
from benchmarks.contenders import Contender, Ours
from benchmarks.contenders.base import WrongAnswer
from benchmarks.lines import RATE, Line
from benchmarks.measure import interleave, within
from benchmarks.scenarios import commits, reads
from benchmarks.workload import make_turns
from engines import Host


async def an_open_host(bench: Bench) -> list[Line]:
    hosted = _Beside(**vars(bench))
    scenarios = commits.one_at_a_time, commits.many_at_once, reads.read_then_commit, _steadily
    return [
        replace(line, name=f"beside a host: {line.name}")
        for scenario in scenarios
        for line in await scenario(hosted)
    ]


async def _steadily(bench: Bench) -> list[Line]:
    """A median hides stalls, since few commits fit in them."""
    turns, rates = cycle(make_turns(1_000)), []
    async with bench.location() as location, _WithHost(location) as ours:
        for number in range(bench.size(8, quick=2)):
            tally = commits.Tally()
            await tally.write(ours, f"chat-{number}", within(bench.size(1, quick=0.1), turns))
            rates.append(tally.done / bench.size(1, quick=0.1))
    notes = (f"Its fastest second: {max(rates):,.0f} {RATE}",)
    return [Line("one writer's slowest second", RATE, min(rates), notes=notes)]


class _WithHost(Ours):
    async def open(self) -> None:
        await super().open()
        self._host = await self.cleanup.enter_async_context(Host(self.store))

    async def settle(self) -> None:
        await self._host.idle()
        if await self.store.index():
            raise WrongAnswer("The host was idle before its index had caught up.")


class _Beside(Bench):
    @property
    def kinds(self) -> list[type[Contender]]:
        return [_WithHost, *self.peers]

    async def compare(
        self, contenders: Mapping[str, Contender], sample: Sample
    ) -> dict[str, float]:
        ours, numbers = contenders[Ours.name], count()
        assert isinstance(ours, _WithHost)

        async def repeat(seconds: float) -> list[float]:
            return [figure for n in within(seconds, numbers) for figure in await sample(ours, n)]

        async def take_round(contender: Contender, number: int) -> list[float]:
            if contender is not ours:
                return await sample(contender, number)
            await repeat(self.size(2, quick=0))
            figures = await repeat(self.size(1, quick=0))
            await ours.settle()
            return figures

        await ours.settle()  # what was preloaded
        return await interleave(contenders, self.rounds, take_round, patience=math.inf)
