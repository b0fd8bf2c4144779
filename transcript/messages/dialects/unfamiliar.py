"""Any other JSON object, which is read as its JSON and passed through."""

from collections.abc import Iterator

from transcript.messages.dialects.base import Dialect
from transcript.messages.dialects.openai_chat import OpenAIChat
from transcript.messages.parts import Call, Media, Part, Text, as_text, first, objects
from transcript.models import Message, Role


class Unfamiliar(Dialect):
    """What it makes is in OpenAI's chat shape, the most widely understood."""

    name = "unfamiliar"

    def claims(self, message: Message) -> bool:
        return False

    def parts(self, message: Message) -> Iterator[Part]:
        yield Text(as_text(message))

    def result_message(self, call: Call, content: str, *, is_error: bool = False) -> Message:
        return OpenAIChat().result_message(call, content, is_error=is_error)

    def joins(self, message: Message) -> bool:
        return False

    def _unfinished(self, message: Message) -> bool:
        """Blocks that cannot be read may be calls."""
        return bool(objects(first(message, "content", "parts")))

    def _cleaned(self, message: Message, reasoning: bool) -> list[Message]:
        """A role and nothing else is how an SDK dumps a reply that said nothing."""
        return [] if message.keys() == {"role"} else [message]

    def _composed(
        self, role: Role, content: list[Text | Media], calls: list[Call]
    ) -> list[Message]:
        return OpenAIChat()._composed(role, content, calls)
