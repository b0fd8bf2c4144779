"""Taking one literal text out of JSON values, however often it was escaped on the way in."""

import html
import json
import re
from bisect import bisect_right
from contextlib import suppress
from itertools import groupby, product
from operator import itemgetter
from typing import Any
from urllib.parse import quote

from transcript.errors import InvalidInput
from transcript.messages.codec import decode
from transcript.messages.dialects import dialect_of
from transcript.messages.pairing import links_of
from transcript.messages.parts import ARGUMENT_FIELDS
from transcript.messages.walk import DATA_URL, Walk, files_of, is_encoded, parsed
from transcript.models import Json, Message

MARKER = "[erased]"
LONGEST = 16_384  # characters

_SLASHES = 16  # what one backslash has become, four strings deep
_LONGEST_WAY = 2 * (_SLASHES + 5)  # to spell a character: as two escaped surrogates
_PIECE = 1 << 18  # characters searched in one call, during which no other thread runs
_SHORT_ESCAPES = dict(zip("\"'/\b\f\n\r\t", "\"'/bfnrt", strict=True))
_RUN = r"(?<![\w+/-])[\w+/-]{200,}"
_CUT = re.compile(r"(\n\[….*\]\n|\\n\[….*?\]\\n| ?… ?)")  # `clip`, in JSON too, and `shorten`
_FRAGMENT = 6  # characters
_BY_CHANCE = 12  # characters; a longer text does not turn up in encoded bytes unless it is meant
# Replacing any part of these would leave messages and summaries that nothing can read.
_FORMAT = """role system developer user assistant content type input_text output_text thinking
reasoning summary message parts part_kind request response tool_calls tool_call_id tool_use_id
tool_result function_call_output toolCallId toolResult toolName tool_name tool-call tool-return
user-prompt arguments args name signature image_url value lossless first last level dates children
source base64 media_type mimeType human additional_kwargs invalid_tool_calls model
functionCall functionResponse function_response thoughtSignature inlineData inline_data
parentUuid sessionId
""".split()  # noqa: SIM905


class Eraser(Walk):
    """Each method returns its argument's equal where the text does not occur."""

    marker = MARKER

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
        self._encoded = re.compile(DATA_URL + f"|{_RUN}" * (len(text) <= _BY_CHANCE), re.ASCII)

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

    def survives_erasure(self, written: str) -> bool:
        """Whether JSON that was erased from still has it, other than in its media."""
        if self._text not in written:
            return False
        with suppress(ValueError):
            for file in files_of(decode(written)):
                written = written.replace(file, MARKER)
        return self._replaced(written) != written

    def text(self, text: str) -> str:
        if not self.may_be_in(text):
            return text
        erased = self._replaced(text)
        with suppress(RecursionError):
            if erased != text and parsed(erased) is None and (held := parsed(text)) is not None:
                # It was JSON, as a call's arguments must stay: the text is a number there, say.
                mended = json.dumps(self.value(held, numbers=True), ensure_ascii=False)
                return self._replaced(mended)
        return erased

    def fragments(self, text: str) -> str:
        """Less what is left of the text beside a cut, where a copy was shortened through it."""
        pieces = _CUT.split(text) if "…" in text else [text]
        forms = {self._text, *(json.dumps(self._text, ensure_ascii=a)[1:-1] for a in (True, False))}
        for index, whole in product(range(0, len(pieces), 2), forms):
            piece, follows, precedes = pieces[index], index > 0, index < len(pieces) - 1
            if follows and precedes and len(piece) >= _FRAGMENT and piece in whole:
                piece = MARKER
            if precedes and (length := _overlap(piece, whole)):
                piece = piece[:-length] + MARKER
            if follows and (length := _overlap(piece[: len(whole)][::-1], whole[::-1])):
                piece = MARKER + piece[length:]
            pieces[index] = piece
        return "".join(pieces)

    def message(self, message: Message) -> Message:
        """A signed block cannot be edited, so it goes whole. A call stays, for its result."""
        files, dialect = files_of(message), dialect_of(message)
        for block in dialect.signed(message):
            if self.value(block, spared=files) == block:
                continue
            if block is message:
                return {"type": "reasoning", "summary": [{"type": "summary_text", "text": MARKER}]}
            stand_in = [{"type": "text", "text": MARKER}] if block.get("type") == "text" else []
            without = _swapped(message, block, stand_in)
            goes = not dialect.signature_is_optional and links_of(without) == links_of(message)
            message = without if goes else _swapped(message, block, [_unsigned(block)])
        erased: Message = self.value(message, spared=files)
        return erased

    def _replaced(self, text: str) -> str:
        """Markers are never matched, so that erasing twice changes nothing."""
        return MARKER.join(map(self._replaced_in, text.split(MARKER)))

    def _replaced_in(self, text: str) -> str:
        """Encoded bytes are left whole. They may be a file of a shape that no dialect knows."""
        runs = [run.span() for run in self._encoded.finditer(text) if is_encoded(run[0])]

        def instead(found: re.Match[str]) -> str:
            before = bisect_right(runs, found.start(), key=itemgetter(0))
            return found[0] if before and found.end() <= runs[before - 1][1] else MARKER

        return self._spellings.sub(instead, text)


def _overlap(before: str, after: str) -> int:
    """The length of the longest end of one text that is a beginning of another."""
    at = max(0, len(before) - len(after)) - 1
    while len(after) > _FRAGMENT and (at := before.find(after[:_FRAGMENT], at + 1)) >= 0:
        if after.startswith(before[at:]):
            return len(before) - at
    return 0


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
        elif name in ("data", "kwargs", "message") and isinstance(value, dict):  # a wrapper
            swapped[name] = _swapped(value, block, others)
    return swapped


def _unsigned(block: Json) -> Json:
    return {
        name: _unsigned(value) if isinstance(value, dict) and name not in ARGUMENT_FIELDS else value
        for name, value in block.items()
        if "signature" not in name.lower() and name not in ("extra_content", "encrypted_content")
    }
