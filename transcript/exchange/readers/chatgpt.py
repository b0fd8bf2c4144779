"""ChatGPT's data export. No API takes its messages, so they become those of OpenAI's chat."""

from collections.abc import Iterator
from typing import Any

from transcript.exchange.files import File
from transcript.exchange.readers.data_exports import Node, Tree, sources
from transcript.exchange.steps import LeftOut, Source, time_of
from transcript.messages.mending import portable_id, portable_name, without
from transcript.messages.parts import as_text, first, mapping, objects, string, strings
from transcript.models import Json

# Where the kinds of content other than `parts` keep what they say.
_TEXTS = (
    *("title", "url", "text", "result"),
    *("user_profile", "user_instructions", "model_set_context"),
)
_RECAP = "reasoning_recap"  # "Thought for 5 seconds", which is no message


def claims(file: File) -> bool:
    return file.begins_with("mapping", "current_node")


def read(file: File) -> Iterator[Source | LeftOut]:
    return sources(file, "chatgpt", _tree)


def _tree(item: Json) -> Tree:
    records = {name: mapping(record) for name, record in mapping(item.get("mapping")).items()}
    return Tree(
        first(item, "conversation_id", "id"),
        item.get("title"),
        time_of(item.get("create_time")),
        without(item, "mapping"),
        {name: _node(name, record) for name, record in records.items()},
        item.get("current_node"),
    )


def _node(name: str, node: Json) -> Node:
    record, parent = mapping(node.get("message")), node.get("parent")
    content, at = mapping(record.get("content")), time_of(record.get("create_time"))
    role, kind = mapping(record.get("author")).get("role"), content.get("content_type")
    parts: list[Any] = content["parts"] if isinstance(content.get("parts"), list) else []
    texts = [*(string(content.get(field)) for field in _TEXTS), *map(_part, parts)]
    text = "\n\n".join(filter(None, texts))
    thoughts = [
        string(t.get(f)) for t in objects(content.get("thoughts")) for f in ("summary", "content")
    ]
    message: Json = {"role": role, "content": text}
    if any(thoughts):
        message |= {
            "content": text or None,
            "reasoning_content": "\n\n".join(filter(None, thoughts)),
        }
    elif role == "tool":
        message["tool_call_id"] = portable_id(str(parent))
    elif role == "assistant" and (tool := string(record.get("recipient"))) not in ("", "all"):
        call = {"name": portable_name(tool), "arguments": as_text({"input": text})}
        calls = [{"id": portable_id(name), "type": "function", "function": call}]
        message |= {"content": None, "tool_calls": calls}
    elif not text:
        unread = any(holder[key] for holder, key in strings(without(content, "content_type")))
        reason = f"its content of type {kind!r:.60} is unfamiliar; kept as a note"
        return Node(parent, at, [], record, problem=reason if unread and kind != _RECAP else "")
    is_whole = content.keys() <= {"content_type", "parts"} and all(type(p) is str for p in parts)
    hidden = mapping(record.get("metadata")).get("is_visually_hidden_from_conversation")
    rest = without(record, "content") if is_whole else record
    return Node(parent, at, [message], rest, role == "user" and bool(hidden))


def _part(part: object) -> str:
    """The export has pictures and sounds as files of their own, which stay there."""
    if not isinstance(part, dict):
        return as_text(part)
    kind = string(part.get("content_type")).removesuffix("_asset_pointer")
    named = f"{kind} {string(part.get('asset_pointer'))}".strip()
    return string(part.get("text")) or f"[Not imported: {named}]"
