"""Timing, and taking turns so that the machine's moods fall on everyone alike."""

import asyncio
import gc
import multiprocessing
import random
import resource
import sys
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from time import perf_counter
from typing import Any, TypeVar

T = TypeVar("T")

# A child of the fork server inherits neither our imports nor our peak of memory.
PROCESSES = multiprocessing.get_context("forkserver")


async def timed(work: Awaitable[T]) -> tuple[float, T]:
    """Milliseconds, and the result."""
    start = perf_counter()
    result = await work
    return (perf_counter() - start) * 1000, result


async def longest_stall(
    work: Awaitable[T], tick: float = 0.001, clock: Callable[[], float] = perf_counter
) -> tuple[float, T]:
    """By how many milliseconds, at worst, a timer came late while the work ran, and its result."""
    task, worst = asyncio.ensure_future(work), 0.0
    while not task.done():
        start = clock()
        await asyncio.wait([task], timeout=tick)
        worst = max(worst, clock() - start - tick)
    return worst * 1000, task.result()


def within(seconds: float, items: Iterable[T]) -> Iterator[T]:
    """Items until the time is up, and always the first."""
    deadline = perf_counter() + seconds
    for item in items:
        yield item
        if perf_counter() >= deadline:
            return


async def interleave(
    entrants: Mapping[str, T],
    rounds: int,
    sample: Callable[[T, int], Awaitable[list[float]]],
    *,
    patience: float = 3,
) -> dict[str, float]:
    """Each entrant's median, over rounds in shuffled order.

    An entrant that has used `patience` seconds sits out the rounds after the second.
    """
    samples: dict[str, list[float]] = {name: [] for name in entrants}
    spent = dict.fromkeys(entrants, 0.0)
    for number in range(rounds):
        gc.collect()
        for name in random.Random(number).sample(list(entrants), len(entrants)):
            if number < 2 or spent[name] < patience * 1000:
                elapsed, figures = await timed(sample(entrants[name], number))
                spent[name] += elapsed
                samples[name] += figures
    return {name: median(figures) for name, figures in samples.items()}


async def in_fresh_process(work: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
    with ProcessPoolExecutor(1, mp_context=PROCESSES) as pool:
        return await asyncio.wrap_future(pool.submit(_run, work, *args))


def _run(work: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
    return asyncio.run(work(*args))


def peak() -> float:
    """The most memory that this process has held, in MB. macOS counts bytes, and Linux KiB."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
