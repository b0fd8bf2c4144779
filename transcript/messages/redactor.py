"""Giving a function the text of messages and other values, and nothing that holds them together."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from transcript import limits
from transcript.errors import InvalidInput
from transcript.messages.dialects import dialect_of
from transcript.messages.dialects.gemini import SIGNATURE, WRAPPERS
from transcript.messages.pairing import links_of
from transcript.messages.parts import ARGUMENT_FIELDS, RawResult
from transcript.messages.walk import DATA_URL, Spared, Walk, files_of, is_encoded, parsed
from transcript.models import Json, Message

Redact = Callable[[str], str]

REDACTED = "[redacted]"

_DATA_URL = re.compile(f"({DATA_URL})", re.ASCII)
_FILE = 8_192  # characters of nothing but base64 are a file, of a shape that no dialect knows
_MAGIC = ("iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR", "JVBERi0")  # PNG, JPEG, GIF, RIFF and PDF
# One run, or lines as encoders wrap them. A list of keys or of settings has the same letters.
_BASE64 = re.compile(r"(?:[\w+/-]++|(?:[A-Za-z\d+/]{60,76}\r?\n)++[A-Za-z\d+/]*+)=*\s*", re.ASCII)
_NAMED = 1_000  # characters of a value that may be a secret only by its name or its neighbours
_WORD = re.compile(r"[A-Za-z][A-Za-z_-]{0,39}|base64")
_KINDS = ("type", "kind", "part_kind")
# These may name no kind.
_FRAMES = """tool_calls function function_call custom audio extra_content google response_metadata
parts functionCall functionResponse function_response inlineData inline_data fileData file_data
message
""".split()  # noqa: SIM905
# Anybody's JSON.
_FREE = (*ARGUMENT_FIELDS, "action", "details", "metadata", "artifact", "toolUseResult")
_LABEL = re.compile(
    r"(.*_)?(id|name|kind|type|signature)|.*(Id|Name|Type|Signature|Reason|_reason)|encrypted_.*"
    r"|role|api|model|provider|status|state|outcome|phase|timestamp|namespace|server_label|detail"
    r"|format|ttl|uuid|.*(Uuid|UUID|ID)"
)


class Redactor(Walk):
    marker = REDACTED

    def __init__(self, function: Redact) -> None:
        self._function = function

    def prose(self, text: str) -> str:
        """The text as it stands, whatever it spells, less the files in it."""
        if _is_file(text):
            return text
        if ";base64," not in text:
            return self._call(text)
        pieces = _DATA_URL.split(text)
        pieces[::2] = map(self._call, pieces[::2])
        return "".join(pieces)

    def text(self, text: str) -> str:
        """JSON, as a call's arguments are, keeps its shape, and no escape in it hides a secret."""
        redacted = self.prose(text)
        if redacted == text and "\\" not in text:
            return text
        try:
            if (held := parsed(text)) is None:
                return redacted
            shape, walked = _shape(held), self.value(held, numbers=True)
        except RecursionError:
            return redacted
        if walked != held:  # once more as a whole, where a secret is known by its neighbours
            redacted = self.prose(json.dumps(walked, ensure_ascii=False))
        elif redacted == text:
            return text
        is_sound = _shape(parsed(redacted)) == shape
        return redacted if is_sound else json.dumps(walked, ensure_ascii=False)

    def value(self, value: Any, *, numbers: bool = False, spared: Spared = ()) -> Any:
        """A list of strings is also shown as lines, which is how a notebook holds a private key."""
        redacted = super().value(value, numbers=numbers, spared=spared)
        if not isinstance(redacted, list):
            return redacted
        lines = [each for each in redacted if _is_short(each) and each not in spared]
        text = "\n".join(line.removesuffix("\n") for line in lines)
        if len(lines) < 2 or (whole := self.prose(text)) == text:
            return redacted
        kept = {"", *whole.split("\n")}
        gone = {line for line in lines if not kept.issuperset(line.split("\n"))}
        return [REDACTED if isinstance(each, str) and each in gone else each for each in redacted]

    def field(self, name: str, value: Any, numbers: bool, spared: Spared) -> Any:
        """A short value is also shown with its name, as it would be in a text of JSON."""
        redacted = super().field(name, value, numbers, spared)
        if not _is_short(value) or redacted != value or value in spared or name in spared:
            return redacted
        opening = f'"{name}": "'
        named = f'{opening}{value}"'
        if (redacted := self.prose(named)) == named or redacted.endswith(f'"{value}"'):
            return value
        is_framed = redacted.startswith(opening) and redacted[len(opening) :].endswith('"')
        return redacted[len(opening) : -1] if is_framed else REDACTED

    def message(self, message: Message) -> Message:
        dialect, links = dialect_of(message), links_of(message)
        outputs = {id(p.content) for p in dialect.parts(message) if isinstance(p, RawResult)}
        spared: set[str | int] = {*files_of(message), *links.calls, *links.results}
        spared.update(_structure(message, outputs, True))
        signed = dialect.signed(message)
        if not dialect.signature_is_optional:
            spared.update(map(id, signed))
        redacted: Message = self.value(message, spared=spared)
        for before, after in zip(signed, signed and dialect.signed(redacted), strict=False):
            if after != before:
                for name in SIGNATURE:
                    after.pop(name, None)
        return redacted

    def within(self, holder: Json, *names: str) -> Json:
        """Only these fields, where the others are the store's own."""
        return holder | {name: self.value(holder[name]) for name in names if name in holder}

    def _call(self, text: str) -> str:
        redacted = text and self._function(text)
        if not isinstance(redacted, str):
            raise InvalidInput(
                f"The redact function returned {type(redacted).__name__}. Have it return the "
                "text, changed or not, and do not make it async."
            )
        return redacted


def _is_file(text: str) -> bool:
    may_be = text.startswith(_MAGIC) or (len(text) >= _FILE and is_encoded(text))
    return may_be and bool(_BASE64.fullmatch(text))


def _is_short(value: Any) -> bool:
    return isinstance(value, str) and 0 < len(value) <= _NAMED and not _is_file(value)


def _structure(holder: Json, outputs: set[int], ours: bool) -> Iterator[str]:
    """The names and labels of a message and its blocks. A tool's output has only their kinds."""
    for name, value in holder.items():
        if _WORD.fullmatch(name):
            yield name
        if isinstance(value, str):
            is_kind = name in _KINDS and (ours or _WORD.fullmatch(value))
            if is_kind or (ours and _LABEL.fullmatch(name)):
                yield value
        elif name == "response":  # Gemini's, which has these around anybody's JSON
            yield from WRAPPERS
        elif name not in _FREE:
            is_frame = name in _FRAMES or name == holder.get("type")
            for block in value if isinstance(value, list) else [value]:
                if isinstance(block, dict) and (is_frame or block.keys() & _KINDS):
                    yield from _structure(block, outputs, ours and id(value) not in outputs)


def _shape(value: Any, depth: int = 0) -> Any:
    if depth > limits.NESTING:
        raise RecursionError
    members = value.values() if isinstance(value, dict) else value
    return [_shape(each, depth + 1) for each in members] if type(value) in (dict, list) else None
