import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engines.context.preparation import limit_turns, prepare
from tests.messages.test_pairing import conversations
from tests.support.providers import SERVED, Provider, Say, faults
from transcript.messages import DIALECTS, Call, MessageCache, read_reply

CACHE = MessageCache(len)
ASK = {"role": "user", "content": "go"}


def prepared(messages, name, **options):
    items = prepare(list(map(CACHE.of, messages)), cache=CACHE, dialect=DIALECTS[name], **options)
    return [item.message() for item in items]


def calling(*ids):
    function = {"name": "look", "arguments": "{}"}
    calls = [{"id": each, "type": "function", "function": function} for each in ids]
    return {"role": "assistant", "tool_calls": calls}


def answer(call_id):
    return {"role": "tool", "tool_call_id": call_id, "content": "seen"}


def thought(*blocks, signature="s", **fields):
    thinking = {"type": "thinking", "thinking": "hm", "signature": signature}
    return {"role": "assistant", "content": [thinking, *blocks], **fields}


TEXT = {"type": "text", "text": "done"}
USE = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": "seen"}
REASONING = {"type": "reasoning", "id": "rs_1", "summary": []}
ITEM = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
ODDMENTS = [
    *(ASK, calling("a"), calling("a", "b.1"), calling("a", "a"), answer("a"), answer("b.1")),
    *(thought(), thought(TEXT), thought(USE), thought(TEXT, signature=""), REASONING, ITEM),
    {"role": "user", "content": [TEXT, RESULT]},
    {"role": "assistant", "content": " "},
    {"role": "system", "content": "half \ud83d"},
    {"type": "function_call_output", "call_id": "a", "output": ""},
]


@pytest.mark.parametrize("name", DIALECTS)
@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.lists(st.sampled_from(ODDMENTS), max_size=8))
def test_any_mixture_comes_out_valid_and_settled_with_a_stable_prefix(name, messages):
    request = prepared([*messages, ASK], name)
    assert faults(name, request) == []
    assert prepared(request, name) == request
    longer = prepared([*messages, ASK, calling("a"), answer("a"), thought(TEXT)], name)
    assert longer[: len(request)] == request


def test_results_move_to_their_calls_and_orphans_go():
    reply = {"role": "assistant", "content": "well"}
    stored = [ASK, calling("a", "b"), answer("b"), answer("x"), ASK, reply, answer("a")]
    *exchange, between, asked, last = prepared(stored, "openai-chat")
    assert exchange == [ASK, calling("a", "b"), answer("a"), answer("b")]
    assert (between["role"], asked, last) == ("assistant", ASK, reply)


def test_the_turn_limit_moves_in_steps():
    summary = CACHE.of(DIALECTS["openai-chat"].summary_message("earlier"))
    starts = [limit_turns([summary, *[CACHE.of(ASK)] * turns], 4) for turns in range(5, 12)]
    assert starts == [0, 0, 4, 4, 4, 7, 7]


@pytest.mark.parametrize("name", DIALECTS)
@pytest.mark.parametrize("pattern", ["pi/*", "claude-code/*.jsonl", "codex/roll*", "openai-chat/*"])
def test_real_transcripts_are_valid_wherever_they_are_cut(samples, pattern, name):
    dialect, paths = DIALECTS[name], sorted(samples.glob(pattern))
    assert paths
    for messages in (each for path in paths for each in conversations(path)):
        items = [*map(CACHE.of, messages), CACHE.of(ASK)]
        # The whole, then a short stretch up to each cut, which also cuts at every start.
        for stretch in [items, *(items[max(0, n - 6) : n] for n in range(1, len(items)))]:
            request = prepare(stretch, cache=CACHE, dialect=dialect)
            assert not request or faults(name, [item.message() for item in request]) == []


def sent(name, messages):
    return {"input" if name == "openai-responses" else "messages": messages}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", SERVED)
async def test_an_sdks_replies_can_be_sent_back(name, stream):
    dialect, stored = DIALECTS[name], [ASK]
    calls = [("look", {"at": "sky"}), ("look", {})]
    async with Provider(Say("so", calls, "hm"), Say("done", thinking="ah")) as provider:
        for stop, stale in [("tool_use", 0), ("stop", 0), ("stop", 99)]:
            request = sent(name, prepared(stored, name, bare=range(stale)))
            reply = read_reply(await provider.send(name, stream=stream, **request))
            assert (reply.stop_reason, reply.model) == (stop, "mock-1")
            assert reply.usage.input_tokens == provider.requests[-1].tokens
            assert dialect.is_final(reply.messages[-1]) == (stop == "stop")
            asked = [call for each in reply.messages for call in dialect.calls(each)]
            stored += reply.messages + ([dialect.result_message(c, "seen") for c in asked] or [ASK])
    signed = [any(map(dialect.signed, each.messages)) for each in provider.requests]
    assert signed == [False, name != "openai-chat", False]


USED = [{"role": "assistant", "content": [USE]}, {"role": "user", "content": [RESULT]}]
REFUSED = [
    *((name, [ASK | {"mood": 1}], "mood") for name in SERVED),
    *((name, [ASK | {"content": ""}], "empty") for name in SERVED),
    *((name, [ASK] * 99, "too long|context (length|window)") for name in SERVED),
    *((n, [ASK, DIALECTS[n].missing_result(Call("a", "f", {}))], "call|tool_use") for n in SERVED),
    ("openai-chat", [ASK, calling("a"), ASK, answer("a")], "did not have response"),
    ("openai-responses", [ASK, ITEM], "No tool output"),
    ("openai-responses", [ASK, REASONING, ASK], "following item"),
    ("openai-responses", [ITEM | {"id": "fc_after_rs_1"}], "required .*reasoning"),
    ("openai-responses", [REASONING | {"encrypted_content": "mock-0"}, ITEM], "verified"),
    ("anthropic", [ASK, USED[0], ASK], "immediately after"),
    ("anthropic", [ASK, *USED, *USED], "unique"),
    ("anthropic", [ASK | {"role": "system"}], "Unexpected role"),
    ("anthropic", [ASK, thought(TEXT, signature="mock-0"), ASK], "signature"),
]


async def test_the_mock_refuses_what_providers_refuse():
    async with Provider(limit=300) as provider:
        for name, messages, reason in REFUSED:
            with pytest.raises(Exception, match=reason) as refusal:
                await provider.send(name, **sent(name, messages))
            assert refusal.value.status_code == 400
    assert "surrogate" in faults("anthropic", [ASK | {"content": "\ud83d"}])[0]
