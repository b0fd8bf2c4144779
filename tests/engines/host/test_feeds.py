import asyncio
import json
import os
import random
import sqlite3
from collections import Counter
from contextlib import closing
from datetime import timedelta
from functools import partial

import pytest

from engines import Worker
from examples import mirror_feed
from tests.support.messages import exchange, reply, user
from tests.support.stores import dump, fill
from tests.support.workers import torment
from transcript import InvalidInput, Replacement
from transcript.consumers import feeds, positions


class Listener:
    def __init__(self, store, name="copy", prefix=""):
        self.store, self.name, self.prefix = store, name, prefix
        self.changes, self.before = [], None

    async def __call__(self, change):
        if self.before:
            await self.before(change)
        self.changes.append(change)

    async def run(self):
        """The kind and the positions of what was due."""
        self.changes = []
        async with Worker(self.store, feeds={self.name: self}, prefix=self.prefix) as worker:
            await worker.run_once()
        return [(each.kind, [entry.seq for entry in each.entries]) for each in self.changes]


@pytest.fixture
async def feed(store):
    """It has heard two turns."""
    await fill(store, 2)
    listener = Listener(store)
    assert await listener.run() == [("turn", [1, 2]), ("turn", [3, 4])]
    return listener


async def refuse(change):
    raise ValueError(f"cannot take {change.entries}")


async def test_a_feed_hears_each_kind_of_change_with_the_entries_that_it_touched(store, feed):
    first = await store.entry("chat", 1)

    await store.create_successor("chat", summary="So far.")
    await store.add_note("chat", {"seen": True})
    assert await feed.run() == [("compaction", [5]), ("note", [6])]
    await store.commit_turn("chat", exchange(9), advancement_key="edit", replaces="turn-1")
    assert await feed.run() == [("retraction", [3, 4, 5, 7]), ("turn", [8, 9])]
    await store.switch_branch("chat", "turn-1")
    assert await feed.run() == [("switch", [3, 4, 5, 8, 9, 10])]
    assert [entry.seq for entry in feed.changes[0].entries if entry.retracted] == [8, 9]
    await store.rewrite_transcript_entries("chat", [Replacement(first.id, user("a secret"))])
    await store.pin("chat", first.id)
    await store.reset("chat")
    assert await feed.run() == [("rewrite", [1, 11]), ("rewrite", [1, 12]), ("reset", [13])]
    await store.erase(text="answer 9", conversation="chat")
    assert await feed.run() == [("erasure", [9, 14])]
    assert feed.changes[0].entries[0].message == reply("[erased]")


async def test_a_feed_hears_of_the_summaries_that_went_with_a_hidden_message(store, feed):
    await store.create_successor("chat", summary="So far.")
    await feed.run()
    await store.hide("chat", (await store.entry("chat", 2)).id)

    assert await feed.run() == [("retraction", [2, 5, 6])]


async def test_a_turn_that_was_replaced_before_the_feed_ran_is_heard_all_the_same(store, feed):
    await fill(store, 1, start=2)
    await store.commit_turn("chat", exchange(9), advancement_key="edit", replaces="turn-2")

    assert await feed.run() == [("turn", [5, 6]), ("retraction", [5, 6, 7]), ("turn", [8, 9])]


async def test_long_turns_come_whole_and_long_events_in_parts_under_stable_ids(store, monkeypatch):
    monkeypatch.setattr(positions, "_BATCH_ENTRIES", 3)
    monkeypatch.setattr(feeds, "_PART", 5)
    entries = await fill(store, 2, make=lambda n: exchange(n) * 2)
    await store.retract("chat", from_entry_id=entries[0].id)
    feed = Listener(store)

    assert await feed.run() == [
        *(("turn", [1, 2, 3, 4]), ("turn", [5, 6, 7, 8])),
        *(("retraction", [1, 2, 3, 4, 5, 9]), ("retraction", [6, 7, 8, 9])),
    ]
    ids = [change.id for change in feed.changes]
    await store.work.forget("feed:copy")
    await feed.run()
    assert [change.id for change in feed.changes] == ids and len({*ids}) == 4


async def test_a_deletion_stays_on_record_without_content_until_each_feed_has_heard_it(store, feed):
    other, elsewhere = Listener(store, "other"), Listener(store, "elsewhere", "user-7/")
    await store.work.subscribe("feed:other")
    await elsewhere.run()

    await store.delete("chat")

    assert "question" not in str(await dump(store))
    assert (await store.verify()).problems == []
    assert (await feed.run(), await feed.run()) == ([("deletion", [])], [])
    assert [(each.session_key, each.name, each.lag) for each in await store.work.list()] == [
        ("chat", "feed:other", 1)
    ]
    assert (await other.run(), await elsewhere.run()) == ([("deletion", [])], [])
    assert "chat" not in str(await dump(store))


async def test_pruning_and_deleting_a_prefix_are_heard_too(store, feed):
    await fill(store, 1, key="user-7/a")
    await store.delete(prefix="user-7/")
    await store.prune(older_than=timedelta(microseconds=1))

    assert await feed.run() == [("deletion", [])] * 2
    assert {change.session_key for change in feed.changes} == {"chat", "user-7/a"}


async def test_a_key_that_is_used_again_is_heard_after_its_deletions(store, feed):
    changes = feed.changes
    for _ in range(2):
        await store.delete("chat")
        await fill(store, 1)

    assert await feed.run() == [("deletion", []), ("deletion", []), ("turn", [1, 2])]
    changes += feed.changes
    assert len({change.id for change in changes}) == 5
    versions = [change.version for change in changes[1:]]
    assert versions == sorted({*versions})


async def test_a_deletion_waits_for_the_worker_that_is_still_delivering(store, feed):
    rival = Listener(store)

    async def meanwhile(change):
        if not feed.changes:
            await store.delete("chat")
            await fill(store, 1)
            assert await rival.run() == []

    await fill(store, 1, start=2)
    feed.before = meanwhile

    assert await feed.run() == [("turn", [5, 6]), ("deletion", []), ("turn", [1, 2])]


async def test_an_erasure_does_not_let_a_rival_overtake_the_worker_that_is_delivering(store, feed):
    async def meanwhile(change):
        if not feed.changes:
            await store.erase(text="answer 2", conversation="chat")
            assert await Listener(store).run() == []

    await fill(store, 1, start=2)
    feed.before = meanwhile

    assert await feed.run() == [("turn", [5, 6]), ("erasure", [6, 7])]


async def test_a_failing_change_is_not_skipped_and_those_before_it_are_not_repeated(store, feed):
    await store.add_note("chat", {})
    await fill(store, 2, start=2)
    feed.before = lambda change: refuse(change) if change.kind == "turn" else asyncio.sleep(0)
    assert await feed.run() == [("note", [5])]

    feed.before = None
    assert await store.consumers.retry("chat", "feed:copy")
    assert await feed.run() == [("turn", [6, 7]), ("turn", [8, 9])]


async def test_a_failing_deletion_is_parked_and_holds_back_its_key_until_it_is_retried(
    store, feed, monkeypatch
):
    monkeypatch.setattr(positions, "ATTEMPTS", 1)
    await fill(store, 1, start=2)
    feed.before = refuse
    await feed.run()
    await store.delete("chat")
    assert "question" not in str(await dump(store))  # which its error quoted

    await feed.run()
    [parked] = await store.consumers.failing()
    assert (parked.session_key, parked.state) == ("chat", "parked")
    feed.before = None
    await fill(store, 1)
    assert await feed.run() == []

    assert await store.consumers.retry("chat", "feed:copy")
    assert await feed.run() == [("deletion", []), ("turn", [1, 2])]


async def test_forgetting_a_feed_forgets_the_deletions_that_it_had_not_heard(store, feed):
    await store.delete("chat")
    await store.work.forget("feed:copy")

    assert "chat" not in str(await dump(store))


async def test_a_feed_that_subscribes_during_deletions_leaves_nothing_behind(store):
    keys = [f"chat-{n}" for n in range(8)]
    await asyncio.gather(*(fill(store, 1, key=key) for key in keys))

    subscribing = [store.work.subscribe(f"feed:{n}") for n in range(8)]
    pairs = zip(map(store.delete, keys), subscribing, strict=True)
    await asyncio.gather(*(each for pair in pairs for each in pair))

    assert (await store.verify()).problems == []


async def test_only_a_feed_has_a_feeds_name(local):
    with pytest.raises(InvalidInput, match="feed:"):
        await local.consumers.feed("chat", "copy", refuse)
    with pytest.raises(InvalidInput, match="feed:"):
        await local.consumers.run("chat", "feed:copy", refuse)
    for bad in (refuse, [lambda change: None], [refuse, refuse]):
        with pytest.raises(InvalidInput, match="feeds"):
            Worker(local, feeds=bad)
    with pytest.raises(InvalidInput, match="separator"):
        Worker(local, feeds=[refuse], prefix="user-7")


@pytest.mark.parametrize("cause", ["erasure", "switch", "rebuild"])
async def test_a_job_that_looks_at_again_does_not_undo_a_rename(store, cause):
    async def title(turn, lease):
        heard.append(lease.again)
        if turn.entries[0].seq == 1 and not lease.again:
            await store.update_metadata("chat", {"title": "made"})

    heard = []
    await fill(store, 1)
    async with Worker(store, jobs=[title]) as worker:
        await worker.run_once()
        await store.update_metadata("chat", {"title": "renamed"})
        if cause == "erasure":
            await store.erase(text="answer 0", conversation="chat")
        elif cause == "switch":
            await store.commit_turn("chat", exchange(1), advancement_key="b", replaces="turn-0")
            await store.switch_branch("chat", "turn-0")
        else:
            await store.rebuild("chat", state=True)
        await worker.run_once()

    assert heard == [False, True]
    assert (await store.conversation("chat")).metadata == {"title": "renamed"}


# The example


@pytest.fixture
def mirrored(tmp_path, monkeypatch):
    monkeypatch.setenv("MIRROR_DB", str(tmp_path / "mirror.db"))

    def rows():
        with closing(sqlite3.connect(tmp_path / "mirror.db")) as db:
            return db.execute("SELECT * FROM entries ORDER BY session_key, seq").fetchall()

    return rows


async def test_the_mirror_ignores_a_change_that_comes_after_the_deletion(store, feed, mirrored):
    late = feed.changes[0]
    await store.delete("chat")
    await feed.run()

    for change in (late, *feed.changes, late):
        await mirror_feed.mirror(change)

    assert mirrored() == []


async def slowly(path, change):
    os.environ["MIRROR_DB"] = path
    await asyncio.sleep(0.01)  # so that most kills and freezes meet a change on its way
    await mirror_feed.mirror(change)


ODDS = {"commit": 8, "edit": 4, "switch": 4, "rewrite": 3, "summary": 2, "erase": 1, "delete": 1}


async def change_something(store, rng, key, name):
    """Returns what it did."""
    messages = (await store.read(key, kinds="message")).entries
    what = rng.choices([*ODDS], [*ODDS.values()])[0] if messages else "commit"
    entry, text = rng.choice(messages or [None]), f"{name} secret{rng.randrange(5)}"
    if what in ("commit", "edit"):
        replaces = entry.advancement_key if what == "edit" else None
        turn = [user(name), reply(text)]
        await store.commit_turn(key, turn, advancement_key=name, replaces=replaces)
    elif what == "switch":
        return await store.switch_branch(key, entry.advancement_key) and what
    elif what == "rewrite":
        new = entry.message | {"content": text}
        await store.rewrite_transcript_entries(key, [Replacement(entry.id, new)])
    elif what == "summary":
        await store.create_successor(key, summary=text)
    elif what == "erase":
        return (await store.erase(text=text[-7:], conversation=key)).conversations and what
    else:
        await store.delete(key)
    return what


@pytest.mark.slow
async def test_the_mirror_equals_the_store_after_random_changes_with_workers_killed_and_frozen(
    store, location, mirrored
):
    rng, keys, done = random.Random(0), [f"chat-{n}" for n in range(6)], Counter()

    async def keep_changing():
        for n in range(400):
            done[await change_something(store, rng, rng.choice(keys), f"n{n}") or "nothing"] += 1
            await asyncio.sleep(0.01)
        await store.delete(keys[0])

    async def finished():
        return changing.done() and not await store.work.list()

    await store.work.subscribe("feed:slowly")
    changing = asyncio.create_task(keep_changing())
    harm = await torment(
        location, finished, feeds={"slowly": partial(slowly, os.environ["MIRROR_DB"])}
    )
    await changing

    assert min(harm.values()) >= 3 and min(done[what] for what in ODDS) >= 5, (harm, done)
    expected = []
    for key in keys:
        for e in (await store.read(key, kinds="all")).entries:
            place = key, e.seq, e.id, e.kind, e.role, e.advancement_key
            expected.append((*place, e.retracted, e.pinned, e.revision, json.dumps(e.message)))
    assert mirrored() == expected != []
