"""Anthropic's Messages API, where calls and results are blocks inside messages."""

from collections.abc import Collection, Iterator

from transcript.messages.dialects.base import (
    Dialect,
    has_block,
    only_text,
)
from transcript.messages.mending import (
    NO_OUTPUT,
    as_object,
    only,
    portable_id,
    said,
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
    described,
    first,
    mapping,
    objects,
    string,
)
from transcript.messages.traits import Traits
from transcript.models import Json, Message, Role

_HOSTED_CALLS = ("server_tool_use", "mcp_tool_use")
_BLOCKS = frozenset(
    (
        "tool_use",
        "tool_result",
        "thinking",
        "redacted_thinking",
        *_HOSTED_CALLS,
        "compaction",
        "container_upload",
    )
)
_BLOCK_FIELDS = frozenset(("source", "tool_use_id", "citations"))
UNFINISHED = ("pause_turn", "compaction", "server_timeout")
_THINKING = ("thinking", "redacted_thinking")
_REQUEST_FIELDS = {
    "text": ("text", "citations"),
    "tool_use": ("id", "name", "input", "caller", "toolset_name"),
    "tool_result": ("tool_use_id", "content", "is_error", "status", "toolset_name"),
}


class Anthropic(Dialect):
    name = "anthropic"
    system_in_messages = False
    alternates = True
    most_images = 100, 20
    most_images_in_long_window = 600
    pages_count_as_images = True
    _longest_tool_name = 128

    def claims(self, message: Message) -> bool:
        return "stop_reason" in message or has_block(message, _BLOCKS, _BLOCK_FIELDS)

    def role(self, message: Message) -> Role:
        role = super().role(message)
        return "tool" if role == "user" and _holds_only_results(message) else role

    def result_message(self, call: Call, content: str, *, is_error: bool = False) -> Message:
        block: Json = {"type": "tool_result", "tool_use_id": call.id, "content": content}
        return {"role": "user", "content": [block | {"is_error": True} if is_error else block]}

    def tool(self, name: str, description: str, parameters: Json) -> Json:
        return {"name": name, "description": description, "input_schema": parameters}

    def is_dangling(self, message: Message) -> bool:
        blocks = objects(message.get("content"))
        return bool(blocks) and blocks[-1].get("type") in _THINKING

    def split(self, message: Message) -> list[Message]:
        return split_results(message, "content", _is_result)

    def without_hosted(self, message: Message, ids: Collection[str]) -> list[Message]:
        if not isinstance(content := message.get("content"), list):
            return [message]
        blocks = [b for b in content if _hosted_id(mapping(b)) not in ids]
        return [message | {"content": blocks}]

    def with_call_ids(self, message: Message, ids: list[str]) -> Message:
        fresh = iter(ids)
        blocks = [
            block | {"id": next(fresh)} if block.get("type") == "tool_use" else block
            for block in message["content"]
        ]
        return message | {"content": blocks}

    def _cleaned(self, message: Message, reasoning: bool) -> list[Message]:
        role = "assistant" if message.get("role") == "assistant" else "user"
        if reasoning and self.signed(message) and self._has_bad_call(message):
            return []  # its thinking is valid only with all that followed it
        content = said(message.get("content"))
        if isinstance(content, list):
            start = max((n for n, b in enumerate(content) if _is_boundary(b)), default=0)
            blocks = [_request_block(b) for b in content[start:] if self._keeps(b, role, reasoning)]
            content = sorted(blocks, key=lambda block: not _is_result(block))
        request = only(message, ("role", "content")) | {"role": role, "content": content}
        return [request] if content else []

    def _keeps(self, block: Json, role: str, reasoning: bool) -> bool:
        kind = block.get("type")
        if kind in _THINKING:
            signed = bool(block.get("signature") or block.get("data"))
            return reasoning and signed and role == "assistant"
        if kind == "tool_use":
            return role == "assistant" and not self._has_bad_call({"content": block})
        return kind != "tool_result" or role == "user"

    def _composed(
        self, role: Role, content: list[Text | Media], calls: list[Call]
    ) -> list[Message]:
        blocks = list(map(_content_block, content)) + [
            {"type": "tool_use", "id": call.id, "name": call.name, "input": as_object(call)}
            for call in calls
        ]
        return [{"role": role, "content": blocks}]

    def _composed_result(self, call: Call, content: list[Text | Media], failed: bool) -> Message:
        message = super()._composed_result(call, content, failed)
        if only_text(content) is None:
            message["content"][0]["content"] = list(map(_content_block, content))
        return message

    def _block(self, kind: str, block: Json) -> Iterator[Part]:
        match kind:
            case "tool_use":
                yield RawCall(
                    string(block.get("id")), string(block.get("name")), block.get("input")
                )
            case "tool_result":
                ids = (string(block.get("tool_use_id")),)
                failed = block.get("is_error") is True or block.get("status") == "failed"
                yield RawResult(ids, block.get("content"), failed, block)
            case "thinking":
                yield Thinking(as_text(block.get("thinking")))
                if block.get("signature"):
                    yield Signed(block)
            case "redacted_thinking":
                yield Signed(block, string(block.get("data")))
            case "compaction":
                yield Text(string(block.get("content")))
                if block.get("signature") or block.get("encrypted_content"):
                    yield Signed(block)
            case "web_search_tool_result" if pages := objects(block.get("content")):
                yield Extra([[page.get("title"), page.get("url")] for page in pages])
                yield Signed(
                    block, "".join(string(page.get("encrypted_content")) for page in pages)
                )
            case "web_fetch_tool_result" if fetched := mapping(block.get("content")).get("content"):
                yield from self._content(fetched)
            case "document":
                yield from self._document(block)
            case "search_result":
                yield Text(string(block.get("title")))
                yield Text(string(block.get("source")))
                yield from self._content(block.get("content"))
            case _:
                yield from super()._block(kind, block)

    def _document(self, block: Json) -> Iterator[Part]:
        yield Text(string(block.get("title")))
        yield Extra(string(block.get("context")))
        source = mapping(block.get("source"))
        match source.get("type"):
            case "text":
                yield Text(string(source.get("data")))
            case "content":
                yield from self._content(source.get("content"))
            case _:
                yield described(Media, source)

    def _traits(self, message: Message) -> Traits:
        blocks = objects(message.get("content"))
        hosted = [(b["type"] in _HOSTED_CALLS, name) for b in blocks if (name := _hosted_id(b))]
        running = [b for b in blocks if _is_result(b) and b.get("status") == "running"]
        return (
            super()
            ._traits(message)
            ._replace(
                reasoning="bound" if any(b.get("type") in _THINKING for b in blocks) else None,
                boundary=any(map(_is_boundary, blocks)),
                hosted=tuple(name for is_call, name in hosted if is_call),
                hosted_results=tuple(name for is_call, name in hosted if not is_call),
                running=tuple(string(block.get("tool_use_id")) for block in running),
            )
        )

    def _unfinished(self, message: Message) -> bool:
        if stop_reason := message.get("stop_reason"):
            return stop_reason in ("tool_use", *UNFINISHED)
        # Kept without its stop reason, a paused reply still ends in the provider's own call.
        blocks = objects(message.get("content"))
        return bool(blocks) and blocks[-1].get("type") in _HOSTED_CALLS


def _holds_only_results(message: Message) -> bool:
    content = message.get("content")
    if not content or not isinstance(content, list):
        return False
    return all(_is_result(mapping(block)) for block in content)


def _is_result(block: Json) -> bool:
    return block.get("type") == "tool_result"


def _is_boundary(block: Json) -> bool:
    """One with no content stands for a compaction that failed."""
    return block.get("type") == "compaction" and bool(first(block, "content", "encrypted_content"))


def _hosted_id(block: Json) -> str:
    kind = string(block.get("type"))
    if kind in _HOSTED_CALLS:
        return string(block.get("id"))
    return string(block.get("tool_use_id")) if kind.endswith("_tool_result") else ""


def _request_block(block: Json) -> Json:
    kind = string(block.get("type"))
    if kind not in _REQUEST_FIELDS:
        return block
    block = only(block, ("type", "cache_control", *_REQUEST_FIELDS[kind]))
    if kind == "tool_use":
        call = RawCall(block["id"], block["name"], block["input"]).parse()
        block |= {"id": portable_id(call.id), "input": as_object(call)}
        if not block.get("caller"):
            block.pop("caller", None)
    elif kind == "tool_result":
        block["tool_use_id"] = portable_id(string(block.get("tool_use_id")))
        block["content"] = said(block.get("content")) or NO_OUTPUT
    return block


def _content_block(part: Text | Media) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    inline = {"type": "base64", "media_type": part.media_type, "data": part.data}
    source = inline if part.data else {"type": "url", "url": part.url}
    return {"type": "image" if isinstance(part, Image) else "document", "source": source}
