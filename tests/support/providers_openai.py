"""What OpenAI's two APIs refuse, and what servers that copy its chat API refuse besides."""

import json
from itertools import pairwise

from tests.support import providers_media as media
from tests.support.providers_base import (
    GITHUB,
    blocks_of,
    is_altered,
    rule,
    unknown,
    whole_characters,
    window,
)

_CHAT_FIELDS = {
    "system": "role content name",
    "developer": "role content name",
    "user": "role content name",
    "assistant": "role content name refusal audio tool_calls function_call",
    "tool": "role content tool_call_id",
}
_CHAT_PARTS = {"user": "text image_url input_audio file", "assistant": "text refusal"}
_ITEM_FIELDS = {
    "message": "type id role content status phase",
    "reasoning": "type id summary content encrypted_content status",
    "function_call": "type id call_id name arguments status caller namespace",
    "custom_tool_call": "type id call_id name input caller namespace",
    "function_call_output": "type id call_id output status caller name namespace",
    "custom_tool_call_output": "type id call_id output status caller",
}


def _extra(where, value, fields):
    return [f"Unknown parameter: '{where}.{key}'." for key in unknown(value, fields)]


def _calls(request):
    return [
        (f"messages[{n}].tool_calls[{at}]", call)
        for n, message in enumerate(request.messages)
        for at, call in enumerate(message.get("tool_calls") or [])
    ]


# Chat completions


@rule("openai/types/chat/chat_completion_message_param.py")
def known_roles_and_parts(request):
    for n, message in enumerate(request.messages):
        role = message.get("role")
        if role not in _CHAT_FIELDS:
            yield f"Invalid value: '{role}' for 'messages[{n}].role'."
        for block in blocks_of(message.get("content")):
            if block.get("type") not in _CHAT_PARTS.get(role, "text").split():
                yield f"Invalid value: '{block.get('type')}' in 'messages[{n}].content'."


@rule("openai/types/chat/chat_completion_message_param.py")
def known_fields(request):
    """The SDK's types have no others. A live server may ignore them instead."""
    for n, message in enumerate(request.messages):
        fields = _CHAT_FIELDS.get(message.get("role"), "role content")
        yield from _extra(f"messages[{n}]", message, fields)
        for block in blocks_of(message.get("content")):
            fields = f"type {block.get('type')} prompt_cache_breakpoint"
            yield from _extra(f"messages[{n}].content", block, fields)
    for where, call in _calls(request):
        yield from _extra(where, call, "id type function custom")
        yield from _extra(where, call.get("function", {}), "name arguments")


@rule(f"{GITHUB}/vercel/ai/issues/5171", code="string_above_max_length")
def call_ids_of_40_characters(request):
    for where, call in _calls(request):
        if len(call["id"]) > 40:
            yield f"Invalid '{where}.id': string too long. Expected a string with maximum length 40"


@rule(f"{GITHUB}/aliasrobotics/cai/issues/111")
def calls_and_results_pair(request):
    waiting = []
    for n, message in enumerate([*request.messages, {}]):
        if message.get("role") != "tool":
            if waiting:
                yield f"The following tool_call_ids did not have response messages: {waiting}"
            waiting = [call["id"] for call in message.get("tool_calls") or []]
        elif message.get("tool_call_id") in waiting:
            waiting.remove(message["tool_call_id"])
        else:
            yield f"messages[{n}]: a result must be a response to a preceding call."


@rule("openai/types/chat/chat_completion_function_tool_param.py")
def tools_are_nested(request):
    for n, tool in enumerate(request.body.get("tools", ())):
        if tool.get("type") not in ("function", "custom") or tool["type"] not in tool:
            yield f"Missing required parameter: 'tools[{n}].function'."


# Responses


def _items(request):
    for n, item in enumerate(request.messages):
        yield f"input[{n}]", item.get("type", "message"), item


@rule("openai/types/responses/response_input_item_param.py")
def known_items(request):
    for where, kind, item in _items(request):
        if kind in _ITEM_FIELDS:
            yield from _extra(where, item, _ITEM_FIELDS[kind])
        if kind == "message" and item.get("role") not in _CHAT_FIELDS.keys() - {"tool"}:
            yield f"Invalid value: '{item.get('role')}' for '{where}.role'."
        if kind == "message" and isinstance(item.get("content"), list):
            kinds = ("output_", "refusal") if item.get("role") == "assistant" else "input_"
            for block in item["content"]:
                if not block["type"].startswith(kinds) or block.keys() & {
                    "parsed",
                    "cache_control",
                }:
                    yield f"Invalid value: '{block['type']}' in '{where}.content'."


@rule(f"{GITHUB}/continuedev/continue/issues/11994")
def items_keep_their_reasoning(request):
    """The mock's ids name the reasoning that came before them."""
    reasoned = set()
    for _, kind, item in _items(request):
        item_id = item.get("id") or ""
        if kind == "reasoning":
            reasoned.add(item_id)
        elif "_after_" in item_id and item_id.partition("_after_")[2] not in reasoned:
            yield f"Item '{item_id}' was provided without its required 'reasoning' item."


@rule(f"{GITHUB}/vercel/ai/issues/7099")
def reasoning_keeps_its_item(request):
    for item, after in pairwise([*request.messages, {"role": "user"}]):
        is_reply = after.get("role", "assistant") == "assistant" and "output" not in after
        if item.get("type") == "reasoning" and not is_reply:
            yield f"Item '{item.get('id')}' was provided without its required following item."


@rule(f"{GITHUB}/openai/codex/issues/8145", code="invalid_encrypted_content")
def reasoning_is_unaltered(request):
    for _, kind, item in _items(request):
        if kind == "reasoning":
            summary = "".join(block["text"] for block in item["summary"])
            if is_altered(summary, item.get("encrypted_content") or ""):
                yield f"The encrypted content for item {item.get('id')} could not be verified."


@rule(f"{GITHUB}/anomalyco/opencode/issues/7724")
def reasoning_is_encrypted(request):
    """As with `store=False`, the server keeps nothing that an id could name."""
    for _, kind, item in _items(request):
        if kind == "reasoning" and not item.get("encrypted_content"):
            yield (
                f"Item with id '{item.get('id')}' not found. "
                "Items are not persisted when `store` is set to false."
            )


def _unpaired(request):
    calls, outputs = [], []
    for _, kind, item in _items(request):
        if kind.endswith("_call_output"):
            if item["call_id"] in calls:
                calls.remove(item["call_id"])
            else:
                outputs.append(item["call_id"])
        elif kind.endswith("_call") and "call_id" in item:
            calls.append(item["call_id"])
    return calls, outputs


@rule(f"{GITHUB}/router-for-me/CLIProxyAPI/issues/2368")
def calls_have_outputs(request):
    for call_id in _unpaired(request)[0]:
        yield f"No tool output found for function call {call_id}."


@rule(f"{GITHUB}/continuedev/continue/issues/10092")
def outputs_have_calls(request):
    for call_id in _unpaired(request)[1]:
        yield f"No tool call found for function call output with call_id {call_id}."


@rule(f"{GITHUB}/AnswerDotAI/fastllm/issues/45", code="string_above_max_length")
def call_ids_of_64_characters(request):
    for where, _, item in _items(request):
        if len(item.get("call_id") or "") > 64:
            yield f"Invalid '{where}.call_id': string too long."


@rule(f"{GITHUB}/Azure/azure-rest-api-specs/issues/46145")
def fifty_images(request):
    """Azure's limit. OpenAI's own is 1,500."""
    if len(media.found(request.messages, media.IMAGES)) > 50:
        yield "Exceeded maximum number of images (50) allowed in the request."


@rule("openai/types/responses/function_tool_param.py")
def tools_are_flat(request):
    for n, tool in enumerate(request.body.get("tools", ())):
        if "type" not in tool or (tool["type"] == "function" and "name" not in tool):
            yield f"Missing required parameter: 'tools[{n}].name'."


# DeepSeek


@rule("https://api-docs.deepseek.com/zh-cn/guides/thinking_mode/")
def calls_keep_their_reasoning(request):
    """Reports of the error agree on replies with calls, so other replies are not checked."""
    for message in request.messages if request.body.get("tools") else ():
        if message.get("tool_calls") and message.get("reasoning_content") is None:
            yield "The `reasoning_content` in the thinking mode must be passed back to the API."


@rule(f"{GITHUB}/nesquena/hermes-webui/issues/2297")
def text_only(request):
    for n, message in enumerate(request.messages):
        for block in blocks_of(message.get("content")):
            if block["type"] != "text":
                yield (
                    "Failed to deserialize the JSON body into the target type: "
                    f"messages[{n}]: unknown variant `{block['type']}`, expected `text`"
                )


# Chat templates, whose errors llama.cpp reports with status 500. Mistral's older templates also
# want ids of nine characters, which its present ones do not.


def _roles(request):
    return [each["role"].replace("developer", "system") for each in request.messages]


@rule(f"{GITHUB}/vllm-project/vllm/issues/41114", status=500)
def one_system_message_first(request):
    if "system" in _roles(request)[1:]:
        yield "Jinja Exception: System message must be at the beginning."


@rule(f"{GITHUB}/aliou/pi-neuralwatt/issues/12")
def no_user_after_tool(request):
    if ("tool", "user") in pairwise(_roles(request)):
        yield "Unexpected role 'user' after role 'tool'"


@rule(f"{GITHUB}/nomic-ai/gpt4all/issues/3273", status=500)
def roles_alternate(request):
    """Mistral's test. Without calls it is also Gemma's."""
    spoken = [each["role"] for each in request.messages if not each.get("tool_calls")]
    spoken = [role for role in spoken if role in ("user", "assistant")]
    if any((role == "user") != (n % 2 == 0) for n, role in enumerate(spoken)):
        yield (
            "Jinja Exception: After the optional system message, conversation roles must alternate "
            "user and assistant roles except for tool calls and results."
        )


@rule(f"{GITHUB}/ggml-org/llama.cpp/issues/22948", status=500)
def arguments_are_json(request):
    for _, call in _calls(request):
        try:
            json.loads(call["function"]["arguments"])
        except ValueError:
            yield "Failed to parse tool call arguments as JSON: parse error"


CHAT_WINDOW = window(
    "pydantic_ai/_model_errors.py",
    "This model's maximum context length is {limit} tokens. However, your messages resulted in "
    "{used} tokens. Please reduce the length of the messages.",
    code="context_length_exceeded",
)
RESPONSES_WINDOW = window(
    "pydantic_ai/_model_errors.py",
    "Your input exceeds the context window of this model. Please adjust your input and try again.",
    code="context_length_exceeded",
)
COMPATIBLE_WINDOW = window(
    f"{GITHUB}/AIDotNet/OpenCowork/issues/82",
    "This model's maximum context length is {limit} tokens. However, your prompt contains at "
    "least {used} input tokens.",
)

CHAT_HISTORY = (
    known_roles_and_parts,
    known_fields,
    call_ids_of_40_characters,
    calls_and_results_pair,
)
RESPONSES_HISTORY = (
    known_items,
    items_keep_their_reasoning,
    reasoning_keeps_its_item,
    reasoning_is_unaltered,
    calls_have_outputs,
    outputs_have_calls,
)
_COMPATIBLE = whole_characters, known_roles_and_parts, calls_and_results_pair, tools_are_nested

CHAT = whole_characters, *CHAT_HISTORY, tools_are_nested, CHAT_WINDOW
RESPONSES = (
    whole_characters,
    *RESPONSES_HISTORY,
    reasoning_is_encrypted,
    call_ids_of_64_characters,
    fifty_images,
    tools_are_flat,
    RESPONSES_WINDOW,
)
DEEPSEEK = *_COMPATIBLE, calls_keep_their_reasoning, text_only, COMPATIBLE_WINDOW
TEMPLATE = (
    *_COMPATIBLE,
    one_system_message_first,
    no_user_after_tool,
    roles_alternate,
    arguments_are_json,
    COMPATIBLE_WINDOW,
)
