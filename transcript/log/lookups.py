"""What the search index has for a scope, and how large that scope is.

A narrow scope is read from its keys. A wide one is read from the matches, the work due and
samples, so that its cost does not depend on how many conversations it has.
"""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from operator import add
from random import Random
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, func, select, union_all
from sqlalchemy.types import NullType

from transcript.db import search_index
from transcript.db.expressions import Among, array_of
from transcript.db.query import Query, Row
from transcript.db.schema import IS_CHANGED, IS_FAILING, consumers, conversations, totals
from transcript.db.search_index import CONVERSATION_SHIFT, Part
from transcript.log import scopes, search, skimming
from transcript.log.due import INDEX
from transcript.log.indexing import POSITION, STANDINGS, Standing
from transcript.log.ranking import Found, Postings
from transcript.log.scopes import Scope

# Conversations:
_FEW = 8  # up to which each is looked in by itself
_WIDE = 2_000
_SAMPLE = 1_000  # of the store, for a wide scope's size
_NEWEST = 256  # of a wide scope, which are read in full at a depth of 1

_LOOKUP = 32  # postings, which cost about as much to read as looking in one conversation does


class Indexed(NamedTuple):
    """The index's answer on one snapshot, and the conversations of which it is not the whole."""

    found: Found
    messages: int
    length: int
    lagging: list[Standing]


_v, _t, _c = conversations.c, totals.c, consumers.c
_members = STANDINGS.add_columns(
    func.coalesce(_t.messages, 0), func.coalesce(_t.length, 0)
).outerjoin(totals, _t.conversation_id == _v.id)
_ONE = Query(_members.where(_v.session_key == bindparam("key")))
# Whichever conversation the index trails is among these: see `due`.
_UNSETTLED = union_all(
    select(_v.id).where(IS_CHANGED).correlate(None),
    select(_c.conversation_id).where(_c.name == INDEX, _c.due_at.is_not(None)).correlate(None),
    select(_c.conversation_id).where(IS_FAILING).correlate(None),
)


def look_up(connection: Connection, scope: Scope, codes: list[int], depth: int) -> Indexed:
    """A greater `depth` passes over fewer matches, and at last over none. See `skimming`."""
    if scope.session_key is not None:
        return _narrow(connection, _ONE.rows(connection, key=scope.session_key), codes, depth)
    if beyond := scopes.key_after(connection, scope.prefix, _WIDE):
        return _wide(connection, scope.prefix, beyond, codes, depth)
    return _narrow(connection, connection.execute(_members.where(scope.inside)).all(), codes, depth)


def _narrow(connection: Connection, rows: Sequence[Row], codes: list[int], depth: int) -> Indexed:
    members = [Standing._make(row[:-2]) for row in rows]
    short = [each.conversation for each in members if not skimming.is_long(each, depth)]
    found = Found.whole(_postings_of(connection, short, codes))
    for each in members:
        if skimming.is_long(each, depth):
            postings, unread = skimming.conversation(connection, each, codes, depth)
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


def _wide(
    connection: Connection, prefix: str, beyond: str, codes: list[int], depth: int
) -> Indexed:
    messages, length = _estimate(connection, prefix, beyond)
    inside = partial(_under, connection, prefix)
    if (postings := skimming.if_few(connection, codes, depth)) is not None:
        found = Found.whole(inside(postings))
    else:
        count = depth * _NEWEST
        newest = _members.where(scopes.for_a_page(connection, prefix, count)).limit(count)
        rows = connection.execute(newest.order_by(_v.updated_at.desc(), _v.id.desc())).all()
        sample = _narrow(connection, rows, codes, depth)
        sizes = sample.messages, messages
        found = skimming.skim(connection, codes, sample.found, *sizes, Part(), depth, inside)
    unsettled = _v.id.in_(_UNSETTLED) & scopes.filtering(prefix)
    lagging = connection.execute(STANDINGS.where(unsettled, _v.head_seq > POSITION))
    return Indexed(found, messages, length, [Standing._make(row) for row in lagging])


def _under(connection: Connection, prefix: str, postings: Postings) -> Postings:
    if not prefix:
        return postings
    matched = search.named(connection, list({at >> CONVERSATION_SHIFT for at in chain(*postings)}))
    return _within({n for n, (key, _) in matched.items() if key.startswith(prefix)}, postings)


def _within(ids: set[int], postings: Postings) -> Postings:
    return [[at for at in found if at >> CONVERSATION_SHIFT in ids] for found in postings]


def _estimate(connection: Connection, prefix: str, beyond: str) -> tuple[int, int]:
    """A scope's messages and their length: counted up to one key, and sampled from there on."""
    ids = range(1, scopes.last_id(connection) + 1)
    sample = Random(0).sample(ids, min(len(ids), _SAMPLE))
    counted = select(_v.id).where(_v.session_key >= prefix).order_by(_v.session_key).limit(_WIDE)
    sampled = select(_v.id).where(
        Among(_v.id, bindparam("ids", array_of(connection, sample), NullType())),
        scopes.filtering(prefix),
        _v.session_key + "" >= beyond,
    )
    sums = select(func.sum(_t.messages), func.sum(_t.length))
    first, rest = (
        connection.execute(sums.where(_t.conversation_id.in_(each))).one()
        for each in (counted, sampled)
    )
    messages, length = (
        int(known or 0) + int(some or 0) * len(ids) // len(sample)
        for known, some in zip(first, rest, strict=True)
    )
    return messages, length
