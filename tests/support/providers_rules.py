"""What each provider refuses. It shares no code with the product, so that it can judge it."""

import hashlib
import json
import re

CHAT_FIELDS = {
    "system": "role content name",
    "developer": "role content name",
    "user": "role content name",
    "assistant": "role content name refusal audio tool_calls function_call",
    "tool": "role content tool_call_id",
}
ITEM_FIELDS = {
    "message": "type id role content status phase",
    "reasoning": "type id summary content encrypted_content status",
    "function_call": "type id call_id name arguments status caller namespace",
    "custom_tool_call": "type id call_id name input caller namespace",
    "function_call_output": "type id call_id output status caller name namespace",
    "custom_tool_call_output": "type id call_id output status caller",
}
BLOCK_FIELDS = {
    "text": "type text citations cache_control",
    "image": "type source cache_control",
    "document": "type source title context citations cache_control",
    "thinking": "type thinking signature",
    "redacted_thinking": "type data",
    "tool_use": "type id name input caller toolset_name cache_control",
    "tool_result": "type tool_use_id content is_error status toolset_name cache_control",
}


def sign(text):
    return "mock-" + hashlib.sha256(text.encode(errors="replace")).hexdigest()


def summary_text(summary):
    return "".join(block["text"] for block in summary)


def faults(dialect, messages):
    """Why the provider would refuse these messages. Only the mock's own signatures are checked."""
    try:
        json.dumps(messages, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return ["The request body is not valid JSON: no low surrogate in string"]
    return list(RULES[dialect](messages)) if messages else ["at least one message is required"]


def _altered(text, signature):
    return signature.startswith("mock-") and signature != sign(text)


def _unknown(where, value, fields):
    return [f"Unknown parameter: '{where}.{key}'." for key in value if key not in fields.split()]


def _blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _empty(content):
    blocks = _blocks(content)
    return not blocks or any("text" in block and not block["text"].strip() for block in blocks)


def _paired(steps):
    """Each step is (ids called, ids answered). Results come straight after, in call order."""
    waiting = []
    for n, (calls, results) in enumerate([*steps, ([], [])]):
        if results != waiting[: len(results)]:
            yield f"messages[{n}]: a result must be a response to a preceding call: {results}"
        if waiting and not results:
            yield f"messages[{n}]: these calls did not have response messages: {waiting}"
        waiting = waiting[len(results) :] if results else calls


def _chat(messages):
    steps = []
    for n, message in enumerate(messages):
        where, role, content = f"messages[{n}]", message.get("role"), message.get("content")
        if role not in CHAT_FIELDS:
            yield f"Invalid value: '{role}' for '{where}.role'."
            continue
        yield from _unknown(where, message, CHAT_FIELDS[role])
        calls = message.get("tool_calls") or []
        if message.get("tool_calls") == [] or (_empty(content) and not calls):
            yield f"Invalid '{where}': empty content."
        for block in _blocks(content):
            if block.get("type") not in ("text", "image_url", "input_audio", "file", "refusal"):
                yield f"Invalid value: '{block.get('type')}' in '{where}.content'."
        for call in calls:
            yield from _unknown(where, call, "id type function custom")
            yield from _unknown(where, call.get("function", {}), "name arguments")
            if len(call["id"]) > 40:
                yield f"Invalid '{where}.tool_calls': id too long."
        answered = [message.get("tool_call_id")] if role == "tool" else []
        steps.append(([call["id"] for call in calls], answered))
    yield from _paired(steps)


def _responses(items):
    waiting, reasoned = [], set()
    for n, item in enumerate(items):
        where, kind, item_id = f"input[{n}]", item.get("type", "message"), item.get("id") or ""
        if kind in ITEM_FIELDS:
            yield from _unknown(where, item, ITEM_FIELDS[kind])
        if "_after_" in item_id and item_id.partition("_after_")[2] not in reasoned:
            yield f"Item '{item_id}' was provided without its required 'reasoning' item."
        if kind == "reasoning":
            reasoned.add(item_id)
            after = items[n + 1] if n + 1 < len(items) else {"role": "user"}
            if after.get("role", "assistant") != "assistant" or "output" in after:
                yield f"Item '{item_id}' was provided without its required following item."
            if _altered(summary_text(item["summary"]), item.get("encrypted_content") or ""):
                yield f"The encrypted content for item {item_id} could not be verified."
        elif kind == "message":
            if item.get("role") not in ("user", "assistant", "system", "developer"):
                yield f"Invalid value: '{item.get('role')}' for '{where}.role'."
            if _empty(item.get("content")):
                yield f"Invalid '{where}': empty content."
            elif isinstance(item["content"], list):
                kinds = ("output_", "refusal") if item["role"] == "assistant" else "input_"
                for block in item["content"]:
                    if not block["type"].startswith(kinds) or "parsed" in block:
                        yield f"Invalid value: '{block['type']}' in '{where}.content'."
            if waiting and item.get("role") != "assistant":
                yield f"No tool output found for function call {waiting[0]}."
        elif kind.endswith("_call_output"):
            if item["call_id"] in waiting:
                waiting.remove(item["call_id"])
            else:
                yield f"No tool call found for function call output with call_id {item['call_id']}."
        elif kind.endswith("_call") and "call_id" in item:
            waiting.append(item["call_id"])
    yield from (f"No tool output found for function call {each}." for each in waiting)


def _anthropic(messages):
    waiting, used = [], set()
    if messages[0].get("role") == "assistant":
        yield 'messages: first message must use the "user" role'
    for n, message in enumerate(messages):
        where, blocks = f"messages.{n}", _blocks(message.get("content"))
        if message.get("role") not in ("user", "assistant"):
            yield f'messages: Unexpected role "{message.get("role")}".'
        extra = [key for key in message if key not in ("role", "content")]
        if _empty(blocks):
            yield f"{where}: all messages must have non-empty content"
        elif blocks[-1]["type"] == "thinking":
            yield f"{where}: The final block in an assistant message cannot be `thinking`."
        for block in blocks:
            kind = block["type"]
            if kind in BLOCK_FIELDS:
                extra += [key for key in block if key not in BLOCK_FIELDS[kind].split()]
            elif not kind.endswith(("_tool_use", "_tool_result", "compaction", "search_result")):
                yield f"{where}.content: Input tag '{kind}' does not match any of the expected tags"
            signature = block.get("signature")
            if kind == "thinking" and (not signature or _altered(block["thinking"], signature)):
                yield f"{where}.content: Invalid `signature` in `thinking` block"
            if kind == "tool_use":
                if block["id"] in used:
                    yield f"{where}.content: `tool_use` ids must be unique"
                if not re.fullmatch("[a-zA-Z0-9_-]+", block["id"]):
                    yield f"{where}.content.tool_use.id: String should match pattern"
                if not isinstance(block["input"], dict):
                    yield f"{where}.content.tool_use.input: Input should be a valid dictionary"
                used.add(block["id"])
        yield from (f"{where}.{key}: Extra inputs are not permitted" for key in extra)
        results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        if set(waiting) - {block.get("tool_use_id") for block in blocks[: len(waiting)]}:
            yield f"{where}: `tool_use` ids without `tool_result` blocks immediately after"
        elif sorted(results) != sorted(waiting):
            yield f"{where}: unexpected `tool_use_id` found in `tool_result` blocks"
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
    if waiting:
        yield "messages: `tool_use` ids without `tool_result` blocks immediately after"


def _openclaw(messages):
    steps = []
    for n, message in enumerate(messages):
        role = message.get("role")
        if role in ("user", "assistant", "toolResult", "custom"):
            if _empty(message.get("content")):
                yield f"messages[{n}]: empty content"
        elif role not in ("bashExecution", "compactionSummary", "branchSummary"):
            yield f"messages[{n}]: unknown role {role}"
        calls = [b["id"] for b in _blocks(message.get("content")) if b["type"] == "toolCall"]
        steps.append((calls, [message["toolCallId"]] if role == "toolResult" else []))
    yield from _paired(steps)


def _pydantic_ai(messages):
    from pydantic import ValidationError
    from pydantic_ai.messages import ModelMessagesTypeAdapter

    try:
        loaded = ModelMessagesTypeAdapter.validate_json(json.dumps(messages))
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


RULES = {
    "openai-chat": _chat,
    "openai-responses": _responses,
    "anthropic": _anthropic,
    "openclaw": _openclaw,
    "pydantic-ai": _pydantic_ai,
}
