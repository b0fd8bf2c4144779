"""Reading a page's parameters, and writing links that carry them."""

import re
import reprlib
from collections.abc import Mapping
from datetime import UTC, datetime
from urllib.parse import unquote, urlencode

from transcript import InvalidInput

_NUMBER = re.compile(r"[0-9]{1,18}")


class Query:
    """A parameter that is empty counts as absent, since a form sends its blank fields too."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self.values = {name: value for name, value in values.items() if value}

    @property
    def key(self) -> str:
        """A form sends it `quoted`, because browsers change the line breaks in a field."""
        return self.text("key") or unquote(self.text("quoted"))

    @property
    def at(self) -> str | int:
        """An entry's id, or its `seq`."""
        given = self.text("at")
        return int(given) if _NUMBER.fullmatch(given) else given

    def text(self, name: str) -> str:
        return self.values.get(name, "")

    def number(self, name: str) -> int | None:
        if not (given := self.text(name)):
            return None
        if not _NUMBER.fullmatch(given):
            raise InvalidInput(f"{name} is {reprlib.repr(given)}. Pass a whole number.")
        return int(given)

    def moment(self, name: str) -> datetime | None:
        if not (given := self.text(name)):
            return None
        try:
            moment = datetime.fromisoformat(given)
        except ValueError:
            moment = None
        if moment is None or not 1 < moment.year < 9999:
            raise InvalidInput(f"{name} is {reprlib.repr(given)}. Pass a date such as 2026-03-14.")
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def link(path: str, **values: object) -> str:
    given = {name: value for name, value in values.items() if value not in (None, "")}
    return f"{path}?{urlencode(given, errors='replace')}" if given else path


def entry_link(key: str, at: str | int, words: str = "") -> str:
    """To an entry in its conversation. An id, unlike a `seq`, never comes to name another.

    With the `words` of a search, the page opens at their match.
    """
    return f"{link('/chat', key=key, at=at, q=words)}#e{str(at).partition('-')[0]}"
