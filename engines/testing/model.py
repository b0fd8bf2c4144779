"""A model that says what it is told to."""

import json
from collections import deque
from typing import Any

from engines.context.request import Context
from transcript import Message
from transcript.messages import DIALECTS


class ScriptedModel:
    """Pass it to `turn.call_model`. `contexts` holds what it was sent.

    Each reply is text, a message, a list of them, an exception to raise, or a function from the
    context to one of those. With a `limit`, it refuses a larger prompt as a provider does.
    """

    def __init__(self, *replies: Any, limit: int | None = None) -> None:
        self.replies = deque(replies)
        self.limit = limit
        self.contexts: list[Context] = []

    async def __call__(self, context: Context) -> Any:
        self.contexts.append(context)
        size = context.estimated_tokens
        if self.limit is not None and size > self.limit:
            raise RuntimeError(f"prompt is too long: {size} tokens > {self.limit} maximum")
        if not self.replies:
            raise AssertionError("The model was called once more than its script has replies.")
        reply = self.replies.popleft()
        if callable(reply):
            reply = reply(context)
        if isinstance(reply, BaseException):
            raise reply
        return (
            DIALECTS[context.dialect].assistant_message(reply) if isinstance(reply, str) else reply
        )


def tool_call(name: str, arguments: Any = None, *, call_id: str = "call_0") -> Message:
    """A reply, in the chat dialect, that calls one tool."""
    function = {"name": name, "arguments": json.dumps({} if arguments is None else arguments)}
    call = {"id": call_id, "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}
