"""Under the checker: a disk that fills, a file that cannot be written, a clock that jumps."""

import asyncio
import os
import resource
import tempfile
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.sharedctypes import RawValue

from tests.conftest import unavailable
from tests.faults import machine
from tests.faults.cluster import Cluster
from tests.faults.effort import effort
from tests.faults.script import CHATS, JOB
from tests.support import modes, postgres
from transcript import ReadOnly, Store

ROUNDS = effort(short=1, long=10)
DAY = 86_400


async def refused(cluster, error, times=10):
    counts, kind = cluster.history.counts, f"retry after {error}"
    goal = counts[kind] + times
    await cluster.until(lambda: counts[kind] >= goal, error)


async def outlasts(location, shortage):
    """The same processes go on with the stores that they have, and so do ones begun meanwhile."""
    async with Cluster(location) as cluster:
        await cluster.progress()
        for _ in range(ROUNDS):
            await cluster.until(lambda: len(cluster.working) == len(cluster.names), "full crew")
            with shortage(cluster):
                await refused(cluster, "Unavailable")
                cluster.kill("host-0")
                cluster.kill("worker-0")
                await refused(cluster, "Unavailable")
            await cluster.progress()
        await cluster.check()
    print(cluster.history)


async def test_sqlite_outlasts_a_full_disk():
    with machine.small_disk(64) as folder:
        await outlasts(str(folder / "store.db"), lambda _: machine.no_space(folder))


async def test_sqlite_outlasts_a_limit_on_the_size_of_files(sqlite_path):
    """Any user can set one. Writes fail as I/O errors, in the midst of the WAL too."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)

    @contextmanager
    def limited(cluster):
        def limit(most):
            for pid in cluster.pids.values():
                with suppress(ProcessLookupError):
                    resource.prlimit(pid, resource.RLIMIT_FSIZE, (most, usual[1]))

        limit(100_000)
        yield
        limit(usual[0])

    await outlasts(sqlite_path, limited)


async def test_postgresql_outlasts_a_full_disk_under_its_tables():
    """Its WAL is elsewhere: without room for that the server stops, which is an outage."""
    if not (binaries := postgres.find_binaries()):
        unavailable("no PostgreSQL to start")
    with machine.small_disk(64) as folder, postgres.Server(binaries) as server:
        tables = tempfile.mkdtemp(dir=folder)
        owner = server.folder.stat()
        os.chown(tables, owner.st_uid, owner.st_gid)
        await postgres.execute(server.url, f"CREATE TABLESPACE small LOCATION '{tables}'")
        await postgres.execute(server.url, "ALTER ROLE postgres SET default_tablespace = small")
        await outlasts(server.url, lambda _: machine.no_space(folder))


async def test_a_file_made_read_only_refuses_new_writers_until_it_is_writable_again(tmp_path):
    path = tmp_path / "store.db"
    async with Cluster(str(path), setup=modes.obey_modes, tolerate=[ReadOnly]) as cluster:
        await cluster.progress()
        for _ in range(ROUNDS):
            path.chmod(0o400)
            await cluster.progress()  # descriptors that are open keep their rights
            for name in cluster.names:
                cluster.kill(name)
            await refused(cluster, "ReadOnly")
            assert not cluster.working
            path.chmod(0o600)
            await cluster.progress()
        await cluster.check()
    print(cluster.history)


# Found before the server's own, once the search path names pg_catalog last.
_SHIFTED_CLOCK = (
    "CREATE TABLE shift AS SELECT 0 AS seconds",
    "CREATE FUNCTION statement_timestamp() RETURNS timestamptz STABLE LANGUAGE sql AS"
    " 'SELECT pg_catalog.statement_timestamp() + make_interval(secs => seconds) FROM shift'",
)


async def test_work_goes_on_when_every_clock_jumps_by_days(location):
    offset, on_postgres = RawValue("q", 0), "://" in location
    jumps = [(3, False), (-2, True), (-9, False), (1, True)]
    if on_postgres:
        location += ",pg_catalog"
        for statement in _SHIFTED_CLOCK:
            await postgres.execute(location, statement)

    async def workers_catch_up(store):
        for chat in CHATS:
            goal = (await store.consumers.get(chat, JOB)).head_seq
            async with asyncio.timeout(60):
                while (await store.consumers.get(chat, JOB)).position < goal:
                    await asyncio.sleep(0.05)

    async with (
        Store.open(location) as store,
        # A jump may end a lease, and with it a place in line.
        Cluster(location, people=0, setup=partial(machine.shift_clocks, offset)) as cluster,
    ):
        await cluster.progress()
        for days, orphans in jumps * effort(short=1, long=5):
            if orphans:  # of leases, and of work that is due
                for name in cluster.names:
                    cluster.kill(name)
            offset.value = days * DAY
            if on_postgres:
                await postgres.execute(location, f"UPDATE shift SET seconds = {days * DAY}")
            await cluster.progress(10)
            await workers_catch_up(store)
        await cluster.check()
    print(cluster.history)
