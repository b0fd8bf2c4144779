"""Forks and subagents, at any distance: the conversations that may hold what another said.

Links go by key as well as by id, so that the children of a deleted conversation are still siblings.
"""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from sqlalchemy import ColumnElement, Connection, or_, select

from transcript.db.backend import Backend
from transcript.db.expressions import under
from transcript.db.schema import conversations, subagents
from transcript.log.scopes import Member, Scope, pages
from transcript.models import Selection

T = TypeVar("T")

_PAGE = 500
_c, _s = conversations.c, subagents.c
_with_spawner = conversations.outerjoin(subagents, _s.conversation_id == _c.id)
_SPAWNERS = _s.parent_key, _s.ancestor_key
_linked = select(*_c[Member._fields], _c.forked_from, *_SPAWNERS).select_from(_with_spawner)


class Follow(NamedTuple):
    """Which children go with their parent. A subagent that began as a fork is both."""

    forks: bool = False
    subagents: bool = False


def family(connection: Connection, members: list[Member]) -> list[Member]:
    """All who are linked to these, up or down, and these themselves."""
    found: dict[int, Member] = {}
    keys, seen = {each.session_key for each in members}, set[str]()
    while keys:
        seen |= keys
        reached, ids = set[str | None](), set[int | None]()
        for page in _in_pages(sorted(keys)):
            named = select(_c.id).where(_c.session_key.in_(page))
            spawned = select(_s.conversation_id).where(_spawned_by(page))
            for link in (
                _c.session_key.in_(page),
                _c.forked_from.in_(page),
                _c.parent_id.in_(named),
                _c.id.in_(spawned),
            ):
                for *row, forked_from, spawner, ancestor in connection.execute(_linked.where(link)):
                    member = found[row[0]] = Member(*row)
                    reached |= {member.session_key, forked_from, spawner, ancestor}
                    ids.add(member.parent_id)
        for parents in _in_pages([each for each in ids if each and each not in found]):
            reached |= {each.session_key for each in _members(connection, _c.id.in_(parents))}
        keys = {key for key in reached if key} - seen
    return [found[number] for number in sorted(found)]


def descendants(
    connection: Connection, members: list[Member], follow: Follow, prefix: str = ""
) -> list[Member]:
    """Their children and those of any key under a prefix, even one that is gone; and theirs."""

    def children(forked: ColumnElement[bool], spawned: ColumnElement[bool]) -> set[Member]:
        links = [forked] * follow.forks
        links += [_c.id.in_(select(_s.conversation_id).where(spawned))] * follow.subagents
        return {each for link in links for each in _members(connection, link)}

    seen, generation, found = {each.id for each in members}, members, list[Member]()
    born = set[Member]()
    if prefix:
        spawned = or_(*(under(key, prefix) for key in _SPAWNERS))
        born = children(under(_c.forked_from, prefix), spawned)
    while generation or born:
        for page in _in_pages(generation):
            ids = [each.id for each in page]
            born |= children(_c.parent_id.in_(ids), _spawned_by(_keys(page)))
        generation, born = sorted(each for each in born if each.id not in seen), set()
        seen |= {each.id for each in generation}
        found += generation
    return found


async def gather(backend: Backend, scope: Scope, follow: Follow) -> Selection:
    """A scope's conversations with the children asked for, and the names of the other children."""
    taken = sorted([member async for page in pages(backend, scope) for member in page])
    taken += await backend.read(descendants, taken, follow, scope.prefix)
    forks = await backend.read(descendants, taken, Follow(forks=True), scope.prefix)
    others = await backend.read(descendants, taken + forks, Follow(True, True), scope.prefix)
    entries = sum(each.head_seq for each in taken)
    return Selection(_keys(taken), entries, _keys(forks), _keys(others))


def _spawned_by(keys: list[str]) -> ColumnElement[bool]:
    return or_(*(key.in_(keys) for key in _SPAWNERS))


def _keys(members: list[Member]) -> list[str]:
    return [each.session_key for each in members]


def _members(connection: Connection, which: ColumnElement[bool]) -> list[Member]:
    return [Member(*row) for row in connection.execute(select(*_c[Member._fields]).where(which))]


def _in_pages(values: list[T]) -> Iterator[list[T]]:
    return (values[start : start + _PAGE] for start in range(0, len(values), _PAGE))
