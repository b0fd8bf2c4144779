import asyncio

import pytest

from tests.support.messages import exchange, reply, user
from tests.support.stores import fill, run_sql
from transcript import InvalidInput, LeaseLost, Replacement, StaleTarget, Unavailable


async def count(turn, lease):
    lease.state.put("keys", [*await lease.state.get("keys", []), turn.advancement_key])


async def state_of(store, name="job"):
    state = store.consumers.state((await store.window("chat")).target, name)
    return {each.name: each.value for each in await state.items()}


async def expire_leases(store):
    await run_sql(store, "UPDATE transcript_consumers SET lease_until = 0")


async def test_each_turn_is_applied_once_and_in_order_across_batches_and_runs(store):
    await fill(store, 300)
    await store.add_note("chat", {"between": "turns"})
    await store.commit_turn("chat", [user("many")] * 700, advancement_key="long")
    await store.consumers.catch_up("chat", "job", count)
    await fill(store, 1, start=300)
    await store.consumers.catch_up("chat", "job", count)
    idle = await store.consumers.catch_up("chat", "job", count)

    keys = [*(f"turn-{n}" for n in range(300)), "long", "turn-300"]
    assert await state_of(store) == {"keys": keys}
    assert not idle.ran and idle.consumer.lag == 0


async def test_a_turn_arrives_whole_with_its_metadata_and_without_what_was_retracted(store):
    stored = await store.commit_turn("chat", exchange(0), advancement_key="a", metadata={"n": 1})
    await store.commit_turn("chat", exchange(1), advancement_key="b")
    await store.retract("chat", from_entry_id=stored.entries[1].id)
    seen = []

    async def apply(turn, _):
        seen.append((turn.advancement_key, turn.messages, turn.metadata))

    await store.consumers.catch_up("chat", "job", apply)

    assert seen == [("a", exchange(0)[:1], {"n": 1})]


async def test_a_failing_turn_is_never_skipped_and_parks_only_its_own_conversation(store):
    await fill(store, 3)
    await fill(store, 3, key="other")

    async def fussy(turn, lease):
        await count(turn, lease)
        if turn.advancement_key == "turn-1" and lease.target.session_key == "chat":
            raise ValueError("cannot \0 \ud83d digest it")

    first = await store.consumers.catch_up("chat", "job", fussy)
    assert isinstance(first.error, ValueError) and first.consumer.backing_off
    assert not (await store.consumers.catch_up("chat", "job", fussy)).ran
    for _ in range(6):
        await store.consumers.catch_up("chat", "job", fussy, eager=True)
    assert (await store.consumers.catch_up("other", "job", fussy)).last.advancement_key == "turn-2"

    [parked] = await store.consumers.failing()
    assert (parked.session_key, parked.parked, parked.failures, parked.lag) == ("chat", True, 5, 4)
    assert "ValueError: cannot" in parked.error
    assert await state_of(store) == {"keys": ["turn-0"]}

    assert await store.consumers.retry("chat", "job")
    await store.consumers.catch_up("chat", "job", count)
    assert await state_of(store) == {"keys": ["turn-0", "turn-1", "turn-2"]}
    assert await store.consumers.failing() == []


async def test_the_outage_of_some_other_store_is_a_failure_like_any(store):
    await fill(store, 1)

    async def cut_off(*_):
        raise Unavailable("down")

    assert (await store.consumers.catch_up("chat", "job", cut_off)).consumer.backing_off


@pytest.mark.parametrize(("suffix", "failures"), [("", 0), ("!", 1)])
async def test_a_job_that_keeps_changing_its_own_source_backs_off(store, suffix, failures):
    async def tag(turn, lease):
        last = turn.entries[-1]
        text = last.message["content"].upper() + suffix
        await lease.rewrite_transcript_entries([Replacement(last.id, reply(text))])
        lease.state.put("tagged", text, source=(last.seq, last.seq))

    await fill(store, 1)
    await store.consumers.catch_up("chat", "job", tag)
    assert (await store.consumers.get("chat", "job")).failures == failures


async def test_a_whole_run_is_not_made_due_again_by_its_own_rewrite(store):
    [_, answer] = await fill(store, 1)

    async def job(lease):
        await lease.rewrite_transcript_entries([Replacement(answer.id, reply("checked"))])

    await store.consumers.run("chat", "job", job)
    assert (await store.consumers.get("chat", "job")).lag == 0


async def test_a_frozen_holder_that_was_overtaken_writes_nothing(store, other):
    entries = await fill(store, 2)
    refused = []

    async def frozen(turn, lease):
        await count(turn, lease)
        if turn.advancement_key == "turn-0":
            assert not (await other.consumers.catch_up("chat", "job", count)).ran
            await expire_leases(other)
            assert (await other.consumers.catch_up("chat", "job", count)).ran
            with pytest.raises(LeaseLost) as error:
                await lease.rewrite_transcript_entries([Replacement(entries[1].id, reply("late"))])
            refused.append(error.value)

    progress = await store.consumers.catch_up("chat", "job", frozen)

    assert refused and progress.error is None and progress.last is None
    assert await state_of(store) == {"keys": ["turn-0", "turn-1"]}
    assert (await store.entry("chat", 2)).revision == 1


async def test_a_lease_is_renewed_while_its_holder_works_and_freed_on_cancellation(store, other):
    await fill(store, 1)
    started = asyncio.Event()

    async def slow(*_):
        started.set()
        await asyncio.Event().wait()

    work = asyncio.create_task(store.consumers.catch_up("chat", "job", slow, lease=1.5))
    await started.wait()
    await asyncio.sleep(1.7)
    assert (await other.consumers.get("chat", "job")).running
    work.cancel()
    await asyncio.wait([work])

    assert (await other.consumers.catch_up("chat", "job", count)).ran


async def derive(turn, lease):
    await count(turn, lease)
    first, last = turn.entries[0].seq, turn.entries[-1].seq
    lease.state.put(f"said/{first}", turn.messages[-1]["content"], source=(first, last))


async def test_a_rewrite_drops_what_was_made_from_it_and_only_that_is_made_again(store):
    entries = await fill(store, 3)
    await store.consumers.catch_up("chat", "job", derive)

    await store.rewrite_transcript_entries("chat", [Replacement(entries[3].id, reply("mended"))])

    assert set(await state_of(store)) == {"keys", "said/1", "said/5"}
    assert (await store.consumers.get("chat", "job")).position == 2
    await store.consumers.catch_up("chat", "job", derive)
    assert await state_of(store) == {
        "keys": ["turn-0", "turn-1", "turn-2"],
        "said/1": "answer 0",
        "said/3": "mended",
        "said/5": "answer 2",
    }


async def test_a_retraction_drops_what_was_made_from_the_hidden_messages(store):
    entries = await fill(store, 3)
    await store.consumers.catch_up("chat", "job", derive)

    await store.retract("chat", from_entry_id=entries[2].id)
    await store.consumers.catch_up("chat", "job", derive)

    assert set(await state_of(store)) == {"keys", "said/1"}


async def test_state_made_from_text_that_has_changed_meanwhile_is_refused(store):
    entries = await fill(store, 2)
    state = store.consumers.state((await store.window("chat")).target, "job")
    await store.rewrite_transcript_entries("chat", [Replacement(entries[1].id, reply("mended"))])

    state.put("untouched", 1, source=(3, 4))
    await state.save()
    state.put("outdated", 1, source=(1, 2))
    with pytest.raises(StaleTarget):
        await state.save()

    assert await state_of(store) == {"untouched": 1}


async def test_a_whole_run_shares_its_owners_state_and_is_not_repeated_until_something_happens(
    store,
):
    await fill(store, 2)

    async def job(lease):
        lease.state.put("runs", await lease.state.get("runs", 0) + 1)
        await lease.state.save()

    assert (await store.consumers.run("chat", "job/nightly", job)).ran
    assert not (await store.consumers.run("chat", "job/nightly", job)).ran
    await store.add_note("chat", {})
    await store.consumers.run("chat", "job/nightly", job)

    assert await state_of(store) == {"runs": 2}


async def test_state_cannot_be_saved_apart_from_the_position_of_a_delivery(store):
    await fill(store, 1)
    progress = await store.consumers.catch_up("chat", "job", lambda _, lease: lease.state.save())
    assert isinstance(progress.error, InvalidInput)


async def test_deleting_a_conversation_takes_its_consumers_and_their_state(store):
    await fill(store, 1)
    await store.consumers.catch_up("chat", "job", count)
    await store.delete("chat")
    await fill(store, 1, start=7)
    await store.consumers.catch_up("chat", "job", count)
    assert await state_of(store) == {"keys": ["turn-7"]}


async def test_due_work_is_narrowed_to_more_keys_than_a_statement_has_parameters(store):
    await store.work.subscribe("job")
    await fill(store, 1)
    await fill(store, 1, key="another")
    keys = [*map(str, range(250_000)), "chat"]

    assert await store.work.due(["job"], among=keys) == [("chat", "job")]
    assert await store.work.due(["job"], among=[]) == []
