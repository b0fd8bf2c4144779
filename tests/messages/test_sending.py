import json

import pytest
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.usage import RequestUsage

from tests.messages.test_dialects import FIELDS, SHAPES
from transcript.errors import InvalidMessage
from transcript.messages import DIALECTS, Usage, dialect_of, read_reply, tool_name


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
def test_a_tool_definition_keeps_its_name(dialect):
    assert tool_name(dialect.tool("look", "Looks.", {"type": "object"})) == "look"


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
def test_an_image_survives_translation(dialect):
    image = {"type": "image", "data": "+/+/", "mimeType": "image/png"}
    [sent] = dialect.sendable({"role": "user", "content": [image]})
    assert [(each.media_type, each.data) for each in dialect.images(sent)] == [
        ("image/png", "+/+/")
    ]


@pytest.mark.parametrize("wrong", [None, 1, [[]], {"a": 1}])
def test_no_wrong_type_in_any_field_stops_a_message_being_sent(wrong):
    for holder, key in FIELDS:
        right, holder[key] = holder[key], wrong
        try:
            for shape in (each for each in SHAPES if json.dumps(holder) in json.dumps(each)):
                assert all(isinstance(each.sendable(shape), list) for each in DIALECTS.values())
        finally:
            holder[key] = right


def test_shortening_keeps_arguments_json_and_signed_blocks_whole():
    call = {"id": "a", "function": {"name": "write", "arguments": '{"lines": ["long"], "n": 1}'}}
    signed = {"type": "reasoning.text", "text": "long", "signature": "s"}
    message = {"role": "assistant", "content": "long", "tool_calls": [call]}
    dialect = dialect_of(message)
    shorter = dialect.shorten(message | {"reasoning_details": [signed]}, lambda text: text[:2])
    assert dialect.calls(shorter)[0].arguments == {"lines": ["lo"], "n": 1}
    assert (shorter["content"], dialect.signed(shorter)) == ("lo", [signed])


def test_shortening_spares_the_arguments_of_a_signed_call():
    call = {"id": "a", "function": {"name": "write", "arguments": '{"line": "long"}'}}
    signed = call | {"extra_content": {"google": {"thought_signature": "s"}}}
    message = {"role": "assistant", "content": "long", "tool_calls": [signed]}
    shorter = dialect_of(message).shorten(message, lambda text: text[:2])
    assert shorter == message | {"content": "lo"}


def test_a_call_that_runs_asynchronously_is_sent_back_as_one():
    call = {"type": "function_call", "call_id": "a", "name": "t", "arguments": "{}", "async": True}
    assert DIALECTS["openai-responses"].sendable(call) == [call]


@pytest.mark.parametrize(
    "kind",
    ["reasoning_deadline", "current_time_reminder", "configuration_update", "compaction_trigger"],
)
def test_an_item_that_only_responses_knows_is_sent_to_no_other_provider(kind):
    item = {"type": kind, "id": "1"}
    assert DIALECTS["openai-responses"].sendable(item) == [item]
    assert DIALECTS["anthropic"].sendable(item) == DIALECTS["openai-chat"].sendable(item) == []


def test_a_reply_that_the_server_timed_out_on_does_not_end_its_turn():
    reply = {"role": "assistant", "content": "So far", "stop_reason": "server_timeout"}
    assert not dialect_of(reply).is_final(reply)


@pytest.mark.parametrize(
    "response",
    [
        {"role": "assistant", "usage": {"input": 3, "output": 2, "cacheRead": 7}},
        {"usage": {"input_tokens": 3, "output_tokens": 2, "cache_read_input_tokens": 7}},
        ModelResponse(
            [TextPart("a")],
            usage=RequestUsage(input_tokens=10, output_tokens=2, cache_read_tokens=7),
        ),
    ],
)
def test_input_tokens_include_the_cached_ones(response):
    assert read_reply(response).usage == Usage(10, 2, 7, 0)


@pytest.mark.parametrize("response", ["text", None, [], {}, {"choices": []}, {"output": []}])
def test_a_reply_without_a_message_is_refused(response):
    with pytest.raises(InvalidMessage):
        read_reply(response)


async def stream():
    yield {"role": "assistant", "content": "Hi"}


@pytest.mark.parametrize("response", ["text", None, stream()])
def test_text_or_a_stream_is_refused_with_what_to_give_instead(response):
    with pytest.raises(InvalidMessage, match='"role": "assistant"'):
        read_reply(response)


HALF = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "Half"}]}


@pytest.mark.parametrize(
    "response",
    [
        {"object": "response", "status": "failed", "output": [HALF]},
        {"object": "response", "status": "cancelled", "output": [HALF]},
        {"object": "response", "status": "in_progress", "output": [HALF]},
        HALF | {"stop_reason": None},
        HALF | {"stop_reason": "schema_enforcement_failed"},
    ],
)
def test_a_response_that_failed_or_broke_off_is_no_reply(response):
    with pytest.raises(InvalidMessage, match="Call the model again"):
        read_reply(response)
