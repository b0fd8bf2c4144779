import asyncio

import pytest
from sqlalchemy import Connection, text

from tests.support import postgres
from tests.support.messages import exchange
from tests.support.pgbouncer import PgBouncer
from tests.support.relay import Relay
from tests.support.stores import fill, stored
from transcript import Store, StoreError


@pytest.mark.parametrize("dropped", ["", "search_path"])
async def test_stores_in_two_schemas_stay_apart(postgres_database, dropped):
    urls = [await postgres.new_schema(postgres_database) for _ in range(2)]
    with PgBouncer(postgres_database, ignore_startup_parameters=dropped) as pooler:

        async def use(n):
            async with Store.open(postgres.at_port(urls[n], pooler.port)) as store:
                await fill(store, 1, start=n)
                await store.index()
                await store.vacuum(full=True)
                assert len(await store.search("question", everywhere=True)) == 1

        await asyncio.gather(use(0), use(1))

    for n, url in enumerate(urls):
        async with Store.open(url, read_only=True) as direct:
            assert await stored(direct) == exchange(n)


async def test_nothing_is_left_on_a_connection_for_the_next_client(postgres_url, tmp_path):
    left = (
        "SELECT name FROM pg_settings WHERE source = 'session' AND setting <> reset_val"
        " UNION ALL SELECT name FROM pg_prepared_statements WHERE name LIKE 'transcript%'"
        " UNION ALL SELECT pg_listening_channels()"
    )
    with PgBouncer(postgres_url, default_pool_size=1) as pooler:
        async with Store.open(pooler.url) as store:
            await store.work.listen(print)
            await fill(store, 2)
            await store.index()
            await store.search("question", everywhere=True)
            with pytest.raises(StoreError, match="pooler"):
                await store.backup(tmp_path / "copy")
        assert await postgres.execute(pooler.url.partition("?")[0], left) == []


async def test_a_known_statement_takes_one_round_trip(postgres_url):
    def thrice(connection):
        before = relay.round_trips
        assert [connection.scalar(text("SELECT 1")) for _ in range(3)] == [1, 1, 1]
        return relay.round_trips - before

    with PgBouncer(postgres_url) as pooler:
        async with Relay(pooler.url) as relay, Store.open(relay.url) as store:
            await store.backend.read(Connection.scalar, text("SELECT 1"))
            assert await store.backend.read(thrice) == 3
