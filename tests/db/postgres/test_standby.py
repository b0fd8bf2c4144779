import asyncio

import pytest

from tests.support import postgres
from tests.support.messages import exchange
from tests.support.stores import fill, stored, until
from transcript import ReadOnly, Store, Unavailable

_WAITING = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'"


@pytest.fixture
def primary(own_server):
    return own_server


@pytest.fixture
async def standby(primary):
    async with Store.open(primary.url) as store:
        await fill(store, 1)
    with postgres.Server(primary.binaries, primary=primary) as server:
        await postgres.make_synchronous(primary)
        yield server


async def test_a_standby_serves_reads_and_a_list_of_hosts_finds_the_primary(primary, standby):
    async with Store.open(standby.url) as reader:
        assert await stored(reader) == exchange(0)
        assert await reader.search("question", conversation="chat")
        with pytest.raises(ReadOnly):
            await fill(reader, 1, start=1)
    async with Store.open(postgres.at_port(primary.url, standby.port, primary.port)) as store:
        await fill(store, 1, start=1)
        primary.stop()
        with pytest.raises(Unavailable):
            await fill(store, 1, start=2)
        standby.promote()
        await fill(store, 1, start=2)
        assert await stored(store) == exchange(0) + exchange(1) + exchange(2)


async def test_an_address_that_comes_to_lead_to_a_standby_is_an_outage(primary, standby):
    async with Store.open(primary.url) as store:
        primary.stop()
        standby.stop()
        standby.settings["port"] = primary.port
        standby.start()
        for _ in range(2):  # the first may meet the old connection
            with pytest.raises(Unavailable):
                await fill(store, 1, start=1)
        standby.promote()
        assert await fill(store, 1, start=1)


async def test_a_turn_that_only_the_primary_has_is_never_acknowledged(primary, standby):
    async def cancel_the_wait_of(work):
        async def waits():
            cancel = f"SELECT pg_cancel_backend(pid) {_WAITING}"
            return task.done() or await postgres.execute(primary.url, cancel)

        task = asyncio.create_task(work)
        await until(waits)
        with pytest.raises(Unavailable, match="standby"):
            await task

    async with Store.open(postgres.at_port(primary.url, primary.port, standby.port)) as store:
        standby.stop()
        await cancel_the_wait_of(store.commit_turn("chat", exchange(1), advancement_key="k"))
        assert await store.turn("chat", "k")
        await cancel_the_wait_of(store.commit_turn("chat", exchange(1), advancement_key="k"))
        await cancel_the_wait_of(store.drafts.admit("chat", exchange(1)[:1], advancement_key="k"))
        await cancel_the_wait_of(store.drafts.resume("chat", advancement_key="k"))
        primary.stop()
        standby.start()
        standby.promote()

        retry = await store.commit_turn("chat", exchange(1), advancement_key="k")

        assert retry.status == "committed"
        assert await stored(store) == exchange(0) + exchange(1)
