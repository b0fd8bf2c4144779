"""What an erasure does to one stored value: by matching, and by where the value came from."""

from collections.abc import Callable

from transcript.db import schema
from transcript.maintenance.erasable_columns import COLUMNS, LOGGED, Cell, Column
from transcript.maintenance.summaries import Lineage
from transcript.messages import links_of
from transcript.messages.codec import decode, encode
from transcript.messages.copies import HISTORY, without_history, without_summaries
from transcript.messages.eraser import MARKER, Eraser
from transcript.messages.parts import strings
from transcript.models import Json

_DISTINCT = 40  # characters of a summary that could be nothing else, outside its frame


class Editor:
    """Given the lineage of what matched, it also takes out our own copies of that."""

    def __init__(self, eraser: Eraser, lineage: Lineage | None = None) -> None:
        self.eraser, self._lineage = eraser, lineage
        summaries = lineage.summaries.values() if lineage else ()
        outdated = {one.seq: one.what["summary"] for one in (lineage.outdated if lineage else ())}
        self._outdated = [eraser.text(text) for text in outdated.values() if len(text) >= _DISTINCT]
        standing = (each.what["summary"] for each in summaries if each.seq not in outdated)
        self._standing = {MARKER, *map(eraser.text, standing)}

    def erased(self, cell: Cell, kind: str | None, stored: str) -> str:
        column, eraser = COLUMNS[cell.column], self.eraser
        by_origin = self._by_origin(cell, kind, stored)
        if by_origin is None and not eraser.may_be_in(stored):
            return stored
        if column.name in ("error", "model"):
            return eraser.text(stored)
        try:
            value = decode(stored)
        except ValueError:  # damaged, which is no reason to keep a secret
            return eraser.text(stored)
        erased = _matched(eraser, column, kind, value)
        if by_origin and (column.table is schema.texts or links_of(erased).results):
            for holder, name in strings(erased):
                holder[name] = by_origin(holder[name])
        return stored if erased == value else encode(erased)[0]

    def _by_origin(self, cell: Cell, kind: str | None, stored: str) -> Callable[[str], str] | None:
        """What becomes of each string of a recorded request, or of a tool's result."""
        column, lineage = COLUMNS[cell.column], self._lineage
        if lineage is None or column.name != "body" or kind not in (None, "message"):
            return None
        if column.table is schema.texts:
            return self._in_request
        repeats = HISTORY.strip() in stored
        if column.table not in LOGGED:
            return without_history if repeats and column.table is schema.draft_messages else None
        seq = cell.key[0]
        if repeats and any(seq in span for span in lineage.made_from):
            return lambda text: self.eraser.fragments(without_history(text))
        return self.eraser.fragments if seq in lineage.origins else None  # a job may have cut it

    def _in_request(self, text: str) -> str:
        text = without_summaries(without_history(text), but=self._standing)
        for summary in self._outdated:
            text = text if summary in self._standing else text.replace(summary, MARKER)
        return self.eraser.fragments(text)


def _matched(eraser: Eraser, column: Column, kind: str | None, value: Json) -> Json:
    """A copy."""
    if column.name == "request":
        return value | {"parts": [_part(eraser, part) for part in value["parts"]]}
    if kind not in (None, "message", "note"):
        return value | _within(eraser, value, "summary", "metadata")
    if column.name == "metadata" or kind == "note" or column.table is schema.state:
        erased: Json = eraser.value(value)
        return erased
    return eraser.message(value)


def _part(eraser: Eraser, part: Json) -> Json:
    """It is ours, but for the names of fields that were not sent, and the keys that it quotes."""
    sources = part.get("quotes", {}).items()
    quotes = {mark: [eraser.value(key), *rest] for mark, (key, *rest) in sources}
    return part | _within(eraser, part, "without") | ({"quotes": quotes} if quotes else {})


def _within(eraser: Eraser, holder: Json, *names: str) -> Json:
    return {name: eraser.value(holder[name]) for name in names if name in holder}
