import pytest

from tests.support.messages import exchange, user
from tests.support.stores import dump, fill, messages_of, stored
from transcript import Conflict, InvalidInput, NotFound, Replacement


async def test_a_fork_copies_summary_revisions_and_keys_and_records_its_origin(store):
    entries = await fill(store, 2)
    await store.rewrite_transcript_entries("chat", [Replacement(entries[2].id, user("short"))])
    await store.create_successor("chat", summary="so far", first_kept_entry_id=entries[2].id)
    await store.drafts.admit("chat", [user("under way")], advancement_key="k")

    child = await store.fork("chat", "child", metadata={"task": 1})

    window = await store.window("child")
    assert (child.forked_from, child.forked_at_seq, child.metadata) == ("chat", 6, {"task": 1})
    assert (child.entries, child.messages, child.turns, child.target) == (6, 4, 2, window.target)
    assert (window.summary, window.messages) == ("so far", [user("short"), entries[3].message])
    assert (await store.revisions("child", window.entries[0].id))[0].message == entries[2].message
    retry = await store.commit_turn("child", exchange(1), advancement_key="turn-1")
    assert (retry.status, retry.differs) == ("duplicate", False)
    assert await store.drafts.get("child") is None


async def test_a_fork_shares_nothing_with_its_parent(store):
    entries = await fill(store, 2)
    await store.fork("chat", "child")
    copies = (await store.read("child")).entries

    await store.rewrite_transcript_entries("child", [Replacement(copies[0].id, user("mine"))])
    assert await stored(store) == messages_of(entries)
    await store.retract("chat", from_entry_id=entries[0].id)
    await store.delete("chat")

    assert await stored(store, "child") == [user("mine"), *messages_of(entries[1:])]
    assert not {entry.id for entry in entries} & {entry.id for entry in copies}


async def test_a_fork_through_a_turn_leaves_out_what_came_later(store):
    await fill(store, 3)
    await store.create_successor("chat", summary="all three")
    await store.reset("chat")

    child = await store.fork("chat", "child", through_key="turn-1")
    await store.commit_turn(child.target, exchange(9), advancement_key="turn-2", after_key="turn-1")

    window = await store.window("child")
    assert (window.summary, window.messages) == (None, exchange(0) + exchange(1) + exchange(9))


async def test_a_fork_keeps_a_reset_and_a_retraction_in_force(store):
    await fill(store, 1)
    await store.reset("chat")
    entries = await fill(store, 2, start=1)
    await store.retract("chat", from_entry_id=entries[2].id)

    await store.fork("chat", "child")

    window = await store.window("child")
    assert (window.messages, window.last_key) == (exchange(1), "turn-1")


async def test_a_retried_fork_changes_nothing_and_a_bad_one_is_refused(store):
    entries = await fill(store, 2)
    await fill(store, 1, key="taken")
    await store.retract("chat", from_entry_id=entries[2].id)
    first = await store.fork("chat", "child")
    before = await dump(store)

    assert await store.fork("chat", "child") == first
    for error, child, through in [
        (Conflict, "taken", None),
        (Conflict, "child", "turn-0"),
        (InvalidInput, "chat", None),
        (InvalidInput, "new", "turn-1"),
        (NotFound, "new", "unknown"),
    ]:
        with pytest.raises(error):
            await store.fork("chat", child, through_key=through)
    assert await dump(store) == before


async def test_the_fork_of_a_deleted_namesake_is_not_taken_for_a_retry(store):
    await fill(store, 1)
    await store.fork("chat", "child")
    await store.delete("chat")
    await fill(store, 1, start=1)

    with pytest.raises(Conflict, match="exists already"):
        await store.fork("chat", "child")


async def test_a_fork_does_not_slip_under_a_turn_that_is_under_way(store):
    await fill(store, 1)
    attempt = await store.drafts.admit("child", [user("mine")], advancement_key="turn-0")

    with pytest.raises(Conflict, match="exists already"):
        await store.fork("chat", "child")

    assert (await attempt.commit()).status == "committed"


async def test_a_conversation_cannot_become_a_fork_of_its_own_fork(store):
    attempt = await store.drafts.admit("chat", [user("never mind")], advancement_key="k")
    await store.fork("chat", "child")
    await attempt.discard()

    with pytest.raises(Conflict, match="exists already"):
        await store.fork("child", "chat")

    assert (await store.delete("chat", forks=True)).deleted == ["chat", "child"]
