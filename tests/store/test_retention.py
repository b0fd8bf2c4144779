from datetime import timedelta

import pytest

from tests.support.children import child, delete_and_die
from tests.support.messages import exchange, reply, user
from tests.support.stores import dump, fill, stored
from transcript import InvalidInput, Replacement, SessionTarget
from transcript.maintenance import deletion, retention

DAY = 86_400
MONTH = timedelta(days=30)


async def keys(store):
    return sorted(item.session_key for item in (await store.conversations()).items)


def taken(result):
    return [each.session_key for each in result.pruned]


async def test_pruning_by_age_takes_everything_of_the_idle_and_is_recorded(store, clock):
    await fill(store, 2, key="a/old")
    await store.create_successor("a/old", summary="hello")
    await store.index()
    state = store.consumers.state((await store.window("a/old")).target, "engine:test")
    state.put("summary", "hello")
    await state.save()
    await fill(store, 1, key="b/old")
    clock.seconds += 31 * DAY
    await store.fork("a/old", "a/new")
    before = await dump(store)

    dry = await store.prune(older_than=MONTH, prefix="a/", dry_run=True)
    assert (taken(dry), await dump(store)) == (["a/old"], before)
    done = await store.prune(older_than=MONTH, prefix="a/")

    assert await keys(store) == ["a/new", "b/old"]
    assert await store.pruned() == done.pruned
    assert (done.pruned[0].entries, done.pruned[0].rule) == (5, "idle for over 30 days")
    left = await dump(store)
    assert left["transcript_documents"] == left["transcript_state"] == []
    assert (await store.verify()).problems == []
    await store.erase(text="a/old", everywhere=True)
    assert (await store.pruned())[0].session_key == "[erased]"


@pytest.mark.parametrize("purged", [True, False])
async def test_deleting_a_prefix_takes_its_keys_off_the_record(store, clock, monkeypatch, purged):
    for key in ("user-7/old", "user-70/old"):
        await fill(store, 1, key=key)
    clock.seconds += 31 * DAY
    with monkeypatch.context() as patch:
        if not purged:  # as after a kill
            patch.setattr(deletion, "purge_some", lambda connection: False)
        await store.prune(older_than=MONTH)
    before = await dump(store)

    dry = await store.delete(prefix="user-7/", dry_run=True)
    assert (dry.deleted, dry.pruned, await dump(store)) == ([], ["user-7/old"], before)
    assert (await store.delete(prefix="user-7/")).pruned == ["user-7/old"]

    assert [each.session_key for each in await store.pruned()] == ["user-70/old"]
    left = await dump(store)
    assert "user-7/" not in str(left)
    assert left["transcript_entries"] == []


async def test_pruning_by_size_takes_the_oldest_until_the_rest_fit(store, clock, monkeypatch):
    monkeypatch.setattr(retention, "_PAGE", 2)
    for key in "dcbae":
        await store.commit_turn(key, [user("é" * 500)], advancement_key="k")
        clock.seconds += 1

    assert taken(await store.prune(max_bytes=6_000)) == []
    assert taken(await store.prune(max_bytes=2_500, dry_run=True)) == ["d", "c", "b"]
    assert taken(await store.prune(max_bytes=2_500)) == ["d", "c", "b"]
    assert await keys(store) == ["a", "e"]


@pytest.mark.parametrize(
    "rule", [{}, {"older_than": 30}, {"older_than": -MONTH}, {"max_bytes": -1}]
)
async def test_pruning_needs_a_rule(store, rule):
    with pytest.raises(InvalidInput):
        await store.prune(**rule)


async def test_a_conversation_in_use_is_spared(store, other, clock, monkeypatch):
    for key in ("running", "waiting", "abandoned", "written", "labelled", "admitted"):
        await fill(store, 1, key=key)
    await store.drafts.admit("running", [user("x")], advancement_key="k", lease=600)
    await (await store.drafts.admit("abandoned", [user("x")], advancement_key="k")).release()
    clock.seconds += 31 * DAY
    await (await store.drafts.admit("waiting", [user("x")], advancement_key="k")).release()
    meanwhile = {
        "written": lambda: other.commit_turn("written", exchange(1), advancement_key="new"),
        "labelled": lambda: other.update_metadata("labelled", {"keep": True}),
        "admitted": lambda: other.drafts.admit("admitted", [user("x")], advancement_key="new"),
    }
    write = store.backend.write

    async def racing(operation, *arguments):
        if operation is retention.take and arguments[0].session_key in meanwhile:
            await meanwhile[arguments[0].session_key]()
        return await write(operation, *arguments)

    monkeypatch.setattr(store.backend, "write", racing)
    outcome = await store.prune(older_than=MONTH)

    assert taken(outcome) == ["abandoned"]
    assert outcome.spared == ["running", "waiting", "written", "labelled", "admitted"]


async def test_a_delete_goes_in_small_steps_between_which_others_commit(store, other, monkeypatch):
    monkeypatch.setattr(deletion, "STEP_ROWS", 10)
    await fill(store, 20)
    await store.index()
    write, left = store.backend.write, []

    async def watching(operation, *arguments):
        outcome = await write(operation, *arguments)
        await other.commit_turn("chat", [reply("new")], advancement_key=f"{len(left)}")
        rows = (await dump(other))["transcript_entries"]
        left.append(sum("new" not in row.body for row in rows))
        return outcome

    monkeypatch.setattr(store.backend, "write", watching)
    await store.delete("chat")

    assert sorted(set(left)) == [0, 10, 20, 30, 40]
    assert await stored(store) == [reply("new")] * len(left)


async def test_a_delete_that_is_killed_has_happened_and_a_vacuum_finishes_it(store, location):
    await fill(store, 20)
    await fill(store, 1, key="kept")
    await store.index()

    async with child(delete_and_die, location) as deleter:
        assert await deleter.exit_code() == -9

    assert len((await dump(store))["transcript_entries"]) == 42
    assert (await keys(store), await stored(store)) == (["kept"], [])
    hits = await store.search("question", everywhere=True, limit=1)
    assert [hit.session_key for hit in hits] == ["kept"]
    assert (await store.verify()).problems == []
    await store.backend.write(deletion.remove, SessionTarget("kept"), False, False)
    assert await store.search("question", everywhere=True) == []
    await store.vacuum()
    assert not any((await dump(store)).values())


async def test_age_is_that_of_the_last_thing_said_whatever_housekeeping_did_since(store, clock):
    began = clock.seconds
    for key in ("compacted", "rewritten", "erased", "noted", "spoken"):
        entries = await fill(store, 1, key=key)
    clock.seconds += 100 * 86_400
    await store.create_successor("compacted", summary="Earlier.")
    first = await store.entry("rewritten", 1)
    await store.rewrite_transcript_entries("rewritten", [Replacement(first.id, user("short"))])
    await store.erase(text="question", conversation="erased")
    await store.add_note("noted", {"seen": entries[0].id})
    await fill(store, 1, key="spoken", start=1)
    await store.fork("compacted", "new fork")

    pruned = (await store.prune(older_than=timedelta(days=90))).pruned

    assert [each.session_key for each in pruned] == ["compacted", "rewritten", "erased", "noted"]
    assert {each.updated_at.timestamp() for each in pruned + await store.pruned()} == {began}
