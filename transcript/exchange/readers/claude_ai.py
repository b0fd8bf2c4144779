"""Claude.ai's data export. A reply holds its calls' results, so it becomes several API messages."""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

from transcript.exchange.files import File
from transcript.exchange.readers.data_exports import Node, Tree, sources
from transcript.exchange.steps import LeftOut, Source, time_of
from transcript.messages.mending import portable_id, portable_name, without
from transcript.messages.parts import as_text, objects, string
from transcript.models import Json

_TAKEN = {"text": "text", "thinking": "thinking", "tool_use": "input", "tool_result": "content"}


def claims(file: File) -> bool:
    return file.begins_with("chat_messages", "uuid")


def read(file: File) -> Iterator[Source | LeftOut]:
    return sources(file, "claude-ai", _tree)


def _tree(item: Json) -> Tree:
    """Older exports have no parents, and few say which branch is shown: then it is the newest."""
    nodes: dict[str, Node] = {}
    name = None
    for position, record in enumerate(objects(item.get("chat_messages"))):
        parent, name = (
            record.get("parent_message_uuid", name),
            str(record.get("uuid") or f"#{position}"),
        )
        nodes[name] = _node(record, name, parent)
    newest = max(reversed(nodes), key=lambda name: nodes[name].at or 0, default=None)
    current = item.get("current_leaf_message_uuid") or newest
    at, rest = time_of(item.get("created_at")), without(item, "chat_messages")
    return Tree(item.get("uuid"), item.get("name"), at, rest, nodes, current)


def _node(record: Json, name: str, parent: object) -> Node:
    """`text` repeats the blocks, with a stand-in for each that is no text."""
    role = "assistant" if record.get("sender") == "assistant" else "user"
    given, attached = objects(record.get("content")), objects(record.get("attachments"))
    blocks = [*_blocks(given, name)] or [*_blocks([{"text": record.get("text")}], name)]
    blocks += [_document(each) for each in attached if string(each.get("extracted_content"))]
    files = [string(each.get("file_name")) for each in objects(record.get("files"))]
    blocks += [
        {"type": "text", "text": f"[Not imported: file {file}]"}
        for file in files
        if not any(each.get("file_name") == file for each in attached)
    ]
    spoken = (("user" if block["type"] == "tool_result" else role, block) for block in blocks)
    messages = [
        {"role": speaker, "content": [block for _, block in run]}
        for speaker, run in groupby(spoken, itemgetter(0))
    ]
    rest = without(record, "text") | {
        "content": [without(each, _TAKEN.get(string(each.get("type")), "")) for each in given],
        "attachments": [without(each, "extracted_content") for each in attached],
    }
    unread = [
        each.get("type")
        for each in given
        if string(each.get("type")) not in _TAKEN and each.get("content") and not each.get("text")
    ]
    problem = f"its block of type {unread[0]!r:.60} is unfamiliar; kept in a note" if unread else ""
    return Node(parent, time_of(record.get("created_at")), messages, rest, problem=problem)


def _blocks(given: list[Json], name: str) -> Iterator[Json]:
    """Only what the API takes. Older calls have no ids, and their results follow in order."""
    waiting: list[str] = []
    for index, block in enumerate(given):
        kind = block.get("type")
        if kind == "tool_use":
            waiting.append(string(block.get("id")) or portable_id(f"{name}_{index}"))
            tool = portable_name(string(block.get("name")))
            yield {"type": kind, "id": waiting[-1], "name": tool, "input": block.get("input") or {}}
        elif kind == "tool_result":
            call = string(block.get("tool_use_id")) or next(iter(waiting), "")
            waiting = [each for each in waiting if each != call]
            found = block.get("content")
            text = "\n".join(
                as_text(
                    each["text"]
                    if isinstance(each, dict) and each.get("type") == "text" and "text" in each
                    else each
                )
                for each in (found if isinstance(found, list) else [found])
            )
            failed = block.get("is_error") is True
            yield {"type": kind, "tool_use_id": call, "content": text, "is_error": failed}
        elif kind == "thinking" and string(block.get("thinking")):
            yield {"type": kind, "thinking": block["thinking"]}
        elif string(block.get("text")):
            yield {"type": "text", "text": block["text"]}


def _document(attachment: Json) -> Json:
    source = {"type": "text", "media_type": "text/plain", "data": attachment["extracted_content"]}
    return {
        "type": "document",
        "source": source,
        "title": string(attachment.get("file_name")) or None,
    }
