"""Gemini's response, or the chunks of its stream, as one reply and the facts of the call."""

from itertools import groupby
from typing import Any

from transcript.errors import InvalidMessage
from transcript.messages.dialects.gemini import CALL
from transcript.messages.parts import first, mapping, objects, string
from transcript.messages.traits import fault_of
from transcript.models import Json, Message

_MARKS = frozenset(("candidates", "promptFeedback", "prompt_feedback", "usageMetadata"))
_STOPS = {"STOP": "stop", "MAX_TOKENS": "length", "CONTINUATION": "length", "": ""}


def is_response(value: Json) -> bool:
    return not _MARKS.isdisjoint(value) and "role" not in value


def opened(chunks: list[Json], *, streamed: bool) -> tuple[list[Message], str, Json]:
    """The messages, which are none if it failed; why it stopped; and its model and usage."""
    candidates = [
        c for each in chunks for c in objects(each.get("candidates")) if not c.get("index")
    ]
    blocked = _newest(chunks, "promptFeedback", "prompt_feedback")
    reason = string(
        _newest(candidates, "finishReason", "finish_reason")
        or first(mapping(blocked), "blockReason", "block_reason")
    )
    parts = [
        part for each in candidates for part in objects(mapping(each.get("content")).get("parts"))
    ]
    if any(first(mapping(first(p, *CALL)), "willContinue", "will_continue") for p in parts):
        raise InvalidMessage(
            "The reply has a call in pieces. Unset stream_function_call_arguments."
        )
    stop = _STOPS.get(reason, reason)
    if streamed and not reason:
        return [], "cut off", {}
    # Gemini's other reasons are all failures, such as a malformed call.
    if not candidates or (reason not in _STOPS and not (parts and fault_of(reason) == "refusal")):
        return [], stop, {}
    usage = mapping(_newest(chunks, "usageMetadata", "usage_metadata"))

    def count(name: str) -> int:
        camel = name.replace("_c", "C")
        value = first(usage, f"{camel}TokenCount", f"{name}_token_count")
        return value if type(value) is int else 0

    report = {
        "model": _newest(chunks, "modelVersion", "model_version"),
        "usage": {
            "input_tokens": count("prompt"),
            "output_tokens": count("candidates") + count("thoughts"),
            "cached_tokens": count("cached_content"),
        },
    }
    return [{"role": "model", "parts": _merged(parts) if streamed else parts}], stop, report


def _newest(holders: list[Json], *keys: str) -> Any:
    return next(filter(None, (first(each, *keys) for each in reversed(holders))), None)


def _merged(parts: list[Json]) -> list[Json]:
    """Runs of text or of thought as one part. A part that has more, as a signature, stays apart."""

    def sort(part: Json) -> str | None:
        held = {key for key, value in part.items() if value is not None} - {"thought"}
        return ("thought" if part.get("thought") else "text") if held == {"text"} else None

    merged: list[Json] = []
    for kind, group in groupby(parts, sort):
        run = list(group)
        merged += [run[0] | {"text": "".join(string(p["text"]) for p in run)}] if kind else run
    return merged
