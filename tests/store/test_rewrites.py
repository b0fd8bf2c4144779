import asyncio

import pytest

from tests.support.messages import calls, reply, result, tool_turn, user
from tests.support.stores import dump, fill, stored
from transcript import NotFound, Replacement, RewriteRefused, StaleRewrite

THINKING = {"type": "thinking", "thinking": "first", "signature": "c2ln"}
MORE_THINKING = {"type": "thinking", "thinking": "second", "signature": "bW9yZQ"}
TEXT = {"type": "text", "text": "a long answer"}


def rewrite(store, *replacements):
    return store.rewrite_transcript_entries("chat", [Replacement(*each) for each in replacements])


async def test_a_rewrite_keeps_ids_and_positions_and_reports_what_it_freed(store):
    entries = await fill(store, 2, make=lambda n: tool_turn(n, "é" * 100))

    outcome = await rewrite(
        store, (entries[6].id, result("call_0", ""), 1), (entries[2].id, result("call_0", ""))
    )

    after = (await store.read("chat")).entries
    assert (outcome.changed, outcome.rewritten_entries, outcome.bytes_freed) == (True, 2, 400)
    assert [(e.id, e.seq, e.created_at) for e in after] == [
        (e.id, e.seq, e.created_at) for e in entries
    ]
    assert [entry.revision for entry in after] == [1, 1, 2, 1] * 2
    assert await stored(store) == tool_turn(0, "") + tool_turn(1, "")


async def test_a_retried_or_empty_rewrite_changes_nothing(store):
    entries = await fill(store, 1)
    await rewrite(store, (entries[0].id, user("short"), 1))
    before = await dump(store)

    for outcome in (await rewrite(store, (entries[0].id, user("short"), 1)), await rewrite(store)):
        assert (outcome.changed, outcome.rewritten_entries, outcome.bytes_freed) == (False, 0, 0)
    assert await dump(store) == before


async def test_one_refused_replacement_refuses_them_all_with_the_reason(store):
    ids = [entry.id for entry in await fill(store, 1, make=tool_turn)]
    elsewhere = (await fill(store, 1, key="elsewhere"))[1]
    note = await store.add_note("chat", {"a": 1})
    before = await dump(store)

    for reason, *bad in [
        ("unknown", elsewhere.id, reply("x")),
        ("revision 1, not 2", ids[3], reply("x"), 2),
        ("role", ids[3], user("x")),
        ("pair", ids[1], reply("no call")),
        ("pair", ids[1], calls("call_0", "call_1")),
        ("pair", ids[2], result("call_1")),
        ("only messages", note.id, user("x")),
        ("twice", ids[0], user("x")),
    ]:
        with pytest.raises(RewriteRefused, match=reason) as refusal:
            await rewrite(store, (ids[0], user("fine")), bad)
        assert refusal.value.entry_id == bad[0]
    assert await dump(store) == before


async def test_a_signed_block_is_kept_whole_or_left_out_and_never_edited(store):
    [entry] = await fill(store, 1, make=lambda _: [reply([THINKING, TEXT, MORE_THINKING])])

    for blocks in (
        [{**THINKING, "thinking": "trimmed"}, TEXT, MORE_THINKING],
        [{**THINKING, "signature": "b3RoZXI"}, TEXT],
        [MORE_THINKING, TEXT, THINKING],
        [THINKING, THINKING, TEXT],
    ):
        with pytest.raises(RewriteRefused, match="signed"):
            await rewrite(store, (entry.id, reply(blocks)))
    for blocks in ([THINKING, {**TEXT, "text": "short"}, MORE_THINKING], [TEXT]):
        assert (await rewrite(store, (entry.id, reply(blocks)))).changed

    await store.restore("chat", entry.id)
    assert await stored(store) == [entry.message]


async def test_every_revision_is_kept_and_can_be_restored(store):
    entry, _ = await fill(store, 1)
    await rewrite(store, (entry.id, user("second")))
    await rewrite(store, (entry.id, user("third")))

    with pytest.raises(StaleRewrite):
        await store.restore("chat", entry.id, expected_revision=2)
    with pytest.raises(NotFound):
        await store.restore("chat", entry.id, revision=4)
    await store.restore("chat", entry.id, revision=2, expected_revision=3)
    await store.restore("chat", entry.id)
    assert not (await store.restore("chat", entry.id)).changed

    history = await store.revisions("chat", entry.id)
    texts = ["question 0", "second", "third", "second", "question 0"]
    assert [(r.revision, r.message["content"]) for r in history] == list(enumerate(texts, 1))
    assert [r.replaced_at is None for r in history] == [False] * 4 + [True]


async def test_of_two_rewrites_planned_on_one_revision_one_wins(store, other):
    entry, _ = await fill(store, 1)

    outcomes = await asyncio.gather(
        rewrite(store, (entry.id, user("a"), 1)),
        rewrite(other, (entry.id, user("b"), 1)),
        return_exceptions=True,
    )

    [lost] = [outcome for outcome in outcomes if isinstance(outcome, StaleRewrite)]
    assert (lost.expected, lost.actual) == (1, 2)
    assert len(await store.revisions("chat", entry.id)) == 2
