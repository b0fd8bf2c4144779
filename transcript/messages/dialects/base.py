"""The questions that every family of messages answers."""

from abc import ABC, abstractmethod
from base64 import b64decode
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from copy import deepcopy
from typing import Any, ClassVar, Literal

from transcript.messages import dialects  # still loading, since it imports every family
from transcript.messages.media import PDF, is_pdf, pages_of, size_of
from transcript.messages.mending import (
    NO_OUTPUT,
    UNNAMED,
    is_tool_name,
    joined,
    map_strings,
    portable_id,
    portable_name,
    valid_unicode,
)
from transcript.messages.parts import (
    Call,
    Extra,
    Image,
    Media,
    Part,
    RawCall,
    RawResult,
    Result,
    Signed,
    Text,
    Thinking,
    as_text,
    described,
    first,
    mapping,
    string,
)
from transcript.messages.shortening import shortened
from transcript.messages.traits import PLAIN, Traits, fault_of, stop_of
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
NOT_RUN = "This call was not run: the turn ended while it was waiting."
CUT_OFF = "Your reply was cut off before it ended, so this call was not run. Try a shorter one."
FILE_LEFT_OUT = "[A file was left out here.]"
CALL_ID_FIELDS = ("toolCallId", "toolUseId", "tool_call_id", "tool_use_id", "callId", "call_id")
_TOOL_NAME_FIELDS = ("toolName", "tool_name", "name")
_WEB = ("https://", "http://")
DOCUMENT_NAME = "document.pdf"  # OpenAI wants one
_CONTENT_FIELDS = ("content", "parts", "output")


class Dialect(ABC):
    """Reads and makes the messages of one family.

    A family says how its messages divide into parts, and the answers follow from those. No method
    changes its input, reads the clock, or raises on any object within the store's limits.
    """

    name: ClassVar[str]
    system_in_messages: ClassVar[bool] = True  # else the provider takes system text apart
    # A reply is one message and its results the next, and no id is reused.
    alternates: ClassVar[bool] = False
    itemised: ClassVar[bool] = False  # a reply is a run of items, and its results follow the run
    # In one request, at the strictest of the family's providers; and if any is over 2,000 pixels.
    most_images: ClassVar[tuple[int, int]] = 50, 20
    most_images_in_long_window: ClassVar[int | None] = None  # of over 200,000 tokens, if more
    pages_count_as_images: ClassVar[bool] = False  # those of PDFs, towards these limits
    signature_is_optional: ClassVar[bool] = False  # a signed block may be edited, and go without
    _longest_tool_name: ClassVar[int] = 64
    _passes_unfamiliar: ClassVar[bool] = True  # else its SDK would raise, so they go as text

    def __repr__(self) -> str:
        return f"<Dialect {self.name}>"

    # Reading

    @abstractmethod
    def claims(self, message: Message) -> bool:
        """Whether the message bears a mark of this family, as plain text with a role does not."""

    def role(self, message: Message) -> Role:
        """Who speaks. A message that holds only results is a "tool" one, in every family."""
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

    def spoken(self, message: Message) -> str:
        """What the message says itself, apart from the results that it carries."""
        return _joined(self.parts(message), Text)

    def thinking(self, message: Message) -> str:
        """The reasoning that can be read, which encrypted reasoning cannot."""
        return _joined(self.parts(message), Thinking)

    def calls(self, message: Message) -> list[Call]:
        """The calls that need an answer, which those that the provider runs do not."""
        return [part.parse() for part in self.parts(message) if isinstance(part, RawCall)]

    def results(self, message: Message) -> list[Result]:
        """The answers to calls that the message holds, in order."""
        parts = (part for part in self.parts(message) if isinstance(part, RawResult))
        return [result for part in parts for result in self._results(part)]

    def signed(self, message: Message) -> list[Json]:
        """The signed or encrypted blocks, to be sent whole or left out."""
        return [part.block for part in self.parts(message) if isinstance(part, Signed)]

    def images(self, message: Message) -> list[Image]:
        """The message's images, with those inside its results."""
        return [part for part in self.all_parts(message) if isinstance(part, Image)]

    def report(self, message: Message) -> Json:
        """What holds a reply's `model`, `usage` and stop reason, if it came with them."""
        return message

    def leads(self, message: Message) -> bool:
        """Whether the provider refuses this message without the one after it."""
        return False

    def is_final(self, message: Message) -> bool:
        """Whether this reply ends the turn. An empty one does; thinking alone does not."""
        if self.role(message) != "assistant" or self._unfinished(message):
            return False
        kinds = set(map(type, parts := list(self.parts(message))))
        if RawCall in kinds:
            return False
        return kinds.isdisjoint((Thinking, Signed, Extra)) or any(
            part.text.strip() if isinstance(part, Text) else isinstance(part, Image)
            for part in parts
        )

    def traits(self, message: Message) -> Traits:
        """What has to be known of the message to send it again."""
        files = [part for part in self.all_parts(message) if isinstance(part, Media)]
        found = self._traits(message)._replace(
            images=tuple(max(size_of(f) or [0]) for f in files if isinstance(f, Image)),
            files=len(files),
            file_bytes=sum(len(file.data) for file in files),
            heaviest_image=max((len(f.data) for f in files if isinstance(f, Image)), default=0),
            pages=sum(pages_of(file) or 0 for file in files),
        )
        return PLAIN if found == PLAIN else found

    # Making

    def user_message(self, text: str) -> Message:
        """A user's message of plain text."""
        return {"role": "user", "content": text}

    def assistant_message(self, text: str) -> Message:
        """A final reply of plain text."""
        return {"role": "assistant", "content": text}

    def summary_message(self, summary: str) -> Message:
        """A user's message that presents a summary as history, not as a request."""
        return self.user_message(SUMMARY.format(summary))

    @abstractmethod
    def result_message(self, call: Call, content: str, *, is_error: bool = False) -> Message:
        """The answer to a call."""

    def missing_result(self, call: Call) -> Message:
        """An error that stands in for a result that was never recorded."""
        return self.result_message(call, MISSING_RESULT, is_error=True)

    def cut_off_result(self, call: Call) -> Message:
        """The error that answers a call in a reply that stopped short."""
        return self.result_message(call, CUT_OFF, is_error=True)

    def shorten_results(self, message: Message, shorten: Callable[[Result], str | None]) -> Message:
        """A copy in which each result holds only the text that `shorten` gives; None leaves it."""
        copy = deepcopy(message)
        for part in list(self.parts(copy)):
            if isinstance(part, RawResult):
                text = shorten(self._results(part)[0])
                if text is not None:
                    self._write_result(part.holder, text)
        return copy

    def shorten(self, message: Message, shorten: Callable[[str], str]) -> Message:
        """A copy whose texts and string arguments went through `shorten`. Signed blocks stay."""
        copy = deepcopy(message)
        shorter: Message = shortened(copy, shorten, set(map(id, self.signed(copy))))
        return shorter

    def shorten_reasoning(self, message: Message, shorten: Callable[[str], str]) -> Message:
        """A copy whose reasoning went through `shorten`, unless anything in it is signed."""
        thoughts = {part.text for part in self.parts(message) if isinstance(part, Thinking)}
        shorter = {} if self.signed(message) else {text: shorten(text) for text in sorted(thoughts)}
        copy: Message = map_strings(message, lambda text: shorter.get(text, text))
        return copy

    def without_files(self, message: Message) -> list[Message]:
        """The message with a note in place of each image and other file, if anything is left."""

        def cleared(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(cleared, value))
            if not isinstance(value, dict):
                return value
            if any(isinstance(p, Media) for p in self._block(string(value.get("type")), value)):
                return self._note(value)
            return within(value)

        def within(holder: Json) -> Json:
            return {k: cleared(v) if k in _CONTENT_FIELDS else v for k, v in holder.items()}

        return [within(message)]

    def system_message(self, text: str) -> Message:
        """A system message of plain text."""
        return {"role": "system", "content": text}

    def tool(self, name: str, description: str, parameters: Json) -> Json:
        """The definition of a tool whose arguments follow the JSON Schema `parameters`."""
        return {"name": name, "description": description, "parameters": parameters}

    # Sending

    def sendable(self, message: Message, *, reasoning: bool = True) -> list[Message]:
        """A message of any family as this family's provider takes it: none, one or several."""
        source = dialects.dialect_of(message)
        mended = valid_unicode(message)
        if mended != message and source.signed(mended) != source.signed(message):
            reasoning = False  # it can be neither sent as it is nor mended
        if source is self or (source.name == "unfamiliar" and self._passes_unfamiliar):
            return source._cleaned(mended, reasoning)
        if "content" in mended and not source.claims(mended) and self._takes_plain(mended):
            return self._cleaned(mended, reasoning)
        return self.portable(mended)

    def portable(self, message: Message) -> list[Message]:
        """Only what every provider has of a message: its text, files, calls and results."""
        source = dialects.dialect_of(message)
        return [
            cleaned
            for each in source._cleaned(message, False)
            for translated in self._translated(source, each)
            for cleaned in self._cleaned(valid_unicode(translated), False)
        ]

    def is_dangling(self, message: Message) -> bool:
        """Whether a message ends in reasoning, with which the provider lets no reply end."""
        return False

    def split(self, message: Message) -> list[Message]:
        """A sendable message as one for each of its results, then one for anything else."""
        return [message]

    def joins(self, message: Message) -> bool:
        """Whether a sendable message is to be one with its neighbours of the same role."""
        known = string(message.get("role")) in ROLES
        return known and ("content" in message or "tool_calls" in message)

    def join(self, messages: list[Message]) -> Message:
        """Sendable messages of one role as one."""
        return {"role": messages[0]["role"], "content": joined([m["content"] for m in messages])}

    def without_hosted(self, message: Message, ids: Collection[str]) -> list[Message]:
        """The message less these calls that its provider runs, and their results."""
        return [message]

    def maker(self, model: str | None) -> str | None:
        """Who makes this model, if they have rules beyond the family's."""
        return None

    def for_maker(self, message: Message, maker: str) -> Message:
        """A sendable message that also keeps that maker's rules."""
        return message

    def with_call_ids(self, message: Message, ids: list[str]) -> Message:
        """A sendable message with new ids for its calls. Only for a family that `alternates`."""
        raise NotImplementedError

    def readdressed(self, result: Message, call: Call) -> Message:
        """A sendable message that holds one result, as the answer to `call`."""
        copy = deepcopy(result)
        for part in self.parts(copy):
            if isinstance(part, RawResult):
                for key in part.holder:
                    if key in CALL_ID_FIELDS:
                        part.holder[key] = call.id
                    elif key in _TOOL_NAME_FIELDS and part.holder[key] == UNNAMED:
                        part.holder[key] = call.name
        return copy

    @abstractmethod
    def _cleaned(self, message: Message, reasoning: bool) -> list[Message]:
        """A message of this family, or a plain one, less all that its provider refuses."""

    @abstractmethod
    def _composed(
        self, role: Role, content: list[Text | Media], calls: list[Call]
    ) -> list[Message]:
        """What another family's message said and called, in this family's shape."""

    def _composed_result(self, call: Call, content: list[Text | Media], failed: bool) -> Message:
        text = "\n".join(part.text if isinstance(part, Text) else FILE_LEFT_OUT for part in content)
        return self.result_message(call, text or NO_OUTPUT, is_error=failed)

    def _takes_plain(self, message: Message) -> bool:
        return True

    def _is_sound(self, call: RawCall) -> bool:
        named = is_tool_name(call.name, self._longest_tool_name)
        return named and bool(call.id) and call.arguments is not None

    def _has_bad_call(self, message: Message) -> bool:
        return any(isinstance(p, RawCall) and not self._is_sound(p) for p in self.parts(message))

    def _translated(self, source: "Dialect", message: Message) -> Iterator[Message]:
        parts, role = list(source.parts(message)), source.role(message)
        calls = []
        for part in parts:
            if isinstance(part, RawCall):
                arguments = part.parse().arguments
                calls.append(Call(portable_id(part.id), portable_name(part.name), arguments))
            elif isinstance(part, RawResult):
                name = portable_name(string(first(part.holder, *_TOOL_NAME_FIELDS))) or UNNAMED
                output = _portable(source._result_content(part), files=True)
                for call_id in part.call_ids:
                    call = Call(portable_id(call_id), name, {})
                    yield self._composed_result(call, output, part.is_error)
        content = _portable(parts, files=role == "user")
        if calls or content:
            speaker: Role = role if role in ("system", "assistant") else "user"
            yield from self._composed("assistant" if calls else speaker, content, calls)

    # What a family fills in

    def _block(self, kind: str, block: Json) -> Iterator[Part]:
        """The parts of one content block. Families pass on to here the kinds they do not know."""
        if kind == "text" and isinstance(block.get("text"), str):
            yield Text(block["text"])
        elif kind == "image":  # tools return Anthropic's and MCP's form to any family
            yield described(Image, mapping(block.get("source")) or block)
        else:
            yield Extra(block)

    def _traits(self, message: Message) -> Traits:
        """All but those of its files."""
        stop = stop_of(self.report(message))
        return Traits(self._reasoning(message), fault_of(stop) if stop else None)

    def _reasoning(self, message: Message) -> Literal["plain", "bound"] | None:
        return None

    def _note(self, file: Json) -> Any:
        """What takes the place of a file's block."""
        return {"type": "text", "text": FILE_LEFT_OUT}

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
        content = [*self._result_content(part)]
        text, images = _joined(content, Text), sum(isinstance(each, Image) for each in content)
        return [Result(call_id, text, part.is_error, images) for call_id in part.call_ids]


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


def _portable(parts: Iterable[Part], *, files: bool) -> list[Text | Media]:
    """What any provider can be shown. A file that it cannot leaves a note."""
    content: list[Text | Media] = []
    for part in parts:
        if isinstance(part, Media):
            part = (files and _portable_file(part)) or Text(FILE_LEFT_OUT)
        if isinstance(part, Media) or (isinstance(part, Text) and part.text.strip()):
            content.append(part)
    return content


def _portable_file(file: Media) -> Text | Media | None:
    if isinstance(file, Image):
        known = file.media_type in ("image/png", "image/jpeg", "image/gif", "image/webp")
        return file if (known if file.data else file.url.startswith(_WEB)) else None
    if file.data and is_pdf(file):
        return Media(PDF, file.data)
    if file.data and file.media_type.startswith("text/"):
        with suppress(ValueError):
            return Text(b64decode(file.data).decode(errors="replace"))
    return Text(f"[The file at {file.url} was left out.]") if file.url.startswith(_WEB) else None


def only_text(content: list[Text | Media]) -> str | None:
    """The content as one text, unless it has a file."""
    return None if any(isinstance(part, Media) for part in content) else _joined(content, Text)
