import pytest

from tests.support.messages import exchange, user
from tests.support.stores import dump, fill, stored
from transcript import Replacement, StaleTarget, Store


async def assert_refused_everywhere(store, target, entry):
    before = await dump(store)
    for call in (
        store.commit_turn(target, exchange(9), advancement_key="late"),
        store.drafts.admit(target, [user("late")], advancement_key="late"),
        store.add_note(target, {}),
        store.update_metadata(target, {"a": 1}),
        store.rewrite_transcript_entries(target, [Replacement(entry.id, user("late"))]),
        store.retract(target, from_entry_id=entry.id),
        store.create_successor(target, summary="late"),
        store.reset(target),
        store.fork(target, "child"),
    ):
        with pytest.raises(StaleTarget):
            await call
    assert await dump(store) == before


async def test_a_commit_through_a_target_two_compactions_old_lands_once_in_the_live_one(store):
    await fill(store, 1)
    old = (await store.window("chat")).target
    await store.create_successor(old, summary="first")
    await fill(store, 1, start=1)
    live = await store.create_successor("chat", summary="second")

    done = await store.commit_turn(old, exchange(2), advancement_key="k")
    retry = await store.commit_turn(old, exchange(2), advancement_key="k")

    window = await store.window(old)
    assert (done.status, retry.status) == ("committed", "duplicate")
    assert done.target.session_id == live.session_id != old.session_id
    assert (window.summary, window.messages) == ("second", exchange(2))


async def test_a_target_from_before_a_reset_is_refused_with_the_live_session_named(store):
    entries = await fill(store, 1)
    old = (await store.window("chat")).target
    live = await store.reset("chat")

    await assert_refused_everywhere(store, old, entries[0])
    with pytest.raises(StaleTarget, match=live.session_id):
        await store.commit_turn(old, exchange(1), advancement_key="k")
    await store.commit_turn(live, exchange(1), advancement_key="k")
    assert (await store.window("chat")).messages == exchange(1)


async def test_a_target_from_before_a_delete_is_refused_even_once_the_key_is_used_again(store):
    entries = await fill(store, 1)
    old = (await store.window("chat")).target
    await store.delete("chat")
    await assert_refused_everywhere(store, old, entries[0])

    entries = await fill(store, 1)
    await assert_refused_everywhere(store, old, entries[0])
    with pytest.raises(StaleTarget):
        await store.delete(old)


async def test_a_target_from_another_store_is_refused(store, tmp_path):
    entries = await fill(store, 1)
    async with Store.open(tmp_path / "elsewhere.db") as elsewhere:
        await fill(elsewhere, 1)
        foreign = (await elsewhere.window("chat")).target

    await assert_refused_everywhere(store, foreign, entries[0])


async def test_the_target_of_an_unwritten_key_starts_the_conversation(store):
    await store.commit_turn((await store.window("chat")).target, exchange(1), advancement_key="k")
    assert await stored(store) == exchange(1)
