import base64
import copy
import json
import typing

import anthropic.types
import openai.types.chat
import openai.types.responses
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter
from pydantic_ai import Agent, ModelRetry
from pydantic_ai import messages as ai
from pydantic_ai.models.test import TestModel as ScriptedModel

from transcript.messages import (
    DIALECTS,
    Call,
    Image,
    Result,
    count_tokens,
    dialect_for,
    dialect_of,
    links_of,
    role_of,
    text_of,
)

CHAT, RESPONSES = DIALECTS["openai-chat"], DIALECTS["openai-responses"]
ANTHROPIC, OPENCLAW = DIALECTS["anthropic"], DIALECTS["openclaw"]
PYDANTIC_AI = DIALECTS["pydantic-ai"]

PIXELS = b"\xfb\xff\xfe" * 4  # its base64 differs between the standard and URL-safe alphabets
PNG = base64.b64encode(PIXELS).decode()
PNG_URL = f"data:image/png;base64,{PNG}"
CALL = Call("c1", "look", {"at": "sky"})


def dumped(*messages):
    return ai.ModelMessagesTypeAdapter.dump_python(list(messages), mode="json")


def text(words, kind="text"):
    return {"type": kind, "text": words}


def said(role, *blocks, **fields):
    return {"role": role, "content": list(blocks), **fields}


# The same exchange in each family: a picture, a signed thought with a call, its result, a reply.
EXCHANGES = {
    "openai-chat": [
        said("user", text("What is it?"), {"type": "image_url", "image_url": {"url": PNG_URL}}),
        {
            "role": "assistant",
            "content": None,
            "reasoning_details": [{"type": "reasoning.text", "text": "Hmm.", "signature": "SIG"}],
            "tool_calls": [
                {
                    "id": "c1",
                    "type": "function",
                    "function": {"name": "look", "arguments": '{"at": "sky"}'},
                }
            ],
        },
        {"role": "tool", "tool_call_id": "c1", "content": "blue"},
        {"role": "assistant", "content": "The sky.", "refusal": None},
    ],
    "openai-responses": [
        said(
            "user", text("What is it?", "input_text"), {"type": "input_image", "image_url": PNG_URL}
        ),
        {
            "type": "reasoning",
            "id": "rs_1",
            "summary": [text("Hmm.", "summary_text")],
            "encrypted_content": "SIG",
        },
        {"type": "function_call", "call_id": "c1", "name": "look", "arguments": '{"at": "sky"}'},
        {"type": "function_call_output", "call_id": "c1", "output": "blue"},
        said("assistant", text("The sky.", "output_text"), type="message", status="completed"),
    ],
    "anthropic": [
        said(
            "user",
            text("What is it?"),
            {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}},
        ),
        said(
            "assistant",
            {"type": "thinking", "thinking": "Hmm.", "signature": "SIG"},
            {"type": "tool_use", "id": "c1", "name": "look", "input": {"at": "sky"}},
        ),
        said("user", {"type": "tool_result", "tool_use_id": "c1", "content": [text("blue")]}),
        said("assistant", text("The sky."), type="message", stop_reason="end_turn"),
    ],
    "openclaw": [
        said("user", text("What is it?"), {"type": "image", "mimeType": "image/png", "data": PNG}),
        said(
            "assistant",
            {"type": "thinking", "thinking": "Hmm.", "thinkingSignature": "SIG"},
            {"type": "toolCall", "id": "c1", "name": "look", "arguments": {"at": "sky"}},
            stopReason="toolUse",
        ),
        said("toolResult", text("blue"), toolCallId="c1", toolName="look", isError=False),
        said("assistant", text("The sky."), stopReason="stop"),
    ],
    "pydantic-ai": dumped(
        ai.ModelRequest(
            [ai.UserPromptPart(["What is it?", ai.BinaryContent(PIXELS, media_type="image/png")])]
        ),
        ai.ModelResponse(
            [
                ai.ThinkingPart("Hmm.", signature="SIG"),
                ai.ToolCallPart("look", CALL.arguments, "c1"),
            ]
        ),
        ai.ModelRequest([ai.ToolReturnPart("look", "blue", "c1")]),
        ai.ModelResponse([ai.TextPart("The sky.")]),
    ),
    "langchain": [
        {
            "type": "human",
            "content": [
                text("What is it?"),
                {"type": "image", "base64": PNG, "mime_type": "image/png"},
            ],
        },
        {
            "type": "ai",
            "content": [
                {"type": "thinking", "thinking": "Hmm.", "signature": "SIG"},
                {"type": "tool_use", "id": "c1", "name": "look", "input": {"at": "sky"}},
            ],
            "tool_calls": [{"name": "look", "args": {"at": "sky"}, "id": "c1"}],
            "additional_kwargs": {},
        },
        {"type": "tool", "content": "blue", "tool_call_id": "c1", "additional_kwargs": {}},
        {"type": "ai", "content": "The sky.", "response_metadata": {"stop_reason": "end_turn"}},
    ],
    "gemini": [
        {
            "role": "user",
            "parts": [
                {"text": "What is it?"},
                {"inlineData": {"mimeType": "image/png", "data": "-__-" * 4}},
            ],
        },
        {
            "role": "model",
            "parts": [
                {"text": "Hmm.", "thought": True, "thoughtSignature": "SIG"},
                {"functionCall": {"id": "c1", "name": "look", "args": {"at": "sky"}}},
            ],
        },
        {
            "role": "user",
            "parts": [
                {"function_response": {"id": "c1", "name": "look", "response": {"output": "blue"}}}
            ],
        },
        {"role": "model", "parts": [{"text": "The "}, {"text": "sky."}]},
    ],
}
each_family = pytest.mark.parametrize("name", DIALECTS)


@each_family
def test_the_same_exchange_reads_alike_in_every_family(name):
    dialect, messages = DIALECTS[name], EXCHANGES[name]

    def found(question):
        return [answer for message in messages for answer in question(message)]

    assert {dialect_of(message) for message in messages} == {dialect}
    replies = ["assistant"] * (len(messages) - 3)
    assert list(map(role_of, messages)) == ["user", *replies, "tool", "assistant"]
    assert list(filter(None, map(text_of, messages))) == ["What is it?", "blue", "The sky."]
    assert "".join(map(dialect.thinking, messages)) == "Hmm."
    assert found(dialect.calls) == [CALL]
    assert found(dialect.results) == [Result("c1", "blue", False)]
    assert found(dialect.images) == [Image("image/png", PNG)]
    assert ["SIG" in block.values() for block in found(dialect.signed)] == [True]
    assert list(filter(dialect.is_final, messages)) == messages[-1:]


@each_family
def test_a_list_has_the_family_of_its_newest_marked_message(name):
    plain = {"role": "user", "content": "And now?", "timestamp": 1}
    earlier = [message for exchange in EXCHANGES.values() for message in exchange]
    assert dialect_for([*earlier, *EXCHANGES[name], plain]) is DIALECTS[name]


def test_plain_messages_leave_the_family_to_the_default():
    plain = [{"role": "user", "content": "Hi"}, said("assistant", text("Hello"))]
    assert dialect_for(plain) is dialect_for([]) is CHAT
    assert dialect_for(plain, default=ANTHROPIC) is dialect_for([], ANTHROPIC) is ANTHROPIC
    assert dialect_for([message | {"timestamp": 1} for message in plain]) is OPENCLAW


@pytest.mark.parametrize(
    ("message", "role"),
    [
        ({"role": "developer", "content": "Be brief."}, "system"),
        ({"role": "function", "name": "look", "content": "blue"}, "tool"),
        (said("user", {"type": "tool_result", "tool_use_id": "c1"}, text("Stop.")), "user"),
        (said("user"), "user"),
        ({"role": "bashExecution", "command": "ls", "output": ""}, "user"),
        ({"role": "custom", "customType": "hook", "content": "x"}, "user"),
        ({"role": "compactionSummary", "summary": "x"}, "user"),
        ({"role": "branchSummary", "summary": "x"}, "user"),
        ({"type": "web_search_call", "id": "ws_1"}, "assistant"),
        ({"type": "compaction", "encrypted_content": "x"}, "other"),
        (*dumped(ai.ModelRequest([ai.SystemPromptPart("a")])), "system"),
        (*dumped(ai.ModelRequest([ai.SystemPromptPart("a"), ai.UserPromptPart("b")])), "user"),
        (*dumped(ai.ModelRequest([ai.ToolReturnPart("f", 1), ai.UserPromptPart("b")])), "user"),
    ],
)
def test_roles_are_normalised(message, role):
    assert role_of(message) == dialect_of(message).role(message) == role


@pytest.mark.parametrize(
    ("message", "role"),
    [
        ({}, "other"),
        ({"type": "system", "subtype": "informational", "content": "héllo"}, "other"),
        (said("assistant", {"text": "Wait."}, {"toolUse": {"toolUseId": "c1"}}), "assistant"),
        (said("user", {"toolResult": {"toolUseId": "c1", "content": [{"text": "x"}]}}), "user"),
        ({"role": "agent", "parts": [{"kind": "text", "text": "hello"}]}, "other"),
        ({"role": "user", "parts": [{"type": "text", "text": "hello"}]}, "user"),
    ],
)
def test_an_unfamiliar_message_is_its_json_and_passes_through(message, role):
    dialect = dialect_of(message)
    assert dialect not in DIALECTS.values()
    assert role_of(message) == role
    assert json.loads(text_of(message)) == message
    assert dialect.shorten_results(message, lambda result: "") == message


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ('{"a": [1]}', {"a": [1]}),
        ({"a": [1]}, {"a": [1]}),
        ("", {}),
        (None, {}),
        *[(raw, raw) for raw in ('{"a": ', "[1]", '{"a": NaN}', "[" * 100_000, "9" * 5_000)],
    ],
    ids=lambda value: str(value)[:12],
)
def test_arguments_are_an_object_or_the_text_that_was_written(written, arguments):
    item = {"type": "function_call", "call_id": "c1", "name": "f", "arguments": written}
    assert RESPONSES.calls(item) == [Call("c1", "f", arguments)]


def test_the_input_of_a_custom_tool_stays_text():
    item = {"type": "custom_tool_call", "call_id": "c1", "name": "f", "input": "{}"}
    call = {"id": "c1", "type": "custom", "custom": {"name": "f", "input": "{}"}}
    assert RESPONSES.calls(item)[0].arguments == "{}"
    assert CHAT.calls({"role": "assistant", "tool_calls": [call]})[0].arguments == "{}"


def test_changing_a_calls_arguments_leaves_its_message_alone():
    message = copy.deepcopy(EXCHANGES["anthropic"][1])
    ANTHROPIC.calls(message)[0].arguments.clear()
    assert message == EXCHANGES["anthropic"][1]


def test_an_older_function_call_is_answered_by_name():
    [call] = CHAT.calls({"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}})
    result = CHAT.result_message(call, "done")
    assert result == {"role": "function", "name": "f", "content": "done"}
    assert links_of(result).results == (call.id,)


SEARCH = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "q"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "s1", "content": []}


@pytest.mark.parametrize(
    "message",
    [
        said("assistant", SEARCH, FOUND, text("Found.")),
        {"type": "web_search_call", "id": "ws_1", "action": {"query": "q"}},
        {"type": "mcp_call", "id": "m1", "name": "f", "arguments": "{}", "output": "x"},
        {"type": "tool_search_call", "call_id": None, "execution": "server", "arguments": {}},
        {"type": "tool_search_output", "call_id": None, "execution": "server", "tools": []},
        *dumped(ai.ModelResponse([ai.NativeToolCallPart("web_search", {"query": "q"}, "s1")])),
    ],
)
def test_a_tool_that_the_provider_runs_needs_no_answer(message):
    assert links_of(message) == ("assistant", (), (), False)


@pytest.mark.parametrize(
    ("message", "final"),
    [
        ({"role": "assistant", "content": ""}, True),
        ({"role": "assistant", "content": None, "refusal": "No."}, True),
        ({"role": "assistant", "content": "Yes.", "tool_calls": []}, True),
        ({"role": "assistant", "content": "\n", "reasoning_content": "Hmm."}, False),
        (said("assistant", {"type": "redacted_thinking", "data": "x"}), False),
        (said("assistant", text("Searching."), stop_reason="pause_turn"), False),
        (said("assistant", text("Searching."), SEARCH), False),
        (said("assistant", SEARCH, FOUND, text("Found.")), True),
        (said("assistant", {"text": "Wait."}, {"toolUse": {"toolUseId": "c1"}}), False),
        (said("assistant", text("Cut sho"), stop_reason="max_tokens"), True),
        (said("assistant", text("First I look.", "output_text"), phase="commentary"), False),
        (said("assistant", text("Done.", "output_text"), phase="final_answer"), True),
        ({"type": "web_search_call", "id": "ws_1"}, False),
        (said("assistant", text("Half"), stopReason="aborted"), False),
        (said("assistant", stopReason="error"), False),
        (said("assistant", text("More soon."), stopReason="stop", endTurn=False), False),
        (*dumped(ai.ModelResponse([ai.TextPart("Wait.")], state="suspended")), False),
    ],
)
def test_only_a_reply_that_ends_the_turn_is_final(message, final):
    assert dialect_of(message).is_final(message) is final


@pytest.mark.parametrize("key", ["toolCallId", "toolUseId", "tool_call_id", "callId", "call_id"])
def test_openclaw_results_are_read_under_each_of_their_spellings(key):
    message = {"role": "toolResult", key: "c1", "content": "blue", "isError": True}
    assert OPENCLAW.results(message) == [Result("c1", "blue", True)]


def test_an_image_in_a_result_is_an_image_and_not_text():
    picture = EXCHANGES["anthropic"][0]["content"][1]
    binary = ai.BinaryContent(PIXELS, media_type="image/png")
    for message in (
        said("user", {"type": "tool_result", "tool_use_id": "c1", "content": [picture]}),
        said("tool", picture, tool_call_id="c1"),
        {"type": "video_read_call_output", "output": {"frames": [{"image_url": PNG_URL}]}},
        *dumped(ai.ModelRequest([ai.ToolReturnPart("look", [binary], "c1")])),
    ):
        assert dialect_of(message).images(message) == [Image("image/png", PNG)]
        assert text_of(message) == ""


@pytest.mark.parametrize(
    "value", [[1, 2], {"type": "text", "text": "a", "n": 1}, {"kind": "binary"}]
)
def test_a_structured_result_reads_as_its_json(value):
    [message] = dumped(ai.ModelRequest([ai.ToolReturnPart("look", value, "c1")]))
    assert json.loads(text_of(message)) == value


async def test_a_real_pydantic_ai_run_with_a_retry_is_read(monkeypatch):
    monkeypatch.setenv("PYDANTIC_AI_NO_BANNER", "1")  # the banner looks online for a new version
    agent = Agent(ScriptedModel(custom_output_text="Done."), instructions="Be brief.")
    failures = [ModelRetry("Again.")]

    @agent.tool_plain
    def look() -> str:
        if failures:
            raise failures.pop()
        return "blue"

    messages = json.loads((await agent.run("Go.")).all_messages_json())
    results = [result for message in messages for result in PYDANTIC_AI.results(message)]
    assert list(map(role_of, messages)) == ["user", *["assistant", "tool"] * 2, "assistant"]
    assert [(each.text, each.is_error) for each in results] == [("Again.", True), ("blue", False)]
    assert PYDANTIC_AI.is_final(messages[-1])


def made_by(dialect):
    return [
        dialect.summary_message("So {far}."),
        dialect.user_message("Hi"),
        dialect.assistant_message("Hello"),
        dialect.result_message(CALL, "blue"),
        dialect.result_message(CALL, "broke", is_error=True),
        dialect.missing_result(CALL),
    ]


@each_family
def test_what_a_dialect_makes_reads_back_and_repeats_exactly(name):
    dialect = DIALECTS[name]
    summary, user, reply, result, failure, missing = made = made_by(dialect)
    assert made == made_by(dialect)
    assert list(map(role_of, made)) == ["user", "user", "assistant", "tool", "tool", "tool"]
    assert text_of(summary) == CHAT.summary_message("So {far}.")["content"]
    assert "So {far}." in text_of(summary) and "not a new request" in text_of(summary)
    assert (text_of(user), text_of(reply), dialect.is_final(reply)) == ("Hi", "Hello", True)
    assert dialect.results(result) == [Result("c1", "blue", False)]
    assert dialect.results(failure) in (
        [Result("c1", "broke", True)],
        [Result("c1", "Error: broke", False)],
    )
    assert dialect_of(missing) is dialect and links_of(missing).results == ("c1",)


def validated(adapter, message):
    """What an SDK's request type keeps of a message. Its lists are checked only when iterated."""

    def drain(value):
        if isinstance(value, dict):
            return {key: drain(item) for key, item in value.items()}
        return list(map(drain, value)) if isinstance(value, typing.Iterator | list) else value

    return drain(adapter.validate_python(message))


@pytest.fixture(scope="module")
def responses_item():
    return TypeAdapter(openai.types.responses.ResponseInputItemParam)


def test_what_a_dialect_makes_is_valid_for_its_sdk(responses_item):
    for dialect, adapter in (
        (CHAT, TypeAdapter(openai.types.chat.ChatCompletionMessageParam)),
        (ANTHROPIC, TypeAdapter(anthropic.types.MessageParam)),
        (RESPONSES, responses_item),
    ):
        assert [validated(adapter, message) for message in made_by(dialect)] == made_by(dialect)


def test_what_is_made_for_pydantic_ai_loads_the_same_every_time():
    first, second = (
        ai.ModelMessagesTypeAdapter.validate_python(made_by(PYDANTIC_AI)) for _ in range(2)
    )
    assert dumped(*first) == dumped(*second)
    assert list(map(text_of, dumped(*first))) == list(map(text_of, made_by(PYDANTIC_AI)))


@pytest.mark.parametrize(
    "kind",
    [
        *("function", "custom_tool", "computer", "local_shell", "shell", "apply_patch"),
        *("tool_search", "clock", "video_metadata", "video_read"),
    ],
)
def test_each_kind_of_responses_call_is_answered_in_its_own_shape(kind, responses_item):
    [call] = RESPONSES.calls({"type": f"{kind}_call", "id": "i1", "call_id": "c1"})
    missing = RESPONSES.missing_result(call)
    for result in (missing, RESPONSES.shorten_results(missing, lambda result: "…")):
        assert validated(responses_item, result)["type"].startswith(kind)
        assert links_of(result) == ("tool", (), ("c1",), False)


def test_a_computer_call_is_answered_with_a_screenshot():
    result = RESPONSES.result_message(Call("c1", "computer", {}, "computer"), PNG_URL)
    assert RESPONSES.images(result) == [Image("image/png", PNG)]


@each_family
def test_shortening_changes_a_copy_and_only_its_results(name):
    dialect = DIALECTS[name]
    messages = [message | {"mine": [1]} for message in EXCHANGES[name]]
    before = json.dumps(messages)
    shorter = [dialect.shorten_results(each, lambda result: result.text[:2]) for each in messages]
    assert dialect.results(shorter[-2]) == [Result("c1", "bl", False)]
    assert list(shorter[-2]) == list(messages[-2])
    assert shorter[:-2] + shorter[-1:] == messages[:-2] + messages[-1:]
    assert [dialect.shorten_results(each, lambda result: None) for each in messages] == messages
    shorter[-2]["mine"].clear()
    assert json.dumps(messages) == before


def test_one_result_of_several_can_be_shortened():
    kept = {"type": "tool_result", "tool_use_id": "a", "content": [text("short")]}
    long = {"type": "tool_result", "tool_use_id": "b", "content": "long", "is_error": True}
    shorter = ANTHROPIC.shorten_results(
        said("user", kept, long, text("Go on.")), lambda result: "" if result.is_error else None
    )
    assert shorter == said("user", kept, long | {"content": ""}, text("Go on."))


def read_everything(message):
    """Ask every dialect every question, and check the type of each answer."""
    before = json.dumps(message)
    own = dialect_of(message)
    for dialect in {own, *DIALECTS.values()}:
        calls, results = dialect.calls(message), dialect.results(message)
        texts = [dialect.text(message), dialect.thinking(message)]
        texts += [field for call in calls for field in (call.id, call.name)]
        texts += [field for result in results for field in (result.call_id, result.text)]
        texts += [field for image in dialect.images(message) for field in image.to_json().values()]
        assert all(isinstance(each, str) for each in texts)
        assert all(isinstance(call.arguments, dict | str) for call in calls)
        assert all(isinstance(block, dict) for block in dialect.signed(message))
        assert dialect.role(message) in ("system", "user", "assistant", "tool", "other")
        assert isinstance(dialect.is_final(message), bool)
        assert dialect.traits(message).files >= 0
        assert isinstance(dialect.without_files(message), list)
        assert isinstance(dialect.without_hosted(message, {"a"}), list)
        assert all(links_of(dialect.missing_result(call)).results for call in calls)
        shorter = dialect.shorten_results(message, lambda result: "…")
        assert [each.call_id for each in dialect.results(shorter)] == [
            each.call_id for each in results
        ]
    links = links_of(message)
    assert role_of(message) == own.role(message) == links.role
    assert links.calls == tuple(call.id for call in own.calls(message))
    assert links.results == tuple(result.call_id for result in own.results(message))
    assert count_tokens(message) > 0
    assert json.dumps(message) == before


def nested(value):
    """Each (container, key) inside a value."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from nested(value[key])


SHAPES = [
    *(message for exchange in EXCHANGES.values() for message in exchange),
    *(RESPONSES.missing_result(Call("c", "f", {}, kind)) for kind in ("shell", "computer")),
    {"type": "video_read_call_output", "output": {"frames": [{"image_url": "u"}], "audio": {}}},
    {"type": "image_generation_call", "result": PNG, "output_format": "png"},
    {"role": "tool", "tool_call_ids": ["a", "b"], "content": "x"},
    {"role": "assistant", "function_call": {"name": "f"}, "audio": {"transcript": "x"}},
    said("user", {"type": "input_audio", "input_audio": {}}, {"type": "file", "file": {}}),
    said("user", {"type": "document", "title": "t", "source": {"type": "content", "content": []}}),
    said("user", {"type": "search_result", "source": "u", "content": [text("x")]}),
    said("assistant", SEARCH, FOUND | {"content": [{"encrypted_content": "x"}]}),
    said("assistant", {"type": "web_fetch_tool_result", "content": {"content": text("x")}}),
    {"role": "bashExecution", "command": "ls", "output": "x"},
    {"type": "ai", "data": {"content": "", "invalid_tool_calls": [{"id": "a", "args": "{"}]}},
    {"lc": 1, "id": ["ToolMessage"], "kwargs": {"content": "x", "tool_call_id": "a"}},
    {"type": "user", "parentUuid": None, "message": {"role": "user", "content": [text("x")]}},
    {"type": "chat", "role": "critic", "content": "x"},
    {"kind": "request", "parts": [{"part_kind": "retry-prompt", "tool_name": "f", "content": []}]},
]
FIELDS = [(holder, key) for holder, key in nested(SHAPES) if isinstance(key, str)]
KEYS = st.sampled_from(sorted({key for _, key in FIELDS}))
WORDS = st.sampled_from(
    sorted({holder[key] for holder, key in FIELDS if key in ("role", "type", "kind", "part_kind")})
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=8,
)


def test_no_wrong_type_in_any_field_makes_a_dialect_raise():
    for shape in copy.deepcopy(SHAPES):
        for holder, key in nested(shape):
            right = holder[key]
            for holder[key] in (None, 1.5, "\ud83d\0", [], [[None], {}], {"type": {}}):
                read_everything(shape)
            holder[key] = right


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.sampled_from([{}, *SHAPES]), st.dictionaries(KEYS, VALUES, max_size=3), st.data())
def test_no_mixture_of_families_and_nonsense_makes_a_dialect_raise(shape, noise, data):
    message = copy.deepcopy(shape) | noise
    places = list(nested(message))
    for index in data.draw(st.sets(st.integers(0, len(places)), max_size=3)) - {len(places)}:
        holder, key = places[index]
        holder[key] = copy.deepcopy(data.draw(VALUES | st.sampled_from(SHAPES)))
    read_everything(message)
