"""Whether a lease or a backoff has ended, by a clock that may be set back.

A deadline is stored with its duration. If it lies further ahead than that, the clock went back,
and it counts as past: or a dead holder's lease would last for as long as the jump. Ending a lease
early is safe, since every write checks its token.
"""

from sqlalchemy import ColumnElement, or_

from transcript.db.expressions import Now

_SLACK = 1_000_000  # microseconds by which a clock may be corrected without ending anything


def is_ahead(deadline: ColumnElement[int], duration: ColumnElement[int]) -> ColumnElement[bool]:
    return (deadline - Now()).between(1, duration + _SLACK)


def is_past(
    deadline: ColumnElement[int], duration: ColumnElement[int], by: int = 0
) -> ColumnElement[bool]:
    """It says that there is a deadline, so that an index of those that have one serves."""
    return deadline.is_not(None) & or_(deadline <= Now() - by, deadline > Now() + duration + _SLACK)
