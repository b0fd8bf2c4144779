"""The messages of OpenClaw, and of the pi agent that it is built on."""

from collections.abc import Iterator
from typing import Literal

from transcript.messages.dialects.base import (
    CALL_ID_FIELDS,
    FILE_LEFT_OUT,
    Dialect,
    has_block,
)
from transcript.messages.mending import (
    NO_OUTPUT,
    as_blocks,
    as_object,
    only,
    said,
    without,
)
from transcript.messages.parts import (
    Call,
    Image,
    Media,
    Part,
    RawCall,
    RawResult,
    Signed,
    Text,
    Thinking,
    first,
    mapping,
    objects,
    string,
)
from transcript.models import Json, Message, Role

_ROLES: dict[str, Role] = {
    "toolResult": "tool",
    "bashExecution": "user",
    "custom": "user",
    "hookMessage": "user",
    "compactionSummary": "user",
    "branchSummary": "user",
}
_CALLS = frozenset(("toolCall", "toolUse", "functionCall"))
_SIGNATURES = ("thinkingSignature", "textSignature", "thoughtSignature")
_BLOCK_FIELDS = frozenset(("mimeType", *_SIGNATURES))
_UNFINISHED = ("toolUse", "error", "aborted")
_NO_TIME = 0  # the format requires a timestamp, and a real one would make prompts differ
_BOOKKEEPING = ("delivery-mirror", "gateway-injected")
_REPLY_FIELDS = (
    *("role", "content", "api", "provider", "model", "usage", "stopReason", "timestamp"),
    *("responseId", "responseModel", "turnId", "endTurn", "providerReplay"),
)


class OpenClaw(Dialect):
    name = "openclaw"
    system_in_messages = False

    def claims(self, message: Message) -> bool:
        role = string(message.get("role"))
        if role in ("user", "assistant"):
            return "stopReason" in message or has_block(message, _CALLS, _BLOCK_FIELDS)
        return role in _ROLES

    def role(self, message: Message) -> Role:
        return _ROLES.get(string(message.get("role"))) or super().role(message)

    def parts(self, message: Message) -> Iterator[Part]:
        match message.get("role"):
            case "toolResult":
                ids = (string(first(message, *CALL_ID_FIELDS)),)
                yield RawResult(
                    ids, message.get("content"), message.get("isError") is True, message
                )
            case "bashExecution":
                yield Text(f"$ {string(message.get('command'))}")
                yield Text(string(message.get("output")))
            case "compactionSummary" | "branchSummary":
                yield Text(string(message.get("summary")))
            case "system":  # which may give its prompt in named sections, where null removes one
                yield from super().parts(message)
                sections = map(string, mapping(message.get("sections")).values())
                yield from map(Text, filter(None, sections))
            case _:
                yield from super().parts(message)

    def user_message(self, text: str) -> Message:
        return {"role": "user", "content": _blocks(text), "timestamp": _NO_TIME}

    def assistant_message(self, text: str) -> Message:
        nothing = dict.fromkeys(("input", "output", "cacheRead", "cacheWrite"), 0)
        return {
            "role": "assistant",
            "content": _blocks(text),
            "api": "",
            "provider": "",
            "model": "",
            "usage": {**nothing, "totalTokens": 0, "cost": {**nothing, "total": 0}},
            "stopReason": "stop",
            "timestamp": _NO_TIME,
        }

    def result_message(self, call: Call, content: str, *, is_error: bool = False) -> Message:
        return {
            "role": "toolResult",
            "toolCallId": call.id,
            "toolName": call.name,
            "content": _blocks(content),
            "isError": is_error,
            "timestamp": _NO_TIME,
        }

    def missing_result(self, call: Call) -> Message:
        details = {"openclawSyntheticMissingToolResult": True, "reason": "missing_tool_result"}
        return super().missing_result(call) | {"details": details}

    def joins(self, message: Message) -> bool:
        """Its gateway puts the roles in order for each provider."""
        return False

    def _reasoning(self, message: Message) -> Literal["plain", "bound"] | None:
        """For chat servers, the signature only names the field that the text came in."""
        blocks = [b for b in objects(message.get("content")) if b.get("type") == "thinking"]
        loose = string(message.get("api")).startswith(("openai-completions", "google"))
        if not loose and any(block.get("thinkingSignature") for block in blocks):
            return "bound"
        return "plain" if blocks else None

    def _takes_plain(self, message: Message) -> bool:
        return message.get("role") == "user" and "timestamp" in message

    def _cleaned(self, message: Message, reasoning: bool) -> list[Message]:
        if message.get("excludeFromContext") is True:
            return []
        role, content = message.get("role"), said(message.get("content"))
        if role == "assistant":
            return self._cleaned_reply(message, reasoning)
        if role == "toolResult":
            result = only(
                message, ("role", "toolCallId", "toolName", "content", "isError", "timestamp")
            )
            call_id = string(first(message, *CALL_ID_FIELDS))
            return [result | {"toolCallId": call_id, "content": as_blocks(content or NO_OUTPUT)}]
        if role in ("bashExecution", "compactionSummary", "branchSummary"):
            return [without(message, "details")] if self.text(message).strip() else []
        fields = ("role", "content", "timestamp", "customType", "display", "runtimeContextCarrier")
        return [only(message, fields) | {"content": content}] if content else []

    def _cleaned_reply(self, message: Message, reasoning: bool) -> list[Message]:
        stop = message.get("stopReason")
        if message.get("model") in _BOOKKEEPING:
            return []
        if stop in ("error", "aborted") and self.calls(message):
            return []
        signs = string(message.get("api")).startswith(("anthropic", "bedrock"))
        blocks = []
        for block in as_blocks(said(message.get("content"))):
            if block.get("type") == "thinking":
                if reasoning and (block.get("thinkingSignature") or not signs):
                    blocks.append(block)
            elif not self._has_bad_call({"content": block}) and not _is_partial(block, stop):
                blocks.append(block)
            elif reasoning and signs and self.signed(message):
                return []  # its thinking is valid only with all that followed it
        if all(block.get("type") == "thinking" for block in blocks) and (
            not blocks or stop in ("length", "error", "aborted")
        ):
            return []
        return [only(message, _REPLY_FIELDS) | {"content": blocks}]

    def _composed(
        self, role: Role, content: list[Text | Media], calls: list[Call]
    ) -> list[Message]:
        blocks = list(map(_content_block, content)) + [
            {"type": "toolCall", "id": call.id, "name": call.name, "arguments": as_object(call)}
            for call in calls
        ]
        if role != "assistant":
            return [self.user_message("") | {"content": blocks}]
        stop = "toolUse" if calls else "stop"
        return [self.assistant_message("") | {"content": blocks, "stopReason": stop}]

    def _composed_result(self, call: Call, content: list[Text | Media], failed: bool) -> Message:
        message = self.result_message(call, "", is_error=failed)
        return message | {"content": list(map(_content_block, content))}

    def _block(self, kind: str, block: Json) -> Iterator[Part]:
        if kind in _CALLS:
            arguments = first(block, "arguments", "input")
            yield RawCall(string(block.get("id")), string(block.get("name")), arguments)
        elif kind == "thinking":
            yield Thinking(string(block.get("thinking")))
        else:
            yield from super()._block(kind, block)
        if signature := string(first(block, *_SIGNATURES)):
            yield Signed(block, signature if block.get("redacted") else "")

    def _unfinished(self, message: Message) -> bool:
        return message.get("stopReason") in _UNFINISHED or message.get("endTurn") is False

    def _write_result(self, holder: Json, text: str) -> None:
        holder["content"] = _blocks(text)


def _blocks(text: str) -> list[Json]:
    return [{"type": "text", "text": text}]


def _is_partial(block: Json, stop_reason: object) -> bool:
    """pi leaves its streaming buffer on finished calls too, so the stop reason decides."""
    return stop_reason != "toolUse" and ("partialJson" in block or "partialArgs" in block)


def _content_block(part: Text | Media) -> Json:
    if isinstance(part, Image) and part.data:
        return {"type": "image", "data": part.data, "mimeType": part.media_type}
    text = part.text if isinstance(part, Text) else part.url or FILE_LEFT_OUT
    return {"type": "text", "text": text}
