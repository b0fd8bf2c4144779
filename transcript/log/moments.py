"""Finding a time in a conversation, by bisection: entries and calls are numbered without gaps.

Where clocks stepped back there are several places at which the time is passed. It finds one.
"""

from bisect import bisect_right

from sqlalchemy import Column, Connection, bindparam, func, select

from transcript.db.query import Query
from transcript.db.schema import calls, entries
from transcript.log import heads


class _Series:
    def __init__(self, number: Column[int], time: Column[int]) -> None:
        ours = number.table.c.conversation_id == bindparam("conversation")
        self._last = Query(select(func.coalesce(func.max(number), 0)).where(ours))
        self._time = Query(select(time).where(ours, number == bindparam("place")))

    def count(self, connection: Connection, session_key: str, moment: int) -> int:
        """How many there were at a moment, which is the number of the last of them."""
        head = heads.find(connection, session_key)
        if head is None:
            return 0
        last = self._last.rows(connection, conversation=head.id)[0][0]
        return bisect_right(
            range(1, last + 1),
            moment,
            key=lambda place: self._time.rows(connection, conversation=head.id, place=place)[0][0],
        )


ENTRIES = _Series(entries.c.seq, entries.c.created_at)
CALLS = _Series(calls.c.number, calls.c.started_at)
