"""Offered more than it can do, the store refuses with a retryable error, and memory is bounded."""

import asyncio
import gc
import json
import threading
import tracemalloc

import pytest

from tests.support.messages import reply, user
from tests.support.stores import fill, stalled, stored, until
from transcript import Busy, Replacement, Store, limits

ROOM, LARGE = 2 * limits.MIB, 250_000


async def offer(call, count):
    """Each caller gives up at once, as under a timeout. Returns how many were refused."""
    refused = 0
    for number in range(count):
        task = asyncio.ensure_future(call(number))
        for _ in range(8):  # turns of the loop, in which a refusal arrives
            await asyncio.sleep(0)
        task.cancel()
        [outcome] = await asyncio.gather(task, return_exceptions=True)
        assert isinstance(outcome, Busy | asyncio.CancelledError)
        refused += isinstance(outcome, Busy)
    return refused


async def drained(store):
    async def idle():
        return not store.backend.writing.operations and not store.backend.reading.operations

    await until(idle)
    assert store.backend.writing.bytes == 0


OUTLIVING = [
    "turn",
    "metadata",
    "admission",
    "step",
    "call",
]  # PostgreSQL drops others with their callers


@pytest.mark.parametrize("kind", [*OUTLIVING, "note", "rewrite", "summary", "state"])
@pytest.mark.slow
async def test_large_writes_count_for_as_long_as_they_wait(store, location, monkeypatch, kind):
    monkeypatch.setattr(limits, "WAITING_BYTES", ROOM)
    entry = (await fill(store, 1))[1]
    target = (await store.window("chat")).target
    chats = [
        f"chat-{number}" for number in range(100 if kind in ("admission", "step", "call") else 0)
    ]
    await asyncio.gather(*(fill(store, 1, key=chat) for chat in chats))
    drafted = chats if kind != "admission" else []
    attempts = [await store.drafts.admit(c, [user("go")], advancement_key="k") for c in drafted]
    windows = [await store.window(chat) for chat in drafted]
    about = {"engine": "e", "model": None, "tokens": 1, "budget": 1}

    async def save(text):
        state = store.consumers.state(target, "owner")
        state.put("text", text)
        await state.save()

    def write(number):
        text, key = str(number).ljust(LARGE, "x"), str(number)
        return {
            "turn": lambda: store.commit_turn("chat", [user(text)], advancement_key=key),
            "metadata": lambda: store.commit_turn(
                "chat", [user("hi")], advancement_key=key, metadata={"text": text}
            ),
            "admission": lambda: store.drafts.admit(
                chats[number], [user(text)], advancement_key=key
            ),
            "step": lambda: attempts[number].add([reply(text)]),
            "note": lambda: store.add_note("chat", {"text": text}),
            "rewrite": lambda: store.rewrite_transcript_entries(
                "chat", [Replacement(entry.id, reply(text))]
            ),
            "summary": lambda: store.create_successor("chat", summary=text),
            "state": lambda: save(text),
            "call": lambda: attempts[number].start_call(
                windows[number], [json.dumps(user(text))], [None], **about
            ),
        }[kind]()

    async with stalled(location):
        tracemalloc.start()
        try:
            refused = await offer(write, 100)
            gc.collect()
            held = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
        assert held < 5 * ROOM
        if kind in OUTLIVING or store.backend.name == "sqlite":
            assert refused == 100 - ROOM // LARGE
        else:
            waiting = [asyncio.ensure_future(write(number)) for number in range(20)]
            await asyncio.sleep(0)
            assert sum(each.done() for each in waiting) == 20 - ROOM // LARGE
            for each in waiting:
                each.cancel()
            await asyncio.gather(*waiting, return_exceptions=True)
        assert len(await stored(store)) == 2
    await drained(store)

    await store.commit_turn("next", [user("x" * LARGE)], advancement_key="k")
    assert (await store.verify()).problems == []


async def test_small_commits_past_the_count_are_refused_and_the_rest_are_written(
    store, monkeypatch
):
    monkeypatch.setattr(limits, "WAITING_OPERATIONS", 50)

    outcomes = await asyncio.gather(
        *(store.commit_turn("chat", [user(str(n))], advancement_key=str(n)) for n in range(200)),
        return_exceptions=True,
    )

    assert [isinstance(each, Busy) for each in outcomes] == [False] * 50 + [True] * 150
    assert await stored(store) == [user(str(n)) for n in range(50)]
    await drained(store)


async def test_reads_past_the_count_are_refused_and_hold_up_no_write(store, monkeypatch):
    monkeypatch.setattr(limits, "WAITING_OPERATIONS", 50)

    *reads, written = await asyncio.gather(
        *(store.conversation("chat") for _ in range(200)),
        store.commit_turn("other", [user("hi")], advancement_key="k"),
        return_exceptions=True,
    )

    assert sum(isinstance(each, Busy) for each in reads) == 150
    assert written.status == "committed"
    await drained(store)


async def test_sqlite_does_not_run_a_read_whose_caller_has_gone(sqlite_path):
    go, ran = threading.Event(), []
    async with Store.open(sqlite_path) as store:
        slow = asyncio.gather(*(store.backend.read(lambda _: go.wait()) for _ in range(8)))
        try:
            await offer(lambda _: store.backend.read(ran.append), 20)
        finally:
            go.set()
        await slow
        await drained(store)

    assert ran == []


async def test_a_write_larger_than_the_backlog_is_taken_when_it_is_alone(store, monkeypatch):
    monkeypatch.setattr(limits, "WAITING_BYTES", 100)
    await store.commit_turn("chat", [user("x" * 200)], advancement_key="k")
    assert len(await stored(store)) == 1


async def test_a_reset_that_was_given_up_never_lands_after_a_later_turn(store, location):
    await fill(store, 1)
    async with stalled(location):
        await offer(lambda _: store.reset("chat"), 1)
        # It is either first in SQLite's one queue, or gone.
        assert store.backend.writing.operations == (store.backend.name == "sqlite")
        later = asyncio.create_task(store.commit_turn("chat", [user("new")], advancement_key="k"))
    await later
    await drained(store)
    assert (await store.window("chat")).messages[-1:] == [user("new")]


async def test_sqlite_writes_in_the_order_asked(sqlite_path):
    async with Store.open(sqlite_path) as store:
        await fill(store, 1)
        await asyncio.gather(
            store.reset("chat"), store.commit_turn("chat", [user("new")], advancement_key="k")
        )
        assert (await store.window("chat")).messages == [user("new")]
