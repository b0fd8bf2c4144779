"""In a long mixed run, memory, descriptors, threads and SQLite's WAL stop growing."""

import asyncio
import mmap
import os
import sqlite3
import threading
from collections import defaultdict
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import pytest

from tests.conftest import unavailable
from tests.faults import visitors, vitals
from tests.faults.cluster import Cluster
from tests.faults.effort import effort
from tests.faults.vitals import MIB
from tests.support.messages import user
from transcript import Store

SECONDS = float(os.environ.get("TRANSCRIPT_SOAK_SECONDS") or effort(short=4, long=1200))
SAMPLES = 120
LEVEL = {"memory": 4 * MIB, "descriptors": 3, "threads": 2, "WAL": 4 * MIB}
# In a few seconds, pools and caches are still filling.
FILLING = {"memory": 100 * MIB, "descriptors": 25, "threads": 12, "WAL": 32 * MIB}


@pytest.fixture(autouse=True)
def proc():
    if not Path("/proc/self/status").exists():
        unavailable("no /proc")


def sample(samples, pids, location):
    for name, pid in pids.items():
        for what, value in vitals.of_process(pid).items():
            samples[name, what].append(value)
    if "://" not in location:
        samples["store", "WAL"].append(Path(f"{location}-wal").stat().st_size)


async def soak(location):
    pause, samples = effort(short=0.05, long=0.5), defaultdict(list)
    setup = partial(visitors.arrive, location, pause)
    async with Cluster(location, hosts=2, workers=1, setup=setup, lease=5, pause=pause) as cluster:
        await cluster.progress(5)
        pids, counts = cluster.pids.copy(), cluster.history.counts
        for _ in range(SAMPLES):
            await asyncio.sleep(SECONDS / SAMPLES)
            sample(samples, pids, location)
        visits = counts["visit"]
        await cluster.until(lambda: counts["visit"] > visits, "visitor")
        await cluster.progress(5)
        assert cluster.pids == pids
        await cluster.check()

    print(f"{'PostgreSQL' if '://' in location else 'SQLite'}, {SECONDS:g} s: {cluster.history}")
    print("  memory:", {n: round(vitals.growth(samples[n, "memory"]) / MIB, 1) for n in pids})
    for kind in sorted({what for _, what in samples}):
        each = [series for (_, what), series in samples.items() if what == kind]
        most, grown = max(map(max, each)), max(map(vitals.growth, each))
        print(f"  {kind}: at most {most:,}, and the last third {grown:+,.0f} on the second")
    return vitals.still_growing(samples, effort(short=FILLING, long=LEVEL))


@pytest.mark.timeout(SECONDS + 900)
async def test_a_mixed_run_levels_off_on_both_backends(sqlite_path, postgres_url):
    async with asyncio.TaskGroup() as group:
        runs = [group.create_task(soak(each)) for each in (sqlite_path, postgres_url)]

    assert [run.result() for run in runs] == [{}, {}]


async def test_the_check_catches_a_leak_of_each_kind(sqlite_path):
    samples, hoard, never = defaultdict(list), [], threading.Event()
    async with Store.open(sqlite_path) as store:
        with ExitStack() as leaks:
            leaks.callback(never.set)
            reader = leaks.enter_context(closing(sqlite3.connect(sqlite_path)))
            reader.execute("BEGIN").execute("SELECT * FROM transcript_entries").fetchall()
            for number in range(18):
                hoard.append(leaks.enter_context(mmap.mmap(-1, 2 * MIB, flags=mmap.MAP_PRIVATE)))
                hoard[-1].write(b"x" * 2 * MIB)
                leaks.enter_context(Path(__file__).open())
                threading.Thread(target=never.wait).start()
                await store.commit_turn("chat", [user("x" * MIB)], advancement_key=str(number))
                sample(samples, {"test": os.getpid()}, sqlite_path)

    assert {what for _, what in vitals.still_growing(samples, LEVEL)} == set(LEVEL)
