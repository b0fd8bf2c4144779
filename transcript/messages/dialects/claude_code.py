"""A whole line of Claude Code's log: Anthropic's message in a wrapper, or else bookkeeping.

No provider takes these, so it is not among `DIALECTS`. Sent on, they are the messages inside.
"""

from collections.abc import Iterator

from transcript.messages.dialects.anthropic import Anthropic
from transcript.messages.parts import Part, Text, first, mapping, string
from transcript.messages.traits import Traits
from transcript.models import Json, Message, Role

_SPEAKERS = ("user", "assistant")
_MARKS = frozenset(("parentUuid", "leafUuid", "sessionId", "isSnapshotUpdate"))


class ClaudeCode(Anthropic):
    name = "claude-code"

    def claims(self, message: Message) -> bool:
        if "role" in message or "type" not in message:
            return False
        return "role" in _inner(message) or not _MARKS.isdisjoint(message)

    def role(self, message: Message) -> Role:
        return super().role(_inner(message))

    def parts(self, message: Message) -> Iterator[Part]:
        """Of bookkeeping, only a notice or a title is read. The rest repeats the messages."""
        if inner := _inner(message):
            yield from super().parts(inner)
        elif message.get("type") != "queue-operation":
            yield Text(string(first(message, "content", "summary", "customTitle", "aiTitle")))

    def report(self, message: Message) -> Json:
        return _inner(message)

    def without_files(self, message: Message) -> list[Message]:
        return super().without_files(inner) if (inner := _inner(message)) else []

    def _cleaned(self, message: Message, reasoning: bool) -> list[Message]:
        return super()._cleaned(_inner(message), reasoning)

    def _traits(self, message: Message) -> Traits:
        return super()._traits(_inner(message))

    def _unfinished(self, message: Message) -> bool:
        return super()._unfinished(_inner(message))


def _inner(message: Message) -> Message:
    if "role" in message:
        return message
    return mapping(message.get("message")) if message.get("type") in _SPEAKERS else {}
