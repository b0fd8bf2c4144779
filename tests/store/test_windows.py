import asyncio
import gc
import itertools
import sqlite3
import threading
import tracemalloc
from contextlib import closing

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.messages import calls, exchange, reply, result, tool_turn, user
from tests.support.stores import fill, messages_of
from transcript import InvalidInput, NotFound, Replacement, Store
from transcript.messages import count_tokens, links_of, pair
from transcript.windows import tails, window

SYSTEM = {"role": "system", "content": "Be brief."}
THOUGHT = {"type": "reasoning", "summary": []}


async def test_last_takes_the_newest_messages(store):
    entries = await fill(store, 50)

    for last in (0, 3, 99, 1, 100, 2**62, None):
        window = await store.window("chat", last=last)
        expected = entries if last is None else entries[max(0, 100 - last) :]
        assert (window.entries, window.messages) == (expected, messages_of(expected))
        assert (window.complete, window.last_key) == (len(expected) == 100, "turn-49")


async def test_a_budget_takes_all_that_fits_with_the_summary_counted(store):
    entries = await fill(store, 6)
    await store.create_successor("chat", summary="so far", first_kept_entry_id=entries[2].id)
    summary = (await store.window("chat", last=0)).tokens
    four = summary + sum(map(count_tokens, messages_of(entries[-4:])))

    exact = await store.window("chat", token_budget=four)

    assert (exact.entries, exact.tokens, await exact.count()) == (entries[-4:], four, four)
    assert (await store.window("chat", token_budget=four - 1)).entries == entries[-3:]
    assert (await store.window("chat", token_budget=four, last=2)).entries == entries[-2:]
    assert (await store.window("chat", token_budget=2**62)).entries == entries[2:]
    with pytest.raises(InvalidInput, match="summary alone"):
        await store.window("chat", token_budget=summary - 1)


async def test_the_counter_is_replaceable_and_counts_each_message_once_off_the_loop(location):
    threads = []

    def one_each(message):
        threads.append(threading.current_thread())
        return 1

    async with Store.open(location, token_counter=one_each) as store:
        entries = await fill(store, 300, make=lambda n: [user(f"{n} {'x' * 2000}")])
        for _ in range(2):
            window = await store.window("chat", token_budget=250)
            assert (window.entries, window.tokens) == (entries[-250:], 250)
        assert (await store.window("chat", token_budget=9, before_key="turn-0")).entries == []

    assert len(threads) == 251
    assert threading.current_thread() not in threads


async def test_parallel_calls_and_their_results_are_in_or_out_together(store):
    ids = [str(n) for n in range(100)]  # far more than is read beyond a window at first
    turn = [user("go"), calls(*ids), *map(result, ids), reply("done")]
    await store.commit_turn("chat", turn, advancement_key="k")
    budget = sum(map(count_tokens, turn[1:]))

    for last in (2, 50, 101):
        assert (await store.window("chat", last=last)).messages == turn[-1:]
    assert (await store.window("chat", last=102)).messages == turn[1:]
    assert (await store.window("chat", token_budget=budget - 1)).messages == turn[-1:]
    assert (await store.window("chat", token_budget=budget)).messages == turn[1:]


async def test_a_call_id_that_every_turn_reuses_pairs_within_its_own_turn(store):
    messages = messages_of(await fill(store, 3, make=tool_turn))

    found = [(await store.window("chat", last=last)).messages for last in range(1, 13)]

    assert found == [messages[-n:] for n in (1, 1, 3, 4, 5, 5, 7, 8, 9, 9, 11, 12)]


def whole_cuts(messages):
    """Every position that nothing reaches across, worked out from the whole conversation."""
    links = [links_of(message) for message in messages]
    ties = [(call, answer) for (call, _), answer in pair(links).answers.items()]
    ties += [(index, index + 1) for index, each in enumerate(links[:-1]) if each.leads]
    return [cut for cut in range(len(links) + 1) if not any(a < cut <= b for a, b in ties)]


SHAPES = [user("u"), reply("r"), THOUGHT, calls("a"), calls("b"), calls("a", "b")]
SHAPES += [result("a"), result("b"), user([{"type": "tool_result", "tool_use_id": "a"}])]


async def test_no_window_or_successor_splits_a_group_wherever_it_is_cut(store, monkeypatch):
    monkeypatch.setattr(window, "_SLACK", 1)  # so that short conversations are read in pieces
    loop, keys = asyncio.get_running_loop(), map(str, itertools.count())

    async def check(messages, kept):
        key, cuts = next(keys), whole_cuts(messages)
        entries = (await store.commit_turn(key, messages, advancement_key="k")).entries
        for asked in reversed(range(len(messages) + 1)):
            expected = messages[min(cut for cut in cuts if cut >= asked) :]
            budget = sum(map(count_tokens, messages[asked:]))
            assert (await store.window(key, last=len(messages) - asked)).messages == expected
            assert (await store.window(key, token_budget=budget)).messages == expected
        kept %= len(messages)
        await store.create_successor(key, summary="s", first_kept_entry_id=entries[kept].id)
        expected = messages[max(cut for cut in cuts if cut <= kept) :]
        assert (await store.window(key)).messages == expected

    @settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=40,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(st.sampled_from(SHAPES), min_size=6, max_size=16), st.integers(0, 15))
    def run(messages, kept):
        asyncio.run_coroutine_threadsafe(check(messages, kept), loop).result()

    await asyncio.to_thread(run)


async def test_pinned_and_system_messages_outlast_compactions_but_not_a_reset(store):
    opening = [SYSTEM, user("rule"), reply("noted")]
    done = await store.commit_turn("chat", opening, advancement_key="k", pinned=[1])
    assert (await store.window("chat")).pinned == []
    assert (await store.window("chat", last=1)).pinned == done.entries[:2]
    for n in range(3):
        await fill(store, 1, start=n)
        await store.create_successor("chat", summary=f"summary {n}")
    assert (await store.window("chat")).pinned == done.entries[:2]

    await store.pin("chat", done.entries[1].id, pinned=False)
    await store.pin("chat", done.entries[2].id)
    assert messages_of((await store.window("chat")).pinned) == [SYSTEM, reply("noted")]

    await store.reset("chat")
    assert (await store.window("chat")).pinned == []


async def test_of_very_many_system_messages_the_first_and_the_newest_stand(store, other):
    entries = await fill(store, 100, make=lambda _: [SYSTEM])
    await store.window("chat", last=0)
    entries += await fill(store, 100, make=lambda _: [SYSTEM], start=100)

    expected = entries[: tails.SYSTEM_MESSAGES] + entries[-tails.SYSTEM_MESSAGES :]
    assert (await store.window("chat", last=0)).pinned == expected
    assert (await other.window("chat", last=0)).pinned == expected


async def test_before_key_gives_the_window_that_retracting_the_turn_leaves(store):
    entries = await fill(store, 5)
    await store.pin("chat", entries[6].id)
    await store.create_successor("chat", summary="early", first_kept_entry_id=entries[2].id)
    await store.create_successor("chat", summary="late", first_kept_entry_id=entries[8].id)

    for n, summary in [(4, "late"), (2, "early"), (1, "early"), (0, None)]:
        foreseen = await store.window("chat", before_key=f"turn-{n}")
        await store.retract("chat", from_entry_id=entries[2 * n].id)
        left = await store.window("chat")
        assert foreseen.summary == left.summary == summary
        assert (foreseen.entries, foreseen.pinned) == (left.entries, left.pinned)
    with pytest.raises(NotFound):
        await store.window("chat", before_key="unknown")


async def test_a_cached_window_shows_every_change_that_another_store_makes(store, other):
    entries = await fill(other, 4)

    async def delete_and_fill_to_the_same_length():
        length = (await other.conversation("chat")).entries
        await other.delete("chat")
        await other.commit_turn("chat", [user("new")] * length, advancement_key="k")

    changes = [
        lambda: fill(other, 1, start=4),
        lambda: other.add_note("chat", {"a": 1}),
        lambda: other.rewrite_transcript_entries("chat", [Replacement(entries[6].id, user("x"))]),
        lambda: other.restore("chat", entries[6].id),
        lambda: other.create_successor("chat", summary="s", first_kept_entry_id=entries[4].id),
        lambda: other.pin("chat", entries[0].id),
        lambda: other.retract("chat", from_entry_id=entries[3].id),
        lambda: other.commit_turn("chat", [SYSTEM] * 300, advancement_key="many"),
        lambda: other.commit_turn("chat", exchange(9), advancement_key="k", replaces="many"),
        lambda: other.reset("chat"),
        delete_and_fill_to_the_same_length,
        lambda: other.delete("chat"),
    ]
    seen = (await store.window("chat", token_budget=500)).to_json()
    for change in changes:
        await change()
        uncached = Store(other.backend, count_tokens, other.gate)
        before, seen = seen, (await store.window("chat", token_budget=500)).to_json()
        assert before != seen == (await uncached.window("chat", token_budget=500)).to_json()


async def test_a_restore_under_an_open_store_does_not_fool_its_cache(sqlite_path):
    async with Store.open(sqlite_path) as store:
        await fill(store, 1)
        with closing(sqlite3.connect(sqlite_path)) as live, closing(sqlite3.connect("")) as backup:
            live.backup(backup)
            await fill(store, 1, start=1)
            await store.window("chat")
            backup.backup(live)
        await fill(store, 1, start=2)

        assert (await store.window("chat")).messages == exchange(0) + exchange(2)


async def test_changing_what_was_returned_changes_nothing_that_is_read_next(store):
    def turn():
        return [user([{"type": "text", "text": "rule"}]), calls("a"), result("a")]

    done = await store.commit_turn("chat", turn(), advancement_key="k", pinned=[0])
    for _ in range(4):
        window = await store.window("chat", last=2)
        assert messages_of(window.pinned) + window.messages == turn()
        assert window.target == done.target
        window.messages[0]["tool_calls"][0]["function"]["name"] = "changed"
        window.messages.append(user("more"))
        assert len(window.entries) == 2
        window.entries[1].message.clear()
        window.pinned[0].message["content"].clear()
        window.target.session_key = window.target.head = "changed"


@pytest.fixture
def kept():
    """The bytes that have been allocated during the test and are still held."""
    tracemalloc.start()
    yield lambda: (gc.collect(), tracemalloc.get_traced_memory()[0])[1]
    tracemalloc.stop()


async def test_the_cache_is_bounded_however_many_conversations(sqlite_path, monkeypatch, kept):
    monkeypatch.setattr(window, "CACHE_BYTES", 2_000_000)
    async with Store.open(sqlite_path) as store:
        before = kept()
        for n in range(40):
            await store.commit_turn(f"chat-{n}", [user("x" * 200_000)], advancement_key="k")
            await store.window(f"chat-{n}")
        assert 200_000 < kept() - before < 2_000_000


async def test_a_tail_does_not_grow_with_its_conversation(sqlite_path, kept):
    async with Store.open(sqlite_path) as store:
        before = kept()
        for n in range(40):
            await store.commit_turn("chat", [user("x" * 10_000)] * 40, advancement_key=str(n))
            await store.window("chat", last=10)
        assert kept() - before < 3_000_000


async def test_going_before_a_turn_that_is_already_retracted_keeps_a_later_summary(store):
    entries = await fill(store, 2)
    await store.retract("chat", from_entry_id=entries[2].id)
    await store.create_successor("chat", summary="so far")

    before = await store.window("chat", before_key="turn-1")
    await store.commit_turn("chat", exchange(2), advancement_key="again", replaces="turn-1")

    assert (before.summary, before.messages) == ((await store.window("chat")).summary, [])
