"""pydantic-ai's `ModelRequest` and `ModelResponse`, as it dumps them to JSON."""

from collections.abc import Iterator
from typing import Any, Literal

from transcript.messages.dialects.base import FILE_LEFT_OUT, Dialect, only_text
from transcript.messages.mending import (
    NO_OUTPUT,
    as_object,
    is_tool_name,
    split_results,
)
from transcript.messages.parts import (
    Call,
    Extra,
    Image,
    Media,
    Part,
    RawCall,
    RawResult,
    Signed,
    Text,
    Thinking,
    as_text,
    first,
    from_url_safe,
    mapping,
    objects,
    string,
    to_url_safe,
)
from transcript.messages.traits import Traits
from transcript.models import Json, Message, Role

_FILES = ("binary", "image-url", "audio-url", "video-url", "document-url", "uploaded-file")
_PROMPTS = ("user-prompt", "system-prompt")
_CUT_SHORT = ("incomplete", "interrupted")
_NO_TIME = "1970-01-01T00:00:00Z"  # pydantic-ai fills an absent timestamp from the clock


class PydanticAI(Dialect):
    name = "pydantic-ai"

    def claims(self, message: Message) -> bool:
        return (
            "role" not in message
            and message.get("kind") in ("request", "response")
            and isinstance(message.get("parts"), list)
        )

    def role(self, message: Message) -> Role:
        if not self.claims(message):
            return super().role(message)
        if message["kind"] == "response":
            return "assistant"
        parts = objects(message["parts"])
        kinds = [part.get("part_kind") for part in parts]
        if "user-prompt" in kinds or "speech" in kinds:
            return "user"
        if any(map(_is_result, parts)):
            return "tool"
        return "system" if kinds and all(kind == "system-prompt" for kind in kinds) else "user"

    def parts(self, message: Message) -> Iterator[Part]:
        # A request's `instructions` are left out: every request records them, and they are sent
        # once, as the system prompt.
        yield from super().parts(message)
        for part in objects(message.get("parts")):
            yield from self._part(part)
            encrypted = string(part.get("encrypted_content"))
            signature = mapping(part.get("provider_details")).get("thought_signature")
            if encrypted or signature or part.get("signature"):
                yield Signed(part, encrypted)

    def user_message(self, text: str) -> Message:
        return _request({"part_kind": "user-prompt", "content": text})

    def assistant_message(self, text: str) -> Message:
        parts = [{"part_kind": "text", "content": text}]
        return {"kind": "response", "parts": parts, "timestamp": _NO_TIME}

    def result_message(self, call: Call, content: str, *, is_error: bool = False) -> Message:
        return _request(
            {
                "part_kind": "tool-return",
                "tool_name": call.name,
                "tool_call_id": call.id,
                "content": content,
                "outcome": "failed" if is_error else "success",
            }
        )

    def system_message(self, text: str) -> Message:
        return _request({"part_kind": "system-prompt", "content": text})

    def tool(self, name: str, description: str, parameters: Json) -> Json:
        """The fields of a `ToolDefinition`."""
        return {"name": name, "description": description, "parameters_json_schema": parameters}

    def split(self, message: Message) -> list[Message]:
        return split_results(message, "parts", _is_result)

    def joins(self, message: Message) -> bool:
        return self.claims(message)

    def join(self, messages: list[Message]) -> Message:
        """Each prompt becomes a message of the provider's, so neighbouring ones are joined too."""
        parts: list[Json] = []
        for part in (part for each in messages for part in each["parts"]):
            kind = part.get("part_kind")
            if kind in _PROMPTS and parts and parts[-1].get("part_kind") == kind:
                both = parts[-1].get("content"), part.get("content")
                items = [item for c in both for item in (c if isinstance(c, list) else [c])]
                plain = all(isinstance(content, str) for content in both)
                parts[-1] = parts[-1] | {
                    "content": "\n\n".join(map(str, items)) if plain else items
                }
            else:
                parts.append(part)
        return messages[-1] | {"parts": parts}

    def without_files(self, message: Message) -> list[Message]:
        """A reply's own file is a part, which can hold nothing else."""
        parts = [p for p in objects(message.get("parts")) if p.get("part_kind") != "file"]
        return super().without_files(message | {"parts": parts})

    def _note(self, file: Json) -> Any:
        return FILE_LEFT_OUT

    def _traits(self, message: Message) -> Traits:
        found = super()._traits(message)
        cut = message.get("kind") == "response" and message.get("state") in _CUT_SHORT
        return found._replace(broken="length") if cut and not found.broken else found

    def _reasoning(self, message: Message) -> Literal["plain", "bound"] | None:
        parts = [p for p in objects(message.get("parts")) if p.get("part_kind") == "thinking"]
        loose = string(message.get("provider_name")).startswith("google")
        if not loose and any(part.get("signature") for part in parts):
            return "bound"
        return "plain" if parts else None

    def _takes_plain(self, message: Message) -> bool:
        return False

    def _is_sound(self, call: RawCall) -> bool:
        """Null arguments are how this family writes that there are none."""
        return bool(call.id) and is_tool_name(call.name, self._longest_tool_name)

    def _cleaned(self, message: Message, reasoning: bool) -> list[Message]:
        """Other fields stay: pydantic-ai reads them, and makes the provider's request itself."""
        if message.get("finish_reason") == "error" and self.calls(message):
            return []
        parts = []
        for part in objects(message["parts"]):
            kind, content = part.get("part_kind"), part.get("content")
            blank = content == [] or (isinstance(content, str) and not content.strip())
            if _is_result(part):
                parts.append(part | {"content": NO_OUTPUT} if blank and content != [] else part)
            elif kind == "thinking":
                parts += [part] if reasoning else []
            elif kind in ("text", "user-prompt", "system-prompt"):
                parts += [] if blank else [part]
            elif not self._has_bad_call({"parts": [part]}):
                parts.append(part)
        parts.sort(key=lambda part: not _is_result(part))
        return [message | {"parts": parts}] if parts else []

    def _composed(
        self, role: Role, content: list[Text | Media], calls: list[Call]
    ) -> list[Message]:
        text = only_text(content)
        if role == "system":
            return [self.system_message(text or "")]
        if role == "user":
            prompt = text or list(map(_content_item, content))
            return [_request({"part_kind": "user-prompt", "content": prompt})]
        reply = self.assistant_message(text or "")
        reply["parts"] += [
            {
                "part_kind": "tool-call",
                "tool_name": call.name,
                "tool_call_id": call.id,
                "args": as_object(call),
            }
            for call in calls
        ]
        return [reply]

    def _composed_result(self, call: Call, content: list[Text | Media], failed: bool) -> Message:
        message = super()._composed_result(call, content, failed)
        if only_text(content) is None:
            message["parts"][0]["content"] = list(map(_content_item, content))
        return message

    def _part(self, part: Json) -> Iterator[Part]:
        content, call_id = part.get("content"), string(part.get("tool_call_id"))
        match part.get("part_kind"):
            case _ if _is_result(part):
                failed = part["part_kind"] != "tool-return"
                failed |= part.get("outcome") not in (None, "success")
                yield RawResult((call_id,), content, failed, part)
            case "tool-call":
                yield RawCall(call_id, string(part.get("tool_name")), part.get("args"))
            case "text" | "system-prompt" | "retry-prompt" | "retry-feedback" | "compaction":
                yield Text(as_text(content))
            case "user-prompt" | "file":
                yield from self._content(content)
            case "thinking":
                yield Thinking(string(content))
            case "speech":
                yield Text(string(part.get("transcript")))
                yield from self._content(part.get("audio"))
            case _:
                yield Extra(part)

    def _block(self, kind: str, block: Json) -> Iterator[Part]:
        match block.get("kind"):
            case "text-content" | "structured-content":
                yield Text(as_text(block.get("content")))
            case "cache-point":
                pass
            case _ if _is_file(block):
                yield _file(block)
            case _:
                yield from super()._block(kind, block)

    def _result_content(self, result: RawResult) -> Iterator[Part]:
        """A tool returns any value. Files are taken out of it, and the rest is sent as JSON."""
        items = result.content if isinstance(result.content, list) else [result.content]
        files = [_file(item) for item in items if _is_file(item)]
        rest = [item for item in items if not _is_file(item)] if files else [result.content]
        yield from (Text(as_text(item)) for item in rest)
        yield from files

    def _unfinished(self, message: Message) -> bool:
        failed = message.get("finish_reason") == "error"
        return failed or message.get("state") not in (None, "complete")


def _is_result(part: Json) -> bool:
    """A retry prompt answers a call when it names the tool; otherwise it asks for a new reply."""
    kind = part.get("part_kind")
    return kind == "tool-return" or (kind == "retry-prompt" and part.get("tool_name") is not None)


def _is_file(value: Any) -> bool:
    block = mapping(value)
    return block.get("kind") in _FILES and first(block, "data", "url", "file_id") is not None


def _file(block: Json) -> Media:
    media_type = string(block.get("media_type"))
    kind = Image if block["kind"] == "image-url" or media_type.startswith("image/") else Media
    return kind(media_type, from_url_safe(string(block.get("data"))), string(block.get("url")))


def _request(part: Json) -> Message:
    return {"kind": "request", "parts": [part | {"timestamp": _NO_TIME}]}


def _content_item(part: Text | Media) -> str | Json:
    if isinstance(part, Text):
        return part.text
    if not part.data:
        return {"kind": "image-url", "url": part.url}
    return {"kind": "binary", "data": to_url_safe(part.data), "media_type": part.media_type}
