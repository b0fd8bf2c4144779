import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import text

from tests.support.children import child
from tests.support.messages import user
from tests.support.stores import dump, fill, run_sql, until
from transcript import Replacement, Store
from transcript.consumers import due, positions
from transcript.db import keys
from transcript.log import heads
from transcript.log.append import append_event
from transcript.search import indexing, keyed_codes, ranking, search_index
from transcript.search.queries import Question


async def postings(store, word):
    codes = ranking.codes(Question(word, "all"))
    return sum(
        map(len, await store.backend.read(search_index.postings, codes, [search_index.Part()]))
    )


async def waiting(store):
    return [key for key, _ in await store.backend.read(due.due, [due.INDEX], "", 100)]


async def test_indexing_leaves_nothing_due_until_the_next_commit(store):
    for key in "abc":
        await fill(store, 2, key=key)
    assert await store.index(["a", "unwritten"]) == 4
    assert await store.index() == 8
    assert await store.index() == 0
    assert {row.due_at for row in (await dump(store))["transcript_consumers"]} == {None}

    await fill(store, 1, key="b", start=2)
    await store.backend.write(due._sweep, 10)
    assert await waiting(store) == ["b"]
    assert await store.index(["b"]) == 2
    assert await waiting(store) == []


async def test_rewrites_retractions_drops_and_deletes_take_terms_out(store):
    entries = await fill(store, 4)
    await store.index()
    await store.rewrite_transcript_entries("chat", [Replacement(entries[0].id, user("short"))])
    await store.retract("chat", from_entry_id=entries[6].id)
    assert await store.index.check("chat") == []
    await store.index()
    assert await postings(store, "question") == 2

    await store.index.drop("chat")
    assert await postings(store, "question") == 0
    assert await store.index() == 6

    await store.delete("chat")
    assert await postings(store, "question answer short") == 0
    assert not any((await dump(store)).values())


async def test_a_dropped_and_scrubbed_index_leaves_no_token_in_the_file(sqlite_path):
    async def holds_token(change):
        async with Store.open(sqlite_path) as store:
            await change(store)
            await store.backend.write(search_index.scrub)
        await asyncio.to_thread(vacuum, sqlite_path)
        return token in Path(sqlite_path).read_bytes()

    async def index(store):
        await store.commit_turn("chat", [user("hunter")], advancement_key="1")
        await store.index()

    [code] = keyed_codes.hashed(keys.given(None).first, [ranking._code("hunter")])
    token = code.to_bytes(4, signed=True).hex().encode()
    assert await holds_token(index)
    assert not await holds_token(lambda store: store.index.drop("chat"))


def vacuum(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("VACUUM")


async def test_what_was_read_before_an_erasure_is_not_stored_or_served(store):
    def erase(connection):
        head = heads.get(connection, "chat", locked=True)
        body = '{"role":"user","content":"erased"}'
        connection.execute(text("UPDATE transcript_entries SET body = :body"), {"body": body})
        append_event(connection, head, "erasure", {})
        indexing.drop(connection, head)

    await store.commit_turn("chat", [user("secret")], advancement_key="1")
    assert await store.search("secret", everywhere=True)
    starts = await store.backend.read(indexing.positions_of, ["chat"])
    [step] = await store.backend.read(indexing.read, starts)
    indexing.tokenise(step)

    await store.backend.write(erase)

    assert await store.backend.write(indexing.write, [step]) == []
    assert await store.search("erased", everywhere=True)
    assert await store.index() == 1
    assert await postings(store, "secret") == 0


async def test_a_failing_conversation_backs_off_and_parks_while_others_go_on(store, monkeypatch):
    await store.commit_turn("bad", [user("fine")], advancement_key="1")
    await run_sql(store, "UPDATE transcript_entries SET body = '{'")
    await fill(store, 1)

    assert await store.index() == 2
    assert await store.index(["bad"]) == 0
    [failing] = await store.consumers.failing()
    assert (failing.session_key, failing.failures, failing.backing_off) == ("bad", 1, True)
    assert "Entry 1 of 'bad' is damaged" in failing.error

    monkeypatch.setattr(positions, "ATTEMPTS", 2)
    await run_sql(store, "UPDATE transcript_consumers SET due_at = 0")
    await store.index()
    assert (await store.consumers.get("bad", due.INDEX)).parked
    assert await waiting(store) == []

    await run_sql(store, "UPDATE transcript_entries SET body = '{}' WHERE body = '{'")
    await store.consumers.retry("bad", due.INDEX)
    assert await store.index() == 1


async def test_a_check_names_each_kind_of_damage_and_a_rebuild_mends_it(store):
    await fill(store, 3)
    damages = {
        "UPDATE transcript_totals SET documents = 1": "totals",
        "UPDATE transcript_consumers SET position = 99": "past the head",
        "UPDATE transcript_entries SET body = '{}' WHERE seq = 3": "at 1 entries, from 3",
    }
    if store.backend.name == "sqlite":
        damages["INSERT INTO transcript_search (transcript_search) VALUES ('delete-all')"] = "Look"
    damages["DELETE FROM transcript_documents WHERE (posting >> 6) % 256 = 2"] = (
        "at 1 entries, from 2"
    )
    for damage, named in damages.items():
        await store.index()
        await run_sql(store, damage)
        assert named in (await store.index.check("chat"))[0]
        await store.index.repair()
        await store.index.drop("chat")
        await store.index()
        assert await store.index.check("chat") == []


async def index_forever(pipe, location):
    indexing._BATCH_ENTRIES = 3
    async with Store.open(location) as store:
        pipe.send("ready")
        while True:
            await store.index()


async def test_processes_index_at_once_and_may_be_killed(store, location):
    async def begun():
        return (await store.consumers.get("a", due.INDEX)).position

    async with child(index_forever, location) as one, child(index_forever, location) as two:
        assert await one.hear() == await two.hear() == "ready"
        await asyncio.gather(*(fill(store, 60, key=key) for key in "ab"))
        await until(begun)
    await asyncio.gather(store.index(), store.index(), store.index(["a", "b"]))

    assert await postings(store, "question") == 120
    assert await store.index.check("a") == await store.index.check("b") == []


async def test_a_conversation_with_a_damaged_event_keeps_no_other_from_being_indexed(store):
    await fill(store, 1, key="bad")
    await store.pop("bad")
    await run_sql(store, "UPDATE transcript_entries SET body = '{}' WHERE kind = 'retraction'")
    await fill(store, 1)

    assert await store.index() == 2
    [failing] = await store.consumers.failing()
    assert (failing.session_key, failing.failures) == ("bad", 1)


@pytest.mark.parametrize("number", [1 << search_index.CONVERSATION_BITS, 1 << 40])
async def test_a_conversation_past_the_index_s_limit_is_given_no_one_else_s_hits(store, number):
    await store.drafts.admit("late/a", [user("under way")], advancement_key="first")
    await store.commit_turn("chat", [user("beans")], advancement_key="first")
    await store.index()
    await run_sql(
        store, f"UPDATE transcript_conversations SET id = {number} WHERE session_key = 'late/a'"
    )

    assert await store.search("beans", conversation="late/a") == []
    assert await store.search("beans", prefix="late/") == []
