"""Real conversations, sent through the host one model call at a time."""

import json

import pytest

from engines import Host
from tests.support.providers import faults
from tests.support.replay import chat_conversations, pi_messages, replay
from transcript.messages import count_tokens, links_of, text_of

windows = pytest.mark.parametrize("window", [8_000, 32_000])


async def check(store, key, messages, window):
    async def each_request(context, said):
        sent = context.messages
        assert sum(map(count_tokens, sent)) <= context.estimated_tokens <= window * 3 // 4
        assert faults(context.dialect, sent) == []
        texts = [text_of(message) for message in sent]
        asked = next(each for each in reversed(said) if links_of(each).role == "user")
        assert any(text_of(asked) in text for text in texts)
        if summary := (await store.window(key, last=0)).summary:
            crowded = sum(map(count_tokens, said[-2:])) > window // 2  # it is then cut short
            assert any((summary[:200] if crowded else summary) in text for text in texts)
        if (answered := links_of(said[-1]).results) and said[-1] is not asked:
            assert links_of(sent[-1]).results == answered
            assert text_of(said[-1])[:40] == texts[-1][:40] or not text_of(said[-1]).strip()
            assert any(answered[0] in links_of(message).calls for message in sent)

    async with Host(store, context_window=window, strict=True) as host:
        requests = await replay(host, key, messages, each_request)
    stored = [entry.message for entry in (await store.read(key, limit=10_000)).entries]
    assert json.dumps(stored) == json.dumps(messages)
    return requests


@windows
async def test_every_request_of_a_coding_session_fits_is_valid_and_holds_what_matters(
    local, samples, window
):
    assert await check(local, "pi", pi_messages(samples), window) == 484
    assert len(await local.sessions("pi")) > 3


@windows
async def test_every_request_of_the_chat_logs_fits_is_valid_and_holds_what_matters(
    local, samples, window
):
    conversations = enumerate(chat_conversations(samples))
    assert sum([await check(local, f"c{n}", each, window) for n, each in conversations]) == 590
