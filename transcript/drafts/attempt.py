"""Drafts as callers see them: admit or resume one, and get the attempt that may write to it."""

import asyncio
from collections.abc import Callable, Collection, Coroutine, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

from sqlalchemy import Connection

from transcript import validation
from transcript.db.backend import Backend
from transcript.db.records import NewTurn, Record, size_of, weight
from transcript.drafts import steps
from transcript.drafts.steps import Claim
from transcript.ids import new_nonce
from transcript.leases import LEASE, Leases, renewing
from transcript.log import turns
from transcript.log.commit import commit, new_turn
from transcript.messages.codec import decode
from transcript.models import CommitResult, Draft, Message
from transcript.validation import Place

Also = Callable[[Connection], None] | None


class Attempt:
    """One try at a turn. Once another takes the draft over, its writes raise `LeaseLost`.

    `result` is set when the turn is in the log, which it may be from the start.
    """

    def __init__(
        self, backend: Backend, leases: Leases, claim: Claim, start: NewTurn | CommitResult
    ) -> None:
        self._backend, self._leases, self._claim = backend, leases, claim
        self._order = asyncio.Lock()
        self.result: CommitResult | None = None
        if isinstance(start, CommitResult):
            self.result = start
            key = start.entries[0].advancement_key or ""
            start = NewTurn(start.target.session_key, key, [], 0)
        self._turn = replace(start, records=start.records.copy())
        self.session_key: str = start.session_key
        self.advancement_key: str = start.advancement_key
        self.replaces: str | None = start.replaces

    @property
    def records(self) -> Sequence[Record]:
        """The draft's messages as they are stored."""
        return self._turn.records

    @property
    def messages(self) -> list[Message]:
        """The turn so far or, once it has ended, as the log holds it."""
        if self.result is not None:
            return self.result.messages
        return [decode(record.body) for record in self._turn.records]

    async def add(
        self, messages: Iterable[Any], *, position: int | None = None, pinned: Collection[int] = ()
    ) -> None:
        """Store a step durably, by default at the end. The same step there again is a no-op."""
        await self._carry(validation.records(messages, pinned), position, None)

    async def _carry(self, step: list[Record], position: int | None, also: Also) -> None:
        # Cancelling the caller must not leave a step stored that this attempt does not know of.
        await self._backend.carry(weight(step), partial(self._add, step, position, also))

    async def _add(self, step: list[Record], position: int | None, also: Also) -> None:
        def add(connection: Connection, start: int) -> None:
            steps.add(connection, self._turn, self._claim, start, step)
            if also:
                also(connection)

        async with self._order:
            records = self._open().records
            start = len(records) if position is None else position
            validation.number(start, "position", 0, len(records))
            new = step[len(records) - start :]
            _check_size(records + new)
            await self._backend.write(add, start)
            records += new

    async def renew(self) -> None:
        """Extend the lease. Adding a step does so too."""
        await self._backend.write(steps.add, self._open(), self._claim, 0, [])

    async def check(self) -> None:
        """Raise `LeaseLost` if the draft was taken over, ended or erased from. It only reads."""
        await self._backend.read(steps.check, self._open(), snapshot=False)

    def renewing(self) -> AbstractContextManager[None]:
        """Keep the lease for the length of a `with` block."""
        return renewing(self.renew, self._claim.lease / 1e6)

    async def release(self) -> None:
        """End this attempt, and leave the draft for the next."""
        if self.result is None:
            key, token = self.session_key, self._claim.token
            release = partial(self._backend.write, steps.release, key, token)
            await self._leases.give_back(key, release)

    async def commit(self, last_step: Iterable[Any] | None = None) -> CommitResult:
        """Move the draft into the log, with `last_step` if given, in one transaction."""
        step = [] if last_step is None else validation.records(last_step)
        async with self._order:
            if self.result is None:
                turn = replace(self._turn, records=self._turn.records + step)
                _check_size(turn.records)
                self.result = await commit(self._backend, turn)
            return self.result

    async def abort(self) -> CommitResult:
        """Commit the draft as it stands, marked aborted."""
        async with self._order:
            if self.result is None:
                self.result = await self._backend.write(steps.abort, self._turn)
            return self.result

    async def discard(self) -> None:
        """Drop the draft. Nothing of it reaches the log, and its key is free again."""
        async with self._order:
            await self._backend.write(steps.discard, self._open())

    def _open(self) -> NewTurn:
        if self.result is not None:
            raise turns.lease_lost(self._turn)
        return self._turn


async def add_with(attempt: Attempt, messages: Iterable[Any], also: Also) -> None:
    """Add a step and run `also` in one transaction, so that a reply and its call share a sync."""
    await attempt._carry(validation.records(messages), None, also)


def _check_size(records: list[Record]) -> None:
    validation.check_turn_size(len(records), size_of(records))


class Drafts:
    """`store.drafts`. A conversation has at most one draft, which readers do not see."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._leases = backend, Leases(backend)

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
    ) -> Attempt:
        """Store a turn's input, or take up the draft that an earlier attempt left under its key.

        A draft whose lease is running raises `DraftBusy`, unless `interrupt` is set. One under
        another key is then aborted into the log first.
        """
        turn = new_turn(
            conversation, messages, advancement_key, after_key, replaces, metadata, pinned
        )
        return await self._claim(
            turn.session_key,
            lease,
            interrupt,
            lambda claim: self._backend.write(steps.admit, turn, claim, size=turn.weight),
        )

    async def resume(
        self,
        conversation: Place,
        *,
        advancement_key: str | None = None,
        lease: float = LEASE,
        interrupt: bool = False,
    ) -> Attempt:
        """Take up the conversation's draft without knowing its input."""
        target, key = validation.target(conversation), validation.optional_key(advancement_key)
        return await self._claim(
            target.session_key,
            lease,
            interrupt,
            lambda claim: self._backend.write(steps.resume, target, key, claim),
        )

    async def get(self, conversation: Place) -> Draft | None:
        """The conversation's draft, if it has one. Looking takes no lease."""
        return await self._backend.read(steps.find, validation.session_key(conversation))

    async def list(self, *, prefix: str = "", after: str = "", limit: int = 100) -> list[Draft]:
        """Drafts in the order of their session keys, from the one that follows `after`."""
        return await self._backend.read(
            steps.listing,
            validation.prefix(prefix),
            validation.key(after, "session key", may_be_empty=True),
            validation.limit(limit),
        )

    async def _claim(
        self,
        session_key: str,
        lease: float,
        interrupt: bool,
        write: Callable[[Claim], Coroutine[Any, Any, NewTurn | CommitResult]],
    ) -> Attempt:
        claim = Claim(new_nonce(), validation.micros(lease, "lease"), bool(interrupt))
        start = await self._leases.take(
            session_key,
            partial(write, claim),
            partial(self._backend.write, steps.release, session_key, claim.token),
        )
        return Attempt(self._backend, self._leases, claim, start)
