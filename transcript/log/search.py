"""The reads behind a search: what the index has for a scope, then the candidates' entries."""

from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, bindparam, case, func, select, union_all

from transcript import limits
from transcript.db import search_index
from transcript.db.expressions import Among, array_of, under
from transcript.db.query import Query, Row
from transcript.db.schema import IS_CHANGED, IS_FAILING, consumers, conversations, totals
from transcript.db.schema import entries as entries_table
from transcript.db.search_index import CONVERSATION_SHIFT
from transcript.log import entries, heads
from transcript.log.due import INDEX
from transcript.log.entries import BODY, SEQ, SIZE
from transcript.log.indexing import POSITION, STANDINGS, Standing
from transcript.log.ranking import Postings
from transcript.log.scopes import Scope
from transcript.models import Role

_FEW = 32  # conversations, up to which each is looked up by itself
_WIDE = 2_000  # conversations
_SMALL = 1 << 15  # bytes; a larger body is fetched only if the page has room


class Filters(NamedTuple):
    role: Role | None
    since: int | None
    until: int | None
    before_seq: int | None
    current: bool


class Indexed(NamedTuple):
    """The index's answer on one snapshot, and the conversations of which it is not the whole."""

    postings: Postings
    messages: int
    length: int
    lagging: list[Standing]


_v, _e, _t, _c = conversations.c, entries_table.c, totals.c, consumers.c
_ONE = Query(
    STANDINGS.add_columns(func.coalesce(_t.messages, 0), func.coalesce(_t.length, 0))
    .outerjoin(totals, _t.conversation_id == _v.id)
    .where(_v.session_key == bindparam("key"))
)
# Whichever conversation the index trails is among these: see `due`.
_UNSETTLED = union_all(
    select(_v.id).where(IS_CHANGED).correlate(None),
    select(_c.conversation_id).where(_c.name == INDEX, _c.due_at.is_not(None)).correlate(None),
    select(_c.conversation_id).where(IS_FAILING).correlate(None),
)


def look_up(connection: Connection, scope: Scope, codes: list[int]) -> Indexed:
    if scope.session_key is None:
        return _look_under(connection, scope.prefix, codes)
    row = _ONE.first(connection, key=scope.session_key)
    if row is None:
        return Indexed([[] for _ in codes], 0, 0, [])
    standing = Standing(*row[:-2])
    postings = search_index.postings(connection, codes, standing.conversation)
    return Indexed(postings, row[-2], row[-1], [standing] * (standing.position < standing.head_seq))


def _look_under(connection: Connection, prefix: str, codes: list[int]) -> Indexed:
    """A narrow scope is read from its keys, and a wide one from the matches and the work due."""
    inside = under(_v.session_key, prefix)
    counted = select(func.sum(_t.messages), func.sum(_t.length))
    if prefix:
        counted = counted.join_from(conversations, totals, _t.conversation_id == _v.id)
    messages, length = connection.execute(counted.where(inside)).one()
    ids = set(connection.scalars(select(_v.id).where(inside).limit(_WIDE))) if prefix else set()
    wide = not prefix or len(ids) == _WIDE
    postings: Postings = [[] for _ in codes]
    for conversation in [None] if wide or len(ids) > _FEW else ids:
        found = search_index.postings(connection, codes, conversation)
        for kept, more in zip(postings, found, strict=True):
            kept += more
    if prefix:
        if wide:
            matched = named(connection, list({p >> CONVERSATION_SHIFT for p in chain(*postings)}))
            ids = {number for number, (key, _) in matched.items() if key.startswith(prefix)}
        postings = [[p for p in found if p >> CONVERSATION_SHIFT in ids] for found in postings]
    where = _v.id.in_(_UNSETTLED) & under(_v.session_key + "", prefix) if wide else inside
    lagging = connection.execute(STANDINGS.where(where, _v.head_seq > POSITION))
    return Indexed(
        postings, int(messages or 0), int(length or 0), [Standing._make(r) for r in lagging]
    )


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
        search_index.Document(row[0], seq, 0, ()).posting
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
