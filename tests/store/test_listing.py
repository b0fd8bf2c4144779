from itertools import count
from random import Random

import pytest

from tests.support.messages import reply, user
from tests.support.stores import fill
from transcript import InvalidCursor
from transcript.log import conversations


def keys(listing):
    return [item.session_key for item in listing.items]


async def slow_draft(store, clock):
    """Writes to a, b and c, opens a draft in a, then writes to d."""
    await write(store, clock, "abc")
    clock.seconds += 1
    attempt = await store.drafts.admit("a", [user("slow")], advancement_key="k")
    await write(store, clock, "d")
    return attempt


async def rest(store, page, limit=2):
    """The keys of this page and of all that follow it."""
    found = keys(page)
    while page.has_more:
        page = await store.conversations(cursor=page.cursor, limit=limit)
        found += keys(page)
    return found


async def write(store, clock, names, *, start=0, tick=1):
    for name in names:
        clock.seconds += tick
        await fill(store, 1, key=name, start=start)


async def test_conversations_are_listed_last_written_first_with_their_totals(store, clock):
    await write(store, clock, "abc")
    await write(store, clock, "a", start=1)
    await store.add_note("a", {"n": 1})

    listing = await store.conversations()

    first = listing.items[0]
    assert (keys(listing), listing.has_more) == (["a", "c", "b"], False)
    assert (first.entries, first.messages, first.turns) == (5, 4, 2)
    assert (first.updated_at - first.created_at).total_seconds() == 3
    assert first == await store.conversation("a")


async def test_paging_neither_skips_nor_repeats_when_times_tie_and_the_clock_steps_back(
    store, clock
):
    await write(store, clock, "abcdefghij", tick=0)
    await write(store, clock, "kl", tick=-3600)

    assert await rest(store, await store.conversations(limit=3), 3) == list("jihgfedcbakl")


async def test_a_conversation_written_to_while_paging_is_listed_once(store, clock):
    await write(store, clock, "abcdef")
    first = await store.conversations(limit=2)

    await write(store, clock, ["a", "f", "c", "new"], start=1)
    await store.reset("d")
    await store.delete("b")

    assert await rest(store, first) == list("fedca")


async def test_a_conversation_whose_draft_commits_while_paging_is_not_skipped(store, clock):
    attempt = await slow_draft(store, clock)
    first = await store.conversations(limit=2)

    clock.seconds += 1
    await attempt.commit([reply("at last")])

    assert await rest(store, first) == list("dcab")


async def test_a_fork_written_to_while_paging_is_not_repeated(store, clock):
    await write(store, clock, "abc")
    clock.seconds += 1
    await store.fork("a", "fork")
    first = await store.conversations(limit=2)

    await write(store, clock, ["fork"], start=1)
    await store.fork("a", "later")

    assert await rest(store, first) == ["fork", "c", "b", "a"]


async def test_a_prefix_is_literal_text(store):
    names = ["a%", "a%b", "a_", "ab", "A", "é/1", "\ud7ff1", "\ue000", "\U0010ffff", "a\U0010ffffz"]
    for name in names:
        await fill(store, 1, key=name)

    for prefix in ["", "a", "a%", "a_", "é", "\ud7ff", "\U0010ffff", "a\U0010ffff", "none"]:
        found = keys(await store.conversations(prefix=prefix))
        assert sorted(found) == sorted(name for name in names if name.startswith(prefix))


async def test_a_cursor_of_another_listing_is_refused(store):
    await fill(store, 1)
    foreign = [(await store.conversations(prefix="c")).cursor, (await store.read("chat")).cursor]

    for cursor in [*foreign, "", "junk", 1]:
        with pytest.raises(InvalidCursor):
            await store.conversations(cursor=cursor)


async def test_writes_after_the_clock_steps_back_are_neither_skipped_nor_repeated(store, clock):
    await write(store, clock, "abcdef")
    first = await store.conversations(limit=2)

    await write(store, clock, "a", start=1, tick=0)  # in among those listed
    await write(store, clock, "f", start=1, tick=-3600)  # below those still to come

    assert await rest(store, first) == list("feadcb")


async def test_an_old_draft_that_is_aborted_while_paging_is_not_skipped(store, clock):
    attempt = await slow_draft(store, clock)
    first = await store.conversations(limit=2)

    await attempt.abort()

    assert await rest(store, first) == list("dcab")


@pytest.mark.parametrize("seed", range(3))
async def test_a_long_listing_has_each_once_under_any_writes_and_a_bounded_cursor(
    store, clock, monkeypatch, seed
):
    monkeypatch.setattr(conversations, "RECENT", 6)
    names, chance = [f"chat-{n}" for n in range(30)], Random(seed)
    await write(store, clock, names)
    page, found, turns = await store.conversations(limit=2), [], count(1)
    while page.items:
        found += keys(page)
        assert page.has_more == (len(found) < 30) and page.cursor.count("-") < 6
        for name in [*chance.sample(names, 3), f"new-{len(found)}"]:
            await write(store, clock, [name], start=next(turns), tick=chance.randint(-30, 30))
        page = await store.conversations(cursor=page.cursor, limit=2)

    assert sorted(found) == sorted(names)
    assert found[6:] == sorted(found[6:], key=names.index, reverse=True)


async def test_a_huge_number_is_refused_as_a_cursor(store):
    with pytest.raises(InvalidCursor):
        await store.conversations(cursor=10**5000)
