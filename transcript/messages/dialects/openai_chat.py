"""OpenAI's Chat Completions, and the many servers that speak it."""

import re
from collections.abc import Iterator
from hashlib import sha256
from typing import Any, Literal

from transcript.messages.dialects.base import (
    DOCUMENT_NAME,
    Dialect,
    flagged,
    has_block,
    only_text,
)
from transcript.messages.mending import (
    NO_OUTPUT,
    SKIP_SIGNATURE,
    as_object,
    data_url,
    joined,
    json_arguments,
    only,
    portable_id,
    said,
    with_id,
    without,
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
    inline_file,
    located,
    mapping,
    objects,
    string,
)
from transcript.models import Json, Message, Role

_RESULT_ROLES = ("tool", "function")
_REASONING_TEXT = ("reasoning_content", "reasoning")
_REASONING_BLOCKS = ("reasoning_details", "thinking_blocks")
_REASONING = frozenset(_REASONING_TEXT + _REASONING_BLOCKS)
_FIELDS = _REASONING | {"tool_calls", "function_call", "refusal", "audio"}
_BLOCKS = frozenset(("image_url", "input_audio", "file"))
_NAMED = "function_call"  # the older kind of call, which has a name and no id
_SPOKEN = ("role", "content", "name")
_REPLY = _FIELDS.union(_SPOKEN)
_MAKERS = re.compile(
    "(?P<deepseek>deepseek-(?!ai/|r1|coder|llm|v2))|(?P<google>gemini-[3-9])|(?P<openai>gpt-\\d)"
    "|(?P<mistral>(?:mi[sx]|minis|magis|devs|codes|pix)tral)"
)
_FOREIGN_CALL = {"extra_content": {"google": {"thought_signature": SKIP_SIGNATURE}}}
_FUNCTION, _CUSTOM = ("function", "arguments"), ("custom", "input")


class OpenAIChat(Dialect):
    name = "openai-chat"
    most_images = 50, 50

    def claims(self, message: Message) -> bool:
        return (
            message.get("role") in _RESULT_ROLES
            or not _FIELDS.isdisjoint(message)
            or has_block(message, _BLOCKS)
        )

    def role(self, message: Message) -> Role:
        return "tool" if message.get("role") in _RESULT_ROLES else super().role(message)

    def parts(self, message: Message) -> Iterator[Part]:
        if message.get("role") in _RESULT_ROLES:
            yield RawResult(_answered_ids(message), message.get("content"), False, message)
            return
        if not _REASONING.isdisjoint(message):
            yield from _reasoning(message)
        yield from super().parts(message)
        if message.get("content") and (speaker := message.get("name")):
            yield Extra(speaker)
        if refusal := string(message.get("refusal")):
            yield Text(refusal)
        if audio := mapping(message.get("audio")):
            yield Text(string(audio.get("transcript")))
            yield Media("audio/*", string(audio.get("data")))
        yield from _calls(message)

    def result_message(self, call: Call, content: str, *, is_error: bool = False) -> Message:
        content = flagged(content, is_error)
        if call.kind == _NAMED:
            return {"role": "function", "name": call.name, "content": content}
        return {"role": "tool", "tool_call_id": call.id, "content": content}

    def tool(self, name: str, description: str, parameters: Json) -> Json:
        return {"type": "function", "function": super().tool(name, description, parameters)}

    def join(self, messages: list[Message]) -> Message:
        """Of replies only the last can have calls, so its fields stay. Speakers stay named."""
        named = len({string(each.get("name")) for each in messages}) > 1
        content = joined([_named(each) if named else each.get("content") for each in messages])
        rest = without(messages[-1], "name") if named else messages[-1]
        return rest | {"role": messages[0]["role"], "content": content or None}

    def maker(self, model: str | None) -> str | None:
        found = _MAKERS.search(model.lower()) if model else None
        return found.lastgroup if found else None

    def for_maker(self, message: Message, maker: str) -> Message:
        calls = objects(message.get("tool_calls"))
        if maker == "deepseek" and message.get("role") == "assistant":
            return message | {"reasoning_content": message.get("reasoning_content") or " "}
        if maker == "google" and calls and not _is_signed(calls[0]):
            return message | {"tool_calls": [calls[0] | _FOREIGN_CALL, *calls[1:]]}
        if maker == "openai":  # gateways pass these on to other makers' models
            blocks = [without(b, "cache_control") for b in objects(message.get("content"))]
            own = {"content": blocks, "tool_calls": [without(c, "extra_content") for c in calls]}
            return message | {name: value for name, value in own.items() if value}
        if maker == "mistral":
            short = {"tool_calls": [with_id(call, "id", _nine) for call in calls]} if calls else {}
            return with_id(message, "tool_call_id", _nine) | short
        return message

    def without_files(self, message: Message) -> list[Message]:
        spoken = string(mapping(message.get("audio")).get("transcript"))
        heard = {"content": spoken} if spoken and not message.get("content") else {}
        return super().without_files(without(message, "audio") | heard)

    def _reasoning(self, message: Message) -> Literal["plain", "bound"] | None:
        """Gemini's signatures hold wherever they stand, and it wants them back."""
        blocks = objects(first(message, *_REASONING_BLOCKS))
        signed = [block for block in blocks if block.get("signature") or block.get("data")]
        if any(not string(block.get("format")).startswith("google") for block in signed):
            return "bound"
        return None if _REASONING.isdisjoint(message) else "plain"

    def _cleaned(self, message: Message, reasoning: bool) -> list[Message]:
        role, content = message.get("role"), said(message.get("content"))
        if role == "function":
            return [only(message, _SPOKEN) | {"content": content or NO_OUTPUT}]
        if role == "tool":
            result = only(message, ("role", "content", "tool_call_id"))
            blocks = objects(content)
            if any(block.get("type") not in ("text", *_BLOCKS) for block in blocks):
                content = self.text(message)  # a tool's own list of records, not blocks
            result["content"] = content or NO_OUTPUT
            return [result | {"tool_call_id": portable_id(each)} for each in _answered_ids(message)]
        if role == "assistant":
            return self._cleaned_reply(message, reasoning)
        spoken = {key: value for key, value in only(message, _SPOKEN).items() if value}
        return [spoken | {"content": content}] if content else []

    def _cleaned_reply(self, message: Message, reasoning: bool) -> list[Message]:
        reply = only(message, _REPLY if reasoning else _REPLY - _REASONING)
        reply["tool_calls"] = [
            _request_call(call)
            for call in objects(message.get("tool_calls"))
            if not self._has_bad_call({"tool_calls": [call]})
        ]
        if _NAMED in reply and self._has_bad_call(only(reply, (_NAMED,))):
            del reply[_NAMED]
        reply["audio"] = only(mapping(message.get("audio")), ("id",))
        for key in ("name", "tool_calls", _NAMED, "audio"):
            if not reply.get(key):
                reply.pop(key, None)
        acts = not reply.keys().isdisjoint(("tool_calls", _NAMED, "audio"))
        if content := said(message.get("content")) or ("" if acts else said(reply.get("refusal"))):
            reply["content"] = content
        elif reply.get("content") not in (None, ""):
            reply["content"] = None
        return [reply] if content or acts else []

    def _composed(
        self, role: Role, content: list[Text | Media], calls: list[Call]
    ) -> list[Message]:
        blocks = list(map(_content_block, content))
        tool_calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": as_text(as_object(call))},
            }
            for call in calls
        ]
        return [
            {
                "role": role,
                "content": only_text(content) or blocks or None,
                "tool_calls": tool_calls,
            }
        ]

    def _block(self, kind: str, block: Json) -> Iterator[Part]:
        body = block.get(kind)
        match kind:
            case "refusal":
                yield Text(string(body))
            case "image_url":
                yield located(Image, mapping(body).get("url", body))
            case "input_audio":
                audio = mapping(body)
                yield Media(f"audio/{string(audio.get('format'))}", string(audio.get("data")))
            case "file":
                yield inline_file(mapping(body).get("file_data"))
            case _:
                yield from super()._block(kind, block)


def _answered_ids(message: Message) -> tuple[str, ...]:
    if message["role"] == "function":
        return (string(message.get("name")),)
    ids = first(message, "tool_call_id", "tool_call_ids")  # SWE-agent writes the list
    return tuple(map(string, ids)) if ids and isinstance(ids, list) else (string(ids),)


def _calls(message: Message) -> Iterator[Part]:
    for call in objects(message.get("tool_calls")):
        freeform = call.get("type") == "custom"
        kind, arguments = _CUSTOM if freeform else _FUNCTION
        tool = mapping(call.get(kind))
        if not tool:  # an unfamiliar kind of call still takes room, and needs its answer
            yield Extra(call)
        name = string(tool.get("name"))
        yield RawCall(string(call.get("id")), name, tool.get(arguments), kind, freeform)
        if _is_signed(call):
            yield Signed(call)
    if named := mapping(message.get("function_call")):
        name = string(named.get("name"))
        yield RawCall(name, name, named.get("arguments"), _NAMED)


def _reasoning(message: Message) -> Iterator[Part]:
    """What compatible servers add. Where both are given, the blocks repeat the text."""
    text = string(first(message, *_REASONING_TEXT))
    if text:
        yield Thinking(text)
    for block in objects(first(message, *_REASONING_BLOCKS)):
        if not text:
            yield Thinking(string(first(block, "text", "summary", "thinking")))
        if block.get("signature") or block.get("data"):
            yield Signed(block, string(block.get("data")))


def _request_call(call: Json) -> Json:
    """Streaming and parsing helpers add fields, and some servers write arguments as an object."""
    custom = call.get("type") == "custom"
    kind, arguments = _CUSTOM if custom else _FUNCTION
    written = (as_text if custom else json_arguments)(call[kind][arguments])
    tool = only(call[kind], ("name", arguments)) | {arguments: written}
    request = only(call, ("id", "type", kind, "extra_content")) | {"type": kind, kind: tool}
    return with_id(request, "id")


def _nine(call_id: str) -> str:
    """Mistral's older tokenizers take nine letters or digits, and nothing else."""
    ready = len(call_id) == 9 and call_id.isascii() and call_id.isalnum()
    return call_id if ready else sha256(call_id.encode()).hexdigest()[:9]


def _named(message: Message) -> Any:
    name, content = string(message.get("name")), message.get("content")
    return joined([f"{name}:", content]) if name else content


def _content_block(part: Text | Media) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": data_url(part)}}
    return {"type": "file", "file": {"filename": DOCUMENT_NAME, "file_data": data_url(part)}}


def _is_signed(call: Json) -> bool:
    return bool(mapping(mapping(call.get("extra_content")).get("google")).get("thought_signature"))
