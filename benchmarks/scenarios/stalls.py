"""The longest that the event loop goes unserved, in a fresh process."""

import asyncio
from collections.abc import Awaitable

from benchmarks.bench import Bench
from benchmarks.contenders import Ours
from benchmarks.lines import Line
from benchmarks.measure import T, in_fresh_process, longest_stall
from benchmarks.workload import BUDGET, corpus, flatten, make_turns
from transcript.messages import count_tokens

LIMIT = 50  # milliseconds: ten of the interpreter's 5 ms turns between threads
_RESULT = 5_000_000


async def longest_stalls(bench: Bench) -> list[Line]:
    async with bench.location() as location:
        return await in_fresh_process(_measure, location, bench.size(2_500, quick=250))


async def _measure(location: str, turn_count: int) -> list[Line]:
    history, [large] = make_turns(turn_count), make_turns(1)
    expected, code = flatten(history), corpus()[1]
    large[2]["content"] = (code * (_RESULT // len(code) + 1))[:_RESULT]
    lines = []

    async def watch(name: str, work: Awaitable[T], limit: float | None = LIMIT) -> T:
        stall, result = await longest_stall(work)
        lines.append(Line(f"stall: {name}", "ms", stall, limit))
        return result

    async with Ours(location) as ours:

        async def write(writer: int) -> None:
            for turn in history[writer::16]:
                await ours.commit(f"chat-{writer}", turn)

        await ours.seed("long", history)
        await watch("idle, the machine's floor", asyncio.sleep(0.3), None)
        await watch("commits by 16 writers", asyncio.gather(*map(write, range(16))))
        loading = asyncio.to_thread(count_tokens, history[0][0])
        await watch("loading the vocabulary, once", loading, None)
        fitted = await watch("first token count", ours.load_budget("long", BUDGET))
        ours.check(fitted, expected[-len(fitted) :])
        ours.check(await watch(f"{len(expected):,} as a window", ours.load("long")), expected)
        ours.check(await watch(f"{len(expected):,} in pages", ours.load_pages("long")), expected)
        await watch("committing a 5 MB result", ours.commit("large", large))
        counted = await watch("5 MB result, token budget", ours.load_budget("large", _RESULT))
        ours.check(counted, large)
    return lines
