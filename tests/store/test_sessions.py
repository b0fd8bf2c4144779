import asyncio

import pytest

from tests.support.messages import calls, exchange, reply, result, user
from tests.support.stores import dump, fill, messages_of, stored
from transcript import InvalidInput, Replacement, StaleTarget


def compact(store, target, kept=None, summary="so far"):
    return store.create_successor(target, summary=summary, first_kept_entry_id=kept and kept.id)


async def test_a_successor_is_a_summary_and_the_kept_entries_with_nothing_copied(store):
    entries = await fill(store, 3)
    old = (await store.window("chat")).target

    successor = await compact(store, old, entries[4])

    window = await store.window("chat")
    assert (window.summary, window.entries, window.complete) == ("so far", entries[4:], True)
    assert window.target.session_id == successor.session_id
    assert successor.predecessor_id == old.session_id
    assert (successor.first_kept_entry_id, successor.live) == (entries[4].id, True)
    assert (await store.read("chat")).entries == entries
    assert (await store.conversation("chat")).entries == 7


@pytest.mark.parametrize("kept", [2, 4])
async def test_a_turn_committed_while_the_summary_was_written_stays_after_it(store, other, kept):
    entries = await fill(store, 2)
    target = (await store.window("chat")).target
    meanwhile = await fill(other, 1, start=2)

    await compact(store, target, entries[kept] if kept < len(entries) else None)

    assert (await store.window("chat")).entries == entries[kept:] + meanwhile


async def test_the_same_target_and_cut_again_returns_the_first_successor(store):
    entries = await fill(store, 3)
    target = (await store.window("chat")).target
    first = await compact(store, target, entries[2])

    assert await compact(store, target, entries[2], "worded otherwise") == first
    await compact(store, "chat", entries[4], "later")
    before = await dump(store)
    retry = await compact(store, target, entries[2])

    assert (retry.session_id, retry.live) == (first.session_id, False)
    assert await dump(store) == before


async def test_of_two_compactions_of_one_session_one_wins(store, other):
    entries = await fill(store, 3)
    target = (await store.window("chat")).target

    outcomes = await asyncio.gather(
        compact(store, target, entries[2]),
        compact(other, target, entries[4]),
        return_exceptions=True,
    )

    assert sorted(type(each).__name__ for each in outcomes) == ["Session", "StaleTarget"]
    assert [session.live for session in await store.sessions("chat")] == [False, True]


@pytest.mark.parametrize("change", ["rewrite", "retraction"])
async def test_only_a_change_to_what_was_summarised_makes_a_summary_stale(store, change):
    async def compact_after_changing(key, index):
        entries = await fill(store, 3, key=key)
        target = (await store.window(key)).target
        name, edited = entries[index].id, {**entries[index].message, "content": "edited"}
        if change == "rewrite":
            await store.rewrite_transcript_entries(key, [Replacement(name, edited)])
        else:
            await store.retract(key, from_entry_id=name)
        return await compact(store, target, entries[2])

    assert (await compact_after_changing("kept", 2)).live
    with pytest.raises(StaleTarget, match=change):
        await compact_after_changing("summarised", 1)
    assert (await store.window("summarised")).summary is None


async def test_a_cut_between_parallel_calls_and_a_result_moves_back_to_the_calls(store):
    turn = [user("go"), calls("a", "b"), result("a"), result("b"), reply("done")]
    done = await store.commit_turn("chat", turn, advancement_key="k")

    successor = await compact(store, done.target, done.entries[3])

    assert successor.first_kept_entry_id == done.entries[1].id
    assert (await store.window("chat")).messages == turn[1:]


async def test_a_call_that_was_answered_while_the_summary_was_written_is_kept(store):
    asked = await store.commit_turn("chat", [user("go"), calls("a")], advancement_key="a")
    await store.commit_turn("chat", [result("a")], advancement_key="b")

    await compact(store, asked.target)

    assert (await store.window("chat")).messages == [calls("a"), result("a")]


async def test_a_successor_cannot_keep_what_its_session_has_left_behind(store):
    entries = await fill(store, 3)
    await compact(store, "chat", entries[4])

    with pytest.raises(InvalidInput, match="before this session"):
        await compact(store, "chat", entries[2], "again")


async def test_sessions_form_one_lineage_in_one_conversation(store):
    entries = await fill(store, 3)
    await compact(store, "chat", entries[2], "first")
    await store.reset("chat", metadata={"why": "asked"})
    entries += await fill(store, 1, start=3)
    await compact(store, "chat", None, "second")

    sessions = await store.sessions("chat")

    assert [(s.reason, s.summary, s.live) for s in sessions] == [
        ("start", None, False),
        ("compaction", "first", False),
        ("reset", None, False),
        ("compaction", "second", True),
    ]
    assert [s.predecessor_id for s in sessions] == [None, *(s.session_id for s in sessions[:-1])]
    assert sessions[2].metadata == {"why": "asked"}
    assert [item.session_key for item in (await store.conversations()).items] == ["chat"]
    assert await stored(store) == messages_of(entries)


async def test_one_session_is_found_by_its_id_and_nothing_else_is_taken_for_one(store):
    assert await store.session("chat") is None
    entries = await fill(store, 3)
    await compact(store, "chat", entries[2], "first")
    await compact(store, "chat", entries[4], "second")
    await store.retract("chat", from_entry_id=entries[4].id)
    await fill(store, 1, start=3)
    await store.reset("chat")
    await fill(store, 1, key="other")

    sessions = await store.sessions("chat")

    assert [await store.session("chat", each.session_id) for each in sessions] == sessions
    assert await store.session("chat") == sessions[-1]
    kept = [each.first_kept_entry_id for each in sessions]
    assert kept == [entries[0].id, entries[2].id, None, None]
    for name in (entries[0].id, (await store.session("other")).session_id, "", "live", 7):
        assert await store.session("chat", name) is None


async def test_a_reset_starts_an_empty_session_and_a_key_makes_it_safe_to_retry(store):
    await fill(store, 1)
    old = await compact(store, "chat")

    first = await store.reset(old, advancement_key="r")
    window = await store.window("chat")
    assert (window.summary, window.messages) == (None, [])
    await fill(store, 1, start=1)

    assert await store.reset(old, advancement_key="r") == first
    assert (await store.window("chat")).messages == exchange(1)
