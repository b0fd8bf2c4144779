"""What befalls a PostgreSQL server and the way to it, under the history checker."""

import asyncio
import random
import shutil
from collections import Counter
from contextlib import ExitStack

import pytest

from tests.faults import actors
from tests.faults.cluster import Cluster
from tests.faults.effort import SEED, effort
from tests.support import postgres
from tests.support.pgbouncer import PgBouncer
from tests.support.relay import Relay, stored_turns
from tests.support.stores import until
from transcript import Store


@pytest.fixture
def rng():
    return random.Random(SEED)


async def test_immediate_shutdowns_lose_nothing_even_where_commits_are_not_synced(own_server, rng):
    # Such a server keeps its newest commits in memory, here for ten seconds.
    for setting in ("synchronous_commit = off", "wal_writer_delay = '10s'"):
        await postgres.execute(own_server.url, f"ALTER SYSTEM SET {setting}")
    await postgres.execute(own_server.url, "SELECT pg_reload_conf()")
    crashes = effort(short=3, long=100)
    async with Cluster(own_server.url) as cluster:
        for _ in range(crashes):
            await cluster.progress(10)
            await asyncio.sleep(rng.uniform(0, 0.1))
            await asyncio.to_thread(own_server.stop)
            await asyncio.to_thread(own_server.start)
        await cluster.progress()
        await cluster.check()

    assert cluster.history.counts["retry after Unavailable"] >= crashes
    print(f"{crashes} immediate shutdowns; {cluster.history}")


def commit_whole_turns(_):
    """So that the statements which are cut off are those of turns that had no draft."""

    async def converse(actor, host, chat, key, if_busy):
        await actor.commit(chat, key)
        return True

    actors.Hosting.converse = converse


@pytest.mark.parametrize("way", ["statement", "transaction", "step of a draft"])
async def test_a_commit_whose_reply_is_cut_off_is_stored_once(postgres_url, rng, way):
    cuts = Counter()

    def lose(statements, answer):
        wrote = b"COMMIT\0" in answer and "READ COMMITTED" in statements[0]
        passed = b"SELECT " in answer and b"SELECT 0\0" not in answer
        stepped = passed and len(statements) == 1 and statements[0].startswith("WITH terms")
        other = "other write" if wrote or stepped else None
        if stepped and "INSERT INTO transcript_draft_messages" in statements[0]:
            other = "step of a draft"
        kind = stored_turns(statements, answer) or other
        if cut := bool(kind) and rng.random() < (0.5 if kind == way else 0.02):
            cuts[kind] += 1
        return cut

    light = {"setup": commit_whole_turns, "people": 0, "workers": 1, "pause": 0.05}
    light = light if way == "statement" else {}
    async with Relay(postgres_url) as relay, Cluster(relay.url, **light) as cluster:
        await cluster.progress(5)
        relay.lose = lose
        for done in range(effort(short=5, long=500)):
            await cluster.until(lambda done=done: cuts[way] > done, "reply to cut")
        await cluster.progress(10)
        await cluster.check(postgres_url)

    assert cluster.history.counts["retry after Unavailable"]
    print(f"Replies cut once the server had committed: {dict(cuts)}; {cluster.history}")


async def test_all_works_behind_a_pooler_that_is_short_of_connections_and_is_killed(postgres_url):
    kills = effort(short=1, long=50)
    with PgBouncer(postgres_url, default_pool_size=5) as pooler:
        async with Cluster(pooler.url) as cluster:  # every process tries to migrate
            await cluster.progress(effort(short=30, long=1000))
            assert cluster.history.counts["retry after Unavailable"] == 0
            for _ in range(kills):
                pooler.stop()
                await asyncio.to_thread(pooler.start)
                await cluster.progress(10)
            await cluster.check()
        async with Store.open(pooler.url) as store:
            await store.index()
            chat = (await store.conversations()).items[0].session_key
            words = (await store.read(chat, limit=1)).entries[0].message["content"]
            assert await store.search(words, conversation=chat)

    print(f"{kills} kills of PgBouncer; {cluster.history}")


async def test_failover_to_a_synchronous_standby_loses_no_acknowledged_turn(own_server, rng):
    """Every other time the standby falls behind first, and its primary's waits are cancelled."""
    failovers, cancelled = effort(short=2, long=30), 0
    ports = own_server.port, postgres.free_port()
    cancel = "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'"

    async def cancel_waits():
        nonlocal cancelled
        cancelled += (found := len(await postgres.execute(primary.url, cancel)))
        return found

    # A reader may be shown a turn before the standby has it, and so has no part here.
    cluster = Cluster(postgres.at_port(own_server.url, *ports), readers=0)
    with ExitStack() as servers:
        primary = own_server
        async with cluster:
            for n in range(failovers):
                standby = postgres.Server(primary.binaries, primary=primary, port=ports[1 - n % 2])
                await asyncio.to_thread(servers.enter_context, standby)
                await postgres.make_synchronous(primary)
                await cluster.progress(10)
                await asyncio.sleep(rng.uniform(0, 0.1))
                if n % 2:
                    await asyncio.to_thread(standby.stop)
                    for _ in range(30):
                        await until(cancel_waits)
                await asyncio.to_thread(primary.stop)
                await asyncio.to_thread(shutil.rmtree, primary.folder / "data")
                if not standby.running:
                    await asyncio.to_thread(standby.start)
                await postgres.execute(standby.url, "ALTER SYSTEM RESET synchronous_standby_names")
                await postgres.execute(standby.url, "SELECT pg_reload_conf()")
                await asyncio.to_thread(standby.promote)
                primary = standby
            await cluster.progress()
            await cluster.check()

    print(f"{failovers} failovers, {cancelled} waits for a standby cancelled; {cluster.history}")
