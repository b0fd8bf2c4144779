"""Redacting text that is still growing, where a secret is not recognised until it is whole."""

import re
from contextlib import suppress

from transcript.messages.redactor import REDACTED, Redactor

_BEHIND = 200  # characters; a secret of up to this length may have any shape
_BREAK = re.compile(r"(?s:.*)(?:\n[ \t\r]*\n|[^\W\d_]{2}[.!?]\s|[。！？])")  # the last in a text
_ARMOUR = re.compile(
    r"-----BEGIN [\w ]{1,80}-----(?=[ \t]*(?:[\r\n]|\\[rn]|[\w+/]{20}))"
    r"(?s:.*?)(?:-----END [\w ]{1,80}-----|(?P<open>\Z))"
)
_TOKEN = re.compile(r"(?=.*\d)[\w+/=.-]{12,}(?<!\.)", re.ASCII)
_LAST_WORD = re.compile(r"[\w+/=.-]*", re.ASCII)


class Stream:
    """What it releases is never taken back, so it waits until no secret can span its end.

    That is a break between sentences or paragraphs, well behind the newest text and outside any
    PEM block, up to which the text is redacted alike with and without what follows.
    """

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self.texts: list[str] = []  # any thread may append
        self.released = ""
        self._point = self._looked = 0

    def release(self, length: int) -> str:
        """What more may be written. A long text is looked at less often, to bound the work."""
        if length <= max(_BEHIND, self._looked + self._looked // 64):
            return ""
        text, self._looked = "".join(self.texts), length
        limit = min(len(text) - _BEHIND, _open_block(text))
        if not (found := _BREAK.match(text, self._point, limit)):
            return ""
        with suppress(Exception):  # the reply will meet it again, and raise
            settled = self._redactor.prose(text[: found.end()])
            if settled.startswith(self.released) and self._redactor.prose(text).startswith(settled):
                new = settled[len(self.released) :]
                self.released, self._point = settled, found.end()
                return new
        return ""

    def whole(self) -> str:
        """All of a text that was cut short, less what looks like half of a secret at its end."""
        try:
            text = self._redactor.text("".join(self.texts))
        except Exception:  # a turn must stop all the same
            return self.released
        end = _open_block(text)
        last = _LAST_WORD.findall(text[:-4097:-1])[0][::-1] if text else ""
        if _TOKEN.fullmatch(last):
            end = min(end, len(text) - len(last))
        return text if end == len(text) else text[:end] + REDACTED


def _open_block(text: str) -> int:
    """Where a PEM block begins that has not ended, or else the end of the text."""
    return next((b.start() for b in _ARMOUR.finditer(text) if b["open"] is not None), len(text))
