"""What messages are made of, whichever family they belong to."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from transcript.messages.codec import decode, plain
from transcript.models import Json, Model

ARGUMENT_FIELDS = ("arguments", "args", "input")  # where the families keep those of a call


@dataclass(slots=True)
class Call(Model):
    """A request to run a tool. `arguments` is text when the model did not write a JSON object.

    `kind` tells a family's sorts of call apart, where each is answered in its own shape.
    `may_have_run` says that an earlier attempt died or failed while the call was pending.
    """

    id: str
    name: str
    arguments: Json | str
    kind: str = "function"
    may_have_run: bool = field(default=False, compare=False)


@dataclass(slots=True)
class Result(Model):
    """What a tool answered to the call with `call_id`, as text and a count of images."""

    call_id: str
    text: str
    is_error: bool = False
    images: int = 0


@dataclass(slots=True)
class Media(Model):
    """An image or another file: base64 `data`, a `url`, or neither if the provider holds it."""

    media_type: str = ""
    data: str = ""
    url: str = ""


class Image(Media):
    """A picture: base64 `data`, a `url`, or neither if the provider holds it."""

    __slots__ = ()


@dataclass(slots=True)
class Text:
    """Words that a message says, or that a result holds."""

    text: str


@dataclass(slots=True)
class Thinking:
    text: str


@dataclass(slots=True)
class Signed:
    """A block that the provider checks. `encrypted` is content that only the provider can read."""

    block: Json
    encrypted: str = ""


@dataclass(slots=True)
class Extra:
    """Sent to the model, but not said: an unfamiliar block, or a tool that the provider ran."""

    value: Any


@dataclass(slots=True)
class RawCall:
    """A call as it is written. The arguments of a `freeform` one are text, never JSON."""

    id: str
    name: str
    arguments: Any
    kind: str = "function"
    freeform: bool = False

    def parse(self) -> Call:
        """The call with its arguments as an object, if they are one."""
        written = as_text(self.arguments)
        arguments = written if self.freeform else _object_or_text(written or "{}")
        return Call(self.id, self.name, arguments, self.kind)


@dataclass(slots=True)
class RawResult:
    """A result with its content still unread, and the object that holds it."""

    call_ids: tuple[str, ...]
    content: Any
    is_error: bool
    holder: Json


Part = Text | Thinking | Media | Signed | Extra | RawCall | RawResult


# Any field of a message may hold any JSON value, so each is read through one of these.


def string(value: Any) -> str:
    return value if isinstance(value, str) else ""


def mapping(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def objects(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def first(source: Json, *keys: str) -> Any:
    """The value of the first of `keys` that has one."""
    for key in keys:
        if (value := source.get(key)) is not None:
            return value
    return None


def strings(value: Any) -> Iterator[tuple[Any, Any]]:
    """Where each string of a JSON value stands, in order: what holds it, and under which name."""
    for name, member in value.items() if type(value) is dict else enumerate(value):
        if type(member) is str:
            yield value, name
        elif type(member) in (dict, list):
            yield from strings(member)


def as_text(value: Any) -> str:
    """Text as it is, null as nothing, and any other value as its JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def described(kind: type[Media], source: Json) -> Media:
    """The file whose type, and content or URL, are fields of `source`."""
    media_type = string(first(source, "media_type", "mimeType"))
    return kind(media_type, string(source.get("data")), string(source.get("url")))


def located(kind: type[Media], location: Any) -> Media:
    """The file at a URL, or inside it if it is a base64 `data:` URL."""
    url = string(location)
    if url.startswith("data:"):
        header, found, data = url.partition(";base64,")
        if found:
            return kind(header.removeprefix("data:"), data)
    return kind(url=url)


def inline_file(file_data: Any) -> Media:
    """OpenAI takes a file's content as a `data:` URL or as bare base64."""
    file = located(Media, file_data)
    return file if file.data else Media(data=file.url)


def from_url_safe(base64: str) -> str:
    """pydantic writes bytes in the other alphabet."""
    return base64.replace("-", "+").replace("_", "/")


def to_url_safe(base64: str) -> str:
    return base64.replace("+", "-").replace("/", "_")


def _object_or_text(written: str) -> Json | str:
    """An object only if a message could hold it, as deep down as any family keeps arguments."""
    try:
        value = decode(written) if written.lstrip().startswith("{") else None
        plain({"content": [{"input": value}]})
    except (ValueError, RecursionError):
        return written
    return written if value is None else value
