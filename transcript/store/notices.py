"""Notices from running processes to operators."""

from collections.abc import Mapping
from typing import Any

from transcript.db.backend import Backend
from transcript.log import inputs, notices
from transcript.models import Notice


class Notices:
    """`store.notices`. One stays listed for a day after it stops being live."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    async def post(
        self, kind: str, name: str, details: Mapping[str, Any], *, live_for: float
    ) -> None:
        """Post or renew a notice. With `live_for=0` it is withdrawn."""
        names, body = (inputs.key(kind, "kind"), inputs.key(name, "name")), inputs.metadata(details)
        body, micros = body or "{}", _life(live_for)
        await self._backend.write(notices.post, *names, body, micros, size=len(body))

    async def renew(self, kind: str, name: str, *, live_for: float) -> None:
        """Renew or withdraw a notice and leave its details, which an erasure may have changed."""
        names = inputs.key(kind, "kind"), inputs.key(name, "name")
        await self._backend.write(notices.renew, *names, _life(live_for))

    async def list(self, kind: str) -> list[Notice]:
        """The notices of one kind, newest first."""
        return await self._backend.read(notices.listing, inputs.key(kind, "kind"))


def _life(seconds: float) -> int:
    return inputs.micros(seconds, "live_for", may_be_zero=True) or -1
