"""What a retry finds when its first try died, or stalled past its lease."""

import openai
import pytest

from tests.admin.api.test_conversations import said, words
from tests.admin.api.test_responses import ask, listed, texts
from tests.support.messages import reply
from tests.support.service import once
from transcript_admin.api.openai.steps import name_of
from transcript_admin.api.openai.upstream import Upstream


async def test_items_that_another_request_overtook_are_acknowledged_to_their_retry(
    client, chat, store
):
    first, add = [*said("one"), reply("two")], client.openai.conversations.items.create
    died = await store.drafts.admit(f"user-7/{chat}", first, advancement_key=name_of("items", "k"))
    await died.release()
    await add(chat, items=said("three"))

    retry = await add(chat, items=first, extra_headers=once("k"))
    assert words(retry.data) == ["one", "two"]
    assert words(await listed(client, chat)) == ["one", "two", "three"]
    with pytest.raises(openai.ConflictError):
        await add(chat, items=said("other"), extra_headers=once("k"))


@pytest.mark.parametrize("key", ["k", None])
async def test_a_request_that_lost_its_lease_says_to_retry_only_under_a_key(
    client, chat, store, monkeypatch, key
):
    whole = Upstream.whole

    async def stalling(upstream, request):
        monkeypatch.undo()
        other = await store.drafts.resume(f"user-7/{chat}", interrupt=True)
        await other.release()
        return await whole(upstream, request)

    monkeypatch.setattr(Upstream, "whole", stalling)
    with pytest.raises(openai.ConflictError) as lost:
        await ask(client, chat, "Hello?", key=key)
    assert lost.value.response.headers["x-should-retry"] == ("true" if key else "false")
    assert (await ask(client, chat, "Hello?", key=key)).output_text == "ok"
    assert await texts(store, chat) == ["Hello?", "ok"]
