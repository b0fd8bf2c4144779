"""Which conversation spawned which, and the ends that an engine has yet to hear of."""

from sqlalchemy import (
    ColumnElement,
    Connection,
    Text,
    bindparam,
    exists,
    func,
    insert,
    select,
    update,
)

from transcript import validation
from transcript.db.backend import Backend
from transcript.db.expressions import Now
from transcript.db.query import Query
from transcript.db.schema import conversations as _conversations
from transcript.db.schema import subagents
from transcript.errors import Conflict, InvalidInput, NotFound
from transcript.ids import now
from transcript.log import conversations, forks, heads
from transcript.models import SessionTarget, Subagent
from transcript.validation import Place

_RETELL = 60_000_000  # microseconds before an end that nobody acknowledged is due again
_CLAIMED = 100  # ends at a time

_s = subagents.c
_described = select(_conversations.c.session_key, *_s["parent_key", "mode", "reason"]).join_from(
    subagents, _conversations, _conversations.c.id == _s.conversation_id
)


def spawn(
    connection: Connection,
    parent_key: str,
    child_key: str,
    mode: str,
    ttl: int | None,
    engine: str | None = None,
) -> bool:
    """Create the child, as a fork or empty. Returns False for a retry that finds it there."""
    if child_key == parent_key:
        raise InvalidInput("A conversation cannot be its own subagent. Give the child a new key.")
    if mode == "fork":
        heads.get(connection, parent_key, locked=True)
    child = heads.lock(connection, child_key, create_at=now())
    if find(connection, child_key) == Subagent(child_key, parent_key, mode, None):
        return False
    if conversations.find(connection, child_key):
        raise Conflict(f"{child_key!r} exists already. Give the subagent a new key.")
    if mode == "fork":
        forks.fork(connection, SessionTarget(parent_key), child_key, None, None)
    else:
        conversations.update_metadata(connection, SessionTarget(child_key), {})
    due_at = None if ttl is None else Now() + ttl
    connection.execute(
        insert(subagents).values(
            conversation_id=child.id, parent_key=parent_key, mode=mode, engine=engine, due_at=due_at
        )
    )
    return True


def find(connection: Connection, child_key: str) -> Subagent | None:
    row = connection.execute(_described.where(_conversations.c.session_key == child_key)).first()
    return Subagent(*row) if row else None


def children(connection: Connection, parent_key: str) -> list[Subagent]:
    query = _described.where(_s.parent_key == parent_key).order_by(_s.conversation_id)
    return [Subagent(*row) for row in connection.execute(query)]


def end(connection: Connection, child_key: str, reason: str) -> Subagent | None:
    """Mark the end, which stays due until it is acknowledged. None if it ended so already."""
    child = heads.get(connection, child_key, locked=True)
    known = find(connection, child_key)
    if known is None:
        raise NotFound(f"{child_key!r} is not a subagent. Name a child that was spawned.")
    if known.reason is not None and reason != "deleted":
        return None
    ended = update(subagents).values(reason=reason, due_at=Now() + _RETELL)
    connection.execute(ended.where(_s.conversation_id == child.id))
    return Subagent(child_key, known.parent_key, known.mode, reason)


def _told_by(engine: ColumnElement[str] | str) -> ColumnElement[bool]:
    return func.coalesce(_s.engine, engine) == engine


_ANY_DUE = Query(
    select(exists().where(_s.due_at <= Now(), _told_by(bindparam("told", type_=Text))))
)


def any_due(connection: Connection, engine: str) -> bool:
    return bool(_ANY_DUE.rows(connection, told=engine)[0][0])


def claim_due(connection: Connection, engine: str) -> list[Subagent]:
    """End the expired as `swept`, and take the ends that were never acknowledged."""
    due = select(_s.conversation_id).where(_s.due_at <= Now(), _told_by(engine))
    due = due.order_by(_s.due_at).limit(_CLAIMED)
    ours = _s.conversation_id.in_(connection.scalars(due.with_for_update(skip_locked=True)).all())
    reason = func.coalesce(_s.reason, "swept")
    connection.execute(update(subagents).values(reason=reason, due_at=Now() + _RETELL).where(ours))
    return [Subagent(*row) for row in connection.execute(_described.where(ours))]


def acknowledge(connection: Connection, child_key: str, engine: str) -> None:
    if child := heads.find(connection, child_key):
        ours = (_s.conversation_id == child.id) & _s.reason.is_not(None) & _told_by(engine)
        connection.execute(update(subagents).values(due_at=None).where(ours))


MODES = ("isolated", "fork")
REASONS = ("completed", "deleted", "swept", "released")


class Subagents:
    """`store.subagents`. An end stays due until it is acknowledged, so a crash loses none."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    async def get(self, child: Place) -> Subagent | None:
        """The record of a child, or None if the conversation is no subagent."""
        return await self._backend.read(find, validation.session_key(child))

    async def children(self, parent: Place) -> list[Subagent]:
        """The subagents that a conversation spawned, ended or not, oldest first."""
        return await self._backend.read(children, validation.session_key(parent))

    async def spawn(
        self, parent: Place, child: str, *, mode: str, ttl: float | None, engine: str | None = None
    ) -> bool:
        """Create the child. Returns False if this is a retry, and it is there already."""
        validation.choice(mode, "mode", MODES)
        micros = None if ttl is None else validation.micros(ttl, "ttl")
        keys = validation.session_key(parent), validation.key(child, "session key")
        return await self._backend.write(
            spawn, *keys, mode, micros, engine and validation.label(engine)
        )

    async def end(self, child: Place, reason: str) -> Subagent | None:
        """Record why a child ended. Returns None if it had ended, unless it is now `deleted`."""
        validation.choice(reason, "reason", REASONS)
        return await self._backend.write(end, validation.session_key(child), reason)

    async def claim_due(self, engine: str) -> list[Subagent]:
        """An engine's expired children, now `swept`, and the ends that it never acknowledged."""
        if not await self._backend.read(any_due, validation.label(engine), snapshot=False):
            return []
        return await self._backend.write(claim_due, validation.label(engine))

    async def acknowledge(self, child: Place, engine: str) -> None:
        """Say that the engine has heard of a child's end, which is then due no more."""
        await self._backend.write(
            acknowledge, validation.session_key(child), validation.label(engine)
        )
