"""Gemini's `Content`, as google-genai dumps it in camel case, or as it takes it in snake case.

A call may have no id. It then gets a made-up one, from its name and its place among its namesakes.
That lets results come in any order, and is never sent to Gemini.
"""

import mimetypes
from collections import Counter
from collections.abc import Iterator
from copy import deepcopy
from typing import Any, Literal

from transcript.messages.dialects.base import FILE_LEFT_OUT, Dialect
from transcript.messages.mending import (
    NO_ID,
    NO_OUTPUT,
    SKIP_SIGNATURE,
    UNNAMED,
    as_object,
    split_results,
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
    from_url_safe,
    mapping,
    objects,
    string,
)
from transcript.models import Json, Message, Role

CALL, RESULT = ("functionCall", "function_call"), ("functionResponse", "function_response")
SIGNATURE = ("thoughtSignature", "thought_signature")
WRAPPERS = ("output", "result", "error")  # of what a tool gave, in its response
_FILE = ("inlineData", "inline_data", "fileData", "file_data")
_KINDS = frozenset(("type", "kind", "part_kind"))  # which the parts of other families name
_UPLOADS = "https://generativelanguage.googleapis.com/"  # only Gemini can fetch these


class Gemini(Dialect):
    name = "gemini"
    system_in_messages = False
    alternates = True
    most_images = 50, 50
    signature_is_optional = True
    _longest_tool_name = 128
    _passes_unfamiliar = False

    def claims(self, message: Message) -> bool:
        if "content" in message or "kind" in message:
            return False
        if (parts := message.get("parts")) is None:
            return message.get("role") == "model"  # a reply that said nothing
        return isinstance(parts, list) and all(
            isinstance(part, dict) and _KINDS.isdisjoint(part) for part in parts
        )

    def role(self, message: Message) -> Role:
        role, parts = message.get("role"), objects(message.get("parts"))
        if role not in (None, "user", "function"):
            return "assistant" if role == "model" else super().role(message)
        return "tool" if parts and all(map(_is_result, parts)) else "user"

    def parts(self, message: Message) -> Iterator[Part]:
        given, seen = objects(message.get("parts")), Counter[tuple[type, str]]()
        parts, is_reply = list[Part](), message.get("role") == "model"
        for part in (part for each in given for part in self._block("", each)):
            if (
                is_reply
                and isinstance(part, Text)
                and parts
                and isinstance(last := parts[-1], Text)
            ):
                last.text += part.text  # a stream cuts its text anywhere
                continue
            if isinstance(part, RawCall) and not part.id:
                part.id = _made_up(seen, RawCall, part.name)
            elif isinstance(part, RawResult) and part.call_ids == ("",):
                part.call_ids = (_made_up(seen, RawResult, string(part.holder.get("name"))),)
            parts.append(part)
        yield from parts
        yield from (Signed(part) for part in given if _is_signed(part))

    def user_message(self, text: str) -> Message:
        return {"role": "user", "parts": [{"text": text}]}

    def assistant_message(self, text: str) -> Message:
        return {"role": "model", "parts": [{"text": text}]}

    def system_message(self, text: str) -> Message:
        return {"role": "system", "parts": [{"text": text}]}

    def result_message(self, call: Call, content: str, *, is_error: bool = False) -> Message:
        response = {"error" if is_error else "output": content}
        result = {"id": call.id, "name": call.name, "response": response}
        return {"role": "user", "parts": [{"functionResponse": result}]}

    def tool(self, name: str, description: str, parameters: Json) -> Json:
        function = {"name": name, "description": description, "parametersJsonSchema": parameters}
        return {"functionDeclarations": [function]}

    def without_files(self, message: Message) -> list[Message]:
        [cleared] = super().without_files(deepcopy(message))
        for result in _results(cleared):
            if result.pop("parts", None):
                result["response"] = mapping(result.get("response")) | {"note": FILE_LEFT_OUT}
        return [cleared]

    def split(self, message: Message) -> list[Message]:
        return split_results(message, "parts", _is_result)

    def joins(self, message: Message) -> bool:
        return True

    def join(self, messages: list[Message]) -> Message:
        return messages[0] | {"parts": [part for each in messages for part in each["parts"]]}

    def with_call_ids(self, message: Message, ids: list[str]) -> Message:
        """Gemini lets ids repeat, and a call may be signed."""
        return message

    def readdressed(self, result: Message, call: Call) -> Message:
        """One that met its call only by its place keeps the name of the tool that it is from."""
        copy = deepcopy(result)
        for holder in _results(copy):
            if holder.get("name") in (None, "", UNNAMED, call.name):
                holder |= {"id": call.id, "name": call.name}
        return copy

    def maker(self, model: str | None) -> str | None:
        return self.name

    def for_maker(self, message: Message, maker: str) -> Message:
        """The first call of a reply needs a signature, also where another model made it."""
        copy = deepcopy(message)
        for result in _results(copy):
            if string(result.get("id")).startswith(NO_ID):
                del result["id"]
        calls = [part for part in objects(copy.get("parts")) if first(part, *CALL)]
        if calls and not first(calls[0], *SIGNATURE):
            calls[0].pop("thought_signature", None)
            calls[0]["thoughtSignature"] = SKIP_SIGNATURE
        return copy

    def _takes_plain(self, message: Message) -> bool:
        return False

    def _is_sound(self, call: RawCall) -> bool:
        return super()._is_sound(call) and isinstance(call.arguments, dict)

    def _cleaned(self, message: Message, reasoning: bool) -> list[Message]:
        """Results go in a message of their own, since Gemini counts its parts."""
        role = "model" if self.role(message) == "assistant" else "user"
        parts = objects(message.get("parts"))
        if not reasoning or role != "model":
            parts = [without(part, *SIGNATURE) for part in parts if not part.get("thought")]
        parts = [part for part in parts if self._keeps(part, role)]
        runs = [*filter(_is_result, parts)], [part for part in parts if not _is_result(part)]
        return [{"role": role, "parts": run} for run in runs if run]

    def _keeps(self, part: Json, role: str) -> bool:
        if first(part, *CALL) is not None:
            return role == "model" and not self._has_bad_call({"parts": [part]})
        if _is_result(part):
            return role == "user"
        if part.get("text") is not None:  # a stream may end with a signature on an empty text
            return bool(string(part["text"]).strip()) or _is_signed(part)
        return any(value is not None for value in part.values())

    def _composed(
        self, role: Role, content: list[Text | Media], calls: list[Call]
    ) -> list[Message]:
        parts = list(map(_content_part, content)) + [
            {"functionCall": {"id": call.id, "name": call.name, "args": as_object(call)}}
            for call in calls
        ]
        return [{"role": "model" if role == "assistant" else "user", "parts": parts}]

    def _block(self, kind: str, block: Json) -> Iterator[Part]:
        if isinstance(text := block.get("text"), str):
            yield Thinking(text) if block.get("thought") else Text(text)
        elif call := mapping(first(block, *CALL)):
            yield RawCall(string(call.get("id")), string(call.get("name")), call.get("args") or {})
        elif result := mapping(first(block, *RESULT)):
            response = result.get("response")
            named = mapping(response)
            if len(named) == 1 and not named.keys().isdisjoint(WRAPPERS):
                [response] = named.values()
            yield RawResult((string(result.get("id")),), response, bool(named.get("error")), result)
        elif file := mapping(first(block, *_FILE)):
            media_type = string(first(file, "mimeType", "mime_type"))
            url = string(first(file, "fileUri", "file_uri"))
            yield (Image if media_type.startswith("image/") else Media)(
                media_type,
                from_url_safe(string(file.get("data"))),
                "" if url.startswith(_UPLOADS) else url,
            )
        elif any(value is not None for value in without(block, "thought", *SIGNATURE).values()):
            yield Extra(without(block, *SIGNATURE))

    def _result_content(self, result: RawResult) -> Iterator[Part]:
        yield Text(as_text(result.content))
        for part in objects(result.holder.get("parts")):
            yield from (each for each in self._block("", part) if isinstance(each, Media))

    def _write_result(self, holder: Json, text: str) -> None:
        failed = mapping(holder.get("response")).get("error")
        holder["response"] = {"error" if failed else "output": text or NO_OUTPUT}
        holder.pop("parts", None)

    def _note(self, file: Json) -> Any:
        return {"text": FILE_LEFT_OUT}

    def _reasoning(self, message: Message) -> Literal["plain", "bound"] | None:
        """Its signatures hold wherever they stand."""
        parts = objects(message.get("parts"))
        return "plain" if any(part.get("thought") or _is_signed(part) for part in parts) else None


def _made_up(seen: Counter[tuple[type, str]], kind: type, name: str) -> str:
    seen[kind, name] += 1
    return f"{NO_ID}{seen[kind, name]}-{name}"


def _is_signed(part: Json) -> bool:
    return first(part, *SIGNATURE) not in (None, "", SKIP_SIGNATURE)


def _is_result(part: Json) -> bool:
    return bool(mapping(first(part, *RESULT)))


def _results(message: Message) -> list[Json]:
    return [first(part, *RESULT) for part in objects(message.get("parts")) if _is_result(part)]


def _content_part(part: Text | Media) -> Json:
    if isinstance(part, Text):
        return {"text": part.text}
    if part.data:
        return {"inlineData": {"mimeType": part.media_type, "data": part.data}}
    if media_type := part.media_type or mimetypes.guess_type(part.url.partition("?")[0])[0]:
        return {"fileData": {"mimeType": media_type, "fileUri": part.url}}
    return {"text": f"[The file at {part.url} was left out.]"}
