"""OpenAI's Responses API, where each message, call, result and thought is an item of its own."""

from collections.abc import Collection, Iterator
from typing import Any

from transcript.messages.dialects.base import (
    DOCUMENT_NAME,
    FILE_LEFT_OUT,
    Dialect,
    flagged,
    has_block,
    only_text,
)
from transcript.messages.mending import (
    NO_OUTPUT,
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
from transcript.messages.traits import Traits
from transcript.models import Json, Message, Role

# Each kind of call that the caller answers, and the type of its answer.
_ANSWERS = {
    "function": "function_call_output",
    "custom_tool": "custom_tool_call_output",
    "computer": "computer_call_output",
    "local_shell": "local_shell_call_output",
    "shell": "shell_call_output",
    "apply_patch": "apply_patch_call_output",
    "tool_search": "tool_search_output",
    "clock": "clock_call_output",
    "video_metadata": "video_metadata_call_output",
    "video_read": "video_read_call_output",
}
_CALLS = {f"{kind}_call": kind for kind in _ANSWERS}
_RESULTS = frozenset(_ANSWERS.values())
_ITEM_ROLES: dict[str, Role] = {
    **dict.fromkeys(_CALLS, "assistant"),
    **dict.fromkeys(_RESULTS, "tool"),
    "reasoning": "assistant",
    "reasoning_deadline": "assistant",
    "current_time_reminder": "assistant",
    "web_search_call": "assistant",
    "file_search_call": "assistant",
    "code_interpreter_call": "assistant",
    "image_generation_call": "assistant",
    "program": "assistant",
    "program_output": "assistant",
    "mcp_list_tools": "assistant",
    "mcp_call": "assistant",
    "mcp_approval_request": "assistant",
    "mcp_approval_response": "tool",
    "compaction": "other",
    "compaction_trigger": "other",
    "configuration_update": "other",
    "item_reference": "other",
}
_BLOCKS = frozenset(("input_text", "output_text", "input_image", "input_file"))
_PARTIAL = ("in_progress", "incomplete")
_LONGEST_ID = 64
_ENVELOPE = frozenset(("type", "id", "call_id", "status", "execution", "caller"))
_BLANK_SCREEN = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)
_REQUEST_FIELDS = {
    "": ("role", "content", "status", "phase"),
    "function_call": ("call_id", "name", "arguments", "async", "caller", "namespace", "status"),
    "custom_tool_call": ("call_id", "name", "input", "async", "caller", "namespace"),
    "function_call_output": ("call_id", "output", "caller", "name", "namespace", "status"),
    "custom_tool_call_output": ("call_id", "output", "caller", "status"),
}
# These cannot go without their ids, and an id is refused without the reasoning that led to it.
_TIED_TO_REASONING = (
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
)


class OpenAIResponses(Dialect):
    name = "openai-responses"
    itemised = True
    most_images = 50, 50

    def claims(self, message: Message) -> bool:
        if "role" not in message:
            return _item(message) in _ITEM_ROLES
        return (
            message.get("type") in ("message", "additional_tools")
            or message.get("phase") in ("commentary", "final_answer")
            or has_block(message, _BLOCKS)
        )

    def role(self, message: Message) -> Role:
        item = _item(message)
        if item in _RESULTS and _is_hosted(message):
            return "assistant"
        return _ITEM_ROLES.get(item) or super().role(message)

    def parts(self, message: Message) -> Iterator[Part]:
        item = _item(message)
        if not item and "content" in message:
            yield from super().parts(message)
        elif item in _CALLS and not _is_hosted(message):
            yield _call(_CALLS[item], message)
        elif item in _RESULTS and not _is_hosted(message):
            failed = message.get("status") == "failed"
            yield RawResult(
                (_call_id(message),), first(message, "output", "tools"), failed, message
            )
        elif item in ("reasoning", "compaction"):
            for block in objects(message.get("summary")) + objects(message.get("content")):
                yield Thinking(string(block.get("text")))
            if encrypted := string(message.get("encrypted_content")):
                yield Signed(message, encrypted)
        elif item == "image_generation_call":
            image_format = string(message.get("output_format")) or "png"
            yield Image(f"image/{image_format}", string(message.get("result")))
        else:
            yield Extra(message)

    def leads(self, message: Message) -> bool:
        return _item(message) in ("reasoning", "mcp_approval_request")

    def result_message(self, call: Call, content: str, *, is_error: bool = False) -> Message:
        kind = call.kind if call.kind in _ANSWERS else "function"
        item: Message = {"type": _ANSWERS[kind], "call_id": call.id}
        match kind:
            case "apply_patch":
                item["status"] = "failed" if is_error else "completed"
            case "shell":
                item["output"] = [{"outcome": {"type": "exit", "exit_code": int(is_error)}}]
            case "local_shell" | "clock":
                item["id"] = call.id
            case "video_read":
                item |= {"execution": "client", "status": "completed"}
            case "tool_search":
                item |= {"execution": "client", "tools": []}
        self._write_result(item, flagged(content, is_error))
        return item

    def tool(self, name: str, description: str, parameters: Json) -> Json:
        """Not strict, which is this API's default and refuses optional parameters."""
        return {"type": "function", **super().tool(name, description, parameters), "strict": False}

    def is_dangling(self, message: Message) -> bool:
        return _item(message) == "reasoning"

    def joins(self, message: Message) -> bool:
        """A reply with an id or a phase is an item of its own."""
        marked = message.get("role") == "assistant" and ("id" in message or "phase" in message)
        return "content" in message and super().joins(message) and not marked

    def join(self, messages: list[Message]) -> Message:
        role = messages[0]["role"]
        kind = "output_text" if role == "assistant" else "input_text"
        content = joined([each["content"] for each in messages], kind)
        return only(messages[0], ("type", "role")) | {"content": content}

    def without_files(self, message: Message) -> list[Message]:
        if _item(message) == "image_generation_call":
            return []
        if _item(message) in ("computer_call_output", "video_read_call_output"):
            return [self.shorten_results(message, lambda _: FILE_LEFT_OUT)]
        return super().without_files(message)

    def without_hosted(self, message: Message, ids: Collection[str]) -> list[Message]:
        return []

    def _traits(self, message: Message) -> Traits:
        item, encrypted = _item(message), message.get("encrypted_content")
        asks, answers = item == "mcp_approval_request", item == "mcp_approval_response"
        return Traits(
            ("bound" if encrypted else "plain") if item == "reasoning" else None,
            "length" if item in _CALLS and message.get("status") in _PARTIAL else None,
            item == "compaction",
            (string(message.get("id")),) * asks,
            (string(message.get("approval_request_id")),) * answers,
        )

    def _note(self, file: Json) -> Any:
        return {"type": "input_text", "text": FILE_LEFT_OUT}

    def _cleaned(self, message: Message, reasoning: bool) -> list[Message]:
        item = _item(message)
        if message.get("type") == "additional_tools":
            return [message]
        if item == "reasoning":
            known = reasoning and (message.get("id") or message.get("encrypted_content"))
            return (
                [message if message.get("status") else without(message, "status")] if known else []
            )
        if item in _TIED_TO_REASONING and not reasoning:
            return []
        if self._has_bad_call(message):
            return []
        if item in _CALLS and item in _REQUEST_FIELDS and message.get("status") in _PARTIAL:
            message = without(message, "status")  # its result will say that it was cut off
        if item not in _REQUEST_FIELDS:
            return [without(message, "created_by")]
        fields = only(message, ("type", "id", *_REQUEST_FIELDS[item]))
        request = {key: value for key, value in fields.items() if value is not None}
        request = with_id(request, "call_id", _short)
        if not reasoning and item not in _RESULTS:  # the id would call for its reasoning item
            request = without(request, "id", "status")
        if item in _RESULTS:
            request["output"] = said(message.get("output"), "input_text") or NO_OUTPUT
        elif item == "function_call":
            request["arguments"] = json_arguments(request["arguments"])
        elif not item:
            kind = "output_text" if message.get("role") == "assistant" else "input_text"
            content = said(message.get("content"), kind)
            if not content:
                return []
            if isinstance(content, list):
                content = [_request_block(block, kind) for block in content]
            request["content"] = content
            if kind == "output_text":  # optional at OpenAI, but llama.cpp tells a reply by it
                request.setdefault("type", "message")
        return [request]

    def _composed(
        self, role: Role, content: list[Text | Media], calls: list[Call]
    ) -> list[Message]:
        spoken = {"role": role, "content": only_text(content) or list(map(_input_block, content))}
        return [spoken] + [
            {
                "type": "function_call",
                "call_id": call.id,
                "name": call.name,
                "arguments": as_text(as_object(call)),
            }
            for call in calls
        ]

    def _composed_result(self, call: Call, content: list[Text | Media], failed: bool) -> Message:
        item = super()._composed_result(call, content, failed)
        if only_text(content) is None and not failed:
            item["output"] = list(map(_input_block, content))
        return item

    def _block(self, kind: str, block: Json) -> Iterator[Part]:
        match kind:
            case "input_text" | "output_text":
                yield Text(string(block.get("text")))
            case "refusal":
                yield Text(string(block.get("refusal")))
            case "input_image" | "computer_screenshot":
                yield located(Image, block.get("image_url"))
            case "input_file":
                yield inline_file(block.get("file_data"))
            case "" if "stdout" in block:
                yield Text(string(block["stdout"]))
                yield Text(string(block.get("stderr")))
            case "" if "frames" in block or "audio" in block:
                for frame in objects(block.get("frames")):
                    yield located(Image, frame.get("image_url"))
                if audio := mapping(block.get("audio")):
                    yield located(Media, audio.get("audio_url"))
            case _:
                yield from super()._block(kind, block)

    def _unfinished(self, message: Message) -> bool:
        return (
            bool(_item(message))
            or message.get("phase") == "commentary"
            or message.get("status") == "in_progress"
        )

    def _write_result(self, holder: Json, text: str) -> None:
        match holder["type"]:
            case "shell_call_output":
                last = (objects(holder.get("output")) or [{}])[-1]
                holder["output"] = [last | {"stdout": text, "stderr": ""}]
            case "computer_call_output":  # holds a screenshot and never text
                image = text if text.startswith("data:image/") else _BLANK_SCREEN
                holder["output"] = {"type": "computer_screenshot", "image_url": image}
            case "tool_search_output":  # holds only tools, which later calls depend on
                pass
            case _:
                holder["output"] = text


def _item(message: Message) -> str:
    """The type of an item that is not a message."""
    return "" if "role" in message else string(message.get("type"))


def _is_hosted(item: Message) -> bool:
    return item.get("execution") == "server"


def _call_id(item: Message) -> str:
    return string(first(item, "call_id", "id"))


def _short(call_id: str) -> str:
    return call_id if len(call_id) <= _LONGEST_ID else portable_id(call_id)


def _call(kind: str, item: Message) -> RawCall:
    name = string(item.get("name")) or kind
    if kind == "custom_tool":
        return RawCall(_call_id(item), name, item.get("input"), kind, freeform=True)
    if kind in ("function", "tool_search"):
        return RawCall(_call_id(item), name, item.get("arguments"), kind)
    fields = {key: value for key, value in item.items() if key not in _ENVELOPE}
    return RawCall(_call_id(item), name, fields, kind)


def _request_block(block: Json, text_kind: str) -> Json:
    if block.get("type") == "text":
        return {"type": text_kind, "text": block["text"]}
    block = without(block, "parsed")
    return without(block, "logprobs") if block.get("logprobs") is None else block


def _input_block(part: Text | Media) -> Json:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if not isinstance(part, Image):
        return {"type": "input_file", "filename": DOCUMENT_NAME, "file_data": data_url(part)}
    return {"type": "input_image", "image_url": data_url(part), "detail": "auto"}
