"""Bringing all that is stored under the newest key, in short transactions beside other writers.

The other keys are retired first, so what is left to do only shrinks. A value's tag says whether it
is done, and the key's row says how far the hashes are. So a run takes up where the last one ended.
"""

import asyncio
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from sqlalchemy import (
    Column,
    Connection,
    Text,
    bindparam,
    exists,
    func,
    select,
    tuple_,
    type_coerce,
    update,
)

from transcript import limits
from transcript.calls import requests
from transcript.db import keys, schema, upkeep
from transcript.db.encryption import TAG_LENGTH, Encrypted, Key
from transcript.db.expressions import Bytes
from transcript.db.query import Query
from transcript.errors import Busy, InvalidInput
from transcript.log import heads, scopes
from transcript.log.scopes import Member
from transcript.maintenance import deletion, derived
from transcript.models import RekeyResult
from transcript.search import indexing

if TYPE_CHECKING:
    from transcript.store import Store

_ROWS, _BYTES = 500, 2 * limits.MIB  # to a transaction
_CONVERSATIONS = 32
_PAUSE = 0.05  # seconds, before rows that were held are tried again

_k, _c = schema.keys.c, schema.conversations.c
Place = tuple[Any, ...]  # a row's primary key


class _Values:
    """One encrypted column. Rewriting a value changes nothing that a reader sees."""

    def __init__(self, column: Column[str]) -> None:
        self._column, self._key = column, [*column.table.primary_key]
        self._outdated = func.substr(type_coerce(column, Text), 1, TAG_LENGTH) != bindparam("tag")
        at = [each == bindparam(f"at_{each.name}") for each in self._key]
        self._set = Query(update(column.table).values({column: bindparam("new")}).where(*at))

    def page(
        self, connection: Connection, tag: str, after: Place
    ) -> tuple[list[Place], Place | None]:
        """Some rows that are not under the key with this tag, and where to go on."""
        rows = select(self._outdated, Bytes(self._column), *self._key).order_by(*self._key)
        rows = rows.where(tuple_(*self._key) > after) if after else rows
        found, room, last = [], _BYTES, None
        for outdated, size, *place in connection.execute(rows.limit(_ROWS), {"tag": tag}).all():
            last = tuple(place)
            if outdated:
                found.append(last)
                if (room := room - size) <= 0:
                    break
        return found, last

    def rewrite(self, connection: Connection, places: list[Place]) -> int:
        """It passes over rows that are held, so that it cannot deadlock with their writers."""
        at = tuple_(*self._key)
        rows = select(self._column, *self._key).where(at >= places[0], at <= places[-1])
        rows = rows.where(at.in_(places)).with_for_update(key_share=True, skip_locked=True)
        with upkeep.leniently(connection):
            found = [tuple(row) for row in connection.execute(rows)]
        self._set.many(connection, found)
        return len(found)

    def remain(self, connection: Connection, tag: str) -> bool:
        any_row = exists().select_from(self._column.table).where(self._outdated)
        return bool(connection.scalar(select(any_row), {"tag": tag}))


def _columns() -> Iterator[_Values]:
    for table in schema.metadata.tables.values():
        yield from (_Values(each) for each in table.c if isinstance(each.type, Encrypted))


async def rekey(store: "Store") -> RekeyResult:
    backend, key = store.backend, store.backend.keys.first
    if key is None:
        raise InvalidInput(
            f"There is no key to encrypt with. Set {keys.VARIABLE} or {keys.FILE_VARIABLE}, or "
            "pass encryption_keys to Store.open."
        )
    retired = await backend.write(_retire, key)
    values = await _encrypt_values(store, key)
    last = await backend.read(scopes.last_id)  # any later conversation has known only this key
    while retired and (members := await backend.read(_unhashed, key, last)):
        for member in members:
            await derived.shed(backend, member, with_state=False)
        await backend.write(_hash_afresh, key, members)
        await store.index([member.session_key for member in members])
    complete = await deletion.vacuum(backend)
    await backend.write(_forget)
    return RekeyResult(key.id, [name for name in retired if name != keys.PLAIN], values, complete)


async def _encrypt_values(store: "Store", key: Key) -> int:
    """A fork copies rows as they are, perhaps to where a pass has been. So one snapshot decides."""
    backend, count, left = store.backend, 0, [*_columns()]
    moved_at = time.monotonic()
    while left:
        before = count
        for column in left:
            after: Place | None = ()
            while after is not None:
                places, after = await backend.read(column.page, key.tag, after)
                count += await backend.write(column.rewrite, places) if places else 0
        await backend.write(keys.lock)  # a fork that began before is then in the snapshot
        left = await backend.read(_remaining, key)
        if count > before:
            moved_at = time.monotonic()
        elif left and time.monotonic() - moved_at > backend.timeout:
            raise Busy("Another transaction holds rows to rewrite. End it, and rekey again.")
        elif left:
            await asyncio.sleep(_PAUSE)
    return count


def _remaining(connection: Connection, key: Key) -> list[_Values]:
    return [column for column in _columns() if column.remain(connection, key.tag)]


def _retire(connection: Connection, key: Key) -> list[str]:
    """Returns the ids that rows may still be under."""
    keys.lock(connection)
    others = update(schema.keys).where(_k.id != key.id, _k.state == keys.WRITTEN)
    if connection.execute(others.values(state=keys.READ)).rowcount:
        connection.execute(update(schema.keys).values(hashed_through=0))
    return [*connection.scalars(select(_k.id).where(_k.state == keys.READ).order_by(_k.id))]


def _unhashed(connection: Connection, key: Key, last: int) -> list[Member]:
    through = select(_k.hashed_through).where(_k.id == key.id).scalar_subquery()
    rows = select(*_c[Member._fields]).where(_c.id > through, _c.id <= last).order_by(_c.id)
    return [Member(*row) for row in connection.execute(rows.limit(_CONVERSATIONS))]


def _hash_afresh(connection: Connection, key: Key, members: list[Member]) -> None:
    for member in members:
        if head := heads.find(connection, member.session_key, locked=True):
            indexing.drop(connection, head)
            requests.rehash(connection, head)
    ours = update(schema.keys).where(_k.id == key.id)
    connection.execute(ours.values(hashed_through=members[-1].id))


def _forget(connection: Connection) -> None:
    connection.execute(update(schema.keys).where(_k.state == keys.READ).values(state=keys.GONE))
