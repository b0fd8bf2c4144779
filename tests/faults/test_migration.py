"""A migration happens whole or not at all, whoever dies and however many start it."""

import asyncio
import itertools
import json
import random
import signal
import time
from contextlib import AsyncExitStack

import pytest
from sqlalchemy import inspect

from tests.faults.effort import SEED, effort
from tests.faults.migrants import die_at_statement
from tests.released import contents
from tests.released.stores import FOLDERS, copy_of
from tests.support import postgres
from tests.support.children import child, open_and_commit, start_together
from tests.support.stores import definitions, fill
from transcript import SchemaMismatch, Store
from transcript.db.location import backend_for


@pytest.fixture(params=["sqlite", "postgres"])
def new_location(request, tmp_path):
    numbers = itertools.count()
    url = request.param == "postgres" and request.getfixturevalue("postgres_database")

    async def new():
        return await postgres.new_schema(url) if url else str(tmp_path / f"{next(numbers)}.db")

    return new


async def test_a_migration_killed_at_any_statement_leaves_nothing_behind(location):
    stride, kills = effort(short=11, long=1), 0
    for fatal in itertools.count(SEED % stride, stride):
        async with child(die_at_statement, location, fatal) as migrant:
            if (code := await migrant.exit_code()) == 0:
                break
        assert code == -signal.SIGKILL
        kills += 1
        with pytest.raises(SchemaMismatch, match="no transcript store yet"):
            await Store.open(location, read_only=True)

    async with Store.open(location) as store:
        await fill(store, 1)
        assert (await store.verify()).problems == []
    assert kills * stride > 30
    print(f"{kills} migrations killed")


@pytest.fixture(params=["sqlite", "postgres"])
def released(request, tmp_path):
    """A store of 0.1.0, and the record of what it holds."""
    server = request.getfixturevalue("postgres_database") if request.param == "postgres" else None
    with copy_of(FOLDERS[0], tmp_path, server) as location:
        yield location, json.loads((FOLDERS[0] / f"{request.param}.json").read_text())


async def as_stored(location):
    """Every definition and row, whatever the schema."""

    def read(connection):
        names = [name for name in inspect(connection).get_table_names() if "_search" not in name]
        rows = {name: connection.exec_driver_sql(f"SELECT * FROM {name}").all() for name in names}
        return definitions(connection), {name: sorted(map(str, rows[name])) for name in names}

    backend = backend_for(location, timeout=30)
    try:
        await backend.connect()
        return await backend.read(read)
    finally:
        await backend.close()


async def test_an_upgrade_killed_at_any_statement_leaves_the_released_store_as_it_was(released):
    location, recorded = released
    before, stride, kills = await as_stored(location), effort(short=5, long=1), 0
    for fatal in itertools.count(SEED % stride, stride):
        async with child(die_at_statement, location, fatal) as migrant:
            if (code := await migrant.exit_code()) == 0:
                break
        assert code == -signal.SIGKILL
        assert await as_stored(location) == before
        kills += 1

    async with Store.open(location) as store:
        await contents.check(store, recorded)
    assert kills * stride > 30
    print(f"{kills} upgrades killed")


async def test_of_processes_that_migrate_at_once_the_survivors_all_go_on(new_location):
    rng, rounds, usual = random.Random(SEED), effort(short=3, long=40), 0.2
    for _ in range(rounds):
        location = await new_location()
        async with AsyncExitStack() as stack:
            migrants = [
                await stack.enter_async_context(child(open_and_commit, location, name, 1))
                for name in "abcde"
            ]
            await start_together(migrants)
            began = time.monotonic()
            for victim in migrants[:3]:
                await asyncio.sleep(rng.uniform(0, usual / 3))
                victim.process.kill()
            assert [await each.hear() for each in migrants[3:]] == [["committed"]] * 2
            usual = 0.8 * (time.monotonic() - began)

        async with Store.open(location) as store:
            assert (await store.verify()).problems == []
            assert all([await store.turn("chat", key) for key in ("d0", "e0")])
    print(f"{rounds} races of 5 processes, {3 * rounds} killed")
