"""How far a fresh process grows as it serves many conversations, or one of many images."""

import asyncio

from benchmarks.bench import Bench
from benchmarks.contenders import Ours
from benchmarks.lines import Line
from benchmarks.measure import in_fresh_process, peak
from benchmarks.scenarios.images import many_images
from benchmarks.workload import BUDGET, WINDOW, Turn, flatten, make_turns

_AT_ONCE = 20


async def footprint(bench: Bench) -> list[Line]:
    return [*await _many_conversations(bench), *await many_images(bench)]


async def _many_conversations(bench: Bench) -> list[Line]:
    count, turns = bench.size(10_000, quick=200), make_turns(WINDOW // 4)
    async with bench.location() as location:
        async with Ours(location) as ours:
            for start in range(0, count, _AT_ONCE):
                batch = range(start, start + _AT_ONCE)
                await asyncio.gather(*(ours.seed(f"chat-{n}", _history(n, turns)) for n in batch))
        grown, vocabulary = await in_fresh_process(_touch, location, count, turns)
    note = f"Growth is at its peak, and includes {vocabulary:.0f} MB for the first token count."
    return [Line(f"growth over {count:,} conversations", "MB", grown, 200, notes=(note,))]


def _history(number: int, turns: list[Turn]) -> list[Turn]:
    """A full window of 400 KB for one in 50, and 40 KB for the rest: 470 MB in 10,000."""
    return turns if number % 50 == 0 else turns[:10]


async def _touch(location: str, count: int, turns: list[Turn]) -> tuple[float, float]:
    async with Ours(location) as ours:
        before = peak()
        await ours.load_budget("chat-1", BUDGET)
        vocabulary = peak() - before
        for number in range(count):
            key, expected = f"chat-{number}", flatten(_history(number, turns))
            ours.check(await ours.load(key, WINDOW), expected)
            await ours.commit(key, turns[0])
            # A second read, since the cache keeps more of what is read again.
            await (ours.load(key, WINDOW) if number % 25 else ours.load_budget(key, BUDGET))
        return peak() - before, vocabulary
