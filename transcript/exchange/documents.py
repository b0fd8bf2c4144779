"""Reading a JSON document one item of its list at a time, so that it need not fit in memory."""

import io
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from transcript import limits
from transcript.errors import InvalidInput, LimitExceeded

VALUE_SIZE = 256 * limits.MIB  # characters
_PIECE = 4 * limits.MIB
_MARGIN = 32  # characters; so near the end of what was read, a word or a number may be cut
_NO_SPACE = re.compile(r"[^ \t\r\n]")
_REPAIR = "Repair the file, and import it again."
_decode = json.JSONDecoder(parse_constant=str).raw_decode


def items(stream: IO[bytes]) -> Iterator[Any]:
    """The members of a list or, where there is none, the values that follow each other."""
    text = _Text(stream)
    if not text.takes("["):
        while text.next():
            yield text.value()
        return
    ended = text.takes("]")
    while not ended:
        yield text.value()
        if not (ended := text.takes("]")) and not text.takes(","):
            raise text.invalid("Expecting ',' or ']'")
    text.end()


def whole(stream: IO[bytes]) -> Any:
    text = _Text(stream)
    value = text.value()
    text.end()
    return value


class _Text:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = io.TextIOWrapper(stream, "utf-8-sig", newline="")
        self._text, self._at = "", 0
        self._line, self._column = 1, 1  # at which `_text` begins

    def next(self) -> str:
        """The next character that is no space, or none at the end."""
        while True:
            found = _NO_SPACE.search(self._text, self._at)
            self._at = found.start() if found else len(self._text)
            if found or not self._read():
                return found[0] if found else ""

    def takes(self, character: str) -> bool:
        found = self.next() == character
        self._at += found
        return found

    def value(self) -> Any:
        self.next()
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < _MARGIN
                if not (cut and self._read()):
                    self._at = error.pos
                    raise self.invalid(error.msg) from None
            except (ValueError, RecursionError):
                reason = "It holds a number too long, or is nested too deeply."
                raise InvalidInput(f"{reason} {_REPAIR}") from None
            else:
                if len(self._text) - end >= _MARGIN or not self._read():
                    self._at = end
                    return value

    def end(self) -> None:
        if self.next() in ("{", "["):
            raise InvalidInput(
                f"Line {self._place()[0]} begins a second JSON value, as in JSONL that was "
                "pretty-printed or has other line ends. Put each on one line, as `jq -c .` does, "
                "and import that."
            )
        if self.next():
            raise self.invalid("Extra data")

    def invalid(self, reason: str) -> InvalidInput:
        line, column = self._place()
        return InvalidInput(f"Line {line}, column {column} is not valid JSON: {reason}. {_REPAIR}")

    def _place(self) -> tuple[int, int]:
        start = self._text.rfind("\n", 0, self._at)
        column = self._at + self._column if start < 0 else self._at - start
        return self._line + self._text.count("\n", 0, self._at), column

    def _read(self) -> bool:
        """A long value is parsed again after each read, so the reads grow."""
        held = len(self._text) - self._at
        try:
            more = self._stream.read(max(1, min(max(_PIECE, 3 * held), VALUE_SIZE - held)))
        except UnicodeError:
            raise InvalidInput("It is not UTF-8 text. Save it as UTF-8.") from None
        if more and held >= VALUE_SIZE:
            raise LimitExceeded(
                f"The JSON value at line {self._place()[0]} is read whole, and may have "
                f"{VALUE_SIZE // limits.MIB} MiB. Convert it to JSONL, which has no limit."
            )
        if more:
            self._line, self._column = self._place()
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
