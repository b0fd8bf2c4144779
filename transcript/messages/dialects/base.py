"""The questions that every family of messages answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from typing import Any, ClassVar

from transcript.messages.parts import (
    Call,
    Extra,
    Image,
    Part,
    RawCall,
    RawResult,
    Result,
    Signed,
    Text,
    Thinking,
    as_text,
    described,
    mapping,
    string,
)
from transcript.models import Json, Message, Role

ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}

SUMMARY = (
    "The earlier part of this conversation was condensed into the summary below. It is history, "
    "not a new request: act on the messages that follow it.\n\n<summary>\n{}\n</summary>"
)
MISSING_RESULT = "No result was recorded for this call. The tool may or may not have run."


class Dialect(ABC):
    """Reads and makes the messages of one family.

    A family says how its messages divide into parts, and the answers follow from those. No method
    changes its input, reads the clock, or raises on any object within the store's limits.
    """

    name: ClassVar[str]

    def __repr__(self) -> str:
        return f"<Dialect {self.name}>"

    # Reading

    @abstractmethod
    def claims(self, message: Message) -> bool:
        """Whether the message bears a mark of this family, as plain text with a role does not."""

    def role(self, message: Message) -> Role:
        return ROLES.get(string(message.get("role")), "other")

    def parts(self, message: Message) -> Iterator[Part]:
        """All that the model is sent of this message, in order, with results left unopened."""
        return self._content(message.get("content"))

    def all_parts(self, message: Message) -> Iterator[Part]:
        """The same, with each result followed by what it holds."""
        for part in self.parts(message):
            yield part
            if isinstance(part, RawResult):
                yield from self._result_content(part)

    def text(self, message: Message) -> str:
        """What was said, tool results included; not thinking, arguments or files."""
        return _joined(self.all_parts(message), Text)

    def thinking(self, message: Message) -> str:
        return _joined(self.parts(message), Thinking)

    def calls(self, message: Message) -> list[Call]:
        """The calls that need an answer, which those that the provider runs do not."""
        return [part.parse() for part in self.parts(message) if isinstance(part, RawCall)]

    def results(self, message: Message) -> list[Result]:
        parts = (part for part in self.parts(message) if isinstance(part, RawResult))
        return [result for part in parts for result in self._results(part)]

    def signed(self, message: Message) -> list[Json]:
        """The signed or encrypted blocks, to be sent whole or left out."""
        return [part.block for part in self.parts(message) if isinstance(part, Signed)]

    def images(self, message: Message) -> list[Image]:
        return [part for part in self.all_parts(message) if isinstance(part, Image)]

    def leads(self, message: Message) -> bool:
        """Whether the provider refuses this message without the one after it."""
        return False

    def is_final(self, message: Message) -> bool:
        """Whether this reply ends the turn. An empty one does; thinking alone does not."""
        if self.role(message) != "assistant" or self._unfinished(message):
            return False
        parts = list(self.parts(message))
        if any(isinstance(part, RawCall) for part in parts):
            return False
        unsaid = any(isinstance(part, Thinking | Signed | Extra) for part in parts)
        return not unsaid or any(
            part.text.strip() if isinstance(part, Text) else isinstance(part, Image)
            for part in parts
        )

    # Making

    def user_message(self, text: str) -> Message:
        return {"role": "user", "content": text}

    def assistant_message(self, text: str) -> Message:
        return {"role": "assistant", "content": text}

    def summary_message(self, summary: str) -> Message:
        return self.user_message(SUMMARY.format(summary))

    @abstractmethod
    def result_message(self, call: Call, content: str, *, is_error: bool = False) -> Message:
        """The answer to a call."""

    def missing_result(self, call: Call) -> Message:
        return self.result_message(call, MISSING_RESULT, is_error=True)

    def shorten_results(self, message: Message, shorten: Callable[[Result], str | None]) -> Message:
        """A copy in which each result holds only the text that `shorten` gives; None leaves it."""
        copy = deepcopy(message)
        for part in list(self.parts(copy)):
            if isinstance(part, RawResult):
                text = shorten(self._results(part)[0])
                if text is not None:
                    self._write_result(part.holder, text)
        return copy

    # What a family fills in

    def _block(self, kind: str, block: Json) -> Iterator[Part]:
        """The parts of one content block. Families pass on to here the kinds they do not know."""
        if kind == "text" and isinstance(block.get("text"), str):
            yield Text(block["text"])
        elif kind == "image":  # tools return Anthropic's and MCP's form to any family
            yield described(Image, mapping(block.get("source")) or block)
        else:
            yield Extra(block)

    def _unfinished(self, message: Message) -> bool:
        """Whether a reply itself says that more must follow."""
        return False

    def _write_result(self, holder: Json, text: str) -> None:
        holder["content"] = text

    def _result_content(self, result: RawResult) -> Iterator[Part]:
        """A tool's output is what it said, even where that is bare JSON instead of blocks."""
        for part in self._content(result.content):
            if isinstance(part, Extra):
                yield Text(as_text(part.value))
            elif not isinstance(part, RawCall | RawResult):
                yield part

    # Shared steps

    def _content(self, content: Any) -> Iterator[Part]:
        for block in content if isinstance(content, list) else [content]:
            if isinstance(block, dict):
                yield from self._block(string(block.get("type")), block)
            elif block is not None:
                yield Text(as_text(block))

    def _results(self, part: RawResult) -> list[Result]:
        text = _joined(self._result_content(part), Text)
        return [Result(call_id, text, part.is_error) for call_id in part.call_ids]


def has_block(
    message: Message, kinds: frozenset[str], fields: frozenset[str] = frozenset()
) -> bool:
    """Whether some content block is of one of these kinds, or has one of these fields."""
    content = message.get("content")
    if isinstance(content, list):
        for block in content:
            if isinstance(block, dict) and (
                string(block.get("type")) in kinds or not fields.isdisjoint(block)
            ):
                return True
    return False


def flagged(content: str, is_error: bool) -> str:
    """A result's text, for a family that has no other way to tell the model of a failure."""
    return f"Error: {content}" if is_error else content


def _joined(parts: Iterable[Part], kind: type[Text | Thinking]) -> str:
    return "\n".join(part.text for part in parts if isinstance(part, kind) and part.text)
