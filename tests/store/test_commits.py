import asyncio

import pytest

from tests.support.messages import calls, exchange, reply, result, tool_turn, user
from tests.support.stores import dump, fill, stored
from transcript import KeyConflict, NotFound, Replacement, TurnConflict

SYSTEM = {"role": "system", "content": "Be brief."}


async def test_a_commit_answers_with_the_entries_as_they_are_read_back(store):
    await fill(store, 1)
    done = await store.commit_turn("chat", tool_turn(1), advancement_key="k", metadata={"by": 7})

    assert (done.status, done.differs, done.messages) == ("committed", False, tool_turn(1))
    assert [entry.seq for entry in done.entries] == [3, 4, 5, 6]
    assert [entry.role for entry in done.entries] == ["user", "assistant", "tool", "assistant"]
    assert {(e.kind, e.revision, e.advancement_key) for e in done.entries} == {("message", 1, "k")}
    assert (await store.read("chat")).entries[2:] == done.entries
    assert (await store.window("chat")).target == done.target
    turn = await store.turn("chat", "k")
    assert (turn.entries, turn.metadata) == (done.entries, {"by": 7})


async def test_an_unwritten_key_reads_as_empty_and_stays_unwritten(store):
    page, window = await store.read("chat"), await store.window("chat", token_budget=10)

    assert (page.entries, page.has_more) == ([], False)
    assert (window.summary, window.messages, window.tokens, window.last_key) == (None, [], 0, "")
    assert await store.sessions("chat") == []
    assert await store.conversation("chat") is await store.turn("chat", "k") is None
    assert not any((await dump(store)).values())


async def rewrite(store, entries):
    await store.rewrite_transcript_entries("chat", [Replacement(entries[0].id, user("edited"))])


async def retract(store, entries):
    await store.retract("chat", from_entry_id=entries[0].id)


async def compact_and_reset(store, _):
    await store.create_successor("chat", summary="so far")
    await store.reset("chat")


@pytest.mark.parametrize("since", [None, rewrite, retract, compact_and_reset])
async def test_a_retry_is_judged_by_the_turn_as_first_committed_and_writes_nothing(store, since):
    first = await store.commit_turn("chat", tool_turn(1), advancement_key="k")
    if since:
        await since(store, first.entries)
    before = await dump(store)
    current = (await store.read("chat", kinds="message")).entries

    same = await store.commit_turn("chat", tool_turn(1), advancement_key="k")
    again = await store.commit_turn("chat", [user("question 1"), reply("2")], advancement_key="k")
    with pytest.raises(KeyConflict) as conflict:
        await store.commit_turn("chat", [user("edited"), reply("2")], advancement_key="k")

    assert (same.status, same.differs, same.entries) == ("duplicate", False, current)
    assert (again.status, again.differs, again.entries) == ("duplicate", True, current)
    assert (same.messages[0] == user("edited")) == (since is rewrite)
    assert same.entries[0].retracted == (since is retract)
    assert (conflict.value.session_key, conflict.value.advancement_key) == ("chat", "k")
    assert await dump(store) == before


async def test_a_retry_of_an_aborted_turn_gets_it_back_marked(store):
    await (await store.drafts.admit("chat", [user("question 1")], advancement_key="k")).abort()

    same = await store.commit_turn("chat", [user("question 1")], advancement_key="k")
    whole = await store.commit_turn("chat", exchange(1), advancement_key="k")

    assert (same.status, same.differs) == ("duplicate", False)
    assert (whole.status, whole.differs) == ("duplicate", True)
    assert [entry.aborted for entry in whole.entries] == [True]
    with pytest.raises(KeyConflict):
        await store.commit_turn("chat", exchange(2), advancement_key="k")


async def test_a_shared_system_prompt_does_not_hide_a_reused_key(store):
    await store.commit_turn("chat", [SYSTEM, *exchange(1)], advancement_key="k")
    with pytest.raises(KeyConflict):
        await store.commit_turn("chat", [SYSTEM, *exchange(2)], advancement_key="k")


async def test_the_opening_is_compared_by_role_and_text(store):
    await store.commit_turn("chat", [user("hi")], advancement_key="k")

    reordered = await store.commit_turn(
        "chat", [{"content": "hi", "role": "user"}], advancement_key="k"
    )
    stamped = await store.commit_turn("chat", [{**user("hi"), "at": 2}], advancement_key="k")

    assert (reordered.differs, stamped.differs) == (False, True)
    with pytest.raises(KeyConflict):
        await store.commit_turn("chat", [reply("hi")], advancement_key="k")


async def test_the_key_is_checked_before_any_other_condition(store):
    first = await store.commit_turn("chat", exchange(1), advancement_key="k")
    await store.reset("chat")

    retry = await store.commit_turn(
        first.target, exchange(1), advancement_key="k", after_key="unknown", replaces="unknown"
    )

    assert retry.status == "duplicate"


async def test_keys_are_scoped_to_the_conversation_and_compared_exactly(store):
    keys = ["k", "K", "k ", "é", "e\u0301", "%", "' OR 1=1 --", "{a,b}", "NULL", "😀" * 128]
    for key in keys:
        for conversation in ("chat", key):
            done = await store.commit_turn(conversation, [user(key)], advancement_key=key)
            assert done.status == "committed"

    assert await stored(store) == [user(key) for key in keys]
    assert [await stored(store, key) for key in keys] == [[user(key)] for key in keys]


async def test_honest_repeats_within_one_instant_are_all_kept(store, clock):
    for key in "abc":
        await store.commit_turn("chat", [user("ok")], advancement_key=key)

    entries = (await store.read("chat")).entries
    assert [(e.advancement_key, e.message) for e in entries] == [(k, user("ok")) for k in "abc"]
    assert len({entry.id for entry in entries}) == 3


async def test_one_key_sent_many_times_at_once_is_stored_once(store, other):
    for n in range(5):
        results = await asyncio.gather(
            *(
                each.commit_turn("chat", exchange(n), advancement_key=f"turn-{n}")
                for each in [store, other] * 4
            )
        )
        assert sorted(done.status for done in results) == ["committed"] + ["duplicate"] * 7
        assert all(done.entries == results[0].entries for done in results)
    assert len(await stored(store)) == 10


async def test_commits_that_wait_together_keep_the_order_asked(store):
    await asyncio.gather(*(fill(store, 5, key=f"chat-{n}") for n in range(70)))

    expected = [message for n in range(5) for message in exchange(n)]
    for n in range(70):
        assert await stored(store, f"chat-{n}") == expected


async def test_one_refused_commit_does_not_fail_those_that_wait_with_it(store):
    await fill(store, 1)

    outcomes = await asyncio.gather(
        store.commit_turn("a", exchange(1), advancement_key="k"),
        store.commit_turn("chat", exchange(9), advancement_key="turn-0"),
        store.commit_turn("chat", exchange(1), advancement_key="turn-1"),
        store.commit_turn("b", exchange(1), advancement_key="k", after_key="unknown"),
        store.commit_turn("c", exchange(1), advancement_key="k"),
        return_exceptions=True,
    )

    told = [getattr(outcome, "status", type(outcome)) for outcome in outcomes]
    assert told == ["committed", KeyConflict, "committed", TurnConflict, "committed"]
    assert [len(await stored(store, key)) for key in ("a", "b", "c", "chat")] == [2, 0, 2, 4]


async def test_a_cancelled_commit_is_stored_once_by_its_retry(store):
    for n in range(8):
        task = asyncio.create_task(fill(store, 1, start=n))
        for _ in range(n):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        await fill(store, 1, start=n)

    assert await stored(store) == [message for n in range(8) for message in exchange(n)]


async def test_after_key_refuses_a_writer_that_missed_a_turn(store):
    await store.commit_turn("chat", exchange(1), advancement_key="a", after_key="")
    await store.commit_turn("chat", exchange(2), advancement_key="b", after_key="a")
    before = await dump(store)

    for seen in ("", "a", "unknown"):
        with pytest.raises(TurnConflict) as conflict:
            await store.commit_turn("chat", exchange(3), advancement_key="c", after_key=seen)
        assert (conflict.value.expected, conflict.value.actual) == (seen, "b")
    assert await dump(store) == before


async def test_maintenance_never_trips_after_key(store):
    entries = await fill(store, 2)
    await rewrite(store, entries)
    await store.add_note("chat", {"seen": True})
    await store.pin("chat", entries[0].id)
    await compact_and_reset(store, entries)
    await store.retract("chat", from_entry_id=entries[2].id)

    done = await store.commit_turn("chat", exchange(2), advancement_key="k", after_key="turn-1")

    assert done.status == "committed"


async def test_a_turn_that_replaces_another_retracts_it_and_later_ones(store):
    await fill(store, 3)
    await store.commit_turn("chat", exchange("new"), advancement_key="k", replaces="turn-1")
    await fill(store, 1, start=3)
    await store.commit_turn("chat", exchange("new"), advancement_key="k", replaces="turn-1")

    assert await stored(store) == exchange(0) + exchange("new") + exchange(3)
    with pytest.raises(NotFound):
        await store.commit_turn("chat", exchange(4), advancement_key="j", replaces="unknown")


async def test_a_turn_cut_short_is_recorded_as_it_happened(store):
    turn = [user("go"), calls("a", "b", "c"), result("b")]
    await store.commit_turn("chat", turn, advancement_key="k")
    await fill(store, 1)

    assert (await store.window("chat")).messages == turn + exchange(0)
