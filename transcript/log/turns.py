"""Committing a turn once: lock, check the key, check the conditions, append."""

import json
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

from sqlalchemy import BigInteger, Connection, Text, bindparam, delete, insert, select

from transcript.db import schema
from transcript.db.expressions import Among, array_of
from transcript.db.query import Query, Row
from transcript.db.records import Appended, NewTurn
from transcript.errors import KeyConflict, LeaseLost, NotFound, TurnConflict
from transcript.ids import entry_id
from transcript.log import entries, events, heads, retractions
from transcript.log.append import append, rows_for
from transcript.log.heads import Head
from transcript.messages import role_of, text_of
from transcript.messages.codec import decode
from transcript.messages.eraser import MARKER
from transcript.models import CommitResult, Entry, Message, SessionTarget, Turn

_turns, _drafts, _steps = schema.turns, schema.drafts, schema.draft_messages
_CONVERSATION = bindparam("conversation", type_=BigInteger)
_KEY = bindparam("key", type_=Text)

_TURN = Query(
    select(*_turns.c["first_seq", "last_seq", "metadata"]).where(
        _turns.c.conversation_id == _CONVERSATION, _turns.c.advancement_key == _KEY
    )
)
_TURNS = Query(
    select(*_turns.c["advancement_key", "first_seq", "last_seq", "metadata"]).where(
        _turns.c.conversation_id == _CONVERSATION,
        Among(_turns.c.advancement_key, bindparam("keys")),
    )
)
_INSERT = Query(insert(_turns))
_DRAFT_TOKEN = Query(
    select(_drafts.c.token).where(
        _drafts.c.conversation_id == _CONVERSATION, _drafts.c.advancement_key == _KEY
    )
)
DRAFT_RECORDS = Query(
    select(*_steps.c["role", "created_at", "pinned", "size", "body"])
    .where(_steps.c.conversation_id == _CONVERSATION)
    .order_by(_steps.c.position)
)
_REMOVE_DRAFT = [
    Query(delete(table).where(table.c.conversation_id == _CONVERSATION))
    for table in (_drafts, _steps)
]


class Span(NamedTuple):
    first_seq: int
    last_seq: int
    metadata: str | None


def commit(connection: Connection, turn: NewTurn) -> Appended | CommitResult:
    at = turn.records[0].created_at
    if turn.token is None:
        head = heads.lock(connection, turn.session_key, turn.session_id, create_at=at)
    elif (found := heads.find(connection, turn.session_key, locked=True)) is not None:
        head = found
    else:
        raise lease_lost(turn)
    if known := span(connection, head, turn.advancement_key):
        return duplicate(connection, head, turn, known)
    heads.check_session(connection, head, turn.session_id)
    check_after(connection, head, turn.after_key)
    _end_draft(connection, head, turn)
    if turn.replaces is not None:
        retractions.retract_from(connection, head, require(connection, head, turn.replaces)[0])
    return store(connection, head, turn)


def store(connection: Connection, head: Head, turn: NewTurn) -> Appended:
    key, length = turn.advancement_key, len(turn.records)
    _INSERT.many(
        connection, [(head.id, key, head.head_seq + 1, head.head_seq + length, turn.metadata)]
    )
    head.last_key = key
    head.messages += length
    head.turns += 1
    append(connection, head, turn.nonce, "message", key, turn.records, turn.aborted)
    return Appended(head.id, head.head_seq, head.session_id)


def receipt(turn: NewTurn, outcome: Appended | CommitResult) -> CommitResult:
    if isinstance(outcome, CommitResult):
        return outcome
    conversation, head, session_id = outcome

    def stored() -> list[Entry]:
        after, key = head - len(turn.records), turn.advancement_key
        rows = rows_for(conversation, after, turn.nonce, "message", key, turn.records, turn.aborted)
        return entries.to_entries(rows)

    target = SessionTarget(turn.session_key, session_id, entry_id(head, turn.nonce))
    return CommitResult.committed(target, stored)


def span(connection: Connection, head: Head, key: str) -> Span | None:
    row = _TURN.first(connection, conversation=head.id, key=key)
    return Span(*row) if row else None


def spans(connection: Connection, head: Head, keys: list[str]) -> dict[str, Span]:
    rows = _TURNS.rows(connection, conversation=head.id, keys=array_of(connection, keys))
    return {key: Span(*known) for key, *known in rows}


def require(connection: Connection, head: Head, key: str) -> Span:
    known = span(connection, head, key)
    if known is None:
        raise NotFound(f"{head.session_key!r} has no turn {key!r}. Name one that was committed.")
    return known


def rows_of(connection: Connection, head: Head, known: Span) -> list[Row]:
    after, before = known.first_seq - 1, known.last_seq + 1
    return entries.scan(connection, head.id, after=after, before=before, kinds="all")


def find(connection: Connection, session_key: str, key: str) -> Turn | None:
    head = heads.find(connection, session_key)
    known = span(connection, head, key) if head else None
    if head is None or known is None:
        return None
    stored = entries.to_entries(rows_of(connection, head, known))
    return Turn(key, stored, decode(known.metadata or "{}"))


def duplicate(connection: Connection, head: Head, turn: NewTurn, known: Span) -> CommitResult:
    stored = entries.bodies(connection, head.id, known.first_seq, known.last_seq, revision=1)
    retried = [record.body for record in turn.records]
    differs = not same_messages(stored, retried)
    if differs and not _erased(connection, head, known):
        check_opening(turn, stored)
    current = entries.to_entries(rows_of(connection, head, known))
    return CommitResult("duplicate", differs, current, head.target)


def same_messages(these: Sequence[str], those: Sequence[str]) -> bool:
    """Equal as JSON, where the order of keys means nothing."""

    def canonical(body: str) -> str:
        return json.dumps(decode(body), sort_keys=True)

    return len(these) == len(those) and all(
        this == that or canonical(this) == canonical(that)
        for this, that in zip(these, those, strict=True)
    )


def check_opening(turn: NewTurn, stored: Sequence[str]) -> None:
    """A retry opens with the same input. All of it counts, or a shared system prompt would pass."""

    def opening(bodies: Iterable[str]) -> list[tuple[str, str]]:
        messages = map(decode, bodies)
        first = next(messages)
        inputs = [first, *takewhile(_is_input, messages)] if _is_input(first) else [first]
        return [(role_of(message), text_of(message)) for message in inputs]

    if any(MARKER in body for body in stored):
        return  # erased, as a draft or in a fork's parent, so there is nothing to compare with
    retried = opening(record.body for record in turn.records)
    if any(this != that for this, that in zip(opening(stored), retried, strict=False)):
        raise KeyConflict(turn.session_key, turn.advancement_key)


def check_after(connection: Connection, head: Head, after_key: str | None) -> None:
    """No turn that is still in force may follow the one named, retracted or not."""
    if after_key is None or after_key == head.last_key:
        return
    seen = span(connection, head, after_key)
    if seen is None or entries.exist(connection, head.id, seen.last_seq, entries.END, "messages"):
        raise TurnConflict(head.session_key, after_key, head.last_key)


def lease_lost(turn: NewTurn) -> LeaseLost:
    return LeaseLost(turn.session_key, f"turn {turn.advancement_key!r}")


def remove_draft(connection: Connection, head: Head) -> None:
    for query in _REMOVE_DRAFT:
        query.run(connection, conversation=head.id)


def _end_draft(connection: Connection, head: Head, turn: NewTurn) -> None:
    draft = _DRAFT_TOKEN.first(connection, conversation=head.id, key=turn.advancement_key)
    if turn.token is not None and (draft is None or draft[0] != turn.token):
        raise lease_lost(turn)
    if draft is None:
        return
    if turn.token is None:
        check_opening(
            turn, [row[-1] for row in DRAFT_RECORDS.rows(connection, conversation=head.id)]
        )
    remove_draft(connection, head)


def _erased(connection: Connection, head: Head, known: Span) -> bool:
    return any(
        known.first_seq <= seq <= known.last_seq
        for row in entries.walk(connection, head.id, after=known.last_seq, kinds="erasure")
        for seq in events.of_row(row)["seqs"]
    )


def _is_input(message: Message) -> bool:
    return role_of(message) in ("system", "user")
