"""What a warm turn of two model calls and a tool asks of the server: round trips, and syncs."""

import asyncio
from itertools import count
from unittest.mock import AsyncMock

import pytest
from sqlalchemy import Connection, text

from engines import Host
from engines.host.scheduler import Scheduler
from engines.testing import ScriptedModel
from tests.support import postgres
from tests.support.agents import run
from tests.support.messages import calls
from tests.support.relay import Relay
from tests.support.stores import run_sql
from transcript import Store
from transcript.db import schema

TURNS = 50  # to a round of background work, whose cost does not grow with them
_numbers = count()


async def whole_turn(host):
    n = next(_numbers)
    turn = await run(host, f"turn-{n}", f"question {n}", ScriptedModel(calls("a"), f"answer {n}"))
    assert (turn.result.status, len(turn.messages), turn.fallback_reason) == ("committed", 4, None)


async def quiet(host):
    """Wait for what a turn has set going, such as the notice of its commit."""
    await host._scheduler.settle()
    while tasks := host.store.backend._tasks:
        await asyncio.wait(tasks)


async def warm_up(host):
    for _ in range(3):
        await whole_turn(host)
        await host.idle()
        await quiet(host)


@pytest.fixture
async def relay(postgres_url):
    async with Relay(postgres_url) as opened:
        yield opened


@pytest.fixture
async def store(relay):
    """With one connection, on which a warm turn finds every statement prepared."""
    async with Store.open(relay.url, pool_size=1) as opened:
        yield opened


async def test_a_turn_takes_one_round_trip_for_each_of_its_seven_steps(store, relay):
    async with Host(store, "legacy", background=False) as host:
        await warm_up(host)
        for _ in range(3):
            before = relay.round_trips
            await whole_turn(host)
            assert relay.round_trips - before == 7
            await quiet(host)


@pytest.mark.parametrize(("engine", "most"), [("legacy", 9), ("lossless", 14), ("retrieval", 14)])
async def test_a_turn_with_its_share_of_background_work_takes_few_round_trips(
    store, relay, monkeypatch, engine, most
):
    monkeypatch.setattr(
        Scheduler, "serve", AsyncMock()
    )  # only `idle` starts a round, not the clock
    async with Host(store, engine, strict=True) as host:
        await warm_up(host)
        before = relay.round_trips
        for _ in range(TURNS):
            await whole_turn(host)
        await host.idle()
        await quiet(host)
        assert (relay.round_trips - before) / TURNS <= most


async def test_every_step_but_the_start_of_a_call_waits_for_the_disk(store, postgres_url):
    async with Host(store, "legacy", background=False) as host:
        await warm_up(host)
        await run_sql(
            store,
            "CREATE TABLE commits (id xid8 PRIMARY KEY, level text)",
            """CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                INSERT INTO commits
                VALUES (pg_current_xact_id(), current_setting('synchronous_commit'))
                ON CONFLICT DO NOTHING;
                RETURN NULL;
            END $$""",
            # Deferred, it sees the level at which the transaction commits.
            *(
                f"CREATE CONSTRAINT TRIGGER note AFTER INSERT OR UPDATE OR DELETE ON {table}"
                " INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note()"
                for table in schema.metadata.tables
            ),
        )
        await whole_turn(host)

    levels = await postgres.execute(postgres_url, "SELECT level FROM commits ORDER BY id")
    # The input, a call, its reply, the tool's result, a call, its reply, and the commit.
    assert [level for (level,) in levels] == ["on", "off", "on", "on", "off", "on", "on"]


@pytest.mark.parametrize("way", ["statement", "transaction"])
@pytest.mark.parametrize("level", ["on", "remote_apply"])
async def test_the_start_of_a_call_leaves_its_connection_syncing(postgres_url, level, way):
    show = text("SELECT pg_backend_pid() || ' ' || current_setting('synchronous_commit')")
    async with (
        Store.open(f"{postgres_url}&synchronous_commit={level}", pool_size=1) as store,
        Host(store, background=False) as host,
        host.turn("chat", "go", advancement_key="k") as turn,
    ):
        before = await store.backend.read(Connection.scalar, show, snapshot=False)
        if way == "transaction":  # the head moves, so the start misses at first
            await store.add_note("chat", {})
        await turn.assemble()

        assert await store.backend.read(Connection.scalar, show, snapshot=False) == before
        assert before.endswith(level) and len(await store.calls.list("chat")) == 1
