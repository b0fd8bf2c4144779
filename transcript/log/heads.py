"""A conversation's row: the head of its log, and the lock that orders all its writers."""

from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any

from sqlalchemy import Connection, bindparam, literal_column, select, update

from transcript.db.expressions import Upsert
from transcript.db.query import Query, Row
from transcript.db.schema import conversations
from transcript.db.steps import R, Step
from transcript.errors import NotFound, StaleTarget
from transcript.ids import entry_id, new_nonce, now, seq_of
from transcript.log import entries
from transcript.models import SessionTarget


@dataclass(slots=True)
class Head:
    id: int
    session_key: str
    nonce: int
    head_seq: int
    head_nonce: int
    session_id: str
    reset_seq: int
    last_key: str
    messages: int
    turns: int
    updated_at: int

    @property
    def target(self) -> SessionTarget:
        head = entry_id(self.head_seq, self.head_nonce)
        return SessionTarget(self.session_key, self.session_id, head)

    @property
    def first_session_id(self) -> str:
        return entry_id(0, self.nonce)


_NAMES = [field.name for field in fields(Head)]
_MOVING = _NAMES[3:]
COLUMNS = [conversations.c[name] for name in _NAMES]

ID_OF_KEY = select(conversations.c.id).where(conversations.c.session_key == bindparam("key"))

_key = conversations.c.session_key == bindparam("key")
_FIND = Query(select(*COLUMNS).where(_key))
# On PostgreSQL the lock writes the row, by which a step knows that its snapshot is out of date.
_LOCK = Query(
    update(conversations).values(nonce=conversations.c.nonce).where(_key).returning(*COLUMNS)
)
_SAVE = Query(
    update(conversations)
    .values({name: bindparam(name) for name in _MOVING} | {"unswept": literal_column("true")})
    .where(conversations.c.id == bindparam("conversation"))
)
_moving_then_id = attrgetter(*_MOVING, "id")


def blank(session_key: Any, nonce: Any, session_id: Any, at: Any) -> dict[str, Any]:
    """The row of a conversation with nothing in it."""
    ids = {
        "session_key": session_key,
        "nonce": nonce,
        "head_nonce": nonce,
        "session_id": session_id,
    }
    zeros = dict.fromkeys(("head_seq", "reset_seq", "messages", "turns"), 0)
    return ids | zeros | {"last_key": "", "unswept": False, "created_at": at, "updated_at": at}


_blank = blank(*map(bindparam, ("key", "n", "session", "at")))
_CREATE = Query(Upsert(conversations).values(_blank).inline())


def find(connection: Connection, session_key: str, *, locked: bool = False) -> Head | None:
    locked = locked and connection.dialect.name == "postgresql"  # SQLite's writer has no rival
    row = (_LOCK if locked else _FIND).first(connection, key=session_key)
    return Head(*row) if row else None


def get(connection: Connection, session_key: str, *, locked: bool = False) -> Head:
    head = find(connection, session_key, locked=locked)
    if head is None:
        raise NotFound(f"There is no conversation {session_key!r}. Check the session key.")
    return head


def lock(
    connection: Connection,
    session_key: str,
    session_id: str | None = None,
    *,
    create_at: int | None = None,
) -> Head:
    """Hold the conversation until the transaction ends. Given a time, create it if need be."""
    while (head := find(connection, session_key, locked=True)) is None:
        if session_id is not None:
            raise StaleTarget(session_key, "the conversation was deleted, or is in another store")
        if create_at is None:
            return get(connection, session_key, locked=True)
        nonce = new_nonce()
        first = entry_id(0, nonce)
        _CREATE.run(connection, key=session_key, n=nonce, session=first, at=create_at)
    return head


def under_lock(connection: Connection, step: Step[R, Any], request: R) -> Row | None:
    """Try a step again, having waited for its conversation."""
    return (
        step.apply(connection, request)
        if find(connection, request.session_key, locked=True)
        else None
    )


def target_of(session_key: str, found: Row) -> SessionTarget:
    """From what a step's guard gave."""
    return SessionTarget(session_key, found[3], entry_id(found[1], found[2]))


def enter(connection: Connection, target: SessionTarget, *, create: bool = False) -> Head:
    """Lock the conversation that a target names, if the target still leads there."""
    at = now() if create else None
    head = lock(connection, target.session_key, target.session_id, create_at=at)
    check_session(connection, head, target.session_id)
    return head


def save(connection: Connection, head: Head) -> None:
    _SAVE.many(connection, [_moving_then_id(head)])


def holds(connection: Connection, head: Head, name: str) -> bool:
    """Whether an id belongs to this history, where entry 0 stands for its beginning."""
    seq = seq_of(name)
    if not seq:
        return name == head.first_session_id
    return entries.id_at(connection, head.id, seq) == name


def check_session(connection: Connection, head: Head, session_id: str | None) -> None:
    """An old session leads to the live one through compactions, but not through a reset."""
    if session_id is None or session_id == head.session_id:
        return
    if not holds(connection, head, session_id):
        raise StaleTarget(head.session_key, "its session was deleted, or is in another store")
    if (seq_of(session_id) or 0) < head.reset_seq:
        reason = f"the conversation was reset, and its live session is {head.session_id}"
        raise StaleTarget(head.session_key, reason)


def check_read(connection: Connection, head: Head, read: SessionTarget) -> None:
    """A delete or a restore may have put another history in the place of the one that was read."""
    if read.head is not None and not holds(connection, head, read.head):
        raise StaleTarget(head.session_key, "the entry that it was read at is gone")


def check_not_erased(connection: Connection, head: Head, read: SessionTarget) -> None:
    """What was made from an earlier reading may hold the text that an erasure took out."""
    seq = seq_of(read.head)
    if seq is not None and entries.exist(connection, head.id, seq, entries.END, "erasure"):
        raise StaleTarget(head.session_key, "text was erased since it was read")
