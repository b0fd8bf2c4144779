"""Anthropic's Messages API, where calls and results are blocks inside messages."""

from collections.abc import Iterator

from transcript.messages.dialects.base import Dialect, has_block
from transcript.messages.parts import (
    Call,
    Extra,
    Media,
    Part,
    RawCall,
    RawResult,
    Signed,
    Text,
    Thinking,
    as_text,
    described,
    mapping,
    objects,
    string,
)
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
_UNFINISHED = ("tool_use", "pause_turn", "compaction")


class Anthropic(Dialect):
    name = "anthropic"

    def claims(self, message: Message) -> bool:
        return "stop_reason" in message or has_block(message, _BLOCKS, _BLOCK_FIELDS)

    def role(self, message: Message) -> Role:
        role = super().role(message)
        return "tool" if role == "user" and _holds_only_results(message) else role

    def result_message(self, call: Call, content: str, *, is_error: bool = False) -> Message:
        block: Json = {"type": "tool_result", "tool_use_id": call.id, "content": content}
        return {"role": "user", "content": [block | {"is_error": True} if is_error else block]}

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

    def _unfinished(self, message: Message) -> bool:
        if stop_reason := message.get("stop_reason"):
            return stop_reason in _UNFINISHED
        # Kept without its stop reason, a paused reply still ends in the provider's own call.
        blocks = objects(message.get("content"))
        return bool(blocks) and blocks[-1].get("type") in _HOSTED_CALLS


def _holds_only_results(message: Message) -> bool:
    content = message.get("content")
    if not content or not isinstance(content, list):
        return False
    return all(mapping(block).get("type") == "tool_result" for block in content)
