"""Taking a list of operations through one backend's stores."""

import gc
import json
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from benchmarks.bench import Bench
from benchmarks.survey import stores
from benchmarks.survey.findings import Finding
from benchmarks.survey.inputs import FACTOR, KEY, Input
from benchmarks.survey.site import Job, Operation, Site, Stage
from benchmarks.survey.timing import Clock, Timing, measure
from transcript import Store


@dataclass
class Survey:
    operations: Sequence[Operation]
    clock: Clock = perf_counter
    findings: list[Finding] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    _rehearsed: set[tuple[str, str]] = field(default_factory=set)

    def paired_with(self, made: Input) -> list[Operation]:
        chosen = [each for each in self.operations if made.name in each.inputs.split()]
        return sorted(chosen, key=lambda each: each.stage)

    async def take(self, bench: Bench, made: Input) -> None:
        operations, start = self.paired_with(made), perf_counter()
        small: dict[str, Timing] = {}
        large: dict[str, Timing] = {}
        floors: dict[str, Timing] = {}
        distinct = {each.floor.name: each.floor for each in operations}
        for jobs in _sharing(operations, made):
            async with site_of(bench, made, made.size) as site:
                small |= await self._time(jobs, site, rehearse=True)
            async with site_of(bench, made, made.size * FACTOR) as site:
                floors = floors or await self._time([*distinct.values()], site)
                large |= await self._time(jobs, site)
        self.findings += [
            Finding(each, made, bench.backend, small[name], large[name], floors[each.floor.name])
            for each in operations
            if (name := each.name) in small and name in large and each.floor.name in floors
        ]
        print(f"{bench.backend} {made.name}: {perf_counter() - start:.0f} s", file=sys.stderr)

    async def _time(self, jobs: list[Job], site: Site, rehearse: bool = False) -> dict[str, Timing]:
        """A rehearsal loads a job's code, so that cold means a new store and not a new process."""
        timings = {}
        for job in jobs:
            try:
                if rehearse and (job.name, site.bench.backend) not in self._rehearsed:
                    self._rehearsed.add((job.name, site.bench.backend))
                    await measure(job, site, self.clock, repeat=False)
                gc.freeze()  # or each full collection would walk the peers' imports
                timings[job.name] = await measure(job, site, self.clock)
            except Exception as error:
                where = f"{site.size} {site.input.unit} of {site.input.name}, {site.bench.backend}"
                self.failures.append(f"{job.name} on {where}: {error!r:.300}")
                print(self.failures[-1], file=sys.stderr)
        return timings


def _sharing(operations: list[Operation], made: Input) -> list[list[Job]]:
    """The jobs for each site. Bulky turns pile up, which work on a whole store would pay for."""
    alone = [each for each in operations if made.bulky and each.whole and each.stage > Stage.READS]
    shared = [each.job for each in operations if each not in alone]
    return [*filter(None, [shared]), *([each.job] for each in alone)]


@asynccontextmanager
async def site_of(bench: Bench, made: Input, size: int) -> AsyncIterator[Site]:
    async with stores.copy_of(bench, await stores.build(bench, made, size)) as location:
        with TemporaryDirectory(prefix=".bench-", dir=bench.folder) as folder:
            site = Site(bench, made, size, location, Path(folder))
            async with Store.open(location) as store:
                turn = await store.turn(KEY, site.turn_key)
            assert turn is not None
            site.entry = max(turn.entries, key=lambda entry: len(json.dumps(entry.message)))
            assert site.source.exists()  # written now, off the clock
            yield site
