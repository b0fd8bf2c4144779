"""Steps of many conversations go to the database together, and each keeps its own outcome."""

import asyncio
import threading
from collections import Counter
from contextlib import ExitStack

import pytest

from tests.support.messages import exchange, reply, user
from tests.support.stores import dump, fill, stored, until
from transcript import Damaged, DraftBusy, KeyConflict, LeaseLost, Store, TurnConflict

KEYS = ["a", "b", "refused", "c", "d"]


async def together(store, writes):
    """SQLite's writer is kept busy until all of them wait, so that it takes them as one batch."""
    if store.backend.name != "sqlite":
        return await asyncio.gather(*writes, return_exceptions=True)
    busy, go = threading.Event(), threading.Event()
    ahead = asyncio.ensure_future(store.backend.write(lambda _: busy.set() or go.wait()))
    try:
        await asyncio.to_thread(busy.wait)
        outcomes = asyncio.gather(*writes, return_exceptions=True)
        await asyncio.sleep(0)
    finally:
        go.set()
    await ahead
    return await outcomes


def assert_only_one_refused(outcomes, error, batches):
    refusals = [type(each) if isinstance(each, Exception) else None for each in outcomes]
    assert refusals == [error if key == "refused" else None for key in KEYS]
    assert [keys for _, keys in batches] == [KEYS]  # and none was run again


@pytest.mark.parametrize("error", [KeyConflict, TurnConflict])
async def test_a_conflict_leaves_the_other_commits_of_its_batch(store, other, batches, error):
    for key in KEYS:
        await fill(store, 2 if key == "refused" else 1, key=key)
    options = {"advancement_key": "turn-1" if error is KeyConflict else "k", "after_key": "turn-0"}
    batches.clear()

    outcomes = await together(store, [store.commit_turn(k, exchange(9), **options) for k in KEYS])

    assert_only_one_refused(outcomes, error, batches)
    assert [getattr(each, "status", None) for each in outcomes].count("committed") == 4
    for key in KEYS:
        assert await stored(other, key) == exchange(0) + exchange(1 if key == "refused" else 9)


async def test_a_busy_draft_leaves_the_other_admissions_of_its_batch(store, other, batches):
    for key in KEYS:
        await fill(store, 1, key=key)
    await other.drafts.admit("refused", [user("theirs")], advancement_key="theirs", lease=600)
    batches.clear()

    admissions = [store.drafts.admit(key, [user(key)], advancement_key="k") for key in KEYS]
    outcomes = await together(store, admissions)

    assert_only_one_refused(outcomes, DraftBusy, batches)
    for key in KEYS:
        said = "theirs" if key == "refused" else key
        assert (await other.drafts.get(key)).messages == [user(said)]


async def test_a_lost_lease_leaves_the_other_steps_of_its_batch(store, other, batches):
    attempts = [await store.drafts.admit(key, [user("go")], advancement_key="k") for key in KEYS]
    await other.drafts.resume("refused", interrupt=True)
    batches.clear()

    outcomes = await together(store, [each.add([reply(each.session_key)]) for each in attempts])

    assert_only_one_refused(outcomes, LeaseLost, batches)
    for key in KEYS:
        added = [] if key == "refused" else [reply(key)]
        assert (await other.drafts.get(key)).messages == [user("go"), *added]


async def start_turns(store, stack, count):
    """They begin one after another, as turns do, and keep their leases while `stack` is open."""
    attempts = []
    for n in range(count):
        attempt = await store.drafts.admit(str(n), [user("go")], advancement_key="k", lease=0.6)
        stack.enter_context(attempt.renewing())
        attempts.append(attempt)
    return attempts


def renewals(batches):
    return Counter(key for name, keys in batches if name == "Renew" for key in keys)


async def until_renewed(batches, attempts, times):
    async def renewed():
        counts = renewals(batches)
        return all(counts[each.session_key] >= times for each in attempts)

    await until(renewed)


async def test_postgresql_renews_the_leases_of_many_turns_in_few_statements(postgres_url, batches):
    async with Store.open(postgres_url) as store:
        with ExitStack() as stack:
            attempts = await start_turns(store, stack, 150)
            batches.clear()
            await until_renewed(batches, attempts, 2)

    assert len(batches) <= 12


async def test_one_lost_lease_is_given_up_and_the_others_are_kept(store, other, batches):
    async def leases():
        return [row.lease_until for row in (await dump(other))["transcript_drafts"]]

    with ExitStack() as stack:
        lost, *kept = await start_turns(store, stack, 10)
        await other.drafts.resume(lost.session_key, interrupt=True, lease=600)
        theirs, *before = await leases()
        batches.clear()
        await until_renewed(batches, kept, 4)
        still_theirs, *after = await leases()

    assert still_theirs == theirs and renewals(batches)[lost.session_key] <= 1
    assert all(new > old for old, new in zip(before, after, strict=True))
    assert {(await each.commit()).status for each in kept} == {"committed"}
    with pytest.raises(LeaseLost):
        await lost.commit()


async def test_damage_that_one_step_meets_does_not_fail_the_next(store):
    await fill(store, 1)
    damage = "UPDATE transcript_entries SET body = '{' WHERE seq = 1"
    await store.backend.write(lambda connection: connection.exec_driver_sql(damage).close())

    retry, new = await together(
        store,
        [store.commit_turn("chat", exchange(n), advancement_key=f"turn-{n}") for n in (0, 1)],
    )

    assert isinstance(retry, Damaged)
    assert getattr(new, "status", new) == "committed"


async def test_a_lease_is_kept_until_the_last_block_that_renews_it_ends(store, batches):
    attempt = await store.drafts.admit("chat", [user("go")], advancement_key="k", lease=0.3)
    with attempt.renewing():
        with attempt.renewing():
            pass
        await until_renewed(batches, [attempt], 2)


@pytest.mark.parametrize("step", ["Commit", "Admit"])
async def test_first_turns_create_their_conversations_in_one_batch(store, other, batches, step):
    write = store.commit_turn if step == "Commit" else store.drafts.admit
    assumed = {key: "earlier" if key == "refused" else None for key in KEYS}

    outcomes = await together(
        store, [write(k, [user(k)], advancement_key="k", after_key=assumed[k]) for k in KEYS]
    )

    assert_only_one_refused(outcomes, TurnConflict, batches)
    rows = (await dump(other))["transcript_conversations"]
    assert sorted(row.session_key for row in rows) == ["a", "b", "c", "d"]
    assert all(row.session_id == f"0-{row.nonce:x}" for row in rows)


async def test_a_step_that_misses_uses_up_no_id_of_a_conversation(store):
    for _ in range(3):
        await store.commit_turn("first", exchange(0), advancement_key="k")
    await store.commit_turn("second", exchange(0), advancement_key="k")

    first, second = sorted(row.id for row in (await dump(store))["transcript_conversations"])
    assert second == first + 1
