"""The rows of a scan, a few hundred at a time, so that each pack is decoded as the next is fetched.

Python's `sqlite3` takes the GIL for every row, which would hold up that decoding. So SQLite folds
a long pack into one value for each column, and those are taken apart only when they are used.
"""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Generic, TypeVar

import msgspec
from sqlalchemy import ColumnElement, LargeBinary, Select, cast, func, select

from transcript import limits
from transcript.db.query import Row
from transcript.errors import Damaged
from transcript.messages.codec import decode
from transcript.models import Message

T = TypeVar("T")

_INLINE_BYTES = 4 * limits.MIB
_SEAM = "\t\r"  # between bodies: blank to a JSON parser, and in nothing that an encoder writes

_json, _objects = msgspec.json.Decoder(), msgspec.json.Decoder(Message)


class Pack:
    """Rows that end in a size and a body. Once handed out it never changes, so threads share it."""

    def __init__(self, found: list[Row]) -> None:
        self._found = found
        self.sizes: list[int] = [row[-2] for row in found]  # shortening this drops the last rows
        self.large: dict[int, str] = {}  # by index, the bodies that were fetched as null

    def column(self, place: int) -> list[Any]:
        return [row[place] for row in self._found[: len(self.sizes)]]

    @cached_property
    def rows(self) -> list[Row]:
        rows = self._rows()[: len(self.sizes)]
        for index, body in self.large.items():
            rows[index] = (*rows[index][:-1], body)
        return rows

    def outlines(self) -> Iterable[Row]:
        """The rows, for a caller that does not look at their bodies."""
        return self.rows

    def messages(self) -> list[Message]:
        """Decoded afresh, for the caller to keep."""
        return [decode(row[-1]) for row in self.rows]

    def _rows(self) -> list[Row]:
        return self._found


class Folded(Pack):
    """The same, from the one row of `fold`, which has them oldest first."""

    def __init__(self, found: Row, newest_first: bool) -> None:
        *self._columns, sizes, self._bodies = found
        self._step = -1 if newest_first else 1
        self.sizes, self.large = _json.decode(sizes)[:: self._step], {}
        self._count = len(self.sizes)

    def column(self, place: int) -> list[Any]:
        return self._kept(_json.decode(self._columns[place]))

    def outlines(self) -> Iterable[Row]:
        return self._beside(self.sizes)

    def messages(self) -> list[Message]:
        if not self.large:
            with suppress(ValueError):  # a lone surrogate or damage, which `decode` can tell
                if len(messages := _objects.decode_lines(self._bodies)) == self._count:
                    return self._kept(messages)
        return super().messages()

    def _rows(self) -> list[Row]:
        # Bytes that are not UTF-8 spoil only their own body, which `decode` then refuses.
        bodies = self._bodies.decode(errors="surrogateescape").split(_SEAM)
        if len(bodies) != self._count:
            raise Damaged("A stored message")
        return list(self._beside(self._kept(bodies)))

    def _beside(self, bodies: Sequence[Any]) -> Iterable[Row]:
        return zip(*map(self.column, range(len(self._columns))), self.sizes, bodies, strict=False)

    def _kept(self, values: list[Any]) -> list[Any]:
        return values[:: self._step][: len(self.sizes)]


def fold(*columns: ColumnElement[Any]) -> Select[*tuple[Any, ...]]:
    """SQLite feeds the aggregates in the order of the index by which it finds the rows."""
    bodies = cast(func.group_concat(columns[-1], _SEAM), LargeBinary)
    return select(*map(func.json_group_array, columns[:-1]), bodies)


class Ahead(Generic[T]):
    """Makes something of each pack on the event loop, while a read goes on to fetch the next.

    That also keeps each pause of the loop to one pack's worth. A heavy pack is left for a thread.
    """

    def __init__(self, make: Callable[[Pack], T]) -> None:
        self.made: dict[Pack, T] = {}
        self._make, self._loop = make, asyncio.get_running_loop()

    def __call__(self, pack: Pack) -> None:
        if sum(pack.sizes) <= _INLINE_BYTES:
            with suppress(RuntimeError):  # the loop has closed, so nobody waits
                self._loop.call_soon_threadsafe(self._try, pack)

    async def of(self, pack: Pack) -> T:
        return self.made[pack] if pack in self.made else await asyncio.to_thread(self._make, pack)

    def _try(self, pack: Pack) -> None:
        with suppress(Exception):  # whoever asks for it will meet the error
            self.made[pack] = self._make(pack)
