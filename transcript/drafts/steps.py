"""Turns under way: durable, outside the log, and written by one attempt at a time.

The token alone keeps two attempts apart. The lease only tells others how long to wait.
"""

from dataclasses import replace
from typing import NamedTuple

from sqlalchemy import BigInteger, Connection, bindparam, insert, select, update

from transcript.calls import requests
from transcript.db.expressions import Now, is_ahead, under
from transcript.db.query import Query
from transcript.db.records import NewTurn, Record
from transcript.db.schema import conversations, draft_messages, drafts
from transcript.errors import Conflict, DraftBusy, NotFound
from transcript.ids import new_nonce
from transcript.log import heads, turns
from transcript.log.heads import Head
from transcript.messages.codec import decode
from transcript.models import CommitResult, Draft, SessionTarget, to_datetime


class Claim(NamedTuple):
    token: int
    lease: int  # microseconds
    interrupt: bool = False


class _State(NamedTuple):
    advancement_key: str
    token: int
    length: int
    after_key: str | None
    replaces: str | None
    metadata: str | None
    running: bool


_ours = drafts.c.conversation_id == bindparam("conversation")
_lease = bindparam("lease", type_=BigInteger)
_leased = {"lease_until": Now() + _lease, "duration": _lease}
RUNNING = is_ahead(drafts.c.lease_until, drafts.c.duration)
_STATE = Query(select(*drafts.c[_State._fields[:-1]], RUNNING).where(_ours))
_given = {column.name: bindparam(column.name, type_=column.type) for column in drafts.c}
_OPEN = Query(insert(drafts).values(_given | _leased))
_HOLD = Query(
    update(drafts)
    .values(token=bindparam("token"), length=bindparam("length"), **_leased)
    .where(_ours)
)
_ADD = Query(insert(draft_messages))


def admit(connection: Connection, turn: NewTurn, claim: Claim) -> NewTurn | CommitResult:
    """Open a draft with this input, or take over the one that an earlier attempt left."""
    at = turn.records[0].created_at
    head = heads.lock(connection, turn.session_key, turn.session_id, create_at=at)
    if known := turns.span(connection, head, turn.advancement_key):
        return replace(turns.duplicate(connection, head, turn, known), differs=False)
    heads.check_session(connection, head, turn.session_id)
    state = _state(connection, head)
    if state and state.advancement_key == turn.advancement_key:
        stored = _as_turn(connection, head, state)
        turns.check_opening(turn, [record.body for record in stored.records])
        return _take(connection, head, state, stored, claim)
    if state and state.running and not claim.interrupt:
        raise DraftBusy(head.session_key, state.advancement_key)
    turns.check_after(connection, head, turn.after_key)
    if turn.replaces is not None and not (state and state.advancement_key == turn.replaces):
        turns.require(connection, head, turn.replaces)
    if state:
        abort_any(connection, head)
    turn = replace(
        turn,
        session_id=head.session_id,
        token=claim.token,
        after_key=None if turn.after_key is None else head.last_key,
    )
    _OPEN.run(
        connection,
        conversation_id=head.id,
        advancement_key=turn.advancement_key,
        token=claim.token,
        lease=claim.lease,
        length=len(turn.records),
        after_key=turn.after_key,
        replaces=turn.replaces,
        metadata=turn.metadata,
    )
    _insert(connection, head, 0, turn.records)
    return turn


def resume(
    connection: Connection, target: SessionTarget, key: str | None, claim: Claim
) -> NewTurn | CommitResult:
    head = heads.lock(connection, target.session_key, target.session_id)
    if key is not None and (ended := turns.find(connection, head.session_key, key)):
        return CommitResult("duplicate", False, ended.entries, head.target)
    heads.check_session(connection, head, target.session_id)
    state = _state(connection, head)
    if state is None or key not in (None, state.advancement_key):
        which = "no draft" if key is None else f"no draft or turn {key!r}"
        raise NotFound(f"{head.session_key!r} has {which} to resume. Start a turn instead.")
    return _take(connection, head, state, _as_turn(connection, head, state), claim)


def add(
    connection: Connection, turn: NewTurn, claim: Claim, position: int, records: list[Record]
) -> None:
    """Store a step and renew the lease. What is at its position already must be the same."""
    head, state = _held(connection, turn)
    if records and position < state.length:
        stored = _as_turn(connection, head, state).records[position : position + len(records)]
        if not turns.same_messages(
            [r.body for r in stored], [r.body for r in records[: len(stored)]]
        ):
            raise Conflict(
                f"Turn {turn.advancement_key!r} holds another message at position {position}. "
                "Resume the draft to see what it holds."
            )
    new = records[state.length - position :]
    _insert(connection, head, state.length, new)
    length = state.length + len(new)
    _HOLD.run(connection, conversation=head.id, token=claim.token, lease=claim.lease, length=length)


def release(connection: Connection, session_key: str, token: int) -> None:
    head = heads.find(connection, session_key, locked=True)
    state = _state(connection, head) if head else None
    if head and state and state.token == token:
        # No token fits now, so a renewal that was under way cannot bring the lease back.
        _HOLD.run(connection, conversation=head.id, token=0, lease=-(1 << 60), length=state.length)


def revoke(connection: Connection, head: Head) -> bool:
    """End the attempt that holds the draft, which then waits. Returns whether one was running."""
    state = _state(connection, head)
    if state:
        release(connection, head.session_key, state.token)
    return bool(state and state.running)


def check(connection: Connection, turn: NewTurn) -> None:
    _held(connection, turn, locked=False)


def abort(connection: Connection, turn: NewTurn) -> CommitResult:
    head = heads.find(connection, turn.session_key, locked=True)
    if head and (known := turns.span(connection, head, turn.advancement_key)):
        return turns.duplicate(connection, head, turn, known)
    return _abort(connection, *_held(connection, turn))


def abort_any(connection: Connection, head: Head) -> None:
    state = _state(connection, head)
    if state and turns.span(connection, head, state.advancement_key):
        # A batched commit of its key can miss a draft admitted just after its snapshot.
        turns.remove_draft(connection, head)
    elif state:
        _abort(connection, head, state)


def discard(connection: Connection, turn: NewTurn) -> None:
    head = heads.find(connection, turn.session_key, locked=True)
    state = _state(connection, head) if head else None
    if head and (state or turns.span(connection, head, turn.advancement_key)):
        _held(connection, turn)
        requests.detach(connection, head, turn.advancement_key)
        turns.remove_draft(connection, head)


def find(connection: Connection, session_key: str) -> Draft | None:
    head = heads.find(connection, session_key)
    state = _state(connection, head) if head else None
    if head is None or state is None:
        return None
    records = _as_turn(connection, head, state).records
    return Draft(
        session_key,
        state.advancement_key,
        [decode(record.body) for record in records],
        decode(state.metadata or "{}"),
        state.replaces,
        bool(state.running),
        to_datetime(records[0].created_at),
        to_datetime(records[-1].created_at),
    )


def listing(connection: Connection, prefix: str, after: str, limit: int) -> list[Draft]:
    # Driven by the drafts, which are few, however many conversations there are.
    key = select(conversations.c.session_key).where(conversations.c.id == drafts.c.conversation_id)
    keys = select(key.scalar_subquery().label("key")).select_from(drafts).subquery().c.key
    found = connection.scalars(
        select(keys).where(under(keys, prefix), keys > after).order_by(keys).limit(limit)
    )
    return [draft for session_key in found.all() if (draft := find(connection, session_key))]


def _state(connection: Connection, head: Head) -> _State | None:
    row = _STATE.first(connection, conversation=head.id)
    return _State(*row) if row else None


def _held(connection: Connection, turn: NewTurn, locked: bool = True) -> tuple[Head, _State]:
    head = heads.find(connection, turn.session_key, locked=locked)
    state = _state(connection, head) if head else None
    if head is None or state is None or state.token != turn.token:
        raise turns.lease_lost(turn)
    return head, state


def _as_turn(connection: Connection, head: Head, state: _State) -> NewTurn:
    records = [Record(*row) for row in turns.DRAFT_RECORDS.rows(connection, conversation=head.id)]
    return NewTurn(
        head.session_key,
        state.advancement_key,
        records,
        new_nonce(),
        state.metadata,
        head.session_id,
        state.after_key,
        state.replaces,
    )


def _take(
    connection: Connection, head: Head, state: _State, turn: NewTurn, claim: Claim
) -> NewTurn:
    if state.running and not claim.interrupt:
        raise DraftBusy(head.session_key, state.advancement_key)
    _HOLD.run(
        connection, conversation=head.id, token=claim.token, lease=claim.lease, length=state.length
    )
    return replace(turn, token=claim.token)


def _abort(connection: Connection, head: Head, state: _State) -> CommitResult:
    """Commit the draft as it stands. It meets no condition and replaces nothing."""
    turn = replace(_as_turn(connection, head, state), aborted=True)
    turns.remove_draft(connection, head)
    return turns.receipt(turn, turns.store(connection, head, turn))


def _insert(connection: Connection, head: Head, start: int, records: list[Record]) -> None:
    if records:
        _ADD.many(connection, [(head.id, i, *record) for i, record in enumerate(records, start)])
