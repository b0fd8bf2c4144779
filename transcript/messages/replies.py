"""What a model function returned, as messages to store and the facts of the call."""

from collections.abc import AsyncIterable
from dataclasses import dataclass, is_dataclass
from typing import Any

from transcript.errors import InvalidMessage
from transcript.messages import candidates
from transcript.messages.codec import plain
from transcript.messages.dialects import dialect_of, role_of
from transcript.messages.objects import dumped
from transcript.messages.parts import first, mapping, objects, string
from transcript.messages.traits import Fault, fault_of, stop_of
from transcript.models import Json, Message, Model

_MOST_TOKENS = 1 << 40  # a count past this is nonsense, and might not fit a column
_STOP_REASONS = {
    **dict.fromkeys(("end_turn", "stop_sequence", "completed", "STOP"), "stop"),
    **dict.fromkeys(("max_tokens", "max_output_tokens", "model_context_window_exceeded"), "length"),
    "MAX_TOKENS": "length",
    **dict.fromkeys(("tool_calls", "tool_call", "function_call", "toolUse"), "tool_use"),
}
# What such a response holds is no answer, and its calls must not run.
_VOID = ("failed", "cancelled", "in_progress", "schema_enforcement_failed")


@dataclass(slots=True)
class Usage(Model):
    """`input_tokens` is the whole prompt, with what was read from or written to the cache.

    `cache_write_1h_tokens` are those of the writes that are kept for an hour, and cost more.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cache_write_1h_tokens: int = 0


@dataclass(slots=True)
class Reply(Model):
    """`stop_reason` is "stop", "length", "tool_use", "error", or else the provider's own word."""

    messages: list[Message]
    model: str | None = None
    usage: Usage | None = None
    stop_reason: str | None = None

    @property
    def broken(self) -> Fault | None:
        """Why it stopped short, if it did. None of its calls may then run."""
        return fault_of(self.stop_reason) if self.stop_reason else None


def read_reply(response: Any) -> Reply:
    """Read a message, a list of them, or an SDK's whole response, as objects or as dicts."""
    if response is None or isinstance(response, str | AsyncIterable):
        raise InvalidMessage(
            f"The reply is {type(response).__name__}, not a message. Give the SDK's response, "
            "once any stream has ended (for Gemini, the list of its chunks), or a dict "
            'such as {"role": "assistant", "content": "..."}.'
        )
    several = isinstance(response, list | tuple)
    if several:
        messages = [_dumped(each, f"reply[{n}]") for n, each in enumerate(response)]
    else:
        messages = [_dumped(response, "reply")]
    if any(map(candidates.is_response, messages)):
        messages, stop, whole = candidates.opened(messages, streamed=several)
    elif several:
        last = next((each for each in reversed(messages) if role_of(each) == "assistant"), {})
        whole = dialect_of(last).report(last)
        cut = any(each.get("status") == "incomplete" for each in messages if "type" in each)
        stop = stop_of(whole) or "incomplete" * cut
    else:
        whole = dialect_of(messages[0]).report(messages[0])
        messages, stop = _opened(messages[0], stop_of(whole))
    if not messages or stop in _VOID:
        cause = string(mapping(whole.get("error")).get("message")) or stop
        raise InvalidMessage(
            f"The reply holds no whole message{f' ({cause})' if cause else ''}. "
            "Call the model again."
        )
    stop = _STOP_REASONS.get(stop, stop)
    if stop == "stop" and any(dialect_of(each).calls(each) for each in messages):
        stop = "tool_use"
    model = string(first(whole, "model", "model_name"))
    return Reply(messages, model or None, _usage(mapping(whole.get("usage"))), stop or None)


def _dumped(value: Any, name: str) -> Json:
    if hasattr(value, "model_dump"):  # `plain` would go over the dump again, and slowly
        value = dumped(value, name)
    elif is_dataclass(value) and getattr(value, "kind", None) in ("request", "response"):
        from pydantic_ai.messages import ModelMessagesTypeAdapter

        messages: list[Any] = [value]
        [value] = ModelMessagesTypeAdapter.dump_python(messages, mode="json")
    return plain(value, name)


def _opened(whole: Json, stop: str) -> tuple[list[Message], str]:
    if "role" not in whole and "choices" in whole:
        choice = (objects(whole["choices"]) or [{}])[0]
        if "delta" in choice:
            raise InvalidMessage("The reply is one chunk of a stream. Pass the final completion.")
        # Only the SDK's helpers add `parsed`. Some servers never give a reason in a whole reply.
        if "parsed" in mapping(choice.get("message")) and not choice.get("finish_reason"):
            return [], "cut off"
        stop = string(choice.get("finish_reason"))
        error = choice.get("error") or whole.get("error")
        if error or fault_of(stop) == "error":  # it broke off after HTTP 200
            return [], string(mapping(error).get("message")) or stop
        return objects([choice.get("message")]), stop
    if whole.get("object") == "response" or (
        "output" in whole and whole.keys().isdisjoint(("role", "type"))
    ):
        reason = mapping(whole.get("incomplete_details")).get("reason")
        return objects(whole.get("output")), string(reason or whole.get("status"))
    if whole.get("type") == "message" and whole.get("stop_reason", "") is None:
        return [], "cut off"  # Anthropic's stream ended before its last events
    failed = whole.get("error") and whole.keys() <= {"error", "type", "request_id"}
    return [whole] if whole and not failed else [], stop


def _usage(usage: Json) -> Usage | None:
    if not usage:
        return None
    details = mapping(first(usage, "prompt_tokens_details", "input_tokens_details"))
    counts = details | mapping(usage.get("cache_creation")) | usage

    def count(*keys: str) -> int:
        value = first(counts, *keys)
        return value if type(value) is int and 0 <= value < _MOST_TOKENS else 0

    # Anthropic and pi count cached tokens apart from the input. The others count them within it.
    read = count("cache_read_input_tokens", "cacheRead")
    written = count("cache_creation_input_tokens", "cacheWrite")
    found = Usage(
        count("prompt_tokens") or count("input_tokens", "input") + read + written,
        count("completion_tokens", "output_tokens", "output"),
        read or count("cached_tokens", "cache_read_tokens"),
        written or count("cache_write_tokens"),
        count("ephemeral_1h_input_tokens", "cache_write_1h_tokens", "cacheWrite1h"),
    )
    return None if found == Usage() else found
