"""Each API's reply to a scripted `Say`: the whole response, and the events that stream it."""

import json

from tests.support.providers_base import sign


def chat(say, n, model, used, written, *, reasoning=None):
    calls = [
        {"id": f"call_{n}_{i}", "type": "function", "function": function}
        for i, function in enumerate(_functions(say))
    ]
    message = {"role": "assistant", "content": say.text or None, "refusal": None}
    message |= {"reasoning_content": reasoning} if reasoning else {}
    stop = "length" if say.cut_short else "tool_calls" if calls else "stop"
    usage = {"prompt_tokens": used, "completion_tokens": written, "total_tokens": used + written}
    head = {"id": f"chatcmpl-{n}", "created": 0, "model": model}
    whole = message | {"annotations": []} | ({"tool_calls": calls} if calls else {})
    choice = {"index": 0, "message": whole, "finish_reason": stop}
    deltas = [message, *({"tool_calls": [call | {"index": i}]} for i, call in enumerate(calls))]
    choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": stop})
    chunk = head | {"object": "chat.completion.chunk"}
    events = [chunk | {"choices": [each]} for each in choices]
    events.append(chunk | {"choices": [], "usage": usage})
    return head | {"object": "chat.completion", "choices": [choice], "usage": usage}, events


def responses(say, n, model, used, written):
    output, tie = [], f"_after_rs_{n}" if say.thinking else ""
    if say.thinking:
        summary = [{"type": "summary_text", "text": say.thinking}]
        signed = {"summary": summary, "encrypted_content": sign(say.thinking)}
        output.append({"id": f"rs_{n}", "type": "reasoning", **signed})
    if say.text:
        content = [{"type": "output_text", "text": say.text, "annotations": []}]
        spoken = {"role": "assistant", "status": "completed", "content": content}
        output.append({"id": f"msg_{n}{tie}", "type": "message", **spoken})
    for i, function in enumerate(_functions(say)):
        status = "incomplete" if say.cut_short and i == len(say.calls) - 1 else "completed"
        call = {"call_id": f"call_{n}_{i}", "status": status, **function}
        output.append({"id": f"fc_{n}_{i}{tie}", "type": "function_call", **call})
    head = {"id": f"resp_{n}", "object": "response", "created_at": 0, "model": model, "tools": []}
    usage = {"input_tokens": used, "output_tokens": written, "total_tokens": used + written}
    whole = head | {"status": "completed", "output": output, "usage": usage}
    if say.cut_short:
        whole |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    events = [{"type": "response.created", "response": head | {"output": []}}]
    for i, item in enumerate(output):
        events.append({"type": "response.output_item.added", "output_index": i, "item": item})
        if item["type"] == "message":
            place = {"output_index": i, "content_index": 0, "item_id": item["id"], "logprobs": []}
            events[-1]["item"] = item | {"content": [content[0] | {"text": ""}]}
            events.append({"type": "response.output_text.delta", "delta": say.text, **place})
        events.append({"type": "response.output_item.done", "output_index": i, "item": item})
    events.append({"type": f"response.{whole['status']}", "response": whole})
    return whole, [event | {"sequence_number": i} for i, event in enumerate(events)]


def anthropic(say, n, model, used, written, *, signer=None, resumes=(), cache=None):
    blocks = []  # each: whole, as it starts, and its deltas
    only_summary = say.summary and not (say.text or say.calls)
    for call_id in resumes:
        page = {"title": "A page", "url": "https://example.com/", "encrypted_content": "c2VhbGVk"}
        found = {"tool_use_id": call_id, "content": [{"type": "web_search_result", **page}]}
        blocks.append(({"type": "web_search_tool_result", **found}, {}, []))
    if say.summary:
        signed = {"signature": sign(say.summary)} if only_summary else {}
        blocks.append(({"type": "compaction", "content": say.summary, **signed}, {}, []))
    if say.thinking:
        earlier = [block for block, _, _ in blocks]
        signature = signer(earlier, say.thinking) if signer else sign(say.thinking)
        signed = {"thinking": say.thinking, "signature": signature}
        deltas = [{"type": f"{key}_delta", key: value} for key, value in signed.items()]
        blocks.append(({"type": "thinking", **signed}, dict.fromkeys(signed, ""), deltas))
    if say.text:
        text = {"type": "text", "text": say.text}
        blocks.append((text, {"text": ""}, [text | {"type": "text_delta"}]))
    for i, (name, arguments) in enumerate(say.calls):
        delta = {"type": "input_json_delta", "partial_json": _functions(say)[i]["arguments"]}
        if say.cut_short and i == len(say.calls) - 1:
            arguments = dict(list(arguments.items())[:-1])
        call = {"type": "tool_use", "id": f"toolu_{n}_{i}", "name": name, "input": arguments}
        blocks.append((call, {"input": {}}, [delta]))
    if say.pauses:
        search = {"id": f"srvtoolu_{n}", "name": "web_search", "input": {"query": "news"}}
        blocks.append(({"type": "server_tool_use", **search}, {}, []))
    reasons = {
        "max_tokens": say.cut_short,
        "tool_use": say.calls,
        "pause_turn": say.pauses,
        "compaction": only_summary,
    }
    reason = next((name for name, holds in reasons.items() if holds), "end_turn")
    stop = {"stop_reason": reason, "stop_sequence": None}
    usage = {"input_tokens": used, "output_tokens": written}
    if cache:
        names = "cache_read_input_tokens", "cache_creation_input_tokens"
        usage |= dict(zip(names, cache, strict=True), input_tokens=used - sum(cache))
    head = {
        "id": f"msg_{n}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "usage": usage,
    }
    events = [{"type": "message_start", "message": head | {"content": [], "stop_reason": None}}]
    for i, (block, blank, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": i, "content_block": block | blank})
        events += [{"type": "content_block_delta", "index": i, "delta": each} for each in deltas]
        events.append({"type": "content_block_stop", "index": i})
    events += [{"type": "message_delta", "delta": stop, "usage": usage}, {"type": "message_stop"}]
    return head | {"content": [block for block, _, _ in blocks], **stop}, events


def _functions(say):
    functions = [{"name": name, "arguments": json.dumps(given)} for name, given in say.calls]
    if functions and say.cut_short:
        functions[-1]["arguments"] = functions[-1]["arguments"][:-3]
    return functions
