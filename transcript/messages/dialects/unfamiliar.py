"""Any other JSON object, which is read as its JSON and passed through."""

from collections.abc import Iterator

from transcript.messages.dialects.base import Dialect
from transcript.messages.dialects.openai_chat import OpenAIChat
from transcript.messages.parts import Call, Part, Text, as_text
from transcript.models import Message


class Unfamiliar(Dialect):
    """What it makes is in OpenAI's chat shape, the most widely understood."""

    name = "unfamiliar"

    def claims(self, message: Message) -> bool:
        return False

    def parts(self, message: Message) -> Iterator[Part]:
        yield Text(as_text(message))

    def result_message(self, call: Call, content: str, *, is_error: bool = False) -> Message:
        return OpenAIChat().result_message(call, content, is_error=is_error)
