"""Each parser on input of one size and of ten times that. Linear work takes ten times as much.

Each run has a fresh process, so that its peak of memory is its own.
"""

import tempfile
from pathlib import Path
from time import process_time

from benchmarks.bench import Bench
from benchmarks.lines import Line
from benchmarks.measure import in_fresh_process, peak
from benchmarks.parsing import JOBS
from transcript import Store

_TARGET = 20  # twice linear, and a fifth of quadratic
_LEAST_MS, _LEAST_MB = 20, 8  # a smaller figure is noise, and counts as this much


async def tenfold(bench: Bench) -> list[Line]:
    if bench.server:
        return []  # parsing is the same on both
    lines = []
    for name, (_, usual) in JOBS.items():
        size = bench.size(usual, quick=usual // 50)
        figures = []
        for times in (1, 10):
            async with bench.location() as location:
                figures.append(await in_fresh_process(_cost, name, size * times, location))
        (small_ms, small_mb), (large_ms, large_mb) = figures
        lines += [
            _line(f"{name}: CPU at 10x", "ms", large_ms, max(small_ms, _LEAST_MS)),
            _line(f"{name}: memory at 10x", "MB", large_mb, max(small_mb, _LEAST_MB)),
        ]
    return lines


def _line(name: str, unit: str, large: float, small: float) -> Line:
    return Line(name, unit, large, _TARGET, False, "1x", large / small, {"1x": small})


async def _cost(name: str, size: int, location: str) -> tuple[float, float]:
    job = JOBS[name][0]
    async with Store.open(location) as store:
        with tempfile.TemporaryDirectory() as folder:
            await job(store, Path(folder, "warm-up"), 10)
            before, start = peak(), process_time()
            await job(store, Path(folder, "measured"), size)
            return (process_time() - start) * 1000, peak() - before
