"""Commits from one process."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import cycle

from benchmarks.bench import Bench
from benchmarks.contenders import Contender, Ours
from benchmarks.lines import RATE, Line, versus
from benchmarks.measure import timed, within
from benchmarks.workload import Turn, make_turns

CONVERSATIONS = 64


@dataclass
class Tally:
    """What became of some commits. None is retried."""

    done: int = 0
    worst: float = 0  # milliseconds
    errors: Counter[str] = field(default_factory=Counter)

    async def write(self, contender: Contender, key: str, turns: Iterable[Turn]) -> None:
        for turn in turns:
            try:
                elapsed, _ = await timed(contender.commit(key, turn))
            except Exception as error:
                self.errors[f"{type(error).__name__}: {error}"[:80]] += 1
            else:
                self.done, self.worst = self.done + 1, max(self.worst, elapsed)

    def add(self, other: "Tally") -> None:
        self.done += other.done
        self.worst = max(self.worst, other.worst)
        self.errors += other.errors


def failures(name: str, tallies: Mapping[str, Tally]) -> Line:
    notes = tuple(
        f"{contender} failed {count} times with {error}"
        for contender, tally in tallies.items()
        for error, count in tally.errors.items()
    )
    return Line(f"{name}: failed commits", "", tallies[Ours.name].errors.total(), 0, notes=notes)


async def one_at_a_time(bench: Bench) -> list[Line]:
    async def sample(contender: Contender, number: int) -> list[float]:
        key, turns = f"chat-{number}", make_turns(bench.size(102, quick=22), number)
        await contender.commit(key, turns.pop())  # these two set up the conversation
        await contender.commit(key, turns.pop())
        return [(await timed(contender.commit(key, turn)))[0] for turn in within(0.2, turns)]

    async with bench.contenders() as contenders:
        figures = await bench.compare(contenders, sample)
    return [versus("one commit", "ms", figures, bench.target(sqlite=1.1, postgres=2))]


async def many_at_once(bench: Bench) -> list[Line]:
    turns = make_turns(CONVERSATIONS * 5)
    tallies: dict[str, Tally] = defaultdict(Tally)

    async def burst(contender: Contender, seconds: float) -> float:
        tally = Tally()
        writers = [
            tally.write(contender, f"chat-{n}", within(seconds, cycle(turns[n::CONVERSATIONS])))
            for n in range(CONVERSATIONS)
        ]
        elapsed, _ = await timed(asyncio.gather(*writers))
        tallies[contender.name].add(tally)
        return tally.done / elapsed * 1000

    async def sample(contender: Contender, number: int) -> list[float]:
        if number == 0:
            await burst(contender, 0)  # sets up conversations and connections
        return [await burst(contender, bench.size(0.3, quick=0.1))]

    async with bench.contenders() as contenders:
        figures = await bench.compare(contenders, sample)
    name = f"{CONVERSATIONS} conversations"
    target = bench.target(sqlite=4, postgres=8)
    return [versus(f"{name} at once", RATE, figures, target), failures(name, tallies)]
