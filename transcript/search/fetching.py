"""The reads that follow a ranking: whose the candidates are, and their entries."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, bindparam, case, select

from transcript import limits
from transcript.db.expressions import Among, array_of
from transcript.db.query import Query, Row
from transcript.db.schema import conversations
from transcript.db.schema import entries as entries_table
from transcript.log import entries, heads
from transcript.log.entries import BODY, SEQ, SIZE
from transcript.models import Role
from transcript.search import search_index

_SMALL = 1 << 15  # bytes; a larger body is fetched only if the page has room


class Filters(NamedTuple):
    role: Role | None
    since: int | None
    until: int | None
    before_seq: int | None
    current: bool


_v, _e = conversations.c, entries_table.c
_NAMED = Query(select(_v.id, _v.session_key, _v.reset_seq).where(Among(_v.id, bindparam("ids"))))
_ID = Query(heads.ID_OF_KEY)


def named(connection: Connection, ids: list[int]) -> dict[int, tuple[str, int]]:
    """The session key of each conversation, and the `seq` of its last reset."""
    rows = _NAMED.rows(connection, ids=array_of(connection, ids))
    return {row[0]: (row[1], row[2]) for row in rows}


def current(connection: Connection, places: list[tuple[str, int]]) -> list[tuple[str, Row]]:
    """Those of these messages that stand and follow the last reset, as far as one page goes."""
    ids = {key: _ID.first(connection, key=key) for key in {key for key, _ in places}}
    postings = [
        search_index.posting(row[0], seq)
        for key, seq in places
        if (row := ids[key]) and 0 < seq <= search_index.LAST_SEQ
    ]
    return list(filter(None, fetch(connection, postings, Filters(None, None, None, None, True))))


def fetch(
    connection: Connection, candidates: Sequence[int], filters: Filters
) -> list[tuple[str, Row] | None]:
    """The session key and row of each of the first candidates, or None if it is filtered out."""
    places = [search_index.place(posting) for posting in candidates]
    wanted: dict[int, list[int]] = {}
    for conversation, seq in places:
        wanted.setdefault(conversation, []).append(seq)
    query = _fetching(*(value is not None for value in filters[:-1]), filters.current)
    rows = {
        (conversation, row[SEQ]): row
        for conversation, seqs in wanted.items()
        for row in query.rows(
            connection,
            conversation=conversation,
            seqs=array_of(connection, seqs),
            **filters._asdict(),
        )
    }
    page: list[tuple[str, Row] | None] = []
    room = limits.PAGE_BYTES
    for place in places:
        if (row := rows.get(place)) is None:
            page.append(None)
            continue
        page.append((row[-1], row[:-1] if row[BODY] else entries.at(connection, *place) or ()))
        if (room := room - row[SIZE]) <= 0:
            break
    return page


@cache
def _fetching(*used: bool) -> Query:
    conditions: list[ColumnElement[bool]] = [
        _e.role == bindparam("role"),
        _e.created_at >= bindparam("since"),
        _e.created_at < bindparam("until"),
        # The sums keep the planner on the listed places, and off the range between the bounds.
        _e.seq + 0 < bindparam("before_seq", type_=_e.seq.type),
        _e.seq + 0 > _v.reset_seq,
    ]
    return Query(
        select(*_e[:BODY], case((_e.size <= _SMALL, _e.body)), _v.session_key)
        .join_from(entries_table, conversations, _v.id == _e.conversation_id)
        .where(entries.OURS, Among(_e.seq, bindparam("seqs")), entries.VISIBLE)
        .where(*(condition for condition, on in zip(conditions, used, strict=True) if on))
    )
