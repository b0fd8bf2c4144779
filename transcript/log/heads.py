"""A conversation's row: the head of its log, and the lock that orders all its writers."""

from dataclasses import dataclass, fields
from operator import attrgetter

from sqlalchemy import Connection, bindparam, select, text, true, update

from transcript.db.query import Query
from transcript.db.schema import conversations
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
    changed: bool

    @property
    def target(self) -> SessionTarget:
        head = entry_id(self.head_seq, self.head_nonce)
        return SessionTarget(self.session_key, self.session_id, head)

    @property
    def first_session_id(self) -> str:
        return entry_id(0, self.nonce)


_NAMES = [field.name for field in fields(Head)]
_MOVING = _NAMES[3:-1]
COLUMNS = [conversations.c[name] for name in _NAMES]

ID_OF_KEY = select(conversations.c.id).where(conversations.c.session_key == bindparam("key"))

_select = select(*COLUMNS).where(conversations.c.session_key == bindparam("key"))
_FIND = Query(_select)
_LOCK = Query(_select.with_for_update(key_share=True))
_CREATE = Query(
    text(
        "INSERT INTO transcript_conversations (session_key, nonce, head_seq, head_nonce,"
        " session_id, reset_seq, last_key, messages, turns, updated_at, changed, created_at)"
        " VALUES (:key, :nonce, 0, :nonce, :session_id, 0, '', 0, 0, :at, false, :at)"
        " ON CONFLICT DO NOTHING"
    )
)
_save = (
    update(conversations)
    .values({name: bindparam(name) for name in _MOVING})
    .where(conversations.c.id == bindparam("conversation"))
)
# SQLite rewrites an index whenever its column is named, so the flag is set only when it is clear.
_SAVE, _SAVE_AND_FLAG = Query(_save), Query(_save.values(changed=true()))
_moving_then_id = attrgetter(*_MOVING, "id")


def find(connection: Connection, session_key: str, *, locked: bool = False) -> Head | None:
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
        _CREATE.run(connection, key=session_key, nonce=nonce, session_id=first, at=create_at)
    return head


def enter(connection: Connection, target: SessionTarget, *, create: bool = False) -> Head:
    """Lock the conversation that a target names, if the target still leads there."""
    at = now() if create else None
    head = lock(connection, target.session_key, target.session_id, create_at=at)
    check_session(connection, head, target.session_id)
    return head


def save(connection: Connection, head: Head) -> None:
    (_SAVE if head.changed else _SAVE_AND_FLAG).many(connection, [_moving_then_id(head)])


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
