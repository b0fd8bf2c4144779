import asyncio
import threading

import pytest

from tests.support.cancelling import nothing_left
from tests.support.messages import exchange, user
from tests.support.stores import dump, fill, stored
from transcript import ReadOnly, Replacement, Store, StoreClosed


async def test_a_store_can_be_awaited_and_closed_twice_and_then_refuses(location):
    store = await Store.open(location)
    await fill(store, 1)
    await store.window("chat")
    await store.close()
    await store.close()

    for call in (
        fill(store, 1),
        store.read("chat"),
        store.window("chat"),
        store.drafts.admit("chat", [user("go")], advancement_key="k"),
    ):
        with pytest.raises(StoreClosed, match="closed"):
            await call


async def test_closing_finishes_the_writes_under_way_and_leaves_no_thread(location):
    before = set(threading.enumerate())
    store = await Store.open(location)
    writes = [
        asyncio.create_task(store.commit_turn("chat", exchange(n), advancement_key=str(n)))
        for n in range(20)
    ]
    writes += [asyncio.create_task(store.add_note("notes", {"n": n})) for n in range(12)]
    await asyncio.sleep(0)

    await store.close()

    await asyncio.gather(*writes)
    assert not [t for t in set(threading.enumerate()) - before if t.name.startswith("transcript")]
    async with Store.open(location) as again:
        assert len(await stored(again)) == 40
        assert (await again.conversation("notes")).entries == 12


async def test_use_from_another_event_loop_raises_at_once(store):
    await fill(store, 1)
    await store.window("chat")

    async def intrude():
        for call in (fill(store, 1), store.window("chat"), store.reset("chat"), store.close()):
            with pytest.raises(StoreClosed, match="event loop"):
                await asyncio.wait_for(call, 30)

    await asyncio.to_thread(asyncio.run, intrude())

    assert await stored(store) == exchange(0)


async def test_a_read_only_store_sees_new_commits_and_refuses_every_write(store, location):
    async with Store.open(location, read_only=True) as reader:
        assert (await reader.window("chat")).messages == []
        entry, _ = await fill(store, 1)
        before = await dump(store)

        assert (await reader.window("chat", token_budget=100)).messages == exchange(0)
        assert (await reader.delete("chat", dry_run=True)).deleted == ["chat"]
        for write in (
            fill(reader, 1, start=1),
            reader.drafts.admit("chat", [user("go")], advancement_key="k"),
            reader.drafts.resume("chat"),
            reader.add_note("chat", {}),
            reader.update_metadata("chat", {"a": 1}),
            reader.rewrite_transcript_entries("chat", [Replacement(entry.id, user("x"))]),
            reader.restore("chat", entry.id),
            reader.pin("chat", entry.id),
            reader.create_successor("chat", summary="s"),
            reader.reset("chat"),
            reader.retract("chat", from_entry_id=entry.id),
            reader.fork("chat", "child"),
            reader.delete("chat"),
        ):
            with pytest.raises(ReadOnly):
                await write
    assert await dump(store) == before


async def test_an_attempt_released_after_its_store_closed_does_not_hang_or_reconnect(location):
    async with nothing_left():
        async with Store.open(location) as store:
            attempt = await store.drafts.admit("chat", [user("go")], advancement_key="k")

        await asyncio.wait_for(attempt.release(), 10)
