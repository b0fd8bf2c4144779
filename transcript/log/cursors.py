"""Reading the log in pages. A cursor names the last entry read, and is checked against it."""

import re
from collections.abc import Callable
from typing import NamedTuple, get_args

from sqlalchemy import Connection

from transcript import limits, validation
from transcript.db.query import Row
from transcript.errors import InvalidCursor, NotFound, StaleCursor
from transcript.ids import seq_of, tag
from transcript.log import entries, heads
from transcript.log.entries import SEQ, Kinds
from transcript.log.packs import Pack
from transcript.messages.quoting import brief
from transcript.models import Kind

_CURSOR = re.compile(r"c1\.([fb])\.([0-9a-f]{12})\.([0-9a-f-]*)")
_KINDS = ("messages", "all", *get_args(Kind))


class Reading(NamedTuple):
    session_key: str
    last_id: str  # empty before the first entry
    kinds: Kinds
    newest_first: bool
    limit: int


def cursor_at(session_key: str, last_id: str, newest_first: bool) -> str:
    return f"c1.{'b' if newest_first else 'f'}.{tag(session_key)}.{last_id}"


def reading(
    session_key: str, cursor: object, kinds: Kinds, newest_first: bool, limit: int
) -> Reading:
    validation.limit(limit)
    validation.choice(kinds, "kinds", _KINDS)
    if cursor is None:
        return Reading(session_key, "", kinds, bool(newest_first), limit)
    parsed = _CURSOR.fullmatch(cursor) if isinstance(cursor, str) else None
    if parsed is None or (parsed[3] and not seq_of(parsed[3])):
        raise InvalidCursor(f"{brief(cursor)} is not a cursor. Pass a page's, or None.")
    if parsed[2] != tag(session_key):
        raise InvalidCursor(
            f"The cursor belongs to another conversation. Use one from reading {session_key!r}."
        )
    if (parsed[1] == "b") != bool(newest_first):
        raise InvalidCursor(
            f"The cursor reads the other way. Pass newest_first={not newest_first} with it."
        )
    return Reading(session_key, parsed[3], kinds, bool(newest_first), limit)


def read(
    connection: Connection, what: Reading, ahead: Callable[[Pack], object]
) -> tuple[list[Pack], bool]:
    """The packs of a page, and whether more follow. `ahead` is shown each as it comes."""
    head = heads.find(connection, what.session_key)
    if what.last_id and not (head and heads.holds(connection, head, what.last_id)):
        raise StaleCursor(what.session_key)
    if head is None:
        return [], False

    end = head.head_seq + 1

    def beyond(seq: int | None) -> tuple[int, int]:
        return (0, seq or end) if what.newest_first else (seq or 0, end)

    after, before = beyond(seq_of(what.last_id))
    packs = []
    for pack in entries.packs(
        connection,
        head.id,
        after=after,
        before=before,
        kinds=what.kinds,
        newest_first=what.newest_first,
        limit=what.limit,
        max_bytes=limits.PAGE_BYTES,
    ):
        ahead(pack)
        packs.append(pack)
    if not packs:
        return [], False
    return packs, entries.exist(connection, head.id, *beyond(packs[-1].column(SEQ)[-1]), what.kinds)


def locate(connection: Connection, session_key: str, name: str | int) -> Row:
    head = heads.get(connection, session_key)
    if not isinstance(name, int):
        return entries.get(connection, head.id, name)
    row = entries.at(connection, head.id, name) if 0 < name <= head.head_seq else None
    if row is None:
        raise NotFound(f"{session_key!r} has entries 1 to {head.head_seq}, and no {brief(name)}.")
    return row
