"""Finding a time in a conversation, by bisection: entries and calls are numbered without gaps.

Where clocks stepped back there are several places at which the time is passed. It finds one.
"""

from bisect import bisect_right

from sqlalchemy import (
    BigInteger,
    Column,
    Connection,
    Select,
    bindparam,
    func,
    literal_column,
    select,
)

from transcript.db.query import Query
from transcript.db.schema import calls, entries
from transcript.log import heads


class _Series:
    """The time of a place is its own, held between the two that any `bounds` find for it."""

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
            own, *bounds = self._times.rows(connection, conversation=head.id, place=place)[0]
            floor, ceiling = bounds or (None, None)
            time: int = own if floor is None else max(own, floor)
            return time if ceiling is None else min(time, ceiling)

        last = self._last.rows(connection, conversation=head.id)[0][0]
        return bisect_right(range(1, last + 1), moment, key=time_of)


def _nearest_message(*, later: bool) -> Select[int]:
    """The time of the message at a place, or else of the first on one side of it."""
    other, place = entries.alias().c, bindparam("place", type_=BigInteger)
    return (
        select(other.created_at)
        .where(
            other.conversation_id == bindparam("conversation"),
            other.seq >= place if later else other.seq <= place,
            other.kind == literal_column("'message'"),
        )
        .order_by(other.seq if later else other.seq.desc())
        .limit(literal_column("1"))
    )


# Only messages are in order of time. An import puts a turn's notes after the whole turn, and stamps
# some events with its own time.
ENTRIES = _Series(
    entries.c.seq, entries.c.created_at, _nearest_message(later=False), _nearest_message(later=True)
)
CALLS = _Series(calls.c.number, calls.c.started_at)
