"""What the store answers for the inspector: places in time, and forks."""

from datetime import UTC, datetime

import pytest

from tests.support.stores import fill
from transcript import InvalidInput


def at(seconds):
    return datetime.fromtimestamp(seconds, UTC)


async def test_a_moment_leads_to_the_last_entry_made_by_then(store, clock):
    ends = {}
    for number in range(7):
        clock.seconds = 1000 + 10 * number
        ends[clock.seconds] = (await fill(store, 1, start=number))[-1].seq

    assert await store.seq_at("chat", at(999)) == await store.seq_at("none", at(2000)) == 0
    for seconds, seq in ends.items():
        assert await store.seq_at("chat", at(seconds)) == seq
        assert await store.seq_at("chat", at(seconds + 9)) == seq
    with pytest.raises(InvalidInput, match="time zone"):
        await store.seq_at("chat", datetime(2026, 1, 1))


async def test_an_event_stamped_later_than_what_follows_does_not_mislead(store, clock):
    for clock.seconds in (10, 20, 30):
        last = (await fill(store, 1, start=clock.seconds))[-1]
        if clock.seconds == 10:
            clock.seconds = 9000
            for _ in range(20):
                await store.add_note("chat", {})

    assert await store.seq_at("chat", at(30)) == last.seq


async def test_a_listing_keeps_to_the_conversations_that_span_a_period(store, clock):
    for number, (clock.seconds, key) in enumerate([(10, "a"), (20, "b"), (30, "c"), (40, "b")]):
        await fill(store, 1, key=key, start=number)

    async def keys(**period):
        return [item.session_key for item in (await store.conversations(**period)).items]

    assert await keys(since=at(30)) == ["b", "c"]
    assert await keys(until=at(30)) == ["b", "a"]
    assert await keys(since=at(25), until=at(26)) == ["b"]


async def test_forks_are_listed_newest_first(store):
    await fill(store, 1)
    for parent, child in [("chat", "one"), ("chat", "two"), ("one", "deeper")]:
        await store.fork(parent, child)

    assert [fork.session_key for fork in await store.forks("chat")] == ["two", "one"]
    assert await store.forks("two") == await store.forks("none") == []


async def test_notes_stamped_earlier_than_the_messages_before_them_do_not_mislead(store, clock):
    for clock.seconds in (10, 20, 30):
        await fill(store, 1, start=clock.seconds)
    for clock.seconds in [*range(10, 30), 40]:
        await store.add_note("chat", {})

    assert [await store.seq_at("chat", at(seconds)) for seconds in (25, 30, 40)] == [4, 26, 27]
