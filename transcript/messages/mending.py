"""The small repairs that every family's requests need. None changes its input."""

import hashlib
import re
from collections.abc import Callable, Collection
from typing import Any

from transcript.messages.parts import Call, Media, RawCall, as_text, first, mapping, objects, string
from transcript.models import Json

NO_OUTPUT = "(no output)"
UNNAMED = "unnamed_tool"  # stands in until a translated result meets its call
NO_ID = "no-id-"  # begins an id that was made up, for a call or a result that has none
SKIP_SIGNATURE = "skip_thought_signature_validator"  # for Gemini, on a call that it did not make
DECLARATIONS = ("functionDeclarations", "function_declarations")  # in one of Gemini's tools

_TOOL_NAME = re.compile(r"[\w:.-]+", re.ASCII)
_UNPORTABLE = re.compile(r"[^\w-]", re.ASCII)
_LONGEST_ID = 40  # OpenAI's limit, the lowest


def tool_name(definition: Json) -> str:
    """The name in a tool definition of any family. A provider's own tool may have only a type."""
    kind = string(definition.get("type"))
    declared = objects(first(definition, *DECLARATIONS))
    tool = declared[0] if declared else mapping(definition.get(kind)) or definition
    return string(tool.get("name")) or kind or next(iter(definition), "")


def is_tool_name(name: str, longest: int) -> bool:
    return len(name) <= longest and _TOOL_NAME.fullmatch(name) is not None


def portable_name(name: str) -> str:
    return _UNPORTABLE.sub("_", name)[:64]


def portable_id(call_id: str) -> str:
    """An id that every provider takes: itself if it is one. Different ids stay different."""
    if 0 < len(call_id) <= _LONGEST_ID and not _UNPORTABLE.search(call_id):
        return call_id
    digest = hashlib.sha256(call_id.encode(errors="surrogatepass")).hexdigest()
    return f"{portable_name(call_id)[: _LONGEST_ID - 13]}_{digest[:12]}"


def only(source: Json, fields: Collection[str]) -> Json:
    return {key: value for key, value in source.items() if key in fields}


def without(source: Json, *fields: str) -> Json:
    return {key: value for key, value in source.items() if key not in fields}


def said(content: Any, kind: str = "text") -> str | list[Json]:
    """Content less its blank text, and so empty if it says nothing. Bare text becomes `kind`."""
    if not isinstance(content, list):
        return text if (text := as_text(content)).strip() else ""
    blocks = (b if isinstance(b, dict) else {"type": kind, "text": as_text(b)} for b in content)
    return [
        block
        for block in blocks
        if block.get("type") not in ("text", "input_text", "output_text")
        or string(block.get("text")).strip()
    ]


def as_blocks(content: str | list[Json]) -> list[Json]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


def joined(contents: list[Any], kind: str = "text") -> str | list[Json]:
    """The contents of several messages as one. Plain texts stay one string."""
    parts = [part for content in contents if (part := said(content, kind))]
    if all(isinstance(part, str) for part in parts):
        return "\n\n".join(map(str, parts))
    blocks = ([{"type": kind, "text": part}] if isinstance(part, str) else part for part in parts)
    return [block for some in blocks for block in some]


def json_arguments(arguments: Any) -> str:
    """Servers parse them again to fill their templates, so they must be an object's JSON."""
    call = RawCall("", "", arguments).parse()
    as_written = isinstance(arguments, str) and arguments and isinstance(call.arguments, dict)
    return as_text(arguments if as_written else as_object(call))


def with_id(holder: Json, field: str, change: Callable[[str], str] = portable_id) -> Json:
    return holder | {field: change(string(holder[field]))} if field in holder else holder


def split_results(message: Json, field: str, is_result: Callable[[Json], bool]) -> list[Json]:
    """A message for each result among the blocks of `field`, then one for the other blocks."""
    blocks = objects(message[field])
    contents = [[block] for block in blocks if is_result(block)]
    contents.append([block for block in blocks if not is_result(block)])
    return [message | {field: content} for content in contents if content]


def as_object(call: Call) -> Json:
    """A call's arguments, for a family that takes only an object."""
    return call.arguments if isinstance(call.arguments, dict) else {"input": call.arguments}


def data_url(file: Media) -> str:
    return f"data:{file.media_type};base64,{file.data}" if file.data else file.url


def map_strings(value: Any, change: Callable[[str], str], *, keys: bool = False) -> Any:
    if isinstance(value, dict):
        return {
            change(key) if keys else key: map_strings(item, change, keys=keys)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [map_strings(item, change, keys=keys) for item in value]
    return change(value) if isinstance(value, str) else value


def valid_unicode(value: Any) -> Any:
    """A deep copy in which each half of a surrogate pair that stands alone is U+FFFD."""
    return map_strings(value, valid_text, keys=True)


def valid_text(text: str) -> str:
    """The text with each lone surrogate replaced, since providers refuse those."""
    if text.isascii():  # which a string knows of itself
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
