"""The messages of OpenClaw, and of the pi agent that it is built on."""

from collections.abc import Iterator

from transcript.messages.dialects.base import Dialect, has_block
from transcript.messages.parts import (
    Call,
    Part,
    RawCall,
    RawResult,
    Signed,
    Text,
    Thinking,
    first,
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
_CALL_IDS = ("toolCallId", "toolUseId", "tool_call_id", "tool_use_id", "callId", "call_id")
_SIGNATURES = ("thinkingSignature", "textSignature", "thoughtSignature")
_BLOCK_FIELDS = frozenset(("mimeType", *_SIGNATURES))
_UNFINISHED = ("toolUse", "error", "aborted")
_NO_TIME = 0  # the format requires a timestamp, and a real one would make prompts differ


class OpenClaw(Dialect):
    name = "openclaw"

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
                ids = (string(first(message, *_CALL_IDS)),)
                yield RawResult(
                    ids, message.get("content"), message.get("isError") is True, message
                )
            case "bashExecution":
                yield Text(f"$ {string(message.get('command'))}")
                yield Text(string(message.get("output")))
            case "compactionSummary" | "branchSummary":
                yield Text(string(message.get("summary")))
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
