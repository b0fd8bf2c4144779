"""Changing the text in JSON values: what erasure and redaction have in common."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Container
from typing import Any, ClassVar

from transcript.messages.dialects import dialect_of
from transcript.messages.parts import Media, to_url_safe
from transcript.models import Json, Message

DATA_URL = r"data:[\w.+-]+/[\w.+;=-]+;base64,[\w+/=-]*"
BASE64 = re.compile(r"[\w+/=\r\n-]+", re.ASCII)

Spared = Container[str | int]  # strings, and objects by their `id()`


class Walk(ABC):
    """It makes copies, and changes nothing that it is given."""

    marker: ClassVar[str]

    @abstractmethod
    def text(self, text: str) -> str: ...

    def value(self, value: Any, *, numbers: bool = False, spared: Spared = ()) -> Any:
        """Each string and each key. With `numbers`, one whose digits change becomes a string."""
        if isinstance(value, str):
            return value if value in spared else self.text(value)
        if isinstance(value, list):
            return [self.value(item, numbers=numbers, spared=spared) for item in value]
        if not isinstance(value, dict):
            is_text = numbers and type(value) in (int, float)
            return text if is_text and (text := self.text(str(value))) != str(value) else value
        if id(value) in spared:
            return value
        changed: Json = {}
        for key, item in value.items():
            name = self.value(key, spared=spared)
            while name != key and (name in value or name in changed):
                name += self.marker
            changed[name] = self.field(name, item, numbers, spared)
        return changed

    def field(self, name: str, value: Any, numbers: bool, spared: Spared) -> Any:
        return self.value(value, numbers=numbers, spared=spared)


def files_of(message: Message) -> set[str]:
    """The contents and types of a message's media, which are not text."""
    parts = dialect_of(message).all_parts(message)
    files = [part for part in parts if isinstance(part, Media) and BASE64.fullmatch(part.data)]
    spellings = ((file.data, to_url_safe(file.data), file.media_type) for file in files)
    return {each for some in spellings for each in some if each}


def is_encoded(run: str) -> bool:
    """Base64 has capitals throughout, as a long path or name does not."""
    sample = run[:: len(run) // 2_000 + 1]
    mixed = 4 * sum(map(str.isupper, sample)) > len(sample) and not run.isupper()
    return mixed or run.startswith("data:")


def parsed(text: str) -> Any:
    """The object or the array that a text spells in JSON, or None."""
    try:
        return json.loads(text) if text.lstrip().startswith(("{", "[")) else None
    except ValueError:
        return None
