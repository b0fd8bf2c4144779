"""Reading model calls back."""

from datetime import datetime

from sqlalchemy import Connection, select

from transcript import validation
from transcript.calls import requests
from transcript.db import schema
from transcript.db.backend import Backend
from transcript.errors import NotFound
from transcript.log import heads, time_lookup
from transcript.log.entries import END
from transcript.models import ModelCall, ModelRequest, to_datetime
from transcript.validation import Place

_c = schema.calls.c
_NAMES = tuple(ModelCall.__dataclass_fields__)


class Calls:
    """`store.calls`. An attempt records each call before it is sent, and again when it ends."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    async def request(self, conversation: Place, number: int) -> ModelRequest:
        """Exactly what one call sent, whatever was rewritten or compacted since.

        What was erased is not there, nor is a passage recalled from what was deleted.
        """
        key, number = validation.session_key(conversation), validation.number(number, "number", 1)
        return await self._backend.read(_request, key, number)

    async def number_at(self, conversation: Place, moment: datetime) -> int:
        """The number of the last call started up to a moment, or 0."""
        key, micros = validation.session_key(conversation), validation.moment(moment, "moment")
        return await self._backend.read(time_lookup.CALLS.count, key, micros)

    async def list(
        self, conversation: Place, *, before: int | None = None, limit: int = 100
    ) -> list[ModelCall]:
        """Calls, newest first, from the one before the number given."""
        key = validation.session_key(conversation)
        before = END if before is None else validation.number(before, "before", 1)
        return await self._backend.read(_listing, key, before, validation.limit(limit))


def _listing(connection: Connection, session_key: str, before: int, limit: int) -> list[ModelCall]:
    ours = _c.conversation_id == heads.ID_OF_KEY.scalar_subquery()
    query = select(*_c[_NAMES]).where(ours, _c.number < before).order_by(_c.number.desc())
    calls = [
        ModelCall(*row) for row in connection.execute(query.limit(limit), {"key": session_key})
    ]
    for call in calls:
        call.repairs = str(call.repairs or "").split()
        for name in ("started_at", "ended_at"):
            setattr(call, name, (at := getattr(call, name)) and to_datetime(at))
    return calls


def _request(connection: Connection, session_key: str, number: int) -> ModelRequest:
    head = heads.get(connection, session_key)
    found = _listing(connection, session_key, number + 1, 1)
    if not found or found[0].number != number:
        raise NotFound(f"{session_key!r} has no model call {number}. List its calls for a number.")
    return ModelRequest(found[0], *requests.read(connection, head, number))
