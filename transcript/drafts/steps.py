"""The writes of a draft. Each checks its attempt's token, which alone keeps two attempts apart.

The lease only tells others how long to wait.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, delete

from transcript.calls import requests
from transcript.calls.steps import Ending, ending
from transcript.consumers import state
from transcript.db import schema
from transcript.db.expressions import Now
from transcript.db.query import Row
from transcript.db.steps import Conditions, Effect, Insert, Step, Update, Values, lookup
from transcript.errors import Conflict, DraftBusy, NotFound
from transcript.log import commit, heads, turns
from transcript.log.commit import NewTurn
from transcript.log.heads import Head
from transcript.log.turns import DraftRow
from transcript.models import CommitResult, SessionTarget, StoredMessage

_LONG_AGO = -(1 << 60)  # microseconds


class Hold(NamedTuple):
    session_key: str
    advancement_key: str
    token: int
    lease: int  # microseconds


class Claim(NewTurn, kw_only=True):
    """A turn's input or, with no records, a wish to resume, whose key may then be empty."""

    lease: int
    interrupt: bool
    state_owner: str | None
    state_name: str | None

    @property
    def hold(self) -> Hold:
        return Hold(self.session_key, self.advancement_key, self.token or 0, self.lease)


class Admitted(NamedTuple):
    turn: NewTurn
    target: SessionTarget
    state: str | None


class Addition(Struct):
    session_key: str
    advancement_key: str
    token: int
    lease: int
    position: int
    records: list[StoredMessage]

    @property
    def length(self) -> int:
        return self.position + len(self.records)


class _Adding(Step[Any, Any]):
    item = StoredMessage

    def items(self, request: Any) -> Sequence[StoredMessage]:
        records: list[StoredMessage] = request.records
        return records

    def messages(self, head: Any, item: Any, start: Any) -> Insert:
        place = {"conversation_id": head.id, "position": start + item.position}
        own = {name: getattr(item, name) for name in StoredMessage._fields}
        return Insert(schema.draft_messages, place | own)


class Admit(_Adding):
    """Open a draft with this input, or take over the one that an earlier attempt left."""

    request = Claim

    def is_usual(self, request: Claim) -> bool:
        return bool(request.records) and request.replaces is None

    def guard(self, head: Any, asked: Any) -> Conditions:
        any_draft = lookup(schema.drafts.c.token, {"conversation_id": head.id})
        return [*commit.is_new(head, asked), any_draft.is_(None)]

    def reads(self, head: Any, asked: Any) -> Values:
        key = {"conversation_id": head.id, "owner": asked.state_owner, "name": asked.state_name}
        return {"state": lookup(schema.state.c.body, key)}

    def effects(self, head: Any, asked: Any, item: Any) -> Sequence[Effect]:
        names = ("advancement_key", "token", "length", "after_key", "replaces", "metadata")
        draft = {"conversation_id": head.id} | {name: getattr(asked, name) for name in names}
        return [Insert(schema.drafts, draft | _leased(asked.lease)), self.messages(head, item, 0)]

    def creates(self, asked: Any) -> tuple[Conditions, Values]:
        return commit.first_turn(asked)

    def missed(self, connection: Connection, request: Claim) -> Admitted | CommitResult:
        claim, key = request, request.advancement_key
        at = claim.at if claim.records else None
        head = heads.lock(connection, claim.session_key, claim.session_id, create_at=at)
        if key and (known := turns.span(connection, head, key)):
            result = turns.duplicate(connection, head, key, claim.records, known)
            result.differs = False
            return result
        heads.check_session(connection, head, claim.session_id)
        draft = turns.draft(connection, head)
        if draft and key in ("", draft.advancement_key):
            return _take_over(connection, head, draft, claim)
        if not claim.records:
            which = f"no draft or turn {key!r}" if key else "no draft"
            raise NotFound(f"{head.session_key!r} has {which} to resume. Start a turn instead.")
        if draft and draft.running and not claim.interrupt:
            raise DraftBusy(head.session_key, draft.advancement_key)
        turns.check_after(connection, head, claim.after_key)
        if claim.replaces is not None and not (draft and draft.advancement_key == claim.replaces):
            turns.require(connection, head, claim.replaces)
        head = commit.abort_any(connection, head) if draft else head
        after_key = None if claim.after_key is None else head.last_key
        claim = replace(claim, session_id=None, after_key=after_key)
        found = self.apply(connection, claim)
        assert found is not None
        return self.outcome(claim, found)

    def outcome(self, request: Claim, found: Row) -> Admitted:
        target = heads.target_of(request.session_key, found)
        return Admitted(replace(request, session_id=target.session_id), target, found[-1])


def _take_over(connection: Connection, head: Head, draft: DraftRow, claim: Claim) -> Admitted:
    turn, key = commit.as_turn(connection, head, draft), draft.advancement_key
    drafted = [record.body for record in turn.records]
    turns.check_opening(head, key, claim.records, drafted, draft.erased)
    if draft.running and not claim.interrupt:
        raise DraftBusy(head.session_key, key)
    _set(connection, head, token=claim.token, **_leased(claim.lease))
    value = None
    if claim.state_owner and claim.state_name:
        value = state.get(connection, head.session_key, claim.state_owner, claim.state_name)
    return Admitted(replace(turn, token=claim.token), head.target, value.body if value else None)


class Add(_Adding):
    """Store a step and renew the lease. What is at its position already must be the same."""

    request: type = Addition

    def guard(self, head: Any, asked: Any) -> Conditions:
        ours = {"conversation_id": head.id, "token": asked.token}
        return [lookup(schema.drafts.c.length, ours) == asked.position]

    def effects(self, head: Any, asked: Any, item: Any) -> Sequence[Effect]:
        longer = {"length": asked.length, **_leased(asked.lease)}
        return [_change(head, longer), self.messages(head, item, asked.position)]

    def missed(self, connection: Connection, request: Addition) -> Row | None:
        head, draft = held(connection, request)
        start, records = request.position, request.records
        if start < draft.length:
            stored = turns.draft_records(connection, head)[start : start + len(records)]
            again, records = records[: len(stored)], records[len(stored) :]
            if not turns.same_messages([r.body for r in stored], [r.body for r in again]):
                raise Conflict(
                    f"Turn {draft.advancement_key!r} holds another message at position {start}. "
                    "Resume the draft to see what it holds."
                )
        return self.apply(connection, replace(request, position=draft.length, records=records))


class Reply(Addition):
    ending: Ending


class AddReply(Add):
    """A reply ends its call in the same step. It is stored even if the call's start was lost."""

    request = Reply

    def effects(self, head: Any, asked: Any, item: Any) -> Sequence[Effect]:
        return [*super().effects(head, asked, item), ending(head, asked.ending)]


class Renew(Step[Hold, Row | None]):
    request, together = Hold, 1000

    def guard(self, head: Any, asked: Any) -> Conditions:
        return [lookup(schema.drafts.c.token, {"conversation_id": head.id}) == asked.token]

    def effects(self, head: Any, asked: Any, item: Any) -> Sequence[Effect]:
        return [_change(head, _leased(asked.lease))]

    def missed(self, connection: Connection, request: Hold) -> Row | None:
        held(connection, request)
        return self.apply(connection, request)


class Release(Renew):
    """No token fits afterwards, so a renewal that was under way cannot bring the lease back."""

    tidies = True

    def effects(self, head: Any, asked: Any, item: Any) -> Sequence[Effect]:
        return [_change(head, {"token": 0, **_leased(_LONG_AGO)})]

    def missed(self, connection: Connection, request: Hold) -> Row | None:
        return heads.under_lock(connection, self, request)


ADMIT, ADD, ADD_REPLY, RENEW, RELEASE = Admit(), Add(), AddReply(), Renew(), Release()


def held(connection: Connection, hold: Any, locked: bool = True) -> tuple[Head, DraftRow]:
    head = heads.find(connection, hold.session_key, locked=locked)
    draft = turns.draft(connection, head)
    if head is None or draft is None or draft.token != hold.token:
        raise commit.lease_lost(hold)
    return head, draft


def revoke(connection: Connection, head: Head) -> bool:
    """End the attempt that holds the draft, which then waits. Returns whether one was running."""
    draft = turns.draft(connection, head)
    if draft:
        RELEASE.apply(connection, Hold(head.session_key, draft.advancement_key, draft.token, 0))
    return bool(draft and draft.running)


def abort(connection: Connection, turn: NewTurn) -> CommitResult:
    head = heads.find(connection, turn.session_key, locked=True)
    if head and (known := turns.span(connection, head, turn.advancement_key)):
        return turns.duplicate(connection, head, turn.advancement_key, turn.records, known)
    return commit.abort(connection, *held(connection, turn))


def discard(connection: Connection, turn: NewTurn) -> None:
    head, key = heads.find(connection, turn.session_key, locked=True), turn.advancement_key
    if head and (turns.draft(connection, head) or turns.span(connection, head, key)):
        held(connection, turn)
        requests.detach(connection, head, key)
        for table in (schema.drafts, schema.draft_messages):
            connection.execute(delete(table).where(table.c.conversation_id == head.id))


def _leased(lease: Any) -> dict[str, Any]:
    return {"lease_until": Now() + lease, "duration": lease}


def _change(head: Any, values: Values) -> Update:
    return Update(schema.drafts, {"conversation_id": head.id}, values)


def _set(connection: Connection, head: Head, **values: Any) -> None:
    ours = schema.drafts.c.conversation_id == head.id
    connection.execute(schema.drafts.update().where(ours).values(values))
