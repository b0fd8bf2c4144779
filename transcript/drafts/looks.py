"""What lookouts read: the state of many conversations' drafts at once."""

from collections import defaultdict
from typing import Any, NamedTuple

from sqlalchemy import Connection, Table, bindparam, func, select

from transcript.db.expressions import Among, array_of
from transcript.db.query import Query
from transcript.db.schema import IS_QUEUED, conversations, drafts, partials, queue
from transcript.log.partials import Piece
from transcript.log.queue import HOLDS_PLACE, WAITS
from transcript.log.turns import RUNNING

_NEWEST = 3  # pieces; a watcher that has missed more reads them all


class Status(NamedTuple):
    advancement_key: str
    token: int
    length: int
    stopped: bool
    running: bool
    steering: int  # messages that wait


class Line(NamedTuple):
    running: str | None  # the key of the turn that is
    places: dict[str, int]  # from 0, by key


class Progress(NamedTuple):
    status: Status
    lease_until: int
    pieces: list[Piece]


_c, _d, _q, _p = conversations.c, drafts.c, queue.c, partials.c


def _of_each(table: Table, *columns: Any) -> Any:
    ours = table.c.conversation_id == _c.id, Among(_c.session_key, bindparam("keys"))
    return select(_c.session_key, *columns).where(*ours)


_steering = select(func.count()).where(_q.conversation_id == _c.id, IS_QUEUED, WAITS)
_STATUSES = Query(
    _of_each(drafts, *_d[Status._fields[:4]], RUNNING, _steering.scalar_subquery(), _d.lease_until)
)
_PLACES = Query(_of_each(queue, _q.number, _q.advancement_key).where(IS_QUEUED, HOLDS_PLACE))
_other = partials.alias().c
_last = select(func.max(_other.position)).where(_other.conversation_id == _c.id).scalar_subquery()
_PIECES = Query(_of_each(partials, *_p[Piece._fields]).where(_p.position > _last - _NEWEST))


def statuses(connection: Connection, keys: list[str]) -> dict[str, Status]:
    return {key: Status(*row) for key, *row, _ in _rows(_STATUSES, connection, keys)}


def lines(connection: Connection, keys: list[str]) -> dict[str, Line]:
    drafted = statuses(connection, keys).items()
    running = {key: status.advancement_key for key, status in drafted if status.running}
    found = {key: Line(running.get(key), {}) for key in keys}
    for key, _, waiter in sorted(map(tuple, _rows(_PLACES, connection, keys))):
        found[key].places[waiter] = len(found[key].places)
    return found


def progress(connection: Connection, keys: list[str]) -> dict[str, Progress]:
    pieces = defaultdict(list)
    for key, *piece in sorted(map(tuple, _rows(_PIECES, connection, keys))):
        pieces[key].append(Piece(*piece))
    rows = _rows(_STATUSES, connection, keys)
    return {key: Progress(Status(*row), until, pieces[key]) for key, *row, until in rows}


def _rows(query: Query, connection: Connection, keys: list[str]) -> list[Any]:
    return query.rows(connection, keys=array_of(connection, keys))
