"""Taking one literal text out of JSON values, however often it was escaped on the way in."""

import html
import json
import re
from contextlib import suppress
from itertools import groupby
from typing import Any
from urllib.parse import quote

from transcript.errors import InvalidInput
from transcript.messages import dialect_of, links_of
from transcript.messages.parts import ARGUMENT_FIELDS
from transcript.models import Json, Message

MARKER = "[erased]"
LONGEST = 16_384  # characters

_SLASHES = 16  # what one backslash has become, four strings deep
_LONGEST_WAY = 2 * (_SLASHES + 5)  # to spell a character: as two escaped surrogates
_PIECE = 1 << 18  # characters searched in one call, during which no other thread runs
_SHORT_ESCAPES = dict(zip("\"'/\b\f\n\r\t", "\"'/bfnrt", strict=True))
# Replacing any part of these would leave messages and summaries that nothing can read.
_FORMAT = """role system developer user assistant content type input_text output_text thinking
reasoning summary message parts part_kind request response tool_calls tool_call_id tool_use_id
tool_result function_call_output toolCallId toolResult toolName tool_name tool-call tool-return
user-prompt arguments args name signature image_url value lossless first last level dates children
""".split()  # noqa: SIM905


class Eraser:
    """Each method returns its argument's equal where the text does not occur."""

    def __init__(self, text: object) -> None:
        # No refusal quotes the text, which is a secret.
        if not isinstance(text, str) or not text.strip() or len(text) > LONGEST:
            raise InvalidInput(f"Give the text to erase: not blank, up to {LONGEST:,} characters.")
        if MARKER in text:
            raise InvalidInput(f"The text holds the marker {MARKER}. Erase each side of it.")
        if any(text in word for word in _FORMAT):
            raise InvalidInput(
                "The text is part of a word that gives messages their structure, and erasing it "
                "would make them unreadable. Give a longer text."
            )
        self._text = text
        self._signs = {"\\" if set(text) & {"\\", *_SHORT_ESCAPES} else "\\u"}
        self._signs |= {way[0] for character in set(text) for way in _on_the_web(character)}
        self._spellings = re.compile(_spellings(text))

    def may_be_in(self, written: str) -> bool:
        """A quick test of text or of undecoded JSON, which never misses."""
        if self._text in written:
            return True
        for start in range(0, len(written), _PIECE):
            piece = written[start : start + _PIECE + _LONGEST_WAY * len(self._text)]
            if any(sign in piece for sign in self._signs) and self._spellings.search(piece):
                return True
        return False

    def survives_in(self, written: str) -> bool:
        return any(self._text in piece for piece in written.split(MARKER))

    def text(self, text: str) -> str:
        if not self.may_be_in(text):
            return text
        erased = self._replaced(text)
        with suppress(RecursionError):
            if erased != text and _parsed(erased) is None and (held := _parsed(text)) is not None:
                # It was JSON, as a call's arguments must stay: the text is a number there, say.
                mended = json.dumps(self.value(held, numbers=True), ensure_ascii=False)
                return self._replaced(mended)
        return erased

    def value(self, value: Any, *, numbers: bool = False) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list):
            return [self.value(item, numbers=numbers) for item in value]
        if not isinstance(value, dict):
            return self.text(str(value)) if numbers and self._text in str(value) else value
        erased: Json = {}
        for key, item in value.items():
            name = self.text(key)
            while name != key and (name in value or name in erased):
                name += MARKER
            erased[name] = self.value(item, numbers=numbers)
        return erased

    def message(self, message: Message) -> Message:
        """A signed block cannot be edited, so it goes whole. A call stays, for its result."""
        for block in dialect_of(message).signed(message):
            if self.value(block) == block:
                continue
            if block is message:
                return {"type": "reasoning", "summary": [{"type": "summary_text", "text": MARKER}]}
            stand_in = [{"type": "text", "text": MARKER}] if block.get("type") == "text" else []
            without = _swapped(message, block, stand_in)
            paired = links_of(without) == links_of(message)
            message = without if paired else _swapped(message, block, [_unsigned(block)])
        erased: Message = self.value(message)
        return erased

    def _replaced(self, text: str) -> str:
        """Markers are never matched, so that erasing twice changes nothing."""
        return MARKER.join(self._spellings.sub(MARKER, piece) for piece in text.split(MARKER))


def _spellings(text: str) -> str:
    """A pattern for the text, with each character as itself or as any escape of it."""
    slashes, pattern = rf"\\{{1,{_SLASHES}}}", ""
    for character, run in groupby(text):
        count = len(list(run))
        units = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
        ways = ["".join(f"{slashes}u(?i:{unit})" for unit in units)]
        ways += [f"(?i:{re.escape(way)})" for way in _on_the_web(character)]
        if character == "\\":
            pattern += rf"(?:(?:{'|'.join(ways)}){{{count}}}|\\{{{count},{count * _SLASHES}}})"
            continue
        if character in _SHORT_ESCAPES:
            ways.append(slashes + _SHORT_ESCAPES[character])
        pattern += f"(?:{'|'.join(ways)}|{re.escape(character)})" * count
    return pattern


def _on_the_web(character: str) -> list[str]:
    """How a URL, a form or HTML writes a character, where that is not as itself."""
    ways = [quote(character, safe="", errors="surrogatepass"), html.escape(character)]
    ways += {" ": ["+"], "'": ["&#39;"]}.get(character, [])
    return [way for way in ways if way != character]


def _parsed(text: str) -> Any:
    try:
        return json.loads(text) if text.lstrip().startswith(("{", "[")) else None
    except ValueError:
        return None


def _swapped(message: Message, block: Json, others: list[Json]) -> Message:
    """The message with `others` for one of its blocks. A provider's call goes with its result."""

    def instead(item: Any) -> list[Any]:
        if item is block:
            return others
        served = isinstance(item, dict) and item.get("type") == "server_tool_use"
        return [] if served and item.get("id") == block.get("tool_use_id") else [item]

    swapped = dict(message)
    for name, value in message.items():
        if value is block or isinstance(value, list):
            items = [value] if value is block else value
            swapped[name] = [new for item in items for new in instead(item)]
    return swapped


def _unsigned(block: Json) -> Json:
    return {
        name: _unsigned(value) if isinstance(value, dict) and name not in ARGUMENT_FIELDS else value
        for name, value in block.items()
        if "signature" not in name.lower() and name not in ("extra_content", "encrypted_content")
    }
