import pytest

from tests.support.messages import exchange
from tests.support.stores import fill, messages_of, stored
from transcript import InvalidInput


async def test_a_retraction_hides_a_message_and_what_follows_and_deletes_nothing(store):
    entries = await fill(store, 3)

    assert await store.retract("chat", from_entry_id=entries[2].id) == 4

    window = await store.window("chat")
    assert window.entries == (await store.read("chat")).entries == entries[:2]
    assert window.last_key == "turn-0"
    kept = (await store.read("chat", kinds="message")).entries
    assert messages_of(kept) == messages_of(entries)
    assert [entry.retracted for entry in kept] == [False] * 2 + [True] * 4


async def test_a_retried_retraction_spares_the_turns_committed_since(store):
    entries = await fill(store, 1)
    await store.retract("chat", from_entry_id=entries[0].id)
    await store.commit_turn("chat", exchange(1), advancement_key="k", after_key="")

    assert await store.retract("chat", from_entry_id=entries[0].id) == 0
    assert await stored(store) == exchange(1)


async def test_retracting_a_summarised_entry_takes_that_summary_out_of_use(store):
    entries = await fill(store, 4)
    await store.create_successor("chat", summary="early", first_kept_entry_id=entries[2].id)
    late = await store.create_successor("chat", summary="late", first_kept_entry_id=entries[6].id)

    await store.retract("chat", from_entry_id=entries[5].id)
    await store.commit_turn(late, exchange(9), advancement_key="k")

    window = await store.window("chat")
    assert (window.summary, window.messages) == ("early", messages_of(entries[2:5]) + exchange(9))
    states = [(session.live, session.retracted) for session in await store.sessions("chat")]
    assert states == [(False, False), (True, False), (False, True)]
    again = await store.create_successor(window.target, summary="anew")
    assert (again.live, again.predecessor_id) == (True, window.target.session_id)


async def test_a_retraction_does_not_undo_a_reset(store):
    entries = await fill(store, 2)
    reset = await store.reset("chat")

    await store.retract("chat", from_entry_id=entries[2].id)

    window = await store.window("chat")
    assert (window.messages, window.target.session_id) == ([], reset.session_id)


async def test_only_a_message_can_be_retracted(store):
    note = await store.add_note("chat", {"a": 1})
    with pytest.raises(InvalidInput, match="note"):
        await store.retract("chat", from_entry_id=note.id)
