"""What running processes tell operators, such as that an engine is quarantined."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import Connection, delete, select, update

from transcript import validation
from transcript.db.backend import Backend
from transcript.db.expressions import Now, Upsert
from transcript.db.schema import notices
from transcript.messages.codec import decode
from transcript.models import Notice, to_datetime
from transcript.redaction.gate import Gate

_KEPT = 24 * 3600 * 1_000_000  # microseconds for which a notice outlasts its process

_n = notices.c


def post(connection: Connection, kind: str, name: str, body: str, live_for: int) -> None:
    connection.execute(delete(notices).where(_n.lease_until < Now() - _KEPT))
    values = {"body": body, "posted_at": Now(), "lease_until": Now() + live_for}
    connection.execute(Upsert(notices, *values).values(kind=kind, name=name, **values))


def renew(connection: Connection, kind: str, name: str, live_for: int) -> None:
    ours = update(notices).where(_n.kind == kind, _n.name == name)
    connection.execute(ours.values(lease_until=Now() + live_for))


def listing(connection: Connection, kind: str) -> list[Notice]:
    rows = connection.execute(
        select(_n.name, _n.body, _n.posted_at, _n.lease_until > Now())
        .where(_n.kind == kind, _n.lease_until >= Now() - _KEPT)
        .order_by(_n.posted_at.desc(), _n.name)
    )
    return [
        Notice(kind, name, decode(body), to_datetime(at), live) for name, body, at, live in rows
    ]


class Notices:
    """`store.notices`. One stays listed for a day after it stops being live."""

    def __init__(self, backend: Backend, gate: Gate) -> None:
        self._backend, self._gate = backend, gate

    async def post(
        self, kind: str, name: str, details: Mapping[str, Any], *, live_for: float
    ) -> None:
        """Post or renew a notice. With `live_for=0` it is withdrawn."""
        names, body = (
            (validation.key(kind, "kind"), validation.key(name, "name")),
            await self._gate.metadata(validation.metadata(details)),
        )
        body, micros = body or "{}", _life(live_for)
        await self._backend.write(post, *names, body, micros, size=len(body))

    async def renew(self, kind: str, name: str, *, live_for: float) -> None:
        """Renew or withdraw a notice and leave its details, which an erasure may have changed."""
        names = validation.key(kind, "kind"), validation.key(name, "name")
        await self._backend.write(renew, *names, _life(live_for))

    async def list(self, kind: str) -> list[Notice]:
        """The notices of one kind, newest first."""
        return await self._backend.read(listing, validation.key(kind, "kind"))


def _life(seconds: float) -> int:
    return validation.micros(seconds, "live_for", may_be_zero=True) or -1
