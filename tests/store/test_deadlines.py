"""Setting a clock back leaves every stored deadline that much further ahead."""

import pytest

from tests.support.messages import user
from tests.support.stores import fill, run_sql
from transcript import DraftBusy, LeaseLost
from transcript.consumers import positions
from transcript.consumers.positions import Claiming

DAYS = 3 * 86_400


async def set_the_clock_back(store, seconds):
    later = round(seconds * 10**6)
    await run_sql(
        store,
        f"UPDATE transcript_drafts SET lease_until = lease_until + {later}",
        f"UPDATE transcript_consumers SET due_at = due_at + {later}",
        f"UPDATE transcript_consumers SET lease_until = lease_until + {later} WHERE token <> 0",
    )


async def test_a_dead_attempt_does_not_keep_its_draft_for_as_long_as_the_clock_went_back(store):
    dead = await store.drafts.admit("chat", [user("go")], advancement_key="k")
    await set_the_clock_back(store, DAYS)

    await store.drafts.resume("chat")

    with pytest.raises(LeaseLost):
        await dead.renew()


@pytest.mark.parametrize(("seconds", "renewed"), [(0.5, False), (DAYS, True)])
async def test_a_lease_outlasts_a_small_correction_and_once_renewed_any(store, seconds, renewed):
    attempt = await store.drafts.admit("chat", [user("go")], advancement_key="k", lease=600)
    await set_the_clock_back(store, seconds)
    if renewed:
        await attempt.renew()

    with pytest.raises(DraftBusy):
        await store.drafts.resume("chat")


async def test_work_that_was_due_stays_due_when_the_clock_goes_back(store):
    await fill(store, 1)
    await store.work.subscribe("job")
    await set_the_clock_back(store, DAYS)

    assert await store.work.due(["job"]) == [("chat", "job")]


async def test_a_dead_consumer_does_not_keep_its_lease_for_as_long_as_the_clock_went_back(store):
    await fill(store, 1)
    await store.backend.step(positions.CLAIM, Claiming("chat", "job", 7, 600 * 10**6, False, True))
    assert (await store.consumers.get("chat", "job")).running
    assert await store.work.due(["job"]) == []

    await set_the_clock_back(store, DAYS)

    assert not (await store.consumers.get("chat", "job")).running
    assert await store.work.due(["job"]) == [("chat", "job")]
