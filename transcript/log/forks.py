"""Copying a conversation inside the database. The copy shares nothing, not even entry ids."""

from typing import Any

from sqlalchemy import BigInteger, Connection, Table, func, insert, literal, select, update

from transcript.db import schema
from transcript.errors import Conflict, InvalidInput
from transcript.ids import new_nonce, now
from transcript.log import conversations, entries, heads, hiding, retractions, turns
from transcript.log.append import append_event
from transcript.log.entries import RETRACTED, SEQ
from transcript.log.heads import Head
from transcript.log.tree import Tree
from transcript.models import Conversation, SessionTarget

_c = schema.conversations.c


def fork(
    connection: Connection,
    source: SessionTarget,
    child_key: str,
    through_key: str | None,
    metadata: str | None,
) -> Conversation:
    parent = heads.enter(connection, source)
    if child_key == parent.session_key:
        raise InvalidInput("A conversation cannot be its own fork. Give the fork a new key.")
    through = _boundary(connection, parent, through_key)
    at = now()
    child = heads.lock(connection, child_key, create_at=at)
    existing = conversations.find(connection, child_key)
    origin = connection.execute(
        select(_c.parent_id, _c.forked_from, _c.forked_at_seq).where(_c.id == child.id)
    ).one()
    if existing and tuple(origin) == (parent.id, parent.session_key, through):
        return existing  # a retry
    # One that never held more than a draft can still have forks, and the parent may be among them.
    has_forks = connection.scalar(select(_c.id).where(_c.parent_id == child.id).limit(1))
    if existing or has_forks or turns.draft(connection, child):
        raise Conflict(f"{child_key!r} exists already. Give the fork a new key, or delete it.")

    def copy(table: Table, position: str, **changed: int) -> None:
        changed["conversation_id"] = child.id
        columns: list[Any] = [
            literal(changed[column.name], BigInteger) if column.name in changed else column
            for column in table.c
        ]
        rows = select(*columns).where(
            table.c.conversation_id == parent.id, table.c[position] <= through
        )
        connection.execute(insert(table).from_select(list(table.c), rows))

    child.head_seq = through
    child.head_nonce = new_nonce() if through else child.nonce
    copy(schema.entries, "seq", nonce=child.head_nonce)
    copy(schema.revisions, "seq")
    copy(schema.turns, "last_seq")
    spans = schema.turns.c
    child.turns, messages = connection.execute(
        select(func.count(), func.sum(spans.last_seq - spans.first_seq + 1)).where(
            spans.conversation_id == child.id
        )
    ).one()
    child.messages = int(messages or 0)
    resets = entries.scan(connection, child.id, kinds="reset", newest_first=True, limit=1)
    child.reset_seq = resets[0][SEQ] if resets else 0
    retractions.restate(connection, child)
    heads.save(connection, child)
    if through_key is not None:
        _account_for_hidden(connection, parent, child, through_key)
    connection.execute(
        update(schema.conversations)
        .where(_c.id == child.id)
        .values(
            created_at=at,
            updated_at=at,
            parent_id=parent.id,
            forked_from=parent.session_key,
            forked_at_seq=through,
            metadata=metadata or "{}",
        )
    )
    forked = conversations.find(connection, child_key)
    assert forked is not None
    return forked


def _account_for_hidden(connection: Connection, parent: Head, child: Head, key: str) -> None:
    """Retractions that came after its last turn were not copied, but what they hid was."""
    alone, through = Tree(connection, parent).alone, child.head_seq
    if untold := sorted(seq for seq, event in alone.items() if seq <= through < event):
        append_event(connection, child, "retraction", hiding.event(untold))
    rows = turns.rows_of(connection, child, turns.require(connection, child, key))
    if hidden := [row[SEQ] for row in rows if row[RETRACTED] and row[SEQ] not in alone]:
        what = {"from_seq": hidden[0], "messages": len(hidden)}
        append_event(connection, child, "retraction", what)


def _boundary(connection: Connection, parent: Head, through_key: str | None) -> int:
    if through_key is None:
        return parent.head_seq
    first, last, *_ = turns.require(connection, parent, through_key)
    if not entries.exist(connection, parent.id, first - 1, last + 1, "messages"):
        raise InvalidInput(f"Turn {through_key!r} was retracted. Fork through one that was not.")
    return last
