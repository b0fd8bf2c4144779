"""LangChain's messages: flat as `model_dump` writes them, or wrapped as its other dumps do.

Their content holds LangChain's standard blocks, or those of the provider that made them. What is
made or sent is flat, which `convert_to_messages` and every chat model take.
"""

from collections.abc import Callable, Iterator
from typing import Any, Literal

from transcript.messages.dialects.anthropic import UNFINISHED, Anthropic
from transcript.messages.dialects.base import DOCUMENT_NAME, ROLES, Dialect, only_text
from transcript.messages.dialects.openai_chat import OpenAIChat
from transcript.messages.mending import NO_OUTPUT, as_object, said, without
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
    first,
    inline_file,
    located,
    mapping,
    objects,
    string,
)
from transcript.messages.traits import stop_of
from transcript.models import Json, Message, Role

_CHAT, _ANTHROPIC = OpenAIChat(), Anthropic()
_TYPES: dict[Role, str] = {"system": "system", "user": "human", "assistant": "ai", "tool": "tool"}
_ROLES: dict[str, Role] = {
    **{kind: role for role, kind in _TYPES.items()},
    "function": "tool",
    "chat": "other",  # unless it names a familiar role
    "remove": "other",
}
_FIELDS = {"type", "content", "id", "name", "tool_calls", "invalid_tool_calls", "tool_call_id"}
_FIELDS |= {"status", "artifact", "usage_metadata", "response_metadata"}
_REASONING = ("reasoning", "thinking", "redacted_thinking", "reasoning_content")
# Blocks that repeat what `tool_calls` says.
_CALLS = ("tool_call", "invalid_tool_call", "tool_call_chunk", "tool_use", "function_call")
_FILES = ("image", "audio", "video", "file", "media", "text-plain")
_GEMINI_SIGNATURES = "__gemini_function_call_thought_signatures__"


class LangChain(Dialect):
    name = "langchain"
    _passes_unfamiliar = False

    def claims(self, message: Message) -> bool:
        if "role" in message:
            return message.get("type") in ("chat", "ChatMessageChunk") and "content" in message
        fields = _fields(message)
        if "content" not in fields or _kind(message) not in _ROLES:
            return False
        return fields is not message or "additional_kwargs" in fields or fields.keys() <= _FIELDS

    def role(self, message: Message) -> Role:
        if (kind := _kind(message)) == "chat" or kind not in _ROLES:
            return ROLES.get(string(_fields(message).get("role")), "other")
        return _ROLES[kind]

    def parts(self, message: Message) -> Iterator[Part]:
        """A tool's `artifact` is left out, as no model is sent it."""
        fields = _fields(message)
        if self.role(message) == "tool":
            answered = (string(first(fields, "tool_call_id", "name")),)
            failed = fields.get("status") == "error"
            yield RawResult(answered, fields.get("content"), failed, fields)
            return
        more = mapping(fields.get("additional_kwargs"))
        if thought := string(more.get("reasoning_content")):
            yield Thinking(thought)
        yield from super().parts(fields)
        if refusal := string(more.get("refusal")):
            yield Text(refusal)
        yield from _calls(fields)
        if signatures := mapping(more.get(_GEMINI_SIGNATURES)):
            yield Signed(signatures)

    def report(self, message: Message) -> Json:
        fields = _fields(message)
        about = mapping(fields.get("response_metadata"))
        stop = stop_of(about) or first(about, "done_reason", "normalized_finish_reason")
        usage = mapping(fields.get("usage_metadata"))
        details = mapping(usage.get("input_token_details"))

        def total(*endings: str) -> int:  # a service tier or a lifetime may lead the name
            return sum(n for key, n in details.items() if key.endswith(endings) and type(n) is int)

        cached = {
            "cache_read_tokens": total("cache_read"),
            "cache_write_tokens": total("cache_creation")
            or total("m_input_tokens", "h_input_tokens"),
        }
        return {
            "model": first(about, "model_name", "model"),
            "stop_reason": mapping(about.get("incomplete_details")).get("reason") or stop,
            "usage": usage | cached,
        }

    def user_message(self, text: str) -> Message:
        return {"type": "human", "content": text}

    def assistant_message(self, text: str) -> Message:
        return {"type": "ai", "content": text}

    def system_message(self, text: str) -> Message:
        return {"type": "system", "content": text}

    def result_message(self, call: Call, content: str, *, is_error: bool = False) -> Message:
        if call.kind == "function_call":
            return {"type": "function", "content": content, "name": call.name}
        answer = {"tool_call_id": call.id, "name": call.name}
        status = "error" if is_error else "success"
        return {"type": "tool", "content": content, **answer, "status": status}

    def tool(self, name: str, description: str, parameters: Json) -> Json:
        """In OpenAI's shape, which every model's `bind_tools` takes."""
        return _CHAT.tool(name, description, parameters)

    def shorten(self, message: Message, shorten: Callable[[str], str]) -> Message:
        shorter = super().shorten(_flat(message), shorten)
        return message if shorter == _flat(message) else shorter

    def without_files(self, message: Message) -> list[Message]:
        return super().without_files(_flat(message))

    def joins(self, message: Message) -> bool:
        return message.get("type") in ("system", "human", "ai")

    def join(self, messages: list[Message]) -> Message:
        one = _CHAT.join([each | {"role": None} for each in messages])
        return without(one, "role") | {"content": one["content"] or ""}

    def _takes_plain(self, message: Message) -> bool:
        return False

    def _cleaned(self, message: Message, reasoning: bool) -> list[Message]:
        """Other fields stay: LangChain reads them, and makes the provider's request itself."""
        fields, role = _flat(message), self.role(message)
        content = said(fields.get("content"))
        if role == "tool":
            return [fields | {"content": fields["content"] if content else NO_OUTPUT}]
        fields = without(fields, "role") | {"type": _TYPES.get(role, "human")}
        if role != "assistant":
            return [fields | {"content": content}] if content else []
        calls, more = list(_calls(fields)), mapping(fields.get("additional_kwargs"))
        mended = bool(fields.get("invalid_tool_calls")) or not all(map(self._is_sound, calls))
        if mended:
            sound = [_request_call(call.parse()) for call in calls if self._is_sound(call)]
            fields |= {"tool_calls": sound, "invalid_tool_calls": []}
        if mended or (not reasoning and self._reasoning(message)):
            # OpenAI ties the ids of a reply's blocks to its reasoning, so they go together.
            if isinstance(content, list):
                kept = (b for b in content if b.get("type") not in (*_REASONING, *_CALLS))
                content = [without(b, "id") if b.get("type") == "text" else b for b in kept]
            fields["additional_kwargs"] = without(more, "tool_calls", *_REASONING)
        fields = without(fields, "tool_call_chunks", "chunk_position")
        content = content or ("" if any(_calls(fields)) else said(more.get("refusal")))
        return [fields | {"content": content}] if content or any(_calls(fields)) else []

    def is_dangling(self, message: Message) -> bool:
        blocks = objects(message.get("content"))
        return bool(blocks) and blocks[-1].get("type") in _REASONING and not any(_calls(message))

    def _composed(
        self, role: Role, content: list[Text | Media], calls: list[Call]
    ) -> list[Message]:
        message: Message = {"type": _TYPES[role], "content": _content(content)}
        return [message | {"tool_calls": list(map(_request_call, calls))} if calls else message]

    def _composed_result(self, call: Call, content: list[Text | Media], failed: bool) -> Message:
        return super()._composed_result(call, content, failed) | {"content": _content(content)}

    def _block(self, kind: str, block: Json) -> Iterator[Part]:
        if kind in _CALLS:
            return
        if kind in _REASONING:
            body = mapping(block.get(kind)) or block  # Bedrock's is one level down
            summary = "\n".join(string(each.get("text")) for each in objects(body.get("summary")))
            yield Thinking(string(first(body, "reasoning", "thinking", "text")) or summary)
            seal = body | mapping(block.get("extras"))
            encrypted = string(first(seal, "encrypted_content", "redacted_content", "data"))
            if encrypted or seal.get("signature"):
                yield Signed(block, encrypted)
        elif kind == "non_standard":
            yield Extra(block.get("value"))
        elif kind == "text-plain" and "text" in block:
            yield Text(string(block["text"]))
        elif kind in _FILES and block.keys().isdisjoint(("source", "file")):
            media_type = string(block.get("mime_type"))
            sort = Image if kind == "image" or media_type.startswith("image/") else Media
            data = string(first(block, "base64", "data"))
            yield sort(media_type, data) if data else located(sort, block.get("url"))
        elif kind == "input_image":
            yield located(Image, block.get("image_url"))
        elif kind == "input_file":
            yield inline_file(block.get("file_data"))
        elif kind in ("image_url", "input_audio", "file", "refusal"):
            yield from _CHAT._block(kind, block)
        else:
            yield from _ANTHROPIC._block(kind, block)

    def _reasoning(self, message: Message) -> Literal["plain", "bound"] | None:
        fields = _fields(message)
        blocks = [b for b in objects(fields.get("content")) if b.get("type") in _REASONING]
        provider = string(mapping(fields.get("response_metadata")).get("model_provider"))
        if self.signed({"content": blocks}) and not provider.startswith("google"):
            return "bound"
        more = mapping(fields.get("additional_kwargs"))
        return "plain" if blocks or first(more, *_REASONING) else None

    def _unfinished(self, message: Message) -> bool:
        return stop_of(self.report(message)) in UNFINISHED


def _fields(message: Message) -> Json:
    """`messages_to_dict` keeps them under `data`, and `dumpd` under `kwargs`."""
    if "content" in message:
        return message
    return mapping(message.get("kwargs" if "lc" in message else "data"))


def _kind(message: Message) -> str:
    """Its type. `dumpd` names the class instead, and so does a chunk of a stream."""
    path: Any = message.get("id") if "lc" in message else None
    name = string(path[-1] if path and isinstance(path, list) else message.get("type"))
    return name.removesuffix("Chunk").removesuffix("Message").lower()


def _flat(message: Message) -> Message:
    return _fields(message) | {"type": _kind(message)}


def _calls(fields: Json) -> Iterator[RawCall]:
    """The arguments of an invalid call stay the text that the model wrote."""
    valid = objects(fields.get("tool_calls"))
    for call in valid:
        yield RawCall(string(call.get("id")), string(call.get("name")), call.get("args"))
    for call in objects(fields.get("invalid_tool_calls")):
        call_id, name = string(call.get("id")), string(call.get("name"))
        yield RawCall(call_id, name, call.get("args") or "", freeform=True)
    # Gemini's integration writes the older kind of call beside the newer.
    older = mapping(mapping(fields.get("additional_kwargs")).get("function_call"))
    if older and not valid:
        name = string(older.get("name"))
        yield RawCall(name, name, older.get("arguments"), "function_call")


def _request_call(call: Call) -> Json:
    return {"name": call.name, "args": as_object(call), "id": call.id, "type": "tool_call"}


def _content(content: list[Text | Media]) -> str | list[Json]:
    text = only_text(content)
    return list(map(_content_block, content)) if text is None else text


def _content_block(part: Text | Media) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    held = {"base64": part.data, "mime_type": part.media_type} if part.data else {"url": part.url}
    if isinstance(part, Image):
        return {"type": "image", **held}
    return {"type": "file", **held, "extras": {"filename": DOCUMENT_NAME}}
