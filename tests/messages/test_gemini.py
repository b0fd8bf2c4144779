import sqlite3
from contextlib import closing

import pytest

from tests.engines.context.test_prepare import prepared
from transcript import InvalidMessage, Store
from transcript.messages import (
    DIALECTS,
    Usage,
    each_tool,
    read_reply,
    text_of,
    tool_for,
    tool_name,
)
from transcript.messages.eraser import Eraser
from transcript.messages.redactor import Redactor

GEMINI = DIALECTS["gemini"]
ASK = {"role": "user", "parts": [{"text": "Well?"}]}


def calling(*ids):
    calls = [{"name": "look", "args": {"n": n}, "id": each} for n, each in enumerate(ids)]
    return {"role": "model", "parts": [{"functionCall": call} for call in calls]}


def answering(*answers):
    results = [{"name": "look", "id": each, "response": {"output": t}} for each, t in answers]
    return {"role": "user", "parts": [{"functionResponse": result} for result in results]}


@pytest.mark.parametrize(
    "exchange",
    [
        [calling(None, None), answering((None, "0"), (None, "1"))],
        [calling(None, None), answering((None, "0")), answering((None, "1"))],
        [calling("a", "b"), answering((None, "0"), (None, "1"))],
        [calling(None, None), answering(("a", "0"), ("b", "1"))],
        [calling("a", "b"), answering(("b", "1")), answering(("a", "0"))],
    ],
)
@pytest.mark.parametrize("name", DIALECTS)
def test_each_result_meets_its_call_with_ids_or_without(exchange, name):
    sent, dialect = prepared([ASK, *exchange, ASK, *exchange], name), DIALECTS[name]

    calls = [call for message in sent for call in dialect.calls(message)]
    results = [result for message in sent for result in dialect.results(message)]
    assert [(each.call_id, each.text) for each in results] == [
        (call.id, str(call.arguments["n"])) for call in calls
    ]
    assert len(calls) == 4 and (name != "gemini" or "no-id" not in str(sent))


@pytest.mark.parametrize(
    "cleaner", [Redactor(lambda text: text.replace("hunter2", "*")), Eraser("hunter2")]
)
def test_a_signed_part_loses_a_secret_and_its_signature_and_no_more(cleaner):
    harmless = {"functionCall": {"name": "look", "args": {}}, "thoughtSignature": "AAAA"}
    parts = [{"text": "It is hunter2, I think.", "thoughtSignature": "BBBB"}, harmless]

    cleaned = cleaner.message({"role": "model", "parts": parts})

    assert "hunter2" not in str(cleaned) and text_of(cleaned).endswith(", I think.")
    assert GEMINI.signed(cleaned) == [harmless]


def test_redaction_reaches_every_field_of_a_tools_response():
    result = {"name": "look", "response": {"type": "a", "id": "hunter2"}}
    message = {"role": "user", "parts": [{"functionResponse": result}]}
    assert "hunter2" not in str(Redactor(lambda t: t.replace("hunter2", "*")).message(message))


@pytest.mark.parametrize(("stored", "problems"), [("other", 0), ("user", 1)])
async def test_a_role_that_was_stored_before_gemini_was_read_is_no_damage(
    sqlite_path, stored, problems
):
    async with Store.open(sqlite_path) as store:
        await store.commit_turn("chat", [GEMINI.assistant_message("Hi")], advancement_key="1")
        with closing(sqlite3.connect(sqlite_path)) as connection, connection:
            connection.execute("UPDATE transcript_entries SET role = ?", [stored])
        assert len((await store.verify()).problems) == problems


def test_usage_counts_thoughts_as_output():
    usage = {
        "prompt_token_count": 10,
        "cached_content_token_count": 6,
        "candidates_token_count": 2,
        "thoughts_token_count": 3,
    }
    candidate = {"content": GEMINI.assistant_message("Hi"), "finish_reason": "MAX_TOKENS"}
    reply = read_reply({"candidates": [candidate], "usage_metadata": usage, "model_version": "m"})
    assert (reply.model, reply.usage, reply.stop_reason) == ("m", Usage(10, 5, 6, 0), "length")


IN_PIECES = {"parts": [{"functionCall": {"name": "look", "willContinue": True}}]}


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        ({"promptFeedback": {"blockReason": "JAILBREAK"}}, "JAILBREAK"),
        ({"candidates": [{"finishReason": "SAFETY"}]}, "SAFETY"),
        ([{"candidates": [{"content": IN_PIECES, "finishReason": "STOP"}]}], "in pieces"),
    ],
)
def test_a_response_with_nothing_to_store_is_refused_with_its_cause(response, cause):
    with pytest.raises(InvalidMessage, match=cause):
        read_reply(response)


def test_a_definition_of_many_tools_is_taken_apart_and_its_own_go_to_nobody_else():
    tools = each_tool({"function_declarations": [{"name": "a"}, {"name": "b"}], "googleSearch": {}})

    assert list(map(tool_name, tools)) == ["a", "b", "googleSearch"]
    assert [tool_for(GEMINI, tool) for tool in tools] == tools
    assert [bool(tool_for(DIALECTS["anthropic"], tool)) for tool in tools] == [True, True, False]
