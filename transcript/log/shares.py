"""Dividing due indexing among processes, which would otherwise all tokenise the same messages.

A share only puts off `due_at`, which indexing sets anew. It fences nothing: positions do that.
"""

from sqlalchemy import Connection, select, update

from transcript.db.expressions import Now
from transcript.db.schema import consumers
from transcript.log.consumers import is_due
from transcript.log.due import INDEX, KEY_OF

LONGEST = 10_000_000  # microseconds for which a share is kept from others

_c = consumers.c


def take(connection: Connection, limit: int, waited: int, duration: int) -> list[str]:
    """The session keys of the conversations that have waited longest, and that nobody has taken."""
    due = select(_c.conversation_id, KEY_OF).where(_c.name == INDEX, is_due(waited))
    found = connection.execute(
        due.order_by(_c.due_at).limit(limit).with_for_update(skip_locked=True)
    ).all()
    # After a failure, a `due_at` that lies ahead would mean a backoff.
    ours = _c.conversation_id.in_([row[0] for row in found]), _c.name == INDEX, _c.failures == 0
    connection.execute(
        update(consumers).values(due_at=Now() + duration, duration=duration).where(*ours)
    )
    return [key for _, key in found if key is not None]
