"""Beginning a turn: at once where the conversation is free, and otherwise in order of arrival."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace
from sqlalchemy import Connection

from transcript.consumers import state
from transcript.db import schema
from transcript.db.query import Row
from transcript.db.signals import signal
from transcript.db.steps import Conditions, Effect, Insert, Locked, Step, Update, Values, lookup
from transcript.drafts.steps import RELEASE, Adding, Hold, Leaving, change, leased
from transcript.errors import DraftBusy, KeyConflict, LeaseLost, NotFound
from transcript.log import commit, heads, partials, queue, turns
from transcript.log.commit import NewTurn
from transcript.log.heads import Head
from transcript.log.turns import DraftRow
from transcript.models import CommitResult, SessionTarget


class Claim(NewTurn, kw_only=True):
    """A turn's input or, with no records, a wish to resume, whose key may then be empty."""

    lease: int
    interrupt: bool
    waits: bool
    state_owner: str | None
    state_name: str | None
    queued_in: int | None = None  # the id of the conversation in which it took a place

    @property
    def hold(self) -> Hold:
        return Hold(self.session_key, self.advancement_key, self.token or 0, self.lease)


class Admitted(NamedTuple):
    turn: NewTurn
    target: SessionTarget
    state: str | None
    steered: bool = False
    in_doubt: bool = False


class Queued(NamedTuple):
    conversation: int
    joins: str | None = None  # it has no place, and waits for this turn, which has its message


class Admit(Adding):
    """Open a draft with this input, take over the one that an earlier attempt left, or queue."""

    request = Claim

    def is_usual(self, request: Claim) -> bool:
        return bool(request.records) and request.replaces is None and request.queued_in is None

    def guard(self, head: Any, asked: Any) -> Conditions:
        any_draft = lookup(schema.drafts.c.token, {"conversation_id": head.id})
        unqueued = queue.is_empty(head), queue.lacks(head, asked.advancement_key)
        return [*commit.is_new(head, asked), any_draft.is_(None), *unqueued]

    def reads(self, head: Any, asked: Any) -> Values:
        key = {"conversation_id": head.id, "owner": asked.state_owner, "name": asked.state_name}
        return {"state": lookup(schema.state.c.body, key)}

    def effects(self, head: Any, asked: Any, item: Any) -> Sequence[Effect]:
        names = ("advancement_key", "token", "length", "after_key", "replaces", "metadata")
        draft = {"conversation_id": head.id} | {name: getattr(asked, name) for name in names}
        return [Insert(schema.drafts, draft | leased(asked.lease)), self.messages(head, item, 0)]

    def creates(self, asked: Any) -> tuple[Conditions, Values]:
        return commit.first_turn(asked)

    def missed(self, connection: Connection, request: Claim) -> Admitted | Queued | CommitResult:
        claim, key = request, request.advancement_key
        if claim.queued_in is None:
            at = claim.at if claim.records else None
            head = heads.lock(connection, claim.session_key, claim.session_id, create_at=at)
        elif (found := heads.find(connection, claim.session_key, locked=True)) and (
            found.id == claim.queued_in
        ):
            head = found
        else:  # or a message that waited would bring a deleted conversation back
            raise LeaseLost(claim.session_key, f"turn {key!r}")
        start = self._start(connection, head, claim)
        if not isinstance(start, Queued) and queue.leave(connection, head, key):
            signal(connection, head.session_key)
        if isinstance(start, CommitResult):
            start.differs = False
        return start

    def _start(
        self, connection: Connection, head: Head, claim: Claim
    ) -> Admitted | Queued | CommitResult:
        key, draft = claim.advancement_key, turns.draft(connection, head)
        if key and (result := turns.known(connection, head, key, claim.records)):
            return result
        heads.check_session(connection, head, claim.session_id)
        if draft and key in ("", draft.advancement_key):
            return _take_over(connection, head, draft, claim)
        if not claim.records:
            which = f"no draft or turn {key!r}" if key else "no draft"
            raise NotFound(f"{head.session_key!r} has {which} to resume. Start a turn instead.")
        if queue.steering(connection, head, key):  # the turn that takes it is the answer
            if draft is None:
                raise KeyConflict(head.session_key, key)
            if draft.running and claim.waits:
                return Queued(head.id, joins=draft.advancement_key)
            raise DraftBusy(head.session_key, draft.advancement_key)
        places = queue.places(connection, head)
        ahead = draft.advancement_key if draft and draft.running else next(iter(places), key)
        if ahead != key and not claim.interrupt:
            return _queued(connection, head, claim, ahead, key in places)
        turns.check_after(connection, head, claim.after_key)
        if claim.replaces is not None and not (draft and draft.advancement_key == claim.replaces):
            turns.require(connection, head, claim.replaces)
        head = commit.abort_any(connection, head) if draft else head
        claim = replace(claim, after_key=None if claim.after_key is None else head.last_key)
        start = self.outcome(claim, self.force(connection, claim))
        return start._replace(steered=bool(queue.waiting(connection, head)))

    def outcome(self, request: Claim, found: Row) -> Admitted:
        target = heads.target_of(request.session_key, found)
        return Admitted(replace(request, session_id=target.session_id), target, found[-1])


class _KeepPlace(Step[Hold, Row | None]):
    request, together, synced = Hold, 1000, False

    def effects(self, head: Any, asked: Any, item: Any) -> Sequence[Effect]:
        place = {"conversation_id": head.id, "advancement_key": asked.advancement_key}
        return [Update(schema.queue, place, leased(asked.lease))]

    def missed(self, connection: Connection, request: Hold) -> Row | None:
        return heads.under_lock(connection, self, request)


class _Withdraw(Locked[Hold, None]):
    """Give up whatever a claim has gained: its place, or the draft."""

    tidies = True

    def missed(self, connection: Connection, request: Hold) -> None:
        if head := heads.find(connection, request.session_key, locked=True):
            if queue.leave(connection, head, request.advancement_key, request.token):
                signal(connection, head.session_key)
            RELEASE.missed(connection, Leaving(*request, False))


ADMIT, KEEP_PLACE, WITHDRAW = Admit(), _KeepPlace(), _Withdraw()


def _take_over(
    connection: Connection, head: Head, draft: DraftRow, claim: Claim
) -> Admitted | Queued | CommitResult:
    turn, key = commit.as_turn(connection, head, draft), draft.advancement_key
    drafted = [record.body for record in turn.records]
    turns.check_opening(head, key, claim.records, drafted, draft.erased)
    if draft.running and not claim.interrupt:
        # It goes first, or the next turn would abort a draft that is about to be finished.
        placed = claim.advancement_key in queue.places(connection, head)
        return _queued(connection, head, claim, key, placed, first=True)
    if draft.stopped:
        return commit.abort(connection, head, draft)
    change(connection, head, token=claim.token, unrun=False, **leased(claim.lease))
    partials.clear(connection, head)
    if draft.running:
        signal(connection, head.session_key)
    value = None
    if claim.state_owner and claim.state_name:
        value = state.get(connection, head.session_key, claim.state_owner, claim.state_name)
    turn, steered = replace(turn, token=claim.token), bool(queue.waiting(connection, head))
    return Admitted(turn, head.target, value.body if value else None, steered, not draft.unrun)


def _queued(
    connection: Connection, head: Head, claim: Claim, ahead: str, placed: bool, first: bool = False
) -> Queued:
    """A retry shares the place that its key has."""
    if not claim.waits:
        raise DraftBusy(head.session_key, ahead)
    place = {"token": claim.token, **leased(claim.lease)}
    if placed:
        queue.change(connection, head, claim.advancement_key, **place)
    else:
        queue.join(connection, head, claim.advancement_key, first, **place)
    return Queued(head.id)
