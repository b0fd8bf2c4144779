"""Drafts as callers see them: admit or resume one, and get the attempt that may write to it."""

import asyncio
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any

from msgspec.structs import astuple
from sqlalchemy import Connection, select

from transcript import validation
from transcript.calls.recorder import LastCalls
from transcript.db.backend import Backend
from transcript.db.expressions import under
from transcript.db.schema import conversations, drafts
from transcript.drafts.attempt import Attempt, Meanwhile
from transcript.drafts.steps import ADMIT, RELEASE, RENEW, Claim
from transcript.ids import new_nonce
from transcript.leases import LEASE, Renewals
from transcript.log import heads, turns
from transcript.log.commit import NewTurn, new_turn
from transcript.messages.codec import decode
from transcript.models import Draft, to_datetime
from transcript.validation import Place
from transcript.windows.window import Windows


class Drafts:
    """`store.drafts`. A conversation has at most one draft, which readers do not see."""

    def __init__(self, backend: Backend, windows: Windows) -> None:
        self._backend, self._windows = backend, windows
        self._renewals, self._last_calls = Renewals(backend, RENEW), LastCalls()

    async def admit(
        self,
        conversation: Place,
        messages: Iterable[Any],
        *,
        advancement_key: str,
        after_key: str | None = None,
        replaces: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        pinned: Collection[int] = (),
        lease: float = LEASE,
        interrupt: bool = False,
        with_state: tuple[str, str] | None = None,
        meanwhile: Meanwhile | None = None,
    ) -> Attempt:
        """Store a turn's input, or take up the draft that an earlier attempt left under its key.

        A draft whose lease is running raises `DraftBusy`, unless `interrupt` is set. One under
        another key is then aborted into the log first. `with_state` names an owner and a value of
        its state, which the same round trip reads into `attempt.state`. `meanwhile` may be called
        with the input or a step as that goes to disk, to put the wait to use.
        """
        turn = new_turn(
            conversation, messages, advancement_key, after_key, replaces, metadata, pinned
        )
        return await self._claim(turn, lease, interrupt, with_state, meanwhile)

    async def resume(
        self,
        conversation: Place,
        *,
        advancement_key: str | None = None,
        lease: float = LEASE,
        interrupt: bool = False,
        with_state: tuple[str, str] | None = None,
        meanwhile: Meanwhile | None = None,
    ) -> Attempt:
        """Take up the conversation's draft without knowing its input."""
        target, key = validation.target(conversation), validation.optional_key(advancement_key)
        turn = NewTurn(target.session_key, key or "", [], 0, session_id=target.session_id)
        return await self._claim(turn, lease, interrupt, with_state, meanwhile)

    async def get(self, conversation: Place) -> Draft | None:
        """The conversation's draft, if it has one. Looking takes no lease."""
        return await self._backend.read(find, validation.session_key(conversation))

    async def list(self, *, prefix: str = "", after: str = "", limit: int = 100) -> list[Draft]:
        """Drafts in the order of their session keys, from the one that follows `after`."""
        after = validation.key(after, "session key", may_be_empty=True)
        prefix, limit = validation.prefix(prefix), validation.limit(limit)
        return await self._backend.read(_listing, prefix, after, limit)

    async def _claim(
        self,
        turn: NewTurn,
        lease: float,
        interrupt: bool,
        with_state: tuple[str, str] | None,
        meanwhile: Meanwhile | None,
    ) -> Attempt:
        owner, name = validation.state_name(with_state)
        turn.token, micros = new_nonce(), validation.micros(lease, "lease")
        claim = Claim(
            *astuple(turn),
            lease=micros,
            interrupt=bool(interrupt),
            state_owner=owner,
            state_name=name,
        )
        try:
            start = await self._backend.step(
                ADMIT, claim, turn.weight, None, meanwhile and partial(meanwhile, turn.records)
            )
        except asyncio.CancelledError:  # or a retry would be turned away by its own lease
            self._backend.step_unawaited(RELEASE, claim.hold)
            raise
        return Attempt(self, start, micros, meanwhile)


def find(connection: Connection, session_key: str) -> Draft | None:
    head = heads.find(connection, session_key)
    if head is None or (draft := turns.draft(connection, head)) is None:
        return None
    records = turns.draft_records(connection, head)
    return Draft(
        session_key,
        draft.advancement_key,
        [decode(record.body) for record in records],
        decode(draft.metadata or "{}"),
        draft.replaces,
        bool(draft.running),
        to_datetime(records[0].created_at),
        to_datetime(records[-1].created_at),
    )


def _listing(connection: Connection, prefix: str, after: str, limit: int) -> list[Draft]:
    # Driven by the drafts, which are few, however many conversations there are.
    key = select(conversations.c.session_key).where(conversations.c.id == drafts.c.conversation_id)
    keys = select(key.scalar_subquery().label("key")).select_from(drafts).subquery().c.key
    found = connection.scalars(
        select(keys).where(under(keys, prefix), keys > after).order_by(keys).limit(limit)
    )
    return [draft for session_key in found.all() if (draft := find(connection, session_key))]
