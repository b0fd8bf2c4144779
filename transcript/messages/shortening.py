"""Where messages keep their long texts. The families agree on the names of these fields."""

from collections.abc import Callable, Collection
from typing import Any

from transcript.messages.mending import map_strings
from transcript.messages.parts import ARGUMENT_FIELDS, RawCall, as_text, string

_SPOKEN = ("content", "text", "refusal", "summary", "command", "output")
_HOLDERS = (
    *("parts", "message", "tool_calls", "invalid_tool_calls", "function", "custom"),
    *("function_call", "function_response", "functionCall", "functionResponse"),
)
_FROM_THE_PROVIDER = ("reasoning", "server_tool_use", "mcp_tool_use")


def shortened(value: Any, shorten: Callable[[str], str], spared: Collection[int]) -> Any:
    """`value` with its texts shortened, except in the objects whose `id()` is `spared`."""
    if isinstance(value, str):
        return shorten(value)
    if isinstance(value, list):
        return [shortened(item, shorten, spared) for item in value]
    if not isinstance(value, dict) or id(value) in spared:
        return value
    if string(value.get("type")) in _FROM_THE_PROVIDER:
        return value
    changed = dict(value)
    for key, item in value.items():
        if key in _SPOKEN or key in _HOLDERS:
            changed[key] = shortened(item, shorten, spared)
        elif key == "response":
            changed[key] = map_strings(item, shorten)
        elif key in ARGUMENT_FIELDS:
            written = isinstance(item, str) and key != "input"  # a textual `input` is not JSON
            changed[key] = _written(item, shorten) if written else map_strings(item, shorten)
    return changed


def _written(text: str, shorten: Callable[[str], str]) -> str:
    arguments = RawCall("", "", text).parse().arguments
    shorter = map_strings(arguments, shorten)
    return text if shorter == arguments else as_text(shorter)
