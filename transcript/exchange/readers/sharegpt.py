"""The turns of ShareGPT's lists, `from` and `value`, as messages of OpenAI's chat."""

from transcript.exchange.files import parse_line
from transcript.messages.mending import without
from transcript.messages.parts import as_text, objects, string
from transcript.models import Json

_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "bard", "bing"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function", "function_response"), "tool"),
    "function_call": "assistant",
    "system": "system",
}


def is_turn(record: Json) -> bool:
    return "value" in record and string(record.get("from")).lower() in _ROLES


def as_message(turn: Json, position: int, previous: Json) -> Json:
    """Calls have no ids, and a result answers all those of the message before it."""
    speaker, value = turn["from"].lower(), turn["value"]
    content = value if isinstance(value, list) else as_text(value)
    message = without(turn, "from", "value") | {"role": _ROLES[speaker], "content": content}
    if speaker == "function_call" and (calls := _calls(as_text(value), position)):
        return message | {"content": None, "tool_calls": calls}
    if message["role"] != "tool":
        return message
    ids = [call.get("id") for call in objects(previous.get("tool_calls"))]
    if not ids:  # the call was written into a reply's text
        return message | {"role": "user"}
    return message | ({"tool_call_id": ids[0]} if len(ids) == 1 else {"tool_call_ids": ids})


def _calls(written: str, position: int) -> list[Json]:
    value = parse_line(0, written)
    calls = value if type(value) is list else [value]
    if not all(type(call) is dict and string(call.get("name")) for call in calls):
        return []
    return [
        {
            "id": f"call_{position}_{number}",
            "type": "function",
            "function": {"name": call["name"], "arguments": as_text(call.get("arguments") or {})},
        }
        for number, call in enumerate(calls)
    ]
