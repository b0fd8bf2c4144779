"""Reads that span several packs, whatever falls at their edges."""

import random

import pytest

from tests.support.messages import user
from tests.support.stores import fill, messages_of, run_sql
from transcript import Damaged, limits

ODD = ["\t\r", "null", '"}\n{"', "\0", "半个", "x" * 70_000]


@pytest.fixture(params=["", "\ud83d"], ids=["valid text", "a lone surrogate"])
async def history(request, store):
    chance = random.Random(0)
    texts = [f"{n} {chance.choice(ODD) if chance.random() < 0.05 else ''}" for n in range(2_600)]
    texts[700] += request.param
    messages = [user(text) for text in texts]
    for start in range(0, len(messages), 100):
        key = f'"{start}"\n,é'
        await store.commit_turn("chat", messages[start : start + 100], advancement_key=key)
        await store.add_note("chat", {})
    return messages


@pytest.mark.parametrize("newest_first", [False, True])
async def test_long_pages_hold_what_short_ones_do(store, history, newest_first, monkeypatch):
    async def pages(limit):
        found, cursor, more = [], None, True
        while more:
            page = await store.read("chat", cursor, limit=limit, newest_first=newest_first)
            found.append(page.entries)
            cursor, more = page.cursor, page.has_more
        return found

    short = [entry for page in await pages(50) for entry in page]
    assert messages_of(short) == history[:: -1 if newest_first else 1]
    assert await pages(1000) == [short[:1000], short[1000:2000], short[2000:]]
    assert await pages(2600) == [short]

    monkeypatch.setattr(limits, "PAGE_BYTES", 60_000)  # so that more bodies come on their own
    assert [entry for page in await pages(2600) for entry in page] == short


async def test_a_long_window_is_the_same_cold_and_warm_and_shares_nothing(store, history):
    entries = (await store.read("chat", limit=2600)).entries
    for _ in range(3):
        window = await store.window("chat")
        assert window.messages == history
        assert window.entries == entries
        for message in window.messages:
            message.clear()


@pytest.mark.parametrize(
    "body", ['{"a":1} {"b":2}', '{"a":1}\t\r{"b":2}', "", '{"a":', "[1]", "null"]
)
async def test_a_damaged_body_never_shifts_its_neighbours(store, body):
    await store.commit_turn("chat", [user(str(n)) for n in range(300)], advancement_key="k")
    escaped = body.replace(":", r"\:")
    await run_sql(store, f"UPDATE transcript_entries SET body = '{escaped}' WHERE seq = 100")

    with pytest.raises(Damaged):
        await store.read("chat")


@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize("limit", [64, 100, 299, 1000])
async def test_pages_are_full_across_long_runs_of_hidden_entries(store, newest_first, limit):
    def hundred(turn):
        return [user(f"{turn}.{n}") for n in range(100)]

    shown = []
    for start in (0, 10):
        entries = await fill(store, 9, make=hundred, start=start)
        await store.retract("chat", from_entry_id=entries[150].id)
        await store.add_note("chat", {})
        shown += entries[:150]

    pages = [await store.read("chat", limit=limit, newest_first=newest_first)]
    while pages[-1].has_more:
        cursor = pages[-1].cursor
        pages.append(await store.read("chat", cursor, limit=limit, newest_first=newest_first))

    assert [each for page in pages for each in page.entries] == shown[:: -1 if newest_first else 1]
    assert all(len(page.entries) == limit for page in pages[:-1])
    assert (await store.window("chat", last=limit)).entries == shown[-limit:]


@pytest.mark.parametrize("newest_first", [False, True])
async def test_a_head_far_past_the_log_is_not_approached_run_by_run(store, answers, newest_first):
    entries = await fill(store, 50)
    await run_sql(store, "UPDATE transcript_conversations SET head_seq = 1000000")
    answers.clear()

    page = await store.read("chat", limit=1000, newest_first=newest_first)

    assert page.entries == entries[:: -1 if newest_first else 1]
    assert len(answers) < 10
