"""The consumer that makes a provisional summary again.

It exists only while such a summary is live, so that other turns never wake it.
"""

from sqlalchemy import Connection, delete

from transcript.db.expressions import Now, Upsert
from transcript.db.schema import consumers
from transcript.log import lineage
from transcript.log.heads import Head
from transcript.models import Session

SUMMARISER = "summariser"  # the consumer that is due while the live summary is provisional


def restate(connection: Connection, head: Head, live: Session | None = None) -> Session:
    """Call it whenever another summary, or none, has come into use in a locked conversation."""
    live = live or lineage.describe(connection, head, lineage.live(connection, head))
    if live.provisional:
        zeros = dict.fromkeys(("position", "reached", "token", "lease_until", "failures"), 0)
        row = {"conversation_id": head.id, "name": SUMMARISER, "parked": False, "due_at": Now()}
        connection.execute(Upsert(consumers).values(row | zeros))
    else:
        ours = consumers.c.conversation_id == head.id, consumers.c.name == SUMMARISER
        connection.execute(delete(consumers).where(*ours))
    return live
