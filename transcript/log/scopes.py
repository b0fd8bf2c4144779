"""Naming many conversations in a query, and going through them a page at a time."""

from collections.abc import AsyncIterator
from math import isqrt
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, func, select

from transcript import validation
from transcript.db.backend import Backend
from transcript.db.expressions import under
from transcript.db.schema import conversations
from transcript.errors import InvalidInput
from transcript.validation import Place

_PAGE = 500
_c = conversations.c


class Scope(NamedTuple):
    """One conversation or, failing that, those under a prefix."""

    session_key: str | None
    prefix: str

    @property
    def inside(self) -> ColumnElement[bool]:
        key = _c.session_key
        return under(key, self.prefix) if self.session_key is None else key == self.session_key


EVERYWHERE = Scope(None, "")


class Member(NamedTuple):
    id: int
    session_key: str
    head_seq: int
    parent_id: int | None


_members = select(*_c[Member._fields])


def page(connection: Connection, scope: Scope, after: str = "") -> list[Member]:
    """The next conversations of a scope, by key. One that has only a draft counts."""
    rows = _members.where(scope.inside, _c.session_key > after).order_by(_c.session_key)
    return [Member(*row) for row in connection.execute(rows.limit(_PAGE))]


def has_over(connection: Connection, prefix: str, count: int) -> bool:
    keys = select(_c.session_key).where(under(_c.session_key, prefix)).order_by(_c.session_key)
    return connection.scalar(keys.offset(count).limit(1)) is not None


def filtering(prefix: str) -> ColumnElement[bool]:
    """Keys under a prefix too wide to read by its index, from which the sum keeps the planner."""
    return under(_c.session_key + "", prefix)


def for_a_page(connection: Connection, prefix: str, count: int, of: int) -> ColumnElement[bool]:
    """Keys under a prefix, for a query that takes the first `count` in some other order.

    Few keys are best found by their index and sorted, and many by going through all in order.
    The planner cannot know which it faces. The costs meet at the root of the page times the store,
    whose size is about `of` conversations.
    """
    wide = prefix and has_over(connection, prefix, isqrt(of * count))
    return filtering(prefix) if wide else under(_c.session_key, prefix)


def last_id(connection: Connection) -> int:
    return connection.scalar(select(func.max(_c.id))) or 0


def forks(connection: Connection, parent: Member) -> list[Member]:
    return _where(connection, _c.parent_id == parent.id)


def forked(connection: Connection, ids: list[int]) -> set[int]:
    """Those of these conversations that have a fork."""
    return set(connection.scalars(select(_c.parent_id).where(_c.parent_id.in_(ids)).distinct()))


def _where(connection: Connection, which: ColumnElement[bool]) -> list[Member]:
    return [Member(*row) for row in connection.execute(_members.where(which).order_by(_c.id))]


def scope_of(conversation: Place | None, prefix: str | None, everywhere: bool) -> Scope:
    """An empty prefix is refused: a missing user id must not widen a scope to every user."""
    if [conversation is not None, prefix is not None, everywhere is True].count(True) != 1:
        raise InvalidInput("Name exactly one scope: conversation=, prefix= or everywhere=True.")
    if conversation is not None:
        return Scope(validation.session_key(conversation), "")
    start = "" if prefix is None else validation.key(prefix, "prefix")
    return Scope(None, validation.closed_prefix(start))


async def pages(backend: Backend, scope: Scope) -> AsyncIterator[list[Member]]:
    after = ""
    while members := await backend.read(page, scope, after):
        yield members
        after = members[-1].session_key
