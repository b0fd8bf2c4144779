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
from transcript.db import schema
from transcript.db.expressions import Now
from transcript.db.query import Row
from transcript.db.signals import signal
from transcript.db.steps import Conditions, Delete, Effect, Insert, Step, Update, Values, lookup
from transcript.errors import Conflict
from transcript.log import commit, heads, partials, queue, turns
from transcript.log.commit import NewTurn, held
from transcript.log.heads import Head
from transcript.models import CommitResult, StoredMessage

_LONG_AGO = -(1 << 60)  # microseconds
_d = schema.drafts.c


class Hold(NamedTuple):
    session_key: str
    advancement_key: str
    token: int
    lease: int  # microseconds


class Leaving(NamedTuple):
    session_key: str
    advancement_key: str
    token: int
    lease: int
    unrun: bool


class Addition(Struct):
    session_key: str
    advancement_key: str
    token: int
    lease: int
    position: int
    records: list[StoredMessage]
    final: bool = False

    @property
    def length(self) -> int:
        return self.position + len(self.records)


class Added(NamedTuple):
    found: Row
    steered: bool = False
    stopped: bool = False


class Adding(Step[Any, Any]):
    item = StoredMessage

    def items(self, request: Any) -> Sequence[StoredMessage]:
        records: list[StoredMessage] = request.records
        return records

    def messages(self, head: Any, item: Any, start: Any) -> Insert:
        place = {"conversation_id": head.id, "position": start + item.position}
        own = {name: getattr(item, name) for name in StoredMessage._fields}
        return Insert(schema.draft_messages, place | own)


class Add(Adding):
    """Store a step and renew the lease. What is at its position already must be the same.

    A final one closes the draft to steering, unless a message waits.
    """

    request: type = Addition

    def guard(self, head: Any, asked: Any) -> Conditions:
        ours = {"conversation_id": head.id, "token": asked.token}
        length = lookup(_d.length, ours, ~_d.stopped)
        return [length == asked.position, queue.is_empty(head, queue.WAITS)]

    def effects(self, head: Any, asked: Any, item: Any) -> Sequence[Effect]:
        longer = {"length": asked.length, "closed": asked.final, **leased(asked.lease)}
        return [_changed(head, longer), self.messages(head, item, asked.position)]

    def outcome(self, request: Addition, found: Row) -> Added:
        return Added(found)

    def missed(self, connection: Connection, request: Addition) -> Added:
        head, draft = held(connection, request)
        start, records = request.position, request.records
        if start < draft.length:
            stored = turns.draft_records(connection, head, start)[: len(records)]
            again, records = records[: len(stored)], records[len(stored) :]
            if not turns.same_messages([r.body for r in stored], [r.body for r in again]):
                raise Conflict(
                    f"Turn {draft.advancement_key!r} holds another message at position {start}. "
                    "Resume the draft to see what it holds."
                )
        steered = bool(queue.waiting(connection, head))
        final = request.final and not steered
        rest = replace(request, position=draft.length, records=records, final=final)
        return Added(self.force(connection, rest), steered, bool(draft.stopped))


class Reply(Addition, kw_only=True):
    ending: Ending


class AddReply(Add):
    """A reply ends its call in the same step. It is stored even if the call's start was lost."""

    request = Reply

    def effects(self, head: Any, asked: Any, item: Any) -> Sequence[Effect]:
        return [*super().effects(head, asked, item), ending(head, asked.ending)]


class AddStreamed(AddReply):
    """It also takes the place of the text that its call emitted."""

    def effects(self, head: Any, asked: Any, item: Any) -> Sequence[Effect]:
        emitted = Delete(schema.partials, {"conversation_id": head.id})
        return [*super().effects(head, asked, item), emitted]


class Renew(Step[Hold, Row | None]):
    request, together = Hold, 1000

    def guard(self, head: Any, asked: Any) -> Conditions:
        return [has_token(head, asked)]

    def effects(self, head: Any, asked: Any, item: Any) -> Sequence[Effect]:
        return [_changed(head, leased(asked.lease))]

    def missed(self, connection: Connection, request: Hold) -> Row | None:
        held(connection, request)
        return self.apply(connection, request)


class Release(Step[Leaving, CommitResult | None]):
    """No token fits afterwards, so a renewal that was under way cannot bring the lease back.

    A draft that was stopped has nothing to wait for, and is aborted.
    """

    request, tidies = Leaving, True

    def guard(self, head: Any, asked: Any) -> Conditions:
        return [commit.is_held(head, asked), queue.is_empty(head)]

    def effects(self, head: Any, asked: Any, item: Any) -> Sequence[Effect]:
        return [_changed(head, {"token": 0, "unrun": asked.unrun, **leased(_LONG_AGO)})]

    def outcome(self, request: Leaving, found: Row) -> None:
        return None

    def missed(self, connection: Connection, request: Leaving) -> CommitResult | None:
        head = heads.find(connection, request.session_key, locked=True)
        draft = turns.draft(connection, head)
        if head is None or draft is None or draft.token != request.token:
            return None
        if draft.stopped:
            return commit.abort(connection, head, draft._replace(unrun=request.unrun))
        self.force(connection, request)
        signal(connection, head.session_key)
        return None


ADD, ADD_REPLY, ADD_STREAMED, RENEW, RELEASE = Add(), AddReply(), AddStreamed(), Renew(), Release()


def has_token(head: Any, asked: Any) -> Any:
    return lookup(_d.token, {"conversation_id": head.id}) == asked.token


def revoke(connection: Connection, head: Head) -> bool:
    """End the attempt that holds the draft, which then waits. Returns whether one was running."""
    if draft := turns.draft(connection, head):
        RELEASE.force(connection, Leaving(head.session_key, "", 0, 0, bool(draft.unrun)))
        partials.clear(connection, head)
        signal(connection, head.session_key)
    return bool(draft and draft.running)


def abort(connection: Connection, turn: NewTurn, unrun: bool) -> CommitResult:
    head = heads.find(connection, turn.session_key, locked=True)
    if head and (known := turns.span(connection, head, turn.advancement_key)):
        return turns.duplicate(connection, head, turn.advancement_key, turn.records, known)
    head, draft = held(connection, turn)
    return commit.abort(connection, head, draft._replace(unrun=unrun))


def discard(connection: Connection, turn: NewTurn) -> None:
    head, key = heads.find(connection, turn.session_key, locked=True), turn.advancement_key
    if head and (turns.draft(connection, head) or turns.span(connection, head, key)):
        held(connection, turn)
        requests.detach(connection, head, key)
        for table in (schema.drafts, schema.draft_messages, schema.partials):
            connection.execute(delete(table).where(table.c.conversation_id == head.id))
        queue.put_back(connection, head)
        signal(connection, head.session_key)


def leased(lease: Any) -> dict[str, Any]:
    return {"lease_until": Now() + lease, "duration": lease}


def _changed(head: Any, values: Values) -> Update:
    return Update(schema.drafts, {"conversation_id": head.id}, values)


def change(connection: Connection, head: Head, **values: Any) -> None:
    ours = _d.conversation_id == head.id
    connection.execute(schema.drafts.update().where(ours).values(values))
