import asyncio
import gc
import socket
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import pytest
from sqlalchemy import Connection, literal, select, text

from tests.support import postgres
from tests.support.messages import exchange, user
from tests.support.relay import Relay, stored_turns
from tests.support.stores import fill, run_sql, stored, until
from transcript import Busy, Store, StoreError, Unavailable
from transcript.db.postgres import batch

asyncpg = pytest.importorskip("asyncpg")


@pytest.fixture
def location(postgres_url):
    return postgres_url


@asynccontextmanager
async def holding(url, session_key):
    connection = await asyncpg.connect(url)
    try:
        async with connection.transaction():
            lock = "SELECT 1 FROM transcript_conversations WHERE session_key = $1 FOR UPDATE"
            await connection.execute(lock, session_key)
            yield
    finally:
        await connection.close()


async def test_a_locked_conversation_gives_a_retryable_busy(store, location):
    await fill(store, 1)
    async with Store.open(location, timeout=0.1) as impatient:
        async with holding(location, "chat"), asyncio.timeout(20):
            writes = [fill(impatient, 1, start=n) for n in range(1, 200)]
            writes += [impatient.add_note("chat", {}) for _ in range(3)]
            outcomes = await asyncio.gather(*writes, return_exceptions=True)
        await fill(store, 1, start=1)

    assert {(type(error), error.retryable) for error in outcomes} == {(Busy, True)}
    assert await stored(store) == exchange(0) + exchange(1)


async def test_a_short_wait_for_locks_does_not_cut_off_a_slow_answer(store, location):
    async with Store.open(location, timeout=0.0001) as impatient:
        await impatient.commit_turn("chat", [user("x" * 2_000_000)], advancement_key="k")
    assert (await store.conversation("chat")).turns == 1


async def test_writers_waiting_for_a_locked_conversation_hold_up_no_other(store, location):
    await fill(store, 1)
    async with holding(location, "chat"):
        waiting = [asyncio.create_task(fill(store, 2, start=1))]
        waiting += [asyncio.create_task(store.add_note("chat", {})) for _ in range(12)]
        await asyncio.sleep(0)

        async with asyncio.timeout(20):
            await fill(store, 1, key="free")
            await store.drafts.admit("free", [user("go")], advancement_key="k")
            assert await stored(store, "free") == await stored(store) == exchange(0)
        assert not any(task.done() for task in waiting)

    await asyncio.gather(*waiting)
    assert await stored(store) == exchange(0) + exchange(1) + exchange(2)
    assert (await store.conversation("chat")).entries == 18


async def test_a_draft_admitted_beside_the_commit_of_its_key_blocks_no_later_turn(
    store, location, monkeypatch
):
    await store.add_note("chat", {})
    # Widen the gap between the statement's snapshot and its row lock.
    slow = batch._APPEND.replace("({terms})", "({terms}, pg_sleep(0.5))")
    monkeypatch.setattr(batch, "_APPEND", slow)
    sleeping = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"

    async def under_way():
        return whole.done() or await postgres.execute(location, sleeping)

    async with Store.open(location) as slowed:
        whole = asyncio.create_task(fill(slowed, 1))
        await until(under_way)
        await store.drafts.admit("chat", exchange(0)[:1], advancement_key="turn-0")
        await whole

    attempt = await store.drafts.admit("chat", [user("next")], advancement_key="k", interrupt=True)
    await attempt.commit()
    assert await stored(store) == [*exchange(0), user("next")]


async def test_batches_in_opposite_orders_do_not_deadlock(store, other):
    keys = [f"chat-{n}" for n in range(30)]
    for n in range(0, 6, 2):
        await asyncio.gather(
            *(fill(store, 1, key=key, start=n) for key in keys),
            *(fill(other, 1, key=key, start=n + 1) for key in reversed(keys)),
        )
    assert [item.turns for item in (await store.conversations()).items] == [6] * 30


async def test_a_commit_that_the_server_refuses_does_not_fail_its_batch(store):
    await run_sql(store, "ALTER TABLE transcript_turns ADD CHECK (advancement_key <> 'bad')")

    outcomes = await asyncio.gather(
        *(store.commit_turn(key, exchange(1), advancement_key=key) for key in ("a", "bad", "c")),
        return_exceptions=True,
    )

    told = [getattr(outcome, "status", type(outcome)) for outcome in outcomes]
    assert told == ["committed", StoreError, "committed"]


async def test_a_conversation_that_another_is_creating_holds_up_no_other(store, location):
    connection = await asyncpg.connect(location)
    try:
        await connection.execute(
            "BEGIN; INSERT INTO transcript_conversations (session_key, nonce, head_seq, head_nonce,"
            " session_id, reset_seq, last_key, messages, turns, updated_at, changed, created_at)"
            " VALUES ('new', 1, 0, 1, '0-1', 0, '', 0, 0, 0, false, 0)"
        )
        waiting, free = (asyncio.create_task(fill(store, 1, key=key)) for key in ("new", "chat"))
        await asyncio.wait_for(free, 20)
    finally:
        await connection.close()
    await waiting
    assert await stored(store, "new") == await stored(store) == exchange(0)


@pytest.mark.parametrize("way", ["statement", "transaction"])
async def test_a_commit_whose_answer_is_lost_is_stored_once_by_its_retry(other, location, way):
    async with Relay(location) as relay, Store.open(relay.url) as store:
        if way == "transaction":
            await other.drafts.admit("chat", exchange(0)[:1], advancement_key="turn-0")
        relay.lose = lambda *ended: stored_turns(*ended) == way
        with pytest.raises(Unavailable) as lost:
            await fill(store, 1)

        retry = await store.commit_turn("chat", exchange(0), advancement_key="turn-0")

        assert (lost.value.retryable, retry.status) == (True, "duplicate")
        assert await stored(store) == exchange(0)


async def test_a_transaction_that_the_server_undid_is_not_acknowledged(store):
    def careless(connection):
        with suppress(Exception):
            connection.exec_driver_sql("SELECT 1 / 0")

    with pytest.raises(StoreError, match="undid"):
        await store.backend.write(careless)


async def test_a_server_that_would_not_sync_commits_syncs_ours(location):
    async with Store.open(f"{location}&synchronous_commit=off") as store:
        synced = "CHECK (current_setting('synchronous_commit') = 'on')"
        await run_sql(store, f"ALTER TABLE transcript_entries ADD {synced}")
        await store.add_note("chat", {})
    async with Relay(location) as relay, Store.open(f"{relay.url}&synchronous_commit=off") as store:
        ways = []
        relay.lose = lambda *ended: ways.append(stored_turns(*ended))
        await fill(store, 1)
    assert "statement" in ways


async def test_a_stricter_level_of_sync_is_kept(location):
    async with Store.open(f"{location}&synchronous_commit=remote_apply") as store:
        level = await store.backend.write(Connection.scalar, text("SHOW synchronous_commit"))
    assert level == "remote_apply"


async def test_the_default_isolation_of_the_server_does_not_apply(location):
    async with Store.open(f"{location}&default_transaction_isolation=serializable") as store:
        show = text("SHOW transaction_isolation")
        assert await store.backend.read(Connection.scalar, show, snapshot=False) == "read committed"


async def test_a_statement_is_prepared_once(store, location):
    await fill(store, 1)
    async with Relay(location) as relay, Store.open(relay.url) as near:
        await near.conversations()
        before = relay.round_trips
        await near.backend.read(Connection.scalar, text("SELECT 1"), snapshot=False)
        first = relay.round_trips
        await near.backend.read(Connection.scalar, text("SELECT 1"), snapshot=False)
        assert (first - before, relay.round_trips - first) == (2, 1)


async def test_statements_with_long_lists_are_not_kept_on_the_server(store):
    def kept(connection):
        for length in range(100, 150):
            connection.execute(select(literal(0).in_(range(length)))).all()
        return connection.scalar(
            text("SELECT count(*) FROM pg_prepared_statements WHERE statement ~ '\\$100'")
        )

    assert await store.backend.read(kept) < 3


async def test_idle_connections_that_the_server_dropped_are_replaced(location):
    name = location.rpartition("=")[2]
    async with Store.open(f"{location}&application_name={name}") as store:
        await asyncio.gather(fill(store, 1), *(store.read("chat") for _ in range(3)))
        drop = "SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity"
        assert await postgres.execute(location, f"{drop} WHERE application_name = $1", name)

        await fill(store, 1, start=1)

        assert await stored(store) == exchange(0) + exchange(1)


async def test_a_server_that_is_down_is_unavailable_and_the_password_is_not_shown():
    with socket.socket() as deaf:  # bound, so that the port is ours, but not listening
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(Unavailable) as down:
            await Store.open(f"postgresql://me:secret@127.0.0.1:{deaf.getsockname()[1]}/db")
    assert "secret" not in str(down.value)


async def test_a_database_that_does_not_exist_is_named_and_not_retryable(location):
    with pytest.raises(StoreError, match="no_such_database") as missing:
        await Store.open(urlsplit(location)._replace(path="/no_such_database").geturl())
    assert not missing.value.retryable


async def test_cancelling_a_new_connection_at_any_point_leaves_no_error_behind(location):
    await (await Store.open(location)).close()
    errors = []
    asyncio.get_running_loop().set_exception_handler(lambda _, told: errors.append(told))

    async def visit():
        async with Store.open(location):
            await asyncio.Event().wait()

    for turns_of_the_loop in range(20):
        opening = asyncio.create_task(visit())
        for _ in range(turns_of_the_loop):
            await asyncio.sleep(0)
        opening.cancel()
        await asyncio.wait([opening])
    del opening
    gc.collect()
    assert errors == []
