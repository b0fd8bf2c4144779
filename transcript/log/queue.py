"""A conversation's queue: the turns that wait to begin, and the messages that steer one.

A row with a `body` is a steering message, and its `position` says where the draft has taken it in.
Once its turn is in the log, the row keeps only the key and the `seq`. A row with neither is a place
in line, which lapses with its lease.
"""

from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, delete, func, insert, select, update

from transcript import limits, validation
from transcript.db.expressions import Bytes, is_ahead
from transcript.db.query import Query
from transcript.db.schema import IS_QUEUED, queue
from transcript.db.steps import lookup
from transcript.errors import LimitExceeded
from transcript.log.heads import Head
from transcript.messages.codec import decode
from transcript.models import StoredMessage

_q = queue.c
WAITS = _q.body.is_not(None) & _q.position.is_(None)
HOLDS_PLACE = _q.body.is_(None) & is_ahead(_q.lease_until, _q.duration)


class Steering(NamedTuple):
    advancement_key: str
    body: str | None
    position: int | None
    seq: int | None
    erased: bool


_steering = select(*_q[Steering._fields])
_STEERING = Query(
    _steering.where(
        _q.conversation_id == bindparam("conversation"),
        _q.advancement_key == bindparam("key"),
        _q.body.is_not(None) | _q.seq.is_not(None),
    )
)
_queued = _q.conversation_id == bindparam("conversation"), IS_QUEUED
_PENDING = Query(_steering.where(*_queued, _q.body.is_not(None)).order_by(_q.number))
_places = *_queued, _q.body.is_(None)
_PLACES = Query(select(_q.advancement_key).where(*_places).order_by(_q.number))
_LAPSE = Query(delete(queue).where(*_places, ~is_ahead(_q.lease_until, _q.duration)))


def is_empty(head: Any, *where: Any) -> Any:
    """For a step's guard."""
    return lookup(_q.number, {"conversation_id": head.id}, IS_QUEUED, *where, last=True).is_(None)


def lacks(head: Any, key: Any) -> Any:
    return lookup(_q.number, {"conversation_id": head.id, "advancement_key": key}).is_(None)


def steering(connection: Connection, head: Head, key: str) -> Steering | None:
    found = _STEERING.first(connection, conversation=head.id, key=key)
    return Steering(*found) if found else None


def pending(connection: Connection, head: Head) -> list[Steering]:
    """The steering messages that are not in the log yet, in order of arrival."""
    return [Steering(*row) for row in _PENDING.rows(connection, conversation=head.id)]


def waiting(connection: Connection, head: Head) -> list[Steering]:
    return [each for each in pending(connection, head) if each.position is None]


def places(connection: Connection, head: Head) -> list[str]:
    """The keys of the turns that wait, in order. Places that have lapsed are given up."""
    _LAPSE.run(connection, conversation=head.id)
    return [key for (key,) in _PLACES.rows(connection, conversation=head.id)]


def join(connection: Connection, head: Head, key: str, first: bool = False, **values: Any) -> None:
    facts = func.count(), func.min(_q.number), func.max(_q.number), func.sum(Bytes(_q.body))
    count, low, high, size = connection.execute(select(*facts).where(*_ours(head))).one()
    if count >= limits.QUEUED or (size or 0) >= limits.MESSAGE_BYTES:
        raise LimitExceeded(
            f"The queue of {head.session_key!r} is full: it holds {limits.QUEUED:,} turns and "
            f"messages, or {limits.MESSAGE_BYTES // limits.MIB} MiB. Wait for its turn to end."
        )
    number = (low or 0) - 1 if first else (high or 0) + 1
    row = {"conversation_id": head.id, "advancement_key": key, "number": number}
    connection.execute(insert(queue).values(row | values))


def change(connection: Connection, head: Head, key: str, **values: Any) -> None:
    connection.execute(update(queue).where(*_at(head, key)).values(values))


def leave(connection: Connection, head: Head, key: str, token: int | None = None) -> bool:
    """Give up a place, if there is one. With a token, only if no retry has taken it over."""
    place = delete(queue).where(*_at(head, key), IS_QUEUED, _q.body.is_(None))
    place = place if token is None else place.where(_q.token == token)
    return bool(connection.execute(place).rowcount)


def settle(
    connection: Connection, head: Head, records: list[StoredMessage]
) -> tuple[list[StoredMessage], bool]:
    """A turn is about to follow the head. Returns the steering that it must add to its records.

    It also says whether text was erased from any of that.
    """
    added, erased = list[StoredMessage](), False
    for each in pending(connection, head):
        position = each.position
        # A bare commit under the draft's key brings records of its own.
        if position is None or [r.body for r in records[position : position + 1]] != [each.body]:
            position, erased = len(records) + len(added), erased or each.erased
            added.append(as_record(each))
        change(connection, head, each.advancement_key, body=None, seq=head.head_seq + 1 + position)
    return added, erased


def put_back(connection: Connection, head: Head) -> None:
    """What a discarded draft had taken waits for the next."""
    connection.execute(update(queue).where(*_ours(head)).values(position=None))


def as_record(message: Steering) -> StoredMessage:
    return validation.records([decode(message.body or "")])[0]


def _at(head: Head, key: str) -> list[Any]:
    return [_q.conversation_id == head.id, _q.advancement_key == key]


def _ours(head: Head) -> list[Any]:
    return [_q.conversation_id == head.id, IS_QUEUED]
