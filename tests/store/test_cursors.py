import asyncio
import shutil
from contextlib import aclosing

import pytest

from tests.support.children import child, open_and_commit, start_together
from tests.support.messages import exchange, tool_turn, user
from tests.support.stores import fill, messages_of
from transcript import InvalidCursor, Replacement, StaleCursor, Store, limits


async def pages(store, **options):
    found = [await store.read("chat", **options)]
    while found[-1].has_more:
        found.append(await store.read("chat", found[-1].cursor, **options))
    return [page.entries for page in found]


async def test_pages_cover_the_conversation_once_in_either_direction(store):
    entries = await fill(store, 3)

    assert await pages(store, limit=4) == [entries[:4], entries[4:]]
    assert await pages(store, limit=3) == [entries[:3], entries[3:]]
    assert await pages(store, limit=4, newest_first=True) == [entries[:1:-1], entries[1::-1]]


async def test_order_comes_from_the_log_when_times_tie_or_step_back(store, clock):
    entries = await fill(store, 5)
    clock.seconds -= 3600
    entries += await fill(store, 2, start=5)

    assert entries[-1].created_at < entries[0].created_at == entries[9].created_at
    assert [entry for page in await pages(store, limit=3) for entry in page] == entries
    assert (await store.window("chat")).entries == entries


async def test_a_cursor_lasts_through_maintenance_and_a_restart(store, location):
    at_the_start = (await store.read("chat")).cursor
    entries = await fill(store, 2)
    cursor = (await store.read("chat")).cursor
    assert (await store.read("chat", cursor)).cursor == cursor
    await store.rewrite_transcript_entries("chat", [Replacement(entries[2].id, user("short"))])
    await store.create_successor("chat", summary="so far")
    await store.retract("chat", from_entry_id=entries[2].id)
    await store.reset("chat")
    new = await fill(store, 1, start=2)
    await store.close()

    async with Store.open(location) as again:
        assert (await again.read("chat", cursor)).entries == new
        assert (await again.read("chat", at_the_start)).entries == entries[:2] + new
        everything = (await again.read("chat", cursor, kinds="all")).entries
        assert (await again.read("chat", kinds="reset")).entries == [everything[3]]
    kinds = ["rewrite", "compaction", "retraction", "reset", "message", "message"]
    assert [(entry.seq, entry.kind) for entry in everything] == list(enumerate(kinds, 5))


async def test_a_cursor_can_be_made_from_an_entry(store):
    entries = await fill(store, 2)
    forward = store.cursor_at("chat", entries[1].id)
    back = store.cursor_at("chat", entries[1].id, newest_first=True)

    assert (await store.read("chat", forward)).entries == entries[2:]
    assert (await store.read("chat", back, newest_first=True)).entries == entries[:1]
    assert await store.entry("chat", entries[1].id) == await store.entry("chat", 2) == entries[1]


async def test_a_malformed_or_foreign_cursor_is_refused(store):
    await fill(store, 1)
    await store.fork("chat", "copy")
    good = (await store.read("chat")).cursor
    foreign = [
        (await store.read("copy")).cursor,
        (await store.read("chat", newest_first=True)).cursor,
        (await store.conversations()).cursor,
    ]

    for cursor in [*foreign, "", "junk", 2, good.encode(), good + "\n", good + "-", good[1:]]:
        with pytest.raises(InvalidCursor):
            await store.read("chat", cursor)


async def test_a_cursor_is_stale_after_a_delete_even_once_its_place_is_filled_again(store):
    await fill(store, 1)
    cursor = (await store.read("chat")).cursor
    await store.delete("chat")

    for count in (0, 2):
        await fill(store, count)
        with pytest.raises(StaleCursor):
            await store.read("chat", cursor)


async def test_after_a_restore_from_a_copy_only_cursors_into_lost_history_are_stale(tmp_path):
    path, backup = tmp_path / "store.db", tmp_path / "backup.db"
    async with Store.open(path) as store:
        await fill(store, 1)
        early = (await store.read("chat")).cursor
    shutil.copy(path, backup)
    async with Store.open(path) as store:
        await fill(store, 1, start=1)
        late = (await store.read("chat")).cursor
    shutil.copy(backup, path)

    async with Store.open(path) as store:
        new = await fill(store, 2, start=1)
        assert (await store.read("chat", early)).entries == new
        with pytest.raises(StaleCursor):
            await store.read("chat", late)


async def test_a_page_is_bounded_in_bytes_and_always_holds_an_entry(store):
    sizes = [1, limits.PAGE_BYTES + 1, 1, 1]
    entries = await fill(store, len(sizes), make=lambda n: [user("x" * sizes[n])])

    found = [[entry.id for entry in page] for page in await pages(store)]

    ids = [entry.id for entry in entries]
    assert found == [ids[:1], ids[1:2], ids[2:]]


async def test_a_reader_neither_skips_nor_repeats_under_concurrent_commits(store, other):
    async def write(writer, start):
        for n in range(start, start + 15):
            await fill(writer, 1, start=n)

    writers = asyncio.gather(*(write(w, n * 15) for n, w in enumerate([store, other] * 2)))
    seen, cursor = [], None
    async with asyncio.timeout(60):
        while len(seen) < 120:
            page = await store.read("chat", cursor, limit=7)
            seen, cursor = seen + page.entries, page.cursor
    await writers

    assert [entry.seq for entry in seen] == list(range(1, 121))
    assert seen == (await store.read("chat")).entries


async def test_follow_tails_what_another_process_commits(store, location):
    await fill(store, 1)
    async with (
        child(open_and_commit, location, "far-", 10) as writer,
        aclosing(store.follow("chat", poll=0.005, limit=3)) as following,
        asyncio.timeout(60),
    ):
        seen = (await anext(following)).entries
        await start_together([writer])
        while len(seen) < 42:
            seen += (await anext(following)).entries

    theirs = [message for n in range(10) for message in tool_turn(f"far-{n}")]
    assert messages_of(seen) == exchange(0) + theirs


async def test_follow_raises_once_its_history_is_gone(store):
    await fill(store, 1)
    following = store.follow("chat", poll=0.001)
    await anext(following)
    await store.delete("chat")

    with pytest.raises(StaleCursor):
        await anext(following)
