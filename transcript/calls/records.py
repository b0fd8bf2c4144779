"""Reading model calls back."""

from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, and_, select

from transcript import validation
from transcript.calls import requests, usage
from transcript.calls.usage import Order, UsageReport
from transcript.db import schema
from transcript.db.backend import Backend
from transcript.errors import InvalidInput, NotFound
from transcript.log import entries, heads, time_lookup, turns
from transcript.log.entries import END
from transcript.log.heads import Head
from transcript.log.scopes import Scope
from transcript.messages.codec import decode
from transcript.models import ModelCall, ModelRequest, Returned, to_datetime, to_micros
from transcript.validation import Place

_c, _e, _m = schema.calls.c, schema.entries.c, schema.draft_messages.c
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

    async def reply(self, conversation: Place, number: int) -> list[Returned]:
        """What one call returned, before any rewrite, whether its turn is committed or a draft.

        It is empty if the call failed or has not ended, or if its turn was discarded.
        """
        key, number = validation.session_key(conversation), validation.number(number, "number", 1)
        return await self._backend.read(_reply, key, number)

    async def usage(
        self,
        conversation: Place | None = None,
        *,
        prefix: str = "",
        since: datetime | None = None,
        until: datetime | None = None,
        sort: Order | None = None,
        limit: int = 100,
    ) -> UsageReport:
        """Tokens and cost by conversation, model and day, in one conversation or under a prefix.

        It reads the calls that started from `since` and before `until`. `sort` puts the greatest
        first, or names in order. Without it, days are in order and the rest go by tokens.
        `limit` is the most conversations to list.
        """
        if sort not in (None, *usage.ORDERS):
            raise InvalidInput(f"sort is not known. Pass one of {', '.join(usage.ORDERS)}.")
        if conversation is not None and prefix:
            raise InvalidInput("Name a conversation or a prefix, not both.")
        key = None if conversation is None else validation.session_key(conversation)
        start = None if since is None else validation.moment(since, "since")
        end = None if until is None else validation.moment(until, "until")
        if start is not None and end is not None and end <= start:
            raise InvalidInput("The period ends before it begins. Pass a later until.")
        scope = Scope(key, validation.prefix(prefix))
        return await usage.report(self._backend, scope, start, end, sort, validation.limit(limit))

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


def _call(connection: Connection, session_key: str, number: int) -> tuple[Head, ModelCall]:
    head = heads.get(connection, session_key)
    found = _listing(connection, session_key, number + 1, 1)
    if not found or found[0].number != number:
        raise NotFound(f"{session_key!r} has no model call {number}. List its calls for a number.")
    return head, found[0]


def _request(connection: Connection, session_key: str, number: int) -> ModelRequest:
    return requests.read(connection, *_call(connection, session_key, number))


def _reply(connection: Connection, session_key: str, number: int) -> list[Returned]:
    """One process stamps a call's start, then its reply, then its end."""
    head, call = _call(connection, session_key, number)
    if call.error or call.ended_at is None:
        return []
    period = to_micros(call.started_at), to_micros(call.ended_at)

    def during(row: Any) -> ColumnElement[bool]:
        ours = row.conversation_id == head.id
        return and_(ours, row.role == "assistant", row.created_at.between(*period))

    if (span := turns.span(connection, head, call.advancement_key)) is None:
        steps = select(_m.body, _m.position).where(during(_m)).order_by(_m.position)
        return [Returned(decode(body), at, None) for body, at in connection.execute(steps)]
    seqs = select(_e.seq).where(during(_e), _e.seq.between(span.first_seq, span.last_seq))
    return [
        Returned(decode(body), seq - span.first_seq, seq)
        for seq in connection.scalars(seqs.order_by(_e.seq)).all()
        for body in entries.bodies(connection, head.id, seq, seq, 1)
    ]
