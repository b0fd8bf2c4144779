"""What people do to a turn while it runs: add a message to it, or stop it."""

from typing import Any, NamedTuple

from msgspec.structs import replace
from sqlalchemy import Connection, select

from transcript.db.schema import drafts
from transcript.db.signals import signal
from transcript.db.steps import Locked
from transcript.drafts import steps
from transcript.drafts.steps import ADD, Addition
from transcript.log import commit, heads, queue, turns
from transcript.models import StoredMessage


class Message(NamedTuple):
    session_key: str
    advancement_key: str
    record: StoredMessage


class _Steer(Locked[Any, Any]):
    def missed(self, connection: Connection, request: Message) -> bool:
        key, records = request.advancement_key, [request.record]
        head = heads.find(connection, request.session_key, locked=True)
        if head is None:
            return False
        if turns.known(connection, head, key, records) or queue.steering(connection, head, key):
            return True
        draft = turns.draft(connection, head)
        if draft is None or not draft.running or draft.closed or draft.stopped:
            return False
        if key in (draft.advancement_key, *queue.places(connection, head)):
            return False  # it is a turn's input, and that turn may yet need its retry
        queue.join(connection, head, key, body=request.record.body)
        return True


class _Take(Locked[Any, Any]):
    """Add the messages that wait to the draft. Gives all that follows the asker's copy."""

    def missed(self, connection: Connection, request: Addition) -> tuple[list[StoredMessage], bool]:
        head, draft = commit.held(connection, request)
        if not draft.stopped and (waiting := queue.waiting(connection, head)):
            records = [*map(queue.as_record, waiting)]
            ADD.force(connection, replace(request, position=draft.length, records=records))
            for position, each in enumerate(waiting, draft.length):
                queue.change(connection, head, each.advancement_key, position=position)
            if any(each.erased for each in waiting):
                steps.change(connection, head, erased=True)
        return turns.draft_records(connection, head, request.position), bool(draft.stopped)


STEER, TAKE = _Steer(), _Take()


def stop(connection: Connection, session_key: str, key: str | None) -> tuple[str, int] | None:
    """Returns the turn's key, and the end of a lease that its holder renews if it is alive."""
    head = heads.find(connection, session_key, locked=True)
    draft = turns.draft(connection, head)
    if head is None or draft is None or key not in (None, draft.advancement_key):
        return None
    if not draft.running:
        commit.abort(connection, head, draft._replace(stopped=True))
        return draft.advancement_key, 0
    steps.change(connection, head, stopped=True)
    signal(connection, session_key)
    until = select(drafts.c.lease_until).where(drafts.c.conversation_id == head.id)
    return draft.advancement_key, connection.scalar(until)
