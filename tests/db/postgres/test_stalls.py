import asyncio

import pytest
from sqlalchemy import Connection, text

from tests.support.messages import exchange
from tests.support.pgbouncer import PgBouncer
from tests.support.relay import Relay
from tests.support.stores import fill, stored, until
from transcript import Busy, Store, Unavailable

backend = pytest.importorskip("transcript.db.postgres.backend")
pytestmark = pytest.mark.slow  # each waits out a timeout


@pytest.fixture(params=["direct", "pooled"])
def location(request, postgres_url):
    if request.param == "direct":
        yield postgres_url
    else:
        with PgBouncer(postgres_url) as pooler:
            yield pooler.url


async def impatient(url, monkeypatch):
    await (await Store.open(url)).close()
    monkeypatch.setattr(backend, "_LEAST_PATIENCE", 2)
    return await Store.open(url, timeout=1)


@pytest.mark.parametrize("server_answers", [True, False])
async def test_a_silent_connection_is_given_up_with_its_idle_fellows(
    location, monkeypatch, server_answers
):
    async with Relay(location) as relay, await impatient(relay.url, monkeypatch) as store:
        await asyncio.gather(*(store.read("chat") for _ in range(3)))
        relay.go_silent()
        relay.deaf = not server_answers
        with pytest.raises(Unavailable, match="no answer in time"):
            await asyncio.wait_for(store.add_note("chat", {}), 30)

        relay.deaf = False
        assert await fill(store, 1)


async def test_a_statement_that_the_server_is_at_work_on_has_no_limit(location, monkeypatch):
    async with await impatient(location, monkeypatch) as store:
        assert await store.backend.read(Connection.scalar, text("SELECT 1 FROM pg_sleep(3.5)"))


async def test_a_writer_frozen_in_mid_statement_loses_its_rows(store, location, monkeypatch):
    await fill(store, 1)
    monkeypatch.setattr(backend, "_FROZEN_AFTER", 2)
    async with Relay(location) as relay, Store.open(relay.url, timeout=1) as frozen:
        asked = []

        def after_the_lock(kind, statement):
            asked.append(statement)
            return kind == b"S" and any("INSERT INTO transcript_entries" in sql for sql in asked)

        async def stuck():
            return after_the_lock(b"S", "")

        relay.stall = after_the_lock
        note = asyncio.create_task(frozen.add_note("chat", {}))
        await until(stuck)

        await fill(store, 1, start=1)

        note.cancel()
    assert await stored(store) == exchange(0) + exchange(1)
    assert (await store.conversation("chat")).entries == 4


async def test_a_writer_that_is_only_slow_keeps_its_rows(store, location, monkeypatch):
    await fill(store, 1)
    monkeypatch.setattr(backend, "_FROZEN_AFTER", 1)
    hold = text("SELECT pg_sleep(3) FROM (SELECT FROM transcript_conversations FOR UPDATE) held")
    async with Store.open(location, timeout=1) as slow, Store.open(location, timeout=0.1) as hasty:
        holding, refused = asyncio.create_task(slow.backend.write(Connection.scalar, hold)), 0
        while not holding.done():
            try:
                await hasty.add_note("chat", {})
            except Busy:
                refused += 1
        await holding
    assert refused
