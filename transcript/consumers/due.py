"""Finding the work that is due, without looking at idle conversations.

An append only flags its conversation. A sweep clears the flag and, in the same transaction, makes
due each of its consumers that trails the head. So a consumer with work to do, unless it is parked,
always has either a flagged conversation or a `due_at`.
"""

from collections.abc import Callable, Collection
from functools import lru_cache

from sqlalchemy import (
    BigInteger,
    BindParameter,
    ColumnElement,
    Connection,
    Text,
    bindparam,
    delete,
    exists,
    false,
    func,
    insert,
    literal,
    not_,
    select,
    update,
)

from transcript import validation
from transcript.consumers.positions import FEED, HEAD_OF, KEY_OF, failing, is_due, outlive, status
from transcript.db.backend import Backend
from transcript.db.expressions import Among, Now, Upsert, array_of, under
from transcript.db.query import Query, Row
from transcript.db.schema import IS_UNSWEPT, consumers, conversations, state, subscriptions
from transcript.db.signals import COMMITS
from transcript.errors import InvalidInput
from transcript.log.heads import Head
from transcript.models import Consumer

INDEX = "index"  # the search index's consumer, to which every store subscribes
# Advisory locks. Or a sweep could clear a flag for the old subscribers while a new one is being
# enrolled, and a deletion could leave behind the row of one that comes or goes meanwhile.
_SWEEPING, _SUBSCRIBING = 0x5452_5357, 0x5452_5342

IDS: BindParameter[object] = bindparam("ids")
WAITED, MOST = bindparam("waited", type_=BigInteger), bindparam("most", type_=BigInteger)

_c, _v, _s = consumers.c, conversations.c, subscriptions.c
_ANY_CHANGED = Query(select(exists().select_from(conversations).where(IS_UNSWEPT)))
_ANY_DUE = Query(select(exists().where(_c.name == bindparam("consumer"), is_due())))
_FEEDS = Query(select(_s.name, _s.prefix).where(under(_s.name, FEED)))
_SUBSCRIPTIONS = Query(select(_s.name, _s.prefix))
_LOCK = Query(select(func.pg_advisory_xact_lock(bindparam("lock", type_=BigInteger))))
_changed = select(_v.id, _v.session_key).where(IS_UNSWEPT).order_by(_v.id).limit(MOST)
_CHANGED = Query(_changed.with_for_update(key_share=True, skip_locked=True))
_asleep = _c.due_at.is_(None) & not_(_c.parked) & (_c.position < HEAD_OF)
_WAKE = Query(update(consumers).values(due_at=Now()).where(Among(_c.conversation_id, IDS), _asleep))
_CLEAR = Query(update(conversations).values(unswept=false()).where(Among(_v.id, IDS)))
_earlier = consumers.alias().c
_BEHIND_A_DELETION = (
    select(_earlier.conversation_id)
    .where(
        _earlier.deleted_key == KEY_OF,
        _earlier.name == _c.name,
        func.abs(_earlier.conversation_id) < func.abs(_c.conversation_id),
    )
    .exists()
)


def any_changed(connection: Connection) -> bool:
    return bool(_ANY_CHANGED.rows(connection)[0][0])


def _sweep(connection: Connection, limit: int) -> int:
    """Returns how many conversations were swept. One that a writer holds waits for the next."""
    _take_turns(connection, _SWEEPING)
    if changed := _CHANGED.rows(connection, most=limit):
        for name, prefix in _subscribed(connection):
            if ours := [id for id, key in changed if key.startswith(prefix)]:
                _ENROL.run(connection, consumer=name, ids=array_of(connection, ours))
        ids = array_of(connection, [id for id, _ in changed])
        _WAKE.run(connection, ids=ids)
        _CLEAR.run(connection, ids=ids)
    return len(changed)


def subscribe(connection: Connection, name: str, prefix: str) -> None:
    """Give a consumer every conversation under a prefix, from its start, now and from now on."""
    known = select(_s.name).where(_s.name == name, _s.prefix == prefix)
    if connection.scalar(known) is not None:
        return
    _take_turns(connection, _SUBSCRIBING, _SWEEPING)
    if connection.scalar(known) is None:
        connection.execute(insert(subscriptions).values(name=name, prefix=prefix))
        used = under(_v.session_key, prefix) & (_v.head_seq > 0)
        Query(_enrolling(literal(name), used)).run(connection)


def forget(connection: Connection, name: str) -> int:
    """Remove a consumer that is no longer run, with its positions and state. Returns how many."""
    if name == INDEX:
        raise InvalidInput("The search index is part of the store, and cannot be removed.")
    _take_turns(connection, _SUBSCRIBING, _SWEEPING)
    connection.execute(delete(subscriptions).where(_s.name == name))
    # First, since it waits for a holder who is storing state, and fences off any that comes later.
    removed = connection.execute(delete(consumers).where(_c.name == name)).rowcount
    connection.execute(delete(state).where(state.c.owner == name))
    return removed


def record_deletion(connection: Connection, head: Head) -> None:
    """Make due the feeds of a locked conversation that is about to go."""
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock_shared(_SUBSCRIBING)))
    feeds = [name for name, start in _FEEDS.rows(connection) if head.session_key.startswith(start)]
    outlive(connection, head, feeds)


def any_due(connection: Connection, names: Collection[str]) -> bool:
    return any(_ANY_DUE.rows(connection, consumer=name)[0][0] for name in names)


def due(
    connection: Connection,
    names: Collection[str],
    prefix: str,
    limit: int,
    waited: int = 0,
    among: list[str] | None = None,
) -> list[tuple[str, str]]:
    """The session keys and names of the consumers that have waited longest."""
    values = {"keys": array_of(connection, among or []), "waited": waited, "most": limit}
    return [
        (key, name)
        for name in names
        for (key,) in _finding(name, prefix, among is not None).rows(connection, **values)
    ]


@lru_cache(256)
def _finding(name: str, prefix: str, among: bool) -> Query:
    query = select(KEY_OF).where(_c.name == name, is_due(WAITED))
    if name.startswith(FEED):
        query = query.where(not_(_BEHIND_A_DELETION))
    if prefix and name != INDEX:
        query = query.where(under(KEY_OF, prefix))
    if among and name != INDEX:
        query = query.where(Among(KEY_OF, bindparam("keys")))
    return Query(query.order_by(_c.due_at).limit(MOST))


def listing(connection: Connection, prefix: str, limit: int) -> list[Consumer]:
    """It writes nothing, so it also works out what the next sweep would make due."""
    found = {(each.session_key, each.name): each for each in failing(connection, prefix, limit)}
    waiting = select(KEY_OF, _c.name).where(_c.due_at.is_not(None), under(KEY_OF, prefix))
    pairs = [(key, name) for key, name in connection.execute(waiting.limit(limit))]
    subscribed = _subscribed(connection)
    changed = select(_v.id, _v.session_key).where(IS_UNSWEPT, under(_v.session_key, prefix))
    for conversation, key in connection.execute(changed.limit(limit)).all():
        own = connection.scalars(select(_c.name).where(_c.conversation_id == conversation))
        pairs += [(key, name) for name in own]
        pairs += [(key, name) for name, start in subscribed if key.startswith(start)]
    for pair in pairs:
        if len(found) < limit and pair not in found and (each := status(connection, *pair)).lag:
            found[pair] = each
    return list(found.values())


def _take_turns(connection: Connection, *locks: int) -> None:
    for lock in locks if connection.dialect.name == "postgresql" else ():
        _LOCK.run(connection, lock=lock)


def _subscribed(connection: Connection) -> list[Row]:
    return [(INDEX, ""), *_SUBSCRIPTIONS.rows(connection)]


def _enrolling(name: ColumnElement[str], which: ColumnElement[bool]) -> Upsert:
    zeros = ("position", "reached", "token", "lease_until", "failures")
    values = select(_v.id, name, *(literal(0) for _ in zeros), false(), Now())
    columns = ["conversation_id", "name", *zeros, "parked", "due_at"]
    return Upsert(consumers).from_select(columns, values.where(which).order_by(_v.id))


_ENROL = Query(_enrolling(bindparam("consumer", type_=Text), Among(_v.id, IDS)))


_SWEEP = 500  # conversations to a transaction


class Work:
    """`store.work`."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._wakes: set[Callable[[], object]] = set()

    async def subscribe(self, name: str, *, prefix: str = "") -> None:
        """Make a consumer due in every conversation under a prefix that it trails, from now on."""
        await self._backend.write(subscribe, validation.consumer(name), validation.prefix(prefix))

    async def forget(self, name: str) -> int:
        """Remove a consumer that is no longer run, with its state. Returns in how many it was."""
        return await self._backend.write(forget, validation.consumer(name))

    async def due(
        self,
        names: Collection[str],
        *,
        prefix: str = "",
        among: Collection[str] | None = None,
        limit: int = 256,
        waited: float = 0,
    ) -> list[tuple[str, str]]:
        """Session keys and names of work that has been due for `waited` seconds, oldest first.

        `prefix` and `among` narrow the conversations, for every consumer but the index.
        """
        read, micros = self._backend.read, validation.micros(waited, "waited", may_be_zero=True)
        names = [validation.consumer(name) for name in validation.listed(names, "names")]
        prefix, limit = validation.prefix(prefix), validation.limit(limit)
        await sweep(self._backend)
        if not await read(any_due, names, snapshot=False):
            return []
        keys = (
            None
            if among is None
            else [*map(validation.session_key, validation.listed(among, "among"))]
        )
        return await read(due, names, prefix, limit, micros, keys, snapshot=False)

    async def listen(self, wake: Callable[[], object]) -> None:
        """Have `wake` called soon after any process commits, where the database can tell.

        It is only a hint. Calling this again renews a subscription that was lost.
        """
        self._wakes.add(wake)
        await self._backend.listen(COMMITS, self._hear)

    def _hear(self, _: str) -> None:
        for wake in self._wakes:
            wake()

    async def list(self, *, prefix: str = "", limit: int = 1000) -> list[Consumer]:
        """The consumers that are failing or parked, then those that are running or due."""
        return await self._backend.read(listing, validation.prefix(prefix), validation.limit(limit))


async def sweep(backend: Backend) -> None:
    """Make due the consumers of the conversations that have changed."""
    while await backend.read(any_changed, snapshot=False):
        if await backend.write(_sweep, _SWEEP) < _SWEEP:
            break
