"""What running processes tell operators, such as that an engine is quarantined."""

from sqlalchemy import Connection, delete, insert, select, update

from transcript.db.expressions import Now
from transcript.db.schema import notices
from transcript.messages.codec import decode
from transcript.models import Notice, to_datetime

_KEPT = 24 * 3600 * 1_000_000  # microseconds for which a notice outlasts its process

_n = notices.c


def post(connection: Connection, kind: str, name: str, body: str, live_for: int) -> None:
    """Post a notice, or renew it. A name is one process's own, so no two race for it."""
    connection.execute(delete(notices).where(_n.live_until < Now() - _KEPT))
    values = {"body": body, "live_until": Now() + live_for}
    renewal = update(notices).values(values).where(_n.kind == kind, _n.name == name)
    if not connection.execute(renewal).rowcount:
        connection.execute(insert(notices).values(kind=kind, name=name, posted_at=Now(), **values))


def renew(connection: Connection, kind: str, name: str, live_for: int) -> None:
    ours = update(notices).where(_n.kind == kind, _n.name == name)
    connection.execute(ours.values(live_until=Now() + live_for))


def listing(connection: Connection, kind: str) -> list[Notice]:
    rows = connection.execute(
        select(_n.name, _n.body, _n.posted_at, _n.live_until > Now())
        .where(_n.kind == kind, _n.live_until >= Now() - _KEPT)
        .order_by(_n.posted_at.desc(), _n.name)
    )
    return [
        Notice(kind, name, decode(body), to_datetime(at), live) for name, body, at, live in rows
    ]
