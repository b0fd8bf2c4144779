import json

import pytest
from langchain_core.load import dumpd
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    ChatMessage,
    FunctionMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    convert_to_messages,
    message_to_dict,
    messages_from_dict,
)

from engines import Host
from engines.testing import ScriptedModel
from tests.messages.test_dialects import PNG, PNG_URL
from transcript.messages import (
    DIALECTS,
    Call,
    Image,
    Result,
    Usage,
    dialect_of,
    plain,
    read_reply,
    role_of,
    text_of,
)
from transcript.messages.eraser import Eraser
from transcript.messages.redactor import Redactor

LANGCHAIN = DIALECTS["langchain"]
LOOK = {"name": "look", "args": {"at": "sky"}, "id": "c1"}
BROKEN = {"name": "look", "args": '{"at": ', "id": "c2", "error": "Not JSON."}
THOUGHT = {"type": "thinking", "thinking": "Hmm.", "signature": "SIG"}
USAGE = {"input_tokens": 10, "output_tokens": 2, "total_tokens": 12}
CONVERSATION = [
    SystemMessage("Be brief."),
    HumanMessage("What is it?", name="guest", additional_kwargs={"channel": "web"}),
    AIMessage([THOUGHT], tool_calls=[LOOK], invalid_tool_calls=[BROKEN], usage_metadata=USAGE),
    ToolMessage("blue", tool_call_id="c1", artifact={"rows": [1, None]}),
    ToolMessage("Try again.", tool_call_id="c2", status="error"),
    FunctionMessage("old", name="look"),
    ChatMessage("Too brief.", role="critic"),
    AIMessageChunk("The ") + AIMessageChunk("sky."),
]
ROLES = ["system", "user", "assistant", "tool", "tool", "tool", "other", "assistant"]
each_form = pytest.mark.parametrize(
    "form", [plain, AIMessage.model_dump, message_to_dict, dumpd], ids=lambda form: form.__name__
)


async def test_message_objects_come_back_with_every_field(store):
    await store.commit_turn("chat", CONVERSATION, advancement_key="1")

    entries = (await store.read("chat")).entries
    loaded = messages_from_dict([{"type": e.message["type"], "data": e.message} for e in entries])
    assert [entry.role for entry in entries] == ROLES
    assert list(map(message_to_dict, loaded)) == list(map(message_to_dict, CONVERSATION))


async def test_a_retry_whose_messages_got_new_ids_is_a_duplicate(store):
    for status in ("committed", "duplicate"):
        turn = [HumanMessage("Refund me"), AIMessage("No.")]
        assert (await store.commit_turn("chat", turn, advancement_key="1")).status == status


@each_form
def test_every_dump_reads_alike(form):
    messages = list(map(form, CONVERSATION))

    assert {dialect_of(message) for message in messages} == {LANGCHAIN}
    assert list(map(role_of, messages)) == ROLES
    assert list(map(text_of, messages)) == [each.text for each in CONVERSATION]
    assert LANGCHAIN.calls(messages[2]) == [
        Call("c1", "look", {"at": "sky"}),
        Call("c2", "look", '{"at": '),
    ]
    assert LANGCHAIN.results(messages[4]) == [Result("c2", "Try again.", True)]
    assert text_of(LANGCHAIN.shorten(messages[1], lambda text: text[:4])) == "What"


@each_form
def test_every_dump_is_sent_as_langchain_takes_it(form):
    sent = convert_to_messages([m for each in CONVERSATION for m in LANGCHAIN.sendable(form(each))])

    assert sent[:2] + sent[3:6] == CONVERSATION[:2] + CONVERSATION[3:6]
    assert [call["args"] for call in sent[2].tool_calls] == [{"at": "sky"}, {"input": '{"at": '}]
    assert [(each.type, each.text) for each in sent[6:]] == [
        ("human", "Too brief."),
        ("ai", "The sky."),
    ]


@each_form
def test_redaction_and_erasure_reach_every_dump(form):
    result = form(ToolMessage("hunter2", tool_call_id="c", artifact={"type": "a", "id": "hunter2"}))
    reply = form(AIMessage([THOUGHT | {"thinking": "hunter2"}, "Yes."]))

    assert "hunter2" not in json.dumps(
        Redactor(lambda t: t.replace("hunter2", "*")).message(result)
    )
    erased = Eraser("hunter2").message(reply)
    assert (LANGCHAIN.signed(erased), text_of(erased)) == ([], "Yes.")


@pytest.mark.parametrize(
    "block",
    [
        {"type": "image", "base64": PNG, "mime_type": "image/png"},
        {"type": "image", "source_type": "base64", "data": PNG, "mime_type": "image/png"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}},
        {"type": "image_url", "image_url": {"url": PNG_URL}},
        {"type": "input_image", "image_url": PNG_URL},
    ],
)
def test_an_image_is_read_in_any_providers_block(block):
    message = plain(HumanMessage([block]))
    assert LANGCHAIN.images(message) == [Image("image/png", PNG)]
    assert PNG not in json.dumps(LANGCHAIN.without_files(message))


@pytest.mark.parametrize(
    "block",
    [
        THOUGHT,
        {"type": "reasoning", "reasoning": "Hmm.", "extras": {"signature": "SIG"}},
        {"type": "reasoning", "summary": [{"text": "Hmm."}], "encrypted_content": "SIG"},
        {"type": "reasoning_content", "reasoning_content": {"text": "Hmm.", "signature": "SIG"}},
    ],
)
def test_signed_reasoning_is_sent_whole_or_left_out_with_what_is_tied_to_it(block):
    tied = {"type": "function_call", "id": "fc_1", "call_id": "c1", "name": "look"}
    message = plain(AIMessage([block, tied], tool_calls=[LOOK]))

    assert (LANGCHAIN.thinking(message), LANGCHAIN.signed(message)) == ("Hmm.", [block])
    assert LANGCHAIN.sendable(message) == [message]
    assert LANGCHAIN.sendable(message, reasoning=False) == [message | {"content": ""}]


@pytest.mark.parametrize(
    ("about", "stop"),
    [
        ({"finish_reason": "stop"}, "stop"),
        ({"finish_reason": "MAX_TOKENS"}, "length"),
        ({"stop_reason": "max_tokens"}, "length"),
        ({"stop_reason": "refusal"}, "refusal"),
        ({"done_reason": "length"}, "length"),
        ({"incomplete_details": {"reason": "max_output_tokens"}}, "length"),
    ],
)
def test_a_reply_gives_its_model_its_usage_and_why_it_stopped(about, stop):
    usage = USAGE | {"input_token_details": {"cache_read": 6, "cache_creation": 3}}
    message = AIMessage("Hi", usage_metadata=usage, response_metadata=about | {"model_name": "m"})

    for reply in (read_reply(message), read_reply([message])):
        assert (reply.model, reply.usage, reply.stop_reason) == ("m", Usage(10, 2, 6, 3), stop)
        assert LANGCHAIN.traits(reply.messages[0]).broken == reply.broken


async def test_a_tool_loop_of_message_objects_finishes_its_turn(store):
    model = ScriptedModel(AIMessage([THOUGHT], tool_calls=[LOOK]), AIMessage("The sky."))
    host = Host(store)
    async with host.turn("chat", HumanMessage("What is it?"), advancement_key="1") as turn:
        while not turn.done:
            for call in turn.pending_calls:
                await turn.add_result(call, "blue")
            await turn.call_model(model)
    sent = convert_to_messages((await host.assemble("chat")).messages)
    await host.close()

    assert turn.reply == "The sky."
    assert [each.type for each in sent] == ["human", "ai", "tool", "ai"]
    assert (sent[1].content, sent[2].tool_call_id) == ([THOUGHT], "c1")
