import asyncio
import gc
import socket
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import pytest
from sqlalchemy import Connection, literal, select, text

from tests.support import postgres
from tests.support.messages import exchange, reply, user
from tests.support.relay import Relay, stored_turns
from tests.support.stores import fill, run_sql, stored, until
from transcript import Busy, KeyConflict, LeaseLost, Store, StoreError, Unavailable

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


@pytest.fixture
async def gated(store, location):
    """A second store, whose synced writes can be stopped between their snapshot and row lock."""
    async with Store.open(location) as opened:
        terms = opened.backend._terms
        terms[True] = terms[True].replace("SELECT", "SELECT pg_advisory_xact_lock_shared(1),", 1)
        yield opened


@asynccontextmanager
async def overtaken(url, write):
    """The block runs after the snapshot of a write of `gated`, and before its row lock."""
    gate = await asyncpg.connect(url)
    try:
        await gate.execute("SELECT pg_advisory_lock(1)")
        task = asyncio.ensure_future(write)
        blocked = "SELECT 1 FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))"
        await until(lambda: gate.fetchval(blocked))
        yield task
    finally:
        await gate.close()


async def test_a_draft_admitted_beside_the_commit_of_its_key_blocks_no_later_turn(
    store, gated, location
):
    await store.add_note("chat", {})
    async with overtaken(location, fill(gated, 1)) as whole:
        await store.drafts.admit("chat", exchange(0)[:1], advancement_key="turn-0")
    await whole

    assert await store.drafts.get("chat") is None
    attempt = await store.drafts.admit("chat", [user("next")], advancement_key="k")
    await attempt.commit()
    assert await stored(store) == [*exchange(0), user("next")]


@pytest.mark.parametrize("step", ["add", "renew", "commit"])
async def test_a_step_that_a_takeover_overtakes_writes_nothing(store, gated, location, step):
    old = await gated.drafts.admit("chat", [user("go")], advancement_key="k")
    write = old.add([reply("stale")]) if step == "add" else getattr(old, step)()
    async with overtaken(location, write) as late:
        new = await store.drafts.resume("chat", interrupt=True)
    with pytest.raises(LeaseLost):
        await late

    await new.add([reply("fresh")])
    await new.commit()
    assert await stored(store) == [user("go"), reply("fresh")]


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


async def test_a_failed_batch_is_logged_without_its_text_and_each_member_gets_its_own_outcome(
    store, batches, caplog
):
    for key in ("again", "reused"):
        await fill(store, 1, key=key)
    await run_sql(store, "ALTER TABLE transcript_entries ADD CHECK (body NOT LIKE '%private%')")
    turns = {
        "new": exchange(0),
        "bad": [user("private")],
        "again": exchange(0),
        "reused": exchange(1),
    }
    batches.clear()

    outcomes = await asyncio.gather(
        *(store.commit_turn(key, turn, advancement_key="turn-0") for key, turn in turns.items()),
        return_exceptions=True,
    )

    told = [getattr(outcome, "status", type(outcome)) for outcome in outcomes]
    assert told == ["committed", StoreError, "duplicate", KeyConflict]
    assert batches[0] == ("Commit", [*turns])
    assert [await stored(store, key) for key in turns] == [exchange(0), [], *[exchange(0)] * 2]
    [record] = caplog.records
    assert record.levelname == "WARNING" and "Commit failed for 4 at once (23514)" in caplog.text
    assert "private" not in caplog.text


async def test_a_conversation_that_another_is_creating_holds_up_no_other(store, location):
    connection = await asyncpg.connect(location)
    try:
        await connection.execute(
            "BEGIN; INSERT INTO transcript_conversations (session_key, nonce, head_seq, head_nonce,"
            " session_id, reset_seq, last_key, messages, turns, updated_at, unswept, created_at)"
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


async def test_no_read_from_the_server_allocates_enough_to_fragment_the_heap(store, monkeypatch):
    asked, recv = set(), socket.socket.recv
    monkeypatch.setattr(socket.socket, "recv", lambda s, size: asked.add(size) or recv(s, size))

    await fill(store, 1)

    assert max(asked) == 1 << 16
