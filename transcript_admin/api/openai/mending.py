"""What other servers leave out of OpenAI's events, and the SDKs' `stream` helpers fail without.

llama.cpp sends no indexes, and no id with a call. Neither it nor Ollama announces the part that
reasoning goes to. Ollama never ends a message that a call follows, and leaves it out of the output.
"""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from transcript import Json, Message

ENDS = ("response.completed", "response.incomplete", "response.failed")

# By an event's subject: the item's list of parts, the event that adds one, and a part's type.
_PARTS = {
    "content_part": ("content", "content_part", None),
    "output_text": ("content", "content_part", "output_text"),
    "reasoning_text": ("content", "content_part", "reasoning_text"),
    "reasoning_summary_part": ("summary", "reasoning_summary_part", None),
    "reasoning_summary_text": ("summary", "reasoning_summary_part", "summary_text"),
}


def with_ids(response: Json) -> Json:
    return response | {"output": [*map(_with_id, response.get("output") or ())]}


class Mender:
    """For one stream. It gives the events of items, each with its `output_index`, and the end."""

    def __init__(self) -> None:
        self._items: list[Message] = []  # as the events have told them so far
        self._places: dict[Any, int] = {}
        self._open: set[int] = set()

    def __call__(self, event: Json) -> Iterator[Json]:
        if event.get("type") in ENDS:
            yield from self._end(event)
        elif "response" not in event and (placed := self._placed(event)):
            yield from self._with_part(placed)

    def _placed(self, event: Json) -> Json | None:
        kind, item = event.get("type"), _with_id(event.get("item") or {})
        names = event.get("item_id"), item.get("id"), item.get("call_id"), event.get("output_index")
        if kind == "response.output_item.added":
            self._places |= {name: len(self._items) for name in names if name is not None}
            self._open.add(len(self._items))
            self._items.append(deepcopy(item))
        if not (kind and self._items):
            return None
        at = next((self._places[n] for n in names if n in self._places), len(self._items) - 1)
        if kind == "response.output_item.done":
            self._items[at] = item
            self._open.discard(at)
        elif kind == "response.function_call_arguments.delta":
            self._items[at]["arguments"] = (self._items[at].get("arguments") or "") + event["delta"]
        about = {"item": item} if item else {"item_id": self._items[at].get("id")}
        return event | about | {"output_index": at}

    def _with_part(self, event: Json) -> Iterator[Json]:
        subject, _, step = event["type"].removeprefix("response.").partition(".")
        if subject in _PARTS:
            field, adding, kind = _PARTS[subject]
            item, index = self._items[event["output_index"]], f"{field}_index"
            parts = item[field] = item.get(field) or []
            if subject == adding and step == "added":
                parts.append(dict(event["part"]))
            elif kind and event.get(index, 0) == len(parts):
                place = {name: event[name] for name in ("item_id", "output_index")}
                part = {"type": kind, "text": ""}
                yield {"type": f"response.{adding}.added", "part": part, index: len(parts), **place}
                parts.append(dict(part))
            event = {index: len(parts) - 1} | event
            if step == "delta":
                parts[event[index]]["text"] += event["delta"]
        yield event

    def _end(self, event: Json) -> Iterator[Json]:
        response = with_ids(event["response"])
        for at in sorted(self._open):
            self._items[at]["status"] = event["type"].removeprefix("response.")
            yield {"type": "response.output_item.done", "output_index": at, "item": self._items[at]}
        yield event | {
            "response": response | {"output": max(response["output"], self._items, key=len)}
        }


def _with_id(item: Message) -> Message:
    if item.get("id") or item.get("type") != "function_call":
        return item
    return item | {"id": "fc_" + str(item.get("call_id")).removeprefix("fc_")}
