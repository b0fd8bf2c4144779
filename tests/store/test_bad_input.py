import asyncio
import re

import pytest

from tests.support.messages import exchange, result, user
from tests.support.stores import dump, fill, stored
from transcript import (
    Busy,
    InvalidInput,
    InvalidKey,
    InvalidMessage,
    LimitExceeded,
    NotFound,
    Replacement,
    RewriteRefused,
    SessionTarget,
    limits,
)
from transcript.validation import error_text


@pytest.fixture
async def entry(store):
    """The first entry of a store in which the test must change nothing."""
    entries = await fill(store, 1)
    before = await dump(store)
    yield entries[0]
    assert await dump(store) == before


async def refused(error, *calls):
    for call in calls:
        with pytest.raises(error):
            await call


async def test_a_bad_key_is_refused_wherever_a_key_goes(store, entry):
    turn = exchange(1)
    for key in ["", "a\0b", "\ud83d", "x" * 513, "é" * 257, 7, b"chat"]:
        await refused(
            InvalidKey,
            store.commit_turn(key, turn, advancement_key="k"),
            store.commit_turn(SessionTarget(key), turn, advancement_key="k"),
            store.commit_turn("chat", turn, advancement_key=key),
            store.commit_turn("chat", turn, advancement_key="k", replaces=key),
            store.drafts.admit("chat", turn, advancement_key=key),
            store.drafts.resume("chat", advancement_key=key),
            store.add_note("chat", {}, advancement_key=key),
            store.reset("chat", advancement_key=key),
            store.fork("chat", key),
            store.fork("chat", "child", through_key=key),
            store.window("chat", before_key=key),
            store.turn("chat", key),
            store.read(key),
            store.window(key),
            store.delete(key),
        )
    await refused(
        InvalidKey,
        store.conversations(prefix="\0"),
        store.commit_turn("chat", turn, advancement_key="k", after_key="\0"),
    )


async def test_a_turn_is_a_list_of_objects_and_is_never_empty(store, entry):
    for turn in [[], iter([]), None, "hi", user("hi"), ["hi"], [user("hi"), None], [[user("hi")]]]:
        await refused(
            InvalidMessage,
            store.commit_turn("new", turn, advancement_key="k"),
            store.drafts.admit("new", turn, advancement_key="k"),
        )


async def test_bytes_and_nan_are_refused_with_their_path_before_any_write(store, entry):
    for bad in (b"\x00\xff", float("nan")):
        with pytest.raises(InvalidMessage, match=re.escape("messages[1]['content']")):
            await store.commit_turn("chat", [user("go"), result("a", bad)], advancement_key="k")
        await refused(
            InvalidMessage,
            store.commit_turn("chat", exchange(1), advancement_key="k", metadata={"a": bad}),
            store.rewrite_transcript_entries("chat", [Replacement(entry.id, user(bad))]),
            store.add_note("chat", {"a": bad}),
            store.update_metadata("chat", {"a": bad}),
            store.reset("chat", metadata={"a": bad}),
        )


async def test_other_bad_arguments_are_refused(store, entry):
    await refused(
        InvalidInput,
        *(store.read("chat", limit=n) for n in (0, 1.5, True, "1", limits.PAGE_ENTRIES + 1)),
        *(store.read("chat", kinds=kinds) for kinds in ("notes", None, ["note"])),
        *(store.window("chat", last=n) for n in (-1, 1.5, 10**30)),
        *(store.window("chat", token_budget=n) for n in (-1, float("inf"))),
        *(store.create_successor("chat", summary=text) for text in ("", " \n", None)),
        *(store.commit_turn("c", [{}], advancement_key="k", pinned=p) for p in (0, [1], [-1])),
        *(store.drafts.admit("c", [{}], advancement_key="k", lease=s) for s in (0, float("nan"))),
        *(store.rewrite_transcript_entries("chat", r) for r in (None, [{}], [Replacement(1, {})])),
        store.commit_turn(SessionTarget("chat", "nonsense"), [{}], advancement_key="k"),
        store.commit_turn("chat", [{}], advancement_key="k", metadata=["a"]),
        store.conversations(limit=0),
        store.restore("chat", entry.id, revision=0),
        store.restore("chat", entry.id, expected_revision="1"),
        anext(store.follow("chat", poll=0)),
    )


async def test_a_word_that_is_merely_truthy_does_not_widen_a_scope(store, entry):
    await refused(
        InvalidInput,
        store.erase(text="question", everywhere="false"),
        store.search("question", everywhere="false"),
    )


async def test_bad_arguments_of_background_work_are_refused(store, entry):
    await refused(
        InvalidInput,
        store.work.due("index"),
        store.work.due(["index"], limit=0),
        store.work.due(["index"], prefix="\0"),
        store.work.due(["index"], waited=float("nan")),
        store.index("chat"),
        store.index.claim(waited=-1, lease=1),
        store.notices.post("worker", "one", {}, live_for=float("inf")),
        store.consumers.catch_up("chat", "job", print, batches=0),
    )


async def test_an_id_that_names_nothing_is_not_found(store, entry):
    for name in ["", "1", "1-abc", "9" * 30 + "-a", "\0", "\ud83d", 1.5, entry]:
        await refused(
            NotFound,
            store.entry("chat", name),
            store.revisions("chat", name),
            store.retract("chat", from_entry_id=name),
            store.create_successor("chat", summary="s", first_kept_entry_id=name),
        )
        await refused(RewriteRefused, store.pin("chat", name), store.restore("chat", name))
    await refused(
        NotFound,
        *(store.entry("chat", seq) for seq in (0, -1, 3, 10**30)),
        store.entry("unwritten", entry.id),
        store.retract("unwritten", from_entry_id=entry.id),
        store.create_successor("unwritten", summary="s"),
        store.fork("unwritten", "child"),
    )


async def test_a_message_or_metadata_past_its_limit_is_refused(store, entry):
    huge, bulky = user("x" * limits.MESSAGE_BYTES), {"a": "x" * limits.METADATA_BYTES}
    await refused(
        LimitExceeded,
        store.commit_turn("chat", [huge], advancement_key="k"),
        store.rewrite_transcript_entries("chat", [Replacement(entry.id, huge)]),
        store.commit_turn("chat", exchange(1), advancement_key="k", metadata=bulky),
        store.update_metadata("chat", bulky),
    )


async def test_a_turn_past_its_limits_is_refused_even_if_endless(store, entry, monkeypatch):
    monkeypatch.setattr(limits, "TURN_BYTES", 1000)
    await refused(
        LimitExceeded,
        store.commit_turn("chat", [user("x" * 600)] * 2, advancement_key="k"),
        store.commit_turn("chat", iter(dict, None), advancement_key="k"),
    )


async def test_a_draft_cannot_grow_past_the_limits_and_can_still_end(store, monkeypatch):
    monkeypatch.setattr(limits, "TURN_MESSAGES", 3)
    attempt = await store.drafts.admit("chat", exchange(1), advancement_key="k")

    await refused(LimitExceeded, attempt.add(exchange(2)), attempt.commit(exchange(2)))

    assert (await attempt.commit([user("last")])).messages == [*exchange(1), user("last")]


async def test_too_many_waiting_turns_are_pushed_back_until_some_are_answered(store, monkeypatch):
    monkeypatch.setattr(limits, "WAITING_BYTES", 1000)
    turn = [user("x" * 600)]

    first, second = await asyncio.gather(
        *(store.commit_turn("chat", turn, advancement_key=key) for key in "ab"),
        return_exceptions=True,
    )

    assert (first.status, type(second), second.retryable) == ("committed", Busy, True)
    await store.commit_turn("chat", turn, advancement_key="b")
    assert await stored(store) == turn * 2


async def test_the_source_of_a_derived_value_is_two_positions_in_order(store):
    state = store.consumers.state(SessionTarget("chat"), "job")
    for source in (5, (1,), (1, 2, 3), (0, 1), (2, 1), ("1", "2")):
        with pytest.raises(InvalidInput, match="source"):
            state.put("name", 1, source=source)
    assert state.changes == {}


def test_a_long_error_is_cut_between_words():
    assert error_text(ValueError("word " * 396 + "half-of-a-secret-key")).endswith(" word")
