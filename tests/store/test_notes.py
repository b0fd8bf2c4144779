from tests.support.stores import fill


async def test_a_note_is_in_order_with_the_messages_and_in_no_window(store):
    entries = await fill(store, 1)
    note = await store.add_note("chat", {"role": "user", "model": "small"})
    entries += await fill(store, 1, start=1)

    assert (note.kind, note.role, note.seq, note.message["model"]) == ("note", None, 3, "small")
    assert (await store.read("chat", kinds="all")).entries == [*entries[:2], note, *entries[2:]]
    assert (await store.read("chat", kinds="note")).entries == [note]
    assert (await store.read("chat")).entries == (await store.window("chat")).entries == entries


async def test_a_keyed_note_is_stored_once_and_its_key_is_no_turn_key(store):
    first = await store.add_note("chat", {"n": 1}, advancement_key="turn-0")
    await store.add_note("chat", {"n": 1})
    await store.add_note("chat", {"n": 1})

    assert await store.add_note("chat", {"n": 1}, advancement_key="turn-0") == first
    assert [entry.seq for entry in await fill(store, 1)] == [4, 5]
