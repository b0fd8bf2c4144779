"""What any history must obey in each dialect, judged by its messages alone.

The test providers share no code with the product, so that they can judge it.
"""

import json

from tests.support import providers_claude as claude
from tests.support import providers_gemini as gemini
from tests.support import providers_openai as openai
from tests.support.providers_base import Request, blocks_of, is_blank, rule, whole_characters


def faults(dialect, messages):
    """Why these messages would be refused. Only the mock's own signatures are checked."""
    if not messages:
        return ["at least one message is required"]
    request = Request(dialect, {}, messages)
    return [fault for each in (whole_characters, *RULES[dialect]) for fault in each.check(request)]


def _paired(steps):
    """Each step is (ids called, ids answered). Results come straight after, in call order."""
    waiting = []
    for n, (calls, results) in enumerate([*steps, ([], [])]):
        if results != waiting[: len(results)]:
            yield f"messages[{n}]: a result must be a response to a preceding call: {results}"
        if waiting and not results:
            yield f"messages[{n}]: these calls did not have response messages: {waiting}"
        waiting = waiting[len(results) :] if results else calls


# No source shows a provider refusing what the next four rules do. They are this project's own
# standard for a request, and the strict providers do not apply them.


@rule(None)
def _no_empty_message(request):
    for n, message in enumerate(request.messages):
        is_message = message.get("type", "message") == "message"
        if is_message and is_blank(message.get("content")) and not message.get("tool_calls"):
            yield f"Invalid 'messages[{n}]': empty content."
        if message.get("tool_calls") == []:
            yield f"Invalid 'messages[{n}].tool_calls': empty array."


@rule(None)
def _results_in_the_order_of_their_calls(request):
    yield from _paired(
        (
            [call["id"] for call in message.get("tool_calls") or []],
            [message.get("tool_call_id")] if message.get("role") == "tool" else [],
        )
        for message in request.messages
    )


@rule(None)
def _outputs_before_the_next_request(request):
    waiting = set()
    for item in request.messages:
        kind = item.get("type", "message")
        if kind == "message" and item.get("role") != "assistant":
            yield from (f"No tool output found for function call {each}." for each in waiting)
        elif kind.endswith("_call_output"):
            waiting.discard(item["call_id"])
        elif kind.endswith("_call") and "call_id" in item:
            waiting.add(item["call_id"])


@rule(None)
def _user_first(request):
    first = request.messages[0]
    kinds = [block["type"] for block in blocks_of(first.get("content"))]
    if first.get("role") == "assistant" and kinds[:1] != ["compaction"]:
        yield 'messages: first message must use the "user" role'


@rule(None)
def _openclaw(request):
    steps = []
    for n, message in enumerate(request.messages):
        role = message.get("role")
        if role in ("user", "assistant", "toolResult", "custom"):
            if is_blank(message.get("content")):
                yield f"messages[{n}]: empty content"
        elif role not in ("bashExecution", "compactionSummary", "branchSummary"):
            yield f"messages[{n}]: unknown role {role}"
        calls = [b["id"] for b in blocks_of(message.get("content")) if b["type"] == "toolCall"]
        steps.append((calls, [message["toolCallId"]] if role == "toolResult" else []))
    yield from _paired(steps)


@rule("pydantic_ai/messages.py")
def _pydantic_ai(request):
    from pydantic import ValidationError
    from pydantic_ai.messages import ModelMessagesTypeAdapter

    try:
        loaded = ModelMessagesTypeAdapter.validate_json(json.dumps(request.messages))
    except ValidationError as error:
        yield str(error)
        return
    steps = []
    for n, message in enumerate(loaded):
        if not message.parts:
            yield f"messages[{n}]: empty content"
        tools = [
            (part.tool_call_id, part.tool_name)
            for part in message.parts
            if part.part_kind in ("tool-call", "tool-return", "retry-prompt") and part.tool_name
        ]
        steps.append((tools, []) if message.kind == "response" else ([], tools))
    yield from _paired(steps)


@rule("langchain_core/messages/utils.py")
def _langchain(request):
    from langchain_core.messages import convert_to_messages

    try:
        loaded = convert_to_messages(request.messages)
    except (ValueError, KeyError) as error:
        yield str(error)
        return
    steps = []
    for n, message in enumerate(loaded):
        calls = [call["id"] for call in getattr(message, "tool_calls", ())]
        if not (calls or message.content):
            yield f"messages[{n}]: empty content"
        steps.append((calls, [message.tool_call_id] if message.type == "tool" else []))
    yield from _paired(steps)


RULES = {
    "openai-chat": (*openai.CHAT_HISTORY, _no_empty_message, _results_in_the_order_of_their_calls),
    "openai-responses": (
        *openai.RESPONSES_HISTORY,
        _no_empty_message,
        _outputs_before_the_next_request,
    ),
    "anthropic": (*claude.HISTORY, _user_first),
    "openclaw": (_openclaw,),
    "pydantic-ai": (_pydantic_ai,),
    "langchain": (_langchain,),
    "gemini": gemini.HISTORY,
}
