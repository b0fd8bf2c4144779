from tests.support.messages import exchange, user
from tests.support.stores import dump, fill, stored
from transcript import Replacement, Store


async def test_a_delete_removes_every_row_of_one_conversation_and_frees_its_keys(store):
    await fill(store, 1, key="chat/other")
    before = await dump(store)
    entries = await fill(store, 2)
    await store.rewrite_transcript_entries("chat", [Replacement(entries[0].id, user("short"))])
    await store.drafts.admit("chat", [user("under way")], advancement_key="k")

    outcome = await store.delete("chat")

    assert (outcome.deleted, outcome.entries, outcome.dry_run) == (["chat"], 5, False)
    assert await dump(store) == before
    assert (await store.delete("chat")).deleted == []
    await store.commit_turn("chat", exchange(9), advancement_key="turn-0")
    assert await stored(store) == exchange(9)


async def test_a_delete_reports_surviving_forks_or_takes_them_and_has_a_dry_run(store):
    await fill(store, 1)
    for parent, child in [("chat", "a"), ("a", "b"), ("b", "c")]:
        await store.fork(parent, child)
    before = await dump(store)

    dry = await store.delete("chat", forks=True, dry_run=True)
    assert (dry.deleted, dry.entries, dry.dry_run) == (["chat", "a", "b", "c"], 8, True)
    assert await dump(store) == before

    assert (await store.delete("a")).surviving_forks == ["b", "c"]
    assert await stored(store, "b") == exchange(0)
    rest = await store.delete("chat", forks=True)
    assert (rest.deleted, rest.surviving_forks) == (["chat", "b", "c"], [])
    assert not any((await dump(store)).values())


async def test_a_conversation_idle_for_years_is_still_there(store, location, clock):
    entries = await fill(store, 1)
    await store.drafts.admit("chat", [user("waiting")], advancement_key="k")
    await store.close()
    clock.seconds += 10 * 365 * 86_400

    async with Store.open(location) as later:
        await fill(later, 1, key="new")
        assert (await later.window("chat")).entries == entries
        assert (await later.drafts.get("chat")).messages == [user("waiting")]
        assert [item.session_key for item in (await later.conversations()).items] == ["new", "chat"]
