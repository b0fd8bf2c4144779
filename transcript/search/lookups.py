"""What the search index has for a scope, and how large that scope is.

Both are exact, unless the caller allows `candidates` to pass over some matches.
"""

from collections.abc import Sequence
from functools import partial
from operator import add
from typing import NamedTuple

from sqlalchemy import Connection, Text, bindparam, func, select, union_all

from transcript.consumers.due import INDEX
from transcript.db.query import Query, Row
from transcript.db.schema import IS_FAILING, IS_UNSWEPT, consumers, conversations, totals
from transcript.log import scopes
from transcript.log.scopes import Scope
from transcript.search import candidates, search_index
from transcript.search.indexing import POSITION, POSITIONS, IndexPosition
from transcript.search.ranking import Found, Postings
from transcript.search.search_index import CONVERSATION_SHIFT, Part

# Conversations:
_FEW = 8  # up to which each is looked in by itself
_WIDE = 2_000  # over which the database sums them up, and gives no row for each
_NEWEST = 64  # of a wide scope, which a skim reads in full

_LOOKUP = 128  # postings, which cost about as much to read as looking in one conversation does


class Indexed(NamedTuple):
    """The index's answer on one snapshot, and the conversations of which it is not the whole."""

    found: Found
    messages: int
    length: int
    lagging: list[IndexPosition]


_v, _t, _c = conversations.c, totals.c, consumers.c
_members = POSITIONS.add_columns(
    func.coalesce(_t.documents, 0), func.coalesce(_t.length, 0)
).outerjoin(totals, _t.conversation_id == _v.id)
_ONE = Query(_members.where(_v.session_key == bindparam("key")))
_SIZE = select(func.coalesce(func.sum(_t.documents), 0), func.coalesce(func.sum(_t.length), 0))
_IDS = func.aggregate_strings(_t.conversation_id.cast(Text), " ")
# Whichever conversation the index trails is among these: see `due`.
_UNSETTLED = union_all(
    select(_v.id).where(IS_UNSWEPT).correlate(None),
    select(_c.conversation_id).where(_c.name == INDEX, _c.due_at.is_not(None)).correlate(None),
    select(_c.conversation_id).where(IS_FAILING).correlate(None),
)


def look_up(connection: Connection, scope: Scope, codes: list[int], skim: bool) -> Indexed:
    if scope.session_key is not None:
        return _narrow(connection, _ONE.rows(connection, key=scope.session_key), codes, skim)
    if scopes.has_over(connection, scope.prefix, _WIDE):
        return _wide(connection, scope, codes, skim)
    return _narrow(connection, connection.execute(_members.where(scope.inside)).all(), codes, skim)


def _narrow(connection: Connection, rows: Sequence[Row], codes: list[int], skim: bool) -> Indexed:
    members = [IndexPosition._make(row[:-2]) for row in rows]
    long = {each.conversation: each for each in members if skim and candidates.is_long(each)}
    short = [each.conversation for each in members if each.conversation not in long]
    found = Found.whole(_postings_of(connection, short, codes))
    for each in long.values():
        postings, unread = candidates.conversation(connection, each, codes)
        found = Found([*map(add, found.postings, postings)], [*map(add, found.unread, unread)])
    messages, length = (sum([row[place] for row in rows]) for place in (-2, -1))
    lagging = [each for each in members if each.position < each.head_seq]
    return Indexed(found, messages, length, lagging)


def _wide(connection: Connection, scope: Scope, codes: list[int], skim: bool) -> Indexed:
    if scope == scopes.EVERYWHERE:
        messages, length = connection.execute(_SIZE).one()
        found = Found.whole(search_index.postings(connection, codes, [Part()]))
    else:
        sums = _SIZE.add_columns(_IDS).join_from(conversations, totals, _t.conversation_id == _v.id)
        messages, length, listed = connection.execute(sums.where(scope.inside)).one()
        ids = list(map(int, (listed or "").split()))
        if skim:
            page = scopes.for_a_page(connection, scope.prefix, _NEWEST, scopes.last_id(connection))
            newest = _members.where(page).order_by(_v.updated_at.desc(), _v.id.desc())
            some = _narrow(connection, connection.execute(newest.limit(_NEWEST)).all(), codes, skim)
            sizes, inside = (some.messages, int(messages)), partial(_within, set(ids))
            found = candidates.skim(connection, codes, some.found, *sizes, Part(), inside)
        else:
            found = Found.whole(_postings_of(connection, ids, codes))
    unsettled = _v.id.in_(_UNSETTLED) & scopes.filtering(scope.prefix)
    lagging = connection.execute(POSITIONS.where(unsettled, _v.head_seq > POSITION))
    return Indexed(found, int(messages), int(length), list(map(IndexPosition._make, lagging)))


def _postings_of(connection: Connection, ids: list[int], codes: list[int]) -> Postings:
    """A code that few in the store have is looked up once, and any other in each conversation."""
    if len(ids) <= _FEW:
        return search_index.postings(connection, codes, list(map(Part, ids)))
    most = _LOOKUP * len(ids)
    anywhere = search_index.postings(connection, codes, [Part()], most)
    common = [code for code, found in zip(codes, anywhere, strict=True) if len(found) == most]
    parts = list(map(Part, ids)) if common else []
    ours = dict(zip(common, search_index.postings(connection, common, parts), strict=True))
    return _within(set(ids), list(map(ours.get, codes, anywhere)))


def _within(ids: set[int], postings: Postings) -> Postings:
    return [[at for at in found if at >> CONVERSATION_SHIFT in ids] for found in postings]
