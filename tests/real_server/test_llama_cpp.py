"""Each provider's SDK against llama.cpp, with a host that has the wrong idea of its window."""

from pathlib import Path

import pytest

from engines.testing import tool_call
from tests.real_server.conversation import (
    QUESTION_TOKENS,
    TOO_MANY,
    Conversation,
    misinformed_host,
    said,
)
from tests.real_server.model import DIALECTS, REFUSALS, Model
from tests.real_server.servers import WINDOW, llama_cpp

pytestmark = pytest.mark.parametrize("dialect", DIALECTS)

OVERFLOW = "exceeds the available context size"
RULE = "Never name a village."
ATLAS = {"name": "atlas", "arguments": "{}"}
TOOL_ROUND = {
    "openai-chat": [
        {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": ATLAS}]},
        {"role": "tool", "tool_call_id": "a", "content": "Madrid"},
    ],
    "openai-responses": [
        {"type": "function_call", "call_id": "a", **ATLAS},
        {"type": "function_call_output", "call_id": "a", "output": "Madrid"},
    ],
    "anthropic": [
        said("assistant", [{"type": "tool_use", "id": "a", "name": "atlas", "input": {}}]),
        said("user", [{"type": "tool_result", "tool_use_id": "a", "content": "Madrid"}]),
    ],
}


@pytest.fixture
async def model(tmp_path, dialect):
    with llama_cpp(tmp_path) as url:
        async with Model(url, dialect) as model:
            yield model


@pytest.fixture
async def strict(tmp_path, dialect):
    with llama_cpp(tmp_path, Path(__file__).with_name("strict.jinja")) as url:
        async with Model(url, dialect) as model:
            yield model


def overflowed_once(model):
    return len(model.refusals) == 1 and OVERFLOW in model.refusals[0]


async def test_a_conversation_outgrows_the_window_twice_and_overflows_once(
    model, dialect, sqlite_path, record_property
):
    chat = Conversation("chat")
    async with misinformed_host(sqlite_path, dialect) as host:
        await chat.fill(host, 2)  # from which the model takes the form of an answer
        while not model.refusals:
            assert len(model.answers) < TOO_MANY, "The server took more than its window."
            await chat.ask(host, model)
        assert overflowed_once(model), model.refusals
        assert await chat.sessions(host) == 2

    async with misinformed_host(sqlite_path, dialect) as host:
        for _ in range((WINDOW - model.answers[-1].prompt) // QUESTION_TOKENS + 1):
            await chat.ask(host, model)
            if await chat.sessions(host) > 2:
                break
        assert overflowed_once(model), model.refusals
        assert await chat.sessions(host) > 2
        calls = [call for call in reversed(await host.store.calls.list("chat")) if not call.error]

    counts = [(answer.prompt, answer.cached) for answer in model.answers]
    assert [(call.input_tokens, call.cache_read_tokens) for call in calls] == counts
    steady = [
        counts[n] for n in range(1, len(calls)) if calls[n].session_id == calls[n - 1].session_id
    ]
    assert share(steady) > 0.8
    record_property(
        dialect,
        f"{share(counts):.0%} in all {len(counts)} calls, {share(steady):.0%} between compactions",
    )


def share(counts):
    return sum(cached for _, cached in counts) / sum(prompt for prompt, _ in counts)


async def test_a_strict_template_takes_an_untidy_history_before_and_after_an_overflow(
    strict, dialect, sqlite_path
):
    chat, other = Conversation("chat"), Conversation("other")
    async with misinformed_host(sqlite_path, dialect) as host:
        await chat.fill(host, 1)
        await chat.commit(host, said("system", RULE))
        await abort_at_each_step(chat, host, strict)
        assert RULE in str(strict.answers[-1].request)
        assert not strict.refusals

        await chat.fill(host, TOO_MANY)
        await chat.ask(host, strict)
        assert overflowed_once(strict), strict.refusals
        assert await chat.sessions(host) == 2
        await abort_at_each_step(chat, host, strict)
        assert RULE in str(strict.answers[-1].request)

    async with misinformed_host(sqlite_path, dialect) as host:
        await other.fill(host, TOO_MANY)
        await other.ask(host, strict)
        assert overflowed_once(strict), strict.refusals


async def abort_at_each_step(chat, host, model):
    """Aborts before any reply, with a call pending, and after its result. A turn follows each."""
    for steps in range(3):
        async with chat.turn(host, "And Spain?") as turn:
            if steps > 0:
                await turn.add(tool_call("atlas", {"land": "Spain"}))
            if steps > 1:
                await turn.add_result(turn.pending_calls[0], "Madrid")
            await turn.abort()
        await chat.ask(host, model, f"What is the capital of {['Cuba', 'Chile', 'Mali'][steps]}?")


async def test_the_strict_template_refuses_a_bad_order(strict, dialect):
    field = "input" if dialect == "openai-responses" else "messages"
    user, system = said("user", "Hello"), said("system", RULE)
    reply = said("assistant", "Hi") | ({"type": "message"} if field == "input" else {})
    await strict.send({field: [user, reply, user]})
    for messages, fault in [
        ([user, user], "user after user"),
        ([user, reply, system, user], "system after assistant"),
        ([system, system, user], "system after system"),
        ([user, *TOOL_ROUND[dialect], user], "user after tool"),
    ]:
        with pytest.raises(REFUSALS, match=f"Bad order: {fault}"):
            await strict.send({field: messages})
