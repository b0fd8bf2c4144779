"""A reply that stopped short, failed or cannot be read."""

import pytest

from engines import Host, TurnStalled
from engines.testing import ScriptedModel
from tests.support.agents import run, shown
from tests.support.messages import calls, reply, user
from tests.support.providers import faults
from transcript import InvalidMessage
from transcript.messages import CUT_OFF


def chat_reply(reason, message=None, **more):
    message = message or calls("c", name="delete_rows", arguments='{"table": "orders"}')
    return {"choices": [{"finish_reason": reason, "message": message, **more}]}


def claude_reply(reason):
    use = {"type": "tool_use", "id": "c", "name": "delete_rows", "input": {"table": "orders"}}
    return {"type": "message", "role": "assistant", "content": [use], "stop_reason": reason}


def response(reason, status):
    call = {"type": "function_call", "call_id": "c", "name": "delete_rows", "arguments": '{"ta'}
    details = {"status": "incomplete", "incomplete_details": {"reason": reason}}
    return {"object": "response", "output": [call | {"status": status}], **details}


def pi_reply(reason):
    call = {"type": "toolCall", "id": "c", "name": "delete_rows", "arguments": {}}
    return {"role": "assistant", "content": [call], "stopReason": reason, "timestamp": 1}


def pydantic_reply(state):
    call = {"part_kind": "tool-call", "tool_name": "delete_rows", "tool_call_id": "c", "args": {}}
    return {"kind": "response", "parts": [call], "state": state}


@pytest.mark.parametrize(
    "cut",
    [
        *map(chat_reply, ["length", "model_length", "MAX_TOKENS"]),
        *map(claude_reply, ["max_tokens", "model_context_window_exceeded", "server_timeout"]),
        response("max_output_tokens", "incomplete"),
        response("steered", "completed"),
        [
            *response("", "completed")["output"],
            reply("And") | {"type": "message", "status": "incomplete"},
        ],
        pi_reply("length"),
        *map(pydantic_reply, ["incomplete", "interrupted"]),
    ],
)
async def test_a_call_that_was_cut_off_never_runs_and_the_model_is_told(store, other, cut):
    async with Host(store) as host, host.turn("chat", "Go", advancement_key="k") as turn:
        await turn.call_model(ScriptedModel(cut))
        assert turn.pending_calls == [] and not turn.done
    async with Host(other) as host, host.resume("chat") as turn:
        assert turn.pending_calls == []
        context = await turn.assemble()
    assert shown(context).count(CUT_OFF) == 1 and faults(context.dialect, context.messages) == []


async def test_the_answer_that_follows_a_cut_off_call_is_the_turns_reply(host):
    turn = await run(host, "k", "Go", ScriptedModel(claude_reply("max_tokens"), "Done."), tool=None)
    assert turn.reply == "Done."


async def test_a_model_that_is_always_cut_off_is_not_called_for_ever(host):
    with pytest.raises(TurnStalled):
        await run(host, "k", "Go", ScriptedModel(*[chat_reply("length")] * 5), tool=None)


@pytest.mark.parametrize("own_loop", [False, True])
@pytest.mark.parametrize(
    ("answer", "says"),
    [
        (chat_reply("error", reply("The dose is 1")), "no whole message"),
        (chat_reply("insufficient_system_resource", reply("The dose is 1")), "no whole message"),
        (chat_reply("stop", reply("The"), error={"message": "upstream"}), "upstream"),
        (chat_reply("", reply("The")) | {"error": {"message": "upstream"}}, "upstream"),
        (reply("The dose is 1") | {"finish_reason": "error"}, "failed part-way"),
        (reply("The dose is 1") | {"stop_reason": "aborted"}, "failed part-way"),
        (chat_reply("content_filter"), "stopped the reply"),
        (claude_reply("refusal"), "stopped the reply"),
        ({"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]}, "MALFORMED"),
        ({"role": "agent", "parts": [{"kind": "text", "text": "Hi"}]}, "no dialect reads"),
        ({"message": reply("Hi"), "done": True}, "no dialect reads"),
        ([{"object": "chat.completion.chunk", "choices": [{"delta": {}}]}], "For a stream"),
        (reply([{"toolUse": {"name": "look"}}]), "no dialect reads"),
    ],
)
async def test_a_reply_that_is_no_answer_fails_the_turn_which_can_be_retried(
    local, answer, says, own_loop
):
    async with Host(local) as host:
        with pytest.raises(InvalidMessage, match=says):
            async with host.turn("chat", "Go", advancement_key="k") as turn:
                if own_loop:
                    await turn.assemble()
                    await turn.add(answer)
                await turn.call_model(ScriptedModel(answer))
        assert says in (await local.calls.list("chat"))[0].error
        turn = await run(host, "k", "Go", ScriptedModel("Done."))
    assert turn.messages == [user("Go"), reply("Done.")]


async def test_what_a_model_refused_is_not_sent_to_it_again(local):
    refusal = reply([{"type": "text", "text": "No."}]) | {"stop_reason": "refusal"}
    async with Host(local, dialect="anthropic") as host:
        await run(host, "a", "Hello", ScriptedModel("Hi"))
        await run(host, "b", "Something awful", ScriptedModel(refusal))
        context = await host.assemble("chat", prompt="The weather?")
    assert context.messages == [user("Hello"), reply("Hi"), user("The weather?")]
    assert context.repairs == ["refused-request"]
