import asyncio

import pytest

from tests.support.messages import calls, exchange, reply, result, user
from tests.support.stores import dump, fill, messages_of, stored, until
from transcript import (
    Conflict,
    DraftBusy,
    InvalidInput,
    KeyConflict,
    LeaseLost,
    NotFound,
    TurnConflict,
)

INPUT = [user("go")]


def admit(store, key="k", conversation="chat", lease=600, **options):
    return store.drafts.admit(conversation, INPUT, advancement_key=key, lease=lease, **options)


async def until_idle(store):
    async def idle():
        draft = await store.drafts.get("chat")
        return draft is None or not draft.running

    await until(idle)


async def test_a_draft_is_durable_and_unseen_until_it_commits_whole(store, other):
    attempt = await admit(store, metadata={"by": 7}, pinned=[0])
    await attempt.add([calls("a")])
    await attempt.add([result("a")])

    draft = await other.drafts.get("chat")
    assert draft.messages == attempt.messages == [*INPUT, calls("a"), result("a")]
    assert (draft.advancement_key, draft.metadata, draft.running) == ("k", {"by": 7}, True)
    assert await stored(other) == (await other.window("chat")).messages == []
    [listed] = (await other.conversations()).items
    assert (listed.session_key, listed.entries) == ("chat", 0)

    done = await attempt.commit([reply("done")])

    assert done.messages == (await other.window("chat")).messages
    assert done.messages == [*draft.messages, reply("done")]
    assert done.entries == (await other.read("chat")).entries
    assert [entry.pinned for entry in done.entries] == [True, False, False, False]
    assert (await other.turn("chat", "k")).metadata == {"by": 7}
    assert await other.drafts.get("chat") is None
    assert await attempt.commit() == await attempt.abort() == done


async def test_a_step_is_idempotent_by_position(store):
    attempt = await admit(store)
    await attempt.add([calls("a")], position=1)
    await attempt.add([calls("a")], position=1)
    await attempt.add([calls("a"), result("a")], position=1)

    with pytest.raises(Conflict, match="position 1"):
        await attempt.add([calls("b")], position=1)
    with pytest.raises(InvalidInput):
        await attempt.add([reply("gap")], position=4)
    expected = [*INPUT, calls("a"), result("a")]
    assert (await store.drafts.get("chat")).messages == attempt.messages == expected


async def test_steps_added_at_once_all_land(store):
    attempt = await admit(store)
    steps = [result(str(n)) for n in range(8)]

    await asyncio.gather(*(attempt.add([step]) for step in steps))

    assert (await store.drafts.get("chat")).messages == INPUT + steps


async def test_a_running_draft_keeps_other_attempts_and_turns_out(store, other):
    await admit(store)

    for call in (admit(other), admit(other, "j"), other.drafts.resume("chat")):
        with pytest.raises(DraftBusy) as busy:
            await call
        assert (busy.value.advancement_key, busy.value.retryable) == ("k", True)


async def test_of_many_admissions_at_once_one_wins(store, other):
    outcomes = await asyncio.gather(
        *(admit(each, str(n)) for n, each in enumerate([store, other] * 3)), return_exceptions=True
    )
    assert sorted(type(each).__name__ for each in outcomes) == ["Attempt"] + ["DraftBusy"] * 5


@pytest.mark.parametrize("how", ["expiry", "release", "interrupt"])
async def test_an_attempt_that_was_taken_over_can_write_no_more(store, other, how):
    old = await admit(store, lease=0.01 if how == "expiry" else 600)
    await old.add([calls("a")])
    if how == "release":
        await old.release()
    if how == "expiry":
        await until_idle(store)

    new = await admit(other, interrupt=how == "interrupt")

    before = await dump(store)
    for write in (old.add([result("a")]), old.renew(), old.commit(), old.abort(), old.discard()):
        with pytest.raises(LeaseLost):
            await write
    await old.release()
    assert await dump(store) == before
    assert (await new.commit([result("a")])).messages == [*INPUT, calls("a"), result("a")]


async def test_an_attempt_whose_lease_ran_out_goes_on_if_nobody_took_over(store):
    attempt = await admit(store, lease=0.01)
    await until_idle(store)
    assert (await attempt.commit([reply("late")])).status == "committed"


async def test_renewing_extends_the_lease(store):
    attempt = await admit(store)
    [before] = (await dump(store))["transcript_drafts"]
    await asyncio.sleep(0.01)
    await attempt.renew()
    [after] = (await dump(store))["transcript_drafts"]
    assert after.lease_until > before.lease_until


async def test_a_retry_of_a_committed_turn_renews_no_lease(store):
    await (await admit(store, "done")).commit()
    await (await admit(store, "waiting")).release()
    before = (await dump(store))["transcript_drafts"]

    with (await admit(store, "done", lease=0.03)).renewing():
        await asyncio.sleep(0.1)

    assert (await dump(store))["transcript_drafts"] == before


@pytest.mark.parametrize("interrupt", [False, True])
async def test_a_new_turn_aborts_the_draft_before_it_into_the_log(store, interrupt):
    old = await admit(store, "old")
    await old.add([calls("a")])
    if not interrupt:
        await old.release()

    new = await admit(store, "new", after_key="", interrupt=interrupt)
    late = await old.commit([result("a")])
    await new.commit()

    entries = (await store.read("chat")).entries
    marks = [(entry.advancement_key, entry.aborted) for entry in entries]
    assert marks == [("old", True), ("old", True), ("new", False)]
    assert (late.status, late.differs, late.entries) == ("duplicate", True, entries[:2])


async def test_an_abort_commits_the_draft_as_it_stands_marked_and_still_replaces(store):
    await fill(store, 1)
    attempt = await admit(store, replaces="turn-0")
    await attempt.add([calls("a", "b"), result("a")])

    done = await attempt.abort()

    assert [entry.aborted for entry in done.entries] == [True] * 3
    assert (await store.read("chat")).entries == done.entries
    assert await store.drafts.get("chat") is None
    with pytest.raises(LeaseLost):
        await attempt.add([result("b")])


async def test_a_discard_leaves_nothing_and_frees_the_key(store):
    attempt = await admit(store)
    await attempt.discard()
    await attempt.discard()

    assert await store.drafts.get("chat") is await store.conversation("chat") is None
    with pytest.raises(LeaseLost):
        await attempt.commit()
    assert (await store.commit_turn("chat", exchange(1), advancement_key="k")).status == "committed"


async def test_admitting_or_resuming_a_committed_key_is_done_at_once(store):
    done = await store.commit_turn("chat", [*INPUT, reply("done")], advancement_key="k")

    for attempt in (await admit(store), await store.drafts.resume("chat", advancement_key="k")):
        assert (attempt.result.status, attempt.result.differs) == ("duplicate", False)
        assert attempt.messages == done.messages
    assert await store.drafts.get("chat") is None


async def test_the_key_of_a_draft_cannot_be_used_for_another_input(store):
    await (await admit(store)).release()

    with pytest.raises(KeyConflict):
        await store.drafts.admit("chat", [user("other")], advancement_key="k")
    with pytest.raises(KeyConflict):
        await store.commit_turn("chat", [user("other")], advancement_key="k")
    assert (await store.drafts.get("chat")).messages == INPUT


async def test_a_whole_turn_removes_its_own_draft_and_no_other(store):
    await admit(store)
    await fill(store, 1)
    assert (await store.drafts.get("chat")).advancement_key == "k"

    await store.commit_turn("chat", [*INPUT, reply("done")], advancement_key="k")
    assert await store.drafts.get("chat") is None


async def test_after_key_is_checked_on_admission_and_again_on_commit(store):
    await fill(store, 1)
    with pytest.raises(TurnConflict):
        await admit(store, after_key="")
    attempt = await admit(store, after_key="turn-0")
    await fill(store, 1, start=1)

    with pytest.raises(TurnConflict):
        await attempt.commit()
    assert (await store.drafts.get("chat")).messages == INPUT


async def test_a_replaced_turn_stays_until_its_replacement_commits(store):
    entries = await fill(store, 3)
    with pytest.raises(NotFound):
        await admit(store, replaces="unknown")
    await (await admit(store, replaces="turn-1")).release()
    assert await stored(store) == messages_of(entries)

    await (await store.drafts.resume("chat")).commit()

    assert await stored(store) == exchange(0) + INPUT


async def test_resuming_needs_a_draft(store):
    await fill(store, 1)
    await admit(store, conversation="busy")
    for key, turn in [("unwritten", None), ("chat", None), ("busy", "another")]:
        with pytest.raises(NotFound):
            await store.drafts.resume(key, advancement_key=turn)


async def test_a_draft_outlasts_a_compaction_but_not_a_reset_or_a_delete(store):
    await fill(store, 1)
    attempt = await admit(store, "a")
    await store.create_successor("chat", summary="so far")
    await attempt.commit()
    assert (await store.window("chat")).messages == INPUT

    attempt = await admit(store, "b")
    await store.reset("chat")
    assert (await attempt.commit([reply("late")])).entries[0].aborted
    assert (await store.window("chat")).messages == []

    attempt = await admit(store, "c")
    await store.delete("chat")
    with pytest.raises(LeaseLost):
        await attempt.commit()
    assert not any((await dump(store)).values())


async def test_a_cancelled_admission_gives_its_lease_back(store):
    admitting = asyncio.create_task(admit(store))
    await asyncio.sleep(0)
    admitting.cancel()

    await until(lambda: store.drafts.get("chat"))
    await until_idle(store)
    assert admitting.cancelled()
    assert (await admit(store)).messages == INPUT


@pytest.mark.parametrize("cancelled", ["admission", "release"])
async def test_a_retry_just_after_a_cancellation_does_not_meet_its_own_lease(store, cancelled):
    for conversation in "abcde":
        first = admit(store, conversation=conversation)
        task = asyncio.create_task(first if cancelled == "admission" else (await first).release())
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])

        attempt = await admit(store, conversation=conversation)

        assert (await attempt.commit()).messages == INPUT


async def test_a_release_behind_a_cancelled_commit_keeps_the_receipt(store):
    attempt = await admit(store)
    committing = asyncio.create_task(attempt.commit([reply("done")]))
    await asyncio.sleep(0)
    committing.cancel()

    await attempt.release()

    assert attempt.result.status == "committed" and not attempt.stopped


async def test_a_discard_ends_the_writing_of_emitted_text(store):
    attempt = await admit(store)
    attempt.emitter()("So far")

    async def emitting(wanted):
        return bool(store.drafts._emitters._open) == wanted

    await until(lambda: emitting(True))
    await attempt.discard()
    await until(lambda: emitting(False))


async def test_a_cancelled_step_is_stored_once_by_its_retry(store):
    attempt = await admit(store)
    steps = [reply(str(n)) for n in range(6)]
    for n, step in enumerate(steps, 1):
        adding = asyncio.create_task(attempt.add([step], position=n))
        for _ in range(n * 2):
            await asyncio.sleep(0)
        adding.cancel()
        await asyncio.wait([adding])
        await attempt.add([step], position=n)

    assert (await store.drafts.get("chat")).messages == attempt.messages == INPUT + steps


async def test_drafts_are_listed_by_key_in_pages(store):
    for key in ("b/2", "a", "b/1", "b/3"):
        await admit(store, conversation=key)

    async def keys(**options):
        return [draft.session_key for draft in await store.drafts.list(**options)]

    assert await keys() == ["a", "b/1", "b/2", "b/3"]
    assert await keys(prefix="b/", after="b/1", limit=1) == ["b/2"]
