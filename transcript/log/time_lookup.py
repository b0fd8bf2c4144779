"""Finding a time in a conversation, by bisection: entries and calls are numbered without gaps.

Where clocks stepped back there are several places at which the time is passed. It finds one.
"""

from bisect import bisect_right

from sqlalchemy import Column, Connection, Select, bindparam, func, literal_column, select

from transcript.db.query import Query
from transcript.db.schema import calls, entries
from transcript.log import heads


class _Series:
    """The time of a place is the earliest of its own and those that `bounds` find for it."""

    def __init__(self, number: Column[int], time: Column[int], *bounds: Select[int]) -> None:
        ours = number.table.c.conversation_id == bindparam("conversation")
        self._last = Query(select(func.coalesce(func.max(number), 0)).where(ours))
        times = select(time, *(bound.scalar_subquery() for bound in bounds))
        self._times = Query(times.where(ours, number == bindparam("place")))

    def count(self, connection: Connection, session_key: str, moment: int) -> int:
        """How many there were at a moment, which is the number of the last of them."""
        head = heads.find(connection, session_key)
        if head is None:
            return 0

        def time_of(place: int) -> int:
            times: list[int | None]
            times = [*self._times.rows(connection, conversation=head.id, place=place)[0]]
            return min(time for time in times if time is not None)

        last = self._last.rows(connection, conversation=head.id)[0][0]
        return bisect_right(range(1, last + 1), moment, key=time_of)


# An import stamps some events with its own time, among messages that keep their old ones.
_next = entries.alias().c
_NEXT_MESSAGE = (
    select(_next.created_at)
    .where(
        _next.conversation_id == bindparam("conversation"),
        _next.seq >= bindparam("place"),
        _next.kind == literal_column("'message'"),
    )
    .order_by(_next.seq)
    .limit(literal_column("1"))
)

ENTRIES = _Series(entries.c.seq, entries.c.created_at, _NEXT_MESSAGE)
CALLS = _Series(calls.c.number, calls.c.started_at)
