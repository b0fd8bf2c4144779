from dataclasses import replace
from itertools import pairwise

import pytest

from tests.support.messages import exchange, user
from tests.support.stores import dump, fill, stored
from transcript import InvalidInput, Replacement, Store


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


async def family(store):
    """Each of the user's conversations, with what hangs from it outside the prefix."""
    for key in ("user-7/a", "user-70/a"):
        await fill(store, 1, key=key)
    await store.drafts.admit("user-7/draft", [user("waiting")], advancement_key="k")
    await store.fork("user-7/a", "user-7/b")
    await store.fork("user-7/b", "shared/fork")
    await store.subagents.spawn("shared/fork", "agents/far", mode="isolated", ttl=None)
    await store.subagents.spawn("user-7/a", "agents/near", mode="isolated", ttl=None)


async def test_deleting_a_prefix_takes_drafts_and_names_the_descendants_outside_it(store):
    await family(store)
    before = await dump(store)

    dry = await store.delete(prefix="user-7/", dry_run=True)
    assert await dump(store) == before
    done = await store.delete(prefix="user-7/")

    assert replace(dry, dry_run=False) == done
    assert (done.deleted, done.entries) == (["user-7/a", "user-7/draft", "user-7/b"], 4)
    assert done.surviving_forks == ["shared/fork"]
    assert done.surviving_subagents == ["agents/far", "agents/near"]
    assert await store.drafts.list() == [] and await stored(store, "user-70/a") == exchange(0)

    rest = await store.delete(prefix="user-7/", forks=True, subagents=True)
    assert sorted(rest.deleted) == ["agents/far", "agents/near", "shared/fork"]
    assert [each.session_key for each in (await store.conversations()).items] == ["user-70/a"]


@pytest.mark.parametrize(
    ("asked", "taken", "forks", "subagents"),
    [
        ("forks", ["user-7/b", "shared/fork"], [], ["agents/far", "agents/near"]),
        ("subagents", ["agents/near"], ["user-7/b", "shared/fork"], ["agents/far"]),
    ],
)
async def test_forks_and_subagents_each_go_only_on_request(store, asked, taken, forks, subagents):
    await family(store)
    chosen = await store.selection("user-7/a", **{asked: True})
    done = await store.delete("user-7/a", **{asked: True})

    assert done.deleted == chosen.keys == ["user-7/a", *taken]
    assert done.surviving_forks == chosen.other_forks == forks
    assert sorted(done.surviving_subagents) == sorted(chosen.other_subagents) == subagents


@pytest.mark.parametrize("order", [(1, 2), (2, 1)])
@pytest.mark.parametrize("scope", [{"conversation": "user-7/a"}, {"prefix": "user-7/"}])
async def test_the_subagents_of_a_deleted_subagent_pass_to_its_parent(store, order, scope):
    chain = ["user-7/a", "agents/1", "agents/2", "agents/3"]
    for parent, child in pairwise(chain):
        await store.subagents.spawn(parent, child, mode="isolated", ttl=None)
    for key in ("user-7/a", "agents/3"):
        await fill(store, 1, key=key)
    for number in order:
        await store.delete(chain[number])

    erased = await store.erase(text="question", dry_run=True, **scope)
    assert any("agents/3" in each.advice for each in erased.unreached)
    assert (await store.delete(dry_run=True, **scope)).surviving_subagents == ["agents/3"]
    assert (await store.delete(subagents=True, **scope)).deleted == ["user-7/a", "agents/3"]


@pytest.mark.parametrize("prefix", ["user-7", "उपयोक्ता", "user-😀", "a/b"])
async def test_a_prefix_that_could_take_a_neighbour_removes_nothing(store, prefix):
    await fill(store, 1, key=f"{prefix}0/chat")
    before = await dump(store)
    for removal in (
        store.delete(prefix=prefix),
        store.selection(prefix=prefix),
        store.erase(text="question", prefix=prefix),
        store.prune(max_bytes=0, prefix=prefix),
    ):
        with pytest.raises(InvalidInput, match="separator"):
            await removal
    for scope in ({}, {"prefix": ""}, {"conversation": "a", "prefix": "a/"}):
        with pytest.raises(InvalidInput):
            await store.delete(**scope)
    assert await dump(store) == before
    assert (await store.conversations(prefix=prefix)).items


async def test_a_late_retry_of_a_delete_that_found_nothing_spares_a_new_conversation(store):
    first = await store.delete("chat", advancement_key="k")
    await store.commit_turn("chat", exchange("new"), advancement_key="t")

    assert await store.delete("chat", advancement_key="k") == first
    assert first.deleted == [] and await store.conversation("chat")
