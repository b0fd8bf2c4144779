"""Running one job cold and then warm, while watching memory and the event loop."""

import asyncio
import ctypes
import gc
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.measure import longest_stall, within
from benchmarks.survey.site import Job, Site
from transcript import Store

Clock = Callable[[], float]

_WARM_RUNS, _WARM_SECONDS = 5, 0.1
_TICK = 0.005
_ONCE = 300  # milliseconds; what takes longer is not repeated
_PATIENCE = 120  # seconds


@dataclass(frozen=True)
class Timing:
    """In milliseconds and megabytes. Memory is what the process grew by, on Linux only."""

    cold: float
    warm: float | None
    stall: float
    memory: float | None

    @property
    def best(self) -> float:
        return self.cold if self.warm is None else self.warm


async def measure(job: Job, site: Site, clock: Clock, *, repeat: bool = True) -> Timing:
    stalls: list[float] = []
    peaks: list[float] = []

    async def timed() -> float:
        start = clock()
        async with asyncio.timeout(_PATIENCE):
            await job.run(site)
        return (clock() - start) * 1000

    async def once() -> float:
        site.ready = await job.before(site) if job.before else None
        resident = _reset_peak() if not stalls else None
        stall, elapsed = await longest_stall(timed(), _TICK, clock)
        stalls.append(stall)
        if resident is not None:
            peaks.append(_megabytes("VmHWM") - resident)
        return elapsed

    async with Store.open(site.location) as site.store, job.through(site) as site.via:
        cold = await once()
        runs = range(_WARM_RUNS if repeat and cold < _ONCE else 0)
        warm = [await once() for _ in within(_WARM_SECONDS, runs)]
    return Timing(cold, median(warm) if warm else None, max(stalls), max(peaks, default=None))


def _reset_peak() -> float | None:
    """Freed memory is given back first, or the job could use it unseen."""
    gc.collect()
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        return _megabytes("VmRSS")
    return None


def _megabytes(name: str) -> float:
    [kilobytes] = re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024 / 1e6
