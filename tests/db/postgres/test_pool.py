"""How many connections a store takes, and what it does when the server has fewer."""

import asyncio
from urllib.parse import urlsplit

import pytest
from sqlalchemy import Connection, text

from engines import Host
from engines.testing import ScriptedModel
from tests.support import postgres
from tests.support.agents import run
from tests.support.messages import calls
from transcript import InvalidInput, Store, Unavailable
from transcript.db.query import Query


async def many_turns(store):
    async with Host(store, strict=True) as host:
        turns = await asyncio.gather(
            *(
                run(host, "k", "go", ScriptedModel(calls("a"), "end"), conversation=f"chat-{n}")
                for n in range(30)
            )
        )
    assert [(turn.result.status, len(turn.messages)) for turn in turns] == [("committed", 4)] * 30


async def processes_serving(store):
    """Those of the server that answer more reads at once than any pool here has connections."""
    query = text("SELECT pg_backend_pid() FROM pg_sleep(0.01)")
    reads = (store.backend.read(Connection.scalar, query) for _ in range(20))
    return set(await asyncio.gather(*reads))


async def limited(server, allowed):
    """The URL of an empty database, for a role that is allowed so many connections."""
    await postgres.execute(server.url, f"CREATE ROLE few LOGIN CONNECTION LIMIT {allowed}")
    await postgres.execute(server.url, "CREATE DATABASE few OWNER few")
    return f"postgresql://few@127.0.0.1:{urlsplit(server.url).port}/few"


@pytest.mark.parametrize("allowed", [1, 3])
async def test_turns_queue_for_the_connections_that_the_server_allows(own_server, allowed):
    async with Store.open(await limited(own_server, allowed)) as store:
        await many_turns(store)
        assert len(await processes_serving(store)) <= allowed


@pytest.mark.parametrize("size", [1, 3])
async def test_pool_size_bounds_the_connections(postgres_url, size):
    name = postgres_url.rpartition("=")[2]
    async with Store.open(f"{postgres_url}&application_name={name}", pool_size=size) as store:
        await many_turns(store)
        serving = await processes_serving(store)
        ours = "SELECT pid FROM pg_stat_activity WHERE application_name = $1"
        connected = {pid for (pid,) in await postgres.execute(postgres_url, ours, name)}

    assert len(serving) == size and connected == serving


async def test_a_bad_pool_size_is_refused_by_name(location):
    for size in (0, -1, 10_001, 2.5, "3", True, None):
        with pytest.raises(InvalidInput, match=r"pool_size is .*whole number from 1 to 10,000"):
            await Store.open(location, pool_size=size)


async def test_a_cancelled_read_fails_nobody_who_waits_for_the_only_connection(own_server):
    slow = Query(text("SELECT pg_sleep(0.3)"))
    async with Store.open(await limited(own_server, 1)) as store:
        with pytest.raises(TimeoutError):  # the server goes on with it, and counts its connection
            await asyncio.wait_for(store.backend.read(slow.rows), 0.05)
        await many_turns(store)


async def test_a_store_that_is_allowed_no_connection_says_so(own_server):
    with pytest.raises(Unavailable, match="too many connections"):
        await Store.open(await limited(own_server, 0))


async def test_listening_after_a_restart_does_not_take_the_only_connection(own_server):
    async with Store.open(await limited(own_server, 1)) as store:
        await asyncio.to_thread(own_server.stop)
        await asyncio.to_thread(own_server.start)
        await store.work.listen(lambda: None)
        await many_turns(store)
