"""One message is hidden alone, and all that reads the log agrees."""

import pytest

from tests.support.messages import reply, user
from transcript import InvalidInput


async def turn(store, key, **options):
    messages = [user(f"{key}1"), reply(f"{key}2")]
    return (await store.commit_turn("chat", messages, advancement_key=key, **options)).entries


async def seen(store, key="chat"):
    assert (await store.verify()).problems == []
    messages = [entry.message for entry in (await store.read(key)).entries]
    assert (await store.window(key)).messages == messages
    return " ".join(message["content"] for message in messages)


async def test_a_message_is_hidden_alone_and_once(store):
    (_, a2), _ = await turn(store, "a"), await turn(store, "b")
    await store.index()
    assert await seen(store) == "a1 a2 b1 b2"

    assert [await store.hide("chat", a2.id) for _ in range(2)] == [True, False]
    assert await seen(store) == "a1 b1 b2"
    await store.index()
    assert await store.search("a2", conversation="chat") == []
    assert len(await store.search("b1", conversation="chat")) == 1
    with pytest.raises(InvalidInput):
        await store.hide("chat", (await store.entry("chat", 5)).id)


async def test_no_switch_brings_it_back_or_loses_its_branch(store):
    await turn(store, "a")
    b1, _ = await turn(store, "b")
    await store.hide("chat", b1.id)
    assert not await store.switch_branch("chat", "b")
    _, c2 = await turn(store, "c", replaces="b")

    assert await store.switch_branch("chat", "b")
    assert await seen(store) == "a1 a2 b2"
    assert [branch.live for branch in await store.branches("chat", "b")] == [True, False]
    assert await store.hide("chat", c2.id)
    await store.switch_branch("chat", "c")
    assert await seen(store) == "a1 a2 c1"


async def test_a_summary_of_it_goes_too_and_no_other(store):
    (a1, _), (b1, b2) = await turn(store, "a"), await turn(store, "b")
    window = await store.window("chat")
    await store.create_successor(window.target, summary="Of a.", first_kept_entry_id=b1.id)

    await store.hide("chat", b2.id)
    assert (await store.window("chat")).summary == "Of a."
    await store.hide("chat", a1.id)
    assert (await store.window("chat")).summary is None
    await turn(store, "c", replaces="a")
    await store.switch_branch("chat", "a")
    assert await seen(store) == "a2 b1"


async def test_a_fork_from_before_keeps_it_hidden(store):
    await turn(store, "a")
    await turn(store, "b", replaces="a")
    (c1, _), _ = await turn(store, "c"), await turn(store, "d")
    await store.hide("chat", c1.id)
    await store.fork("chat", "copy", through_key="c")

    assert await seen(store, "copy") == "b1 b2 c2"
    for key in "ab":
        await store.switch_branch("copy", key)
    assert await seen(store, "copy") == "b1 b2 c2"
