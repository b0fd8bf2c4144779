import asyncio
import os
import sqlite3
import subprocess
import time
import traceback
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from tests.support.children import child, open_and_commit, start_together
from tests.support.messages import exchange, user
from tests.support.stores import fill, run_sql, stored
from transcript import Busy, Store, StoreClosed, Unavailable
from transcript.db.sqlite import wal
from transcript.db.sqlite.thread import Thread
from transcript.db.sqlite.write_lock import WriteLock

forks = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


@pytest.fixture
def location(sqlite_path):
    return sqlite_path


@contextmanager
def another_store_writes(path):
    with closing(WriteLock(Path(path))) as lock:
        lock.acquire()
        yield


@contextmanager
def another_program_writes(path):
    with closing(sqlite3.connect(path, isolation_level=None)) as theirs:
        theirs.execute("BEGIN IMMEDIATE")
        yield


@pytest.mark.parametrize("hold", [another_store_writes, another_program_writes])
async def test_a_held_lock_gives_every_writer_a_retryable_busy_and_stops_no_reader(
    store, location, hold
):
    await fill(store, 1)
    async with Store.open(location, timeout=0.2) as impatient:
        with hold(location):
            writes = [fill(impatient, 1, start=n) for n in range(1, 600)]
            # Were each to wait in its turn, that would take two minutes.
            async with asyncio.timeout(20):
                outcomes = await asyncio.gather(*writes, return_exceptions=True)
            assert await stored(impatient) == exchange(0)
        await fill(impatient, 1, start=1)

    assert {(type(error), error.retryable) for error in outcomes} == {(Busy, True)}
    assert await stored(store) == exchange(0) + exchange(1)


async def test_a_backlog_behind_a_held_lock_is_refused_together_and_never_written(location):
    async with Store.open(location, timeout=0.2) as store:
        with another_store_writes(location):
            writes = [asyncio.ensure_future(store.add_note("c", {})) for _ in range(600)]
            await asyncio.wait(writes, return_when=asyncio.FIRST_COMPLETED)
            assert {type(write.exception()) for write in writes} == {Busy}

        assert (await store.add_note("c", {})).seq == 1


async def test_a_store_closes_while_another_still_holds_the_lock(location):
    store = await Store.open(location, timeout=0.1)
    with another_store_writes(location):
        with pytest.raises(Busy):
            await store.add_note("c", {})
        await store.close()

    async with Store.open(location) as reopened:
        assert (await reopened.add_note("c", {})).seq == 1


async def test_a_writer_waits_for_a_lock_without_blocking_the_event_loop(store, location):
    with another_store_writes(location):
        waiting = asyncio.create_task(fill(store, 1))
        await asyncio.sleep(0.05)
        assert not waiting.done()
    assert len(await waiting) == 2


async def test_a_full_disk_fails_only_the_commit_that_does_not_fit(store, location):
    await run_sql(store, "PRAGMA max_page_count = 200")
    turns = [exchange(0), exchange(1), [user("x" * 2_000_000)], exchange(2)]

    with another_store_writes(location):  # so that they wait, and share a transaction
        writes = asyncio.gather(
            *(store.commit_turn("c", turn, advancement_key=str(n)) for n, turn in enumerate(turns)),
            return_exceptions=True,
        )
        await asyncio.sleep(0)

    told = [getattr(outcome, "status", type(outcome)) for outcome in await writes]
    assert told == ["committed", "committed", Unavailable, "committed"]
    assert await stored(store, "c") == exchange(0) + exchange(1) + exchange(2)


async def test_opening_the_file_again_does_not_drop_the_locks_of_this_process(store, location):
    """Without them, a process that closes thinks it is the last, and removes the WAL."""
    await fill(store, 1)
    await (await Store.open(location)).close()
    async with child(open_and_commit, location, "far", 1) as visitor:
        await start_together([visitor])
        await visitor.hear()

    assert Path(f"{location}-wal").exists()
    assert len(await stored(store)) == 6


def in_a_fork(work):
    """Run a coroutine function in a forked child, which exits with 0 if it did not raise."""
    if pid := os.fork():
        return pid
    try:
        asyncio.run(asyncio.wait_for(work(), 60))
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


async def exit_code(pid):
    return os.waitstatus_to_exitcode((await asyncio.to_thread(os.waitpid, pid, 0))[1])


@forks
async def test_a_forked_child_cannot_use_the_store_but_can_open_its_own(store, location):
    async def work():
        for call in (fill(store, 1), store.window("chat")):
            with pytest.raises(StoreClosed, match="process"):
                await call
        async with Store.open(location) as own:
            for n in range(20):
                await fill(own, 1, start=100 + n)

    busy = asyncio.create_task(fill(store, 20))
    await asyncio.sleep(0.001)
    pid = in_a_fork(work)
    await busy
    await fill(store, 20, start=20)
    await store.close()

    assert await exit_code(pid) == 0
    async with Store.open(location) as again:
        assert len(await stored(again)) == 120


@forks
async def test_a_forked_child_keeps_no_descriptor_of_the_database_or_its_locks(store, tmp_path):
    await fill(store, 1)
    await stored(store)
    ours = [path.stat() for path in tmp_path.iterdir()]

    def held():
        opened = [path.stat() for path in Path("/dev/fd").iterdir() if path.exists()]
        return [each for each in opened if any(os.path.samestat(each, one) for one in ours)]

    async def work():
        assert not held()

    assert held()
    assert await exit_code(in_a_fork(work)) == 0
    assert await stored(store) == exchange(0)


async def test_a_read_that_failed_midway_leaves_no_later_one_a_stale_view(store, other):
    await fill(store, 3)

    def fail_midway(connection):
        rows = connection.exec_driver_sql("SELECT seq FROM transcript_entries")
        raise LookupError(rows.fetchone())

    failing = [store.backend.read(fail_midway) for _ in range(50)]
    kept = await asyncio.gather(*failing, store.backend.write(fail_midway), return_exceptions=True)
    await fill(other, 1, start=3)

    assert {type(error) for error in kept} == {LookupError}
    assert len(await stored(store)) == 8
    await fill(store, 1, start=4)


async def test_the_wal_stays_small_while_reads_overlap_without_a_gap(store, location, monkeypatch):
    monkeypatch.setattr(wal, "KEPT_BYTES", 1 << 20)
    monkeypatch.setattr(wal, "_LOOK_EVERY", 0)
    monkeypatch.setattr(wal, "_LEAST_WAIT", 2)

    def linger(connection):
        connection.exec_driver_sql("SELECT count(*) FROM transcript_entries").all()
        time.sleep(0.05)

    async def read():
        while True:
            await store.backend.read(linger)

    readers, sizes = [asyncio.create_task(read()) for _ in range(8)], []
    for n in range(80):
        await store.commit_turn("chat", [user("x" * 250_000)], advancement_key=str(n))
        sizes.append(Path(f"{location}-wal").stat().st_size)
    for reader in readers:
        reader.cancel()

    assert max(sizes) < 10 << 20


async def test_a_wal_grown_ahead_of_its_commits_gives_them_all_back_after_a_crash(
    store, location, tmp_path
):
    sizes = []
    for n in range(40):
        await fill(store, 1, start=n)
        sizes.append(Path(f"{location}-wal").stat().st_size)
    # By another process, since closing a descriptor of the file here would drop our locks.
    for suffix in ("", "-wal"):
        subprocess.run(["cp", f"{location}{suffix}", tmp_path / f"crashed{suffix}"], check=True)

    assert sizes[0] < wal.CYCLE_BYTES and set(sizes[32:]) == {wal.CYCLE_BYTES}
    async with Store.open(tmp_path / "crashed") as recovered:
        assert (await recovered.conversation("chat")).turns == 40
        assert (await recovered.verify()).problems == []


async def test_writers_that_were_answered_together_share_their_next_sync(store, monkeypatch):
    batches, transact = [], Thread._transact

    async def write(key):
        for n in range(10):
            await store.commit_turn(key, [user("hi")], advancement_key=str(n))
            time.sleep(0.001)  # lets the writer's thread run, as any system call may

    def counting(thread, batch):
        batches.append(len(batch))
        return transact(thread, batch)

    monkeypatch.setattr(Thread, "_transact", counting)
    await asyncio.gather(*(write(f"chat-{n}") for n in range(16)))

    assert sum(batches) == 160 and len(batches) < 40


async def test_a_reader_that_never_ends_holds_writers_up_only_as_the_wal_doubles(
    store, location, monkeypatch
):
    waits, empty = [], wal.empty
    monkeypatch.setattr(wal, "KEPT_BYTES", 1 << 19)
    monkeypatch.setattr(wal, "_LOOK_EVERY", 0)
    monkeypatch.setattr(wal, "_RESERVE_AFTER", 0)
    monkeypatch.setattr(wal, "empty", lambda driver, _: waits.append(empty(driver, 0)))
    await fill(store, 1)

    with closing(sqlite3.connect(location, isolation_level=None)) as theirs:
        theirs.execute("BEGIN").execute("SELECT * FROM transcript_entries").fetchall()
        for n in range(60):
            await store.commit_turn("chat", [user("x" * 100_000)], advancement_key=str(n))

    assert waits == [False] * 3  # at 1, 2 and 4 MiB


async def test_one_batch_of_every_kind_of_commit_keeps_each_conversation_s_order(store):
    keys = [f"chat-{n}" for n in range(100)]
    await asyncio.gather(*(fill(store, 1, key=key) for key in keys[:90]))

    def commit(key, turn, **options):
        return store.commit_turn(key, [user(turn)], advancement_key=turn, **options)

    outcomes = await asyncio.gather(
        *(commit(key, "a") for key in keys),
        *(commit(key, "a") for key in keys[::2]),
        *(commit(key, "b", after_key="ba"[n % 3 > 0]) for n, key in enumerate(keys)),
        *(store.reset(key) for key in keys[::5]),
        *(commit(key, "c") for key in keys),
        return_exceptions=True,
    )

    assert {each.status for each in outcomes[100:150]} == {"duplicate"}
    for n, key in enumerate(keys):
        said = [message["content"] for message in await stored(store, key)][2 * (n < 90) :]
        assert said == list("abc" if n % 3 else "ac")
        assert len((await store.window(key)).messages) == (len(said) + 2 * (n < 90) if n % 5 else 1)
    assert (await store.verify()).problems == []
