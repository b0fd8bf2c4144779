"""What the search index has for a scope, and how large that scope is.

A narrow scope is read from its keys. A wide one is read from the matches, the work due and
samples, and never by going through its conversations.
"""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from operator import add
from random import Random
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, func, select, union_all

from transcript.consumers.due import INDEX
from transcript.db.expressions import Among, array_of
from transcript.db.query import Query, Row
from transcript.db.schema import IS_CHANGED, IS_FAILING, consumers, conversations, totals
from transcript.log import scopes
from transcript.log.scopes import Scope
from transcript.search import candidates, fetching, search_index
from transcript.search.indexing import POSITION, POSITIONS, IndexPosition
from transcript.search.ranking import Found, Postings, by_term
from transcript.search.search_index import CONVERSATION_SHIFT, Part

# Conversations:
_FEW = 8  # up to which each is looked in by itself
_WIDE = 2_000
_SAMPLE = 500  # of the store, for a wide scope's size
_NEWEST = 64  # of a wide scope, which are read in full at a depth of 1

# Postings:
_LOOKUP = 128  # which cost about as much to read as looking in one conversation does
_EXACT = 100_000  # of a wide scope's query, up to which skimming would save nothing


class Indexed(NamedTuple):
    """The index's answer on one snapshot, and the conversations of which it is not the whole."""

    found: Found
    messages: int
    length: int
    lagging: list[IndexPosition]


_v, _t, _c = conversations.c, totals.c, consumers.c
_members = POSITIONS.add_columns(
    func.coalesce(_t.messages, 0), func.coalesce(_t.length, 0)
).outerjoin(totals, _t.conversation_id == _v.id)
_ONE = Query(_members.where(_v.session_key == bindparam("key")))
_SUMS = Query(
    select(func.sum(_t.messages), func.sum(_t.length)).where(
        Among(_t.conversation_id, bindparam("ids"))
    )
)
# Whichever conversation the index trails is among these: see `due`.
_UNSETTLED = union_all(
    select(_v.id).where(IS_CHANGED).correlate(None),
    select(_c.conversation_id).where(_c.name == INDEX, _c.due_at.is_not(None)).correlate(None),
    select(_c.conversation_id).where(IS_FAILING).correlate(None),
)


def look_up(connection: Connection, scope: Scope, codes: list[int], depth: int) -> Indexed:
    """A greater `depth` passes over fewer matches, and at last over none. See `candidates`."""
    if scope.session_key is not None:
        return _narrow(connection, _ONE.rows(connection, key=scope.session_key), codes, depth)
    if scopes.has_over(connection, scope.prefix, _WIDE):
        return _wide(connection, scope.prefix, codes, depth)
    return _narrow(connection, connection.execute(_members.where(scope.inside)).all(), codes, depth)


def _narrow(connection: Connection, rows: Sequence[Row], codes: list[int], depth: int) -> Indexed:
    members = [IndexPosition._make(row[:-2]) for row in rows]
    short = [each.conversation for each in members if not candidates.is_long(each, depth)]
    found = Found.whole(_postings_of(connection, short, codes))
    for each in members:
        if candidates.is_long(each, depth):
            postings, unread = candidates.conversation(connection, each, codes, depth)
            found = Found([*map(add, found.postings, postings)], [*map(add, found.unread, unread)])
    messages, length = (sum([row[place] for row in rows]) for place in (-2, -1))
    lagging = [each for each in members if each.position < each.head_seq]
    return Indexed(found, messages, length, lagging)


def _postings_of(connection: Connection, ids: list[int], codes: list[int]) -> Postings:
    """A code that few in the store have is looked up once, and any other in each conversation."""
    parts = [Part(conversation) for conversation in ids]
    if len(ids) <= _FEW:
        return search_index.postings(connection, codes, parts)
    most = _LOOKUP * len(ids)
    anywhere = search_index.postings(connection, codes, [Part()], most)
    common = [code for code, found in zip(codes, anywhere, strict=True) if len(found) == most]
    ours = dict(zip(common, search_index.postings(connection, common, parts), strict=True))
    return _within(set(ids), list(map(ours.get, codes, anywhere)))


def _wide(connection: Connection, prefix: str, codes: list[int], depth: int) -> Indexed:
    last = scopes.last_id(connection)
    messages, length = _estimate(connection, prefix, last)
    inside = partial(_under, connection, prefix)
    share = max(1, depth * _EXACT // len(by_term(codes)))
    postings = search_index.postings(connection, codes, [Part()], share)
    if max(map(len, postings)) < share:
        found = Found.whole(inside(postings))
    else:
        count = depth * _NEWEST
        newest = _members.where(scopes.for_a_page(connection, prefix, count, last)).limit(count)
        rows = connection.execute(newest.order_by(_v.updated_at.desc(), _v.id.desc())).all()
        sample = _narrow(connection, rows, codes, depth)
        sizes = sample.messages, messages
        found = candidates.skim(connection, codes, sample.found, *sizes, Part(), depth, inside)
    unsettled = _v.id.in_(_UNSETTLED) & scopes.filtering(prefix)
    lagging = connection.execute(POSITIONS.where(unsettled, _v.head_seq > POSITION))
    return Indexed(found, messages, length, [IndexPosition._make(row) for row in lagging])


def _under(connection: Connection, prefix: str, postings: Postings) -> Postings:
    if not prefix:
        return postings
    matched = fetching.named(
        connection, list({at >> CONVERSATION_SHIFT for at in chain(*postings)})
    )
    return _within({n for n, (key, _) in matched.items() if key.startswith(prefix)}, postings)


def _within(ids: set[int], postings: Postings) -> Postings:
    return [[at for at in found if at >> CONVERSATION_SHIFT in ids] for found in postings]


def _estimate(connection: Connection, prefix: str, last_id: int) -> tuple[int, int]:
    """A wide scope's messages and their length: of its first keys, and a sample of the rest."""
    keys = select(_v.id, _v.session_key).where(_v.session_key >= prefix).order_by(_v.session_key)
    counted = connection.execute(keys.limit(min(_SAMPLE, _WIDE))).all()
    ids = range(connection.scalar(select(func.min(_v.id))), last_id + 1)
    sample = Random(0).sample(ids, min(len(ids), _SAMPLE))
    sampled = [
        number
        for number, (key, _) in fetching.named(connection, sample).items()
        if key.startswith(prefix) and key > counted[-1].session_key
    ]
    first, rest = (  # not by a join, for which PostgreSQL would read every total
        _SUMS.rows(connection, ids=array_of(connection, some))[0]
        for some in ([row.id for row in counted], sampled)
    )
    messages, length = (
        int(known or 0) + int(some or 0) * len(ids) // len(sample)
        for known, some in zip(first, rest, strict=True)
    )
    return messages, length
