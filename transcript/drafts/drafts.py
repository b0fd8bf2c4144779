"""Drafts as callers see them: admit or resume one, and get the attempt that may write to it."""

import asyncio
import math
from collections.abc import AsyncIterator, Collection, Iterable, Mapping
from functools import partial
from typing import Any

from msgspec.structs import astuple, replace

from transcript import validation
from transcript.calls.recorder import LastCalls
from transcript.db.backend import Backend
from transcript.drafts import looks, steering, watching
from transcript.drafts.admission import ADMIT, KEEP_PLACE, WITHDRAW, Admitted, Claim, Queued
from transcript.drafts.attempt import Attempt, Meanwhile
from transcript.drafts.emitting import Emitters
from transcript.drafts.lookout import Lookout
from transcript.drafts.steps import RENEW
from transcript.errors import InvalidMessage
from transcript.ids import new_nonce
from transcript.leases import LEASE, Renewals
from transcript.log import turns
from transcript.log.commit import NewTurn, new_turn
from transcript.messages import links_of
from transcript.messages.codec import decode
from transcript.models import CommitResult, Draft
from transcript.redaction.gate import Gate
from transcript.validation import Place
from transcript.windows.window import Windows


class Drafts:
    """`store.drafts`. A conversation has at most one draft, which readers of the log do not see."""

    def __init__(self, backend: Backend, windows: Windows, gate: Gate) -> None:
        self._backend, self._windows, self._gate = backend, windows, gate
        self._renewals, self._places = Renewals(backend, RENEW), Renewals(backend, KEEP_PLACE)
        self._last_calls, self._emitters = LastCalls(), Emitters(backend, gate.redactor)
        self._holders = Lookout(backend, looks.statuses, 0.25, math.inf)
        # No signal tells that a lease has lapsed. A file is cheaper to ask than a server.
        self._waiters = Lookout(backend, looks.lines, 0.03 if backend.path else 0.25, 1)
        self._watchers = Lookout(backend, looks.progress, 0.1)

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
        wait: float = 0,
        with_state: tuple[str, str] | None = None,
        meanwhile: Meanwhile | None = None,
    ) -> Attempt:
        """Store a turn's input, or take up the draft that an earlier attempt left under its key.

        Behind a running draft it queues for up to `wait` seconds and then raises `DraftBusy`,
        unless `interrupt` is set. A draft under another key is aborted into the log first.
        `with_state` names an owner and a value of its state, which the same round trip reads into
        `attempt.state`. `meanwhile` may be called with the input or a step as that goes to disk,
        to put the wait to use.
        """
        turn = new_turn(
            conversation, messages, advancement_key, after_key, replaces, metadata, pinned
        )
        await self._gate.turn(turn)
        return await self._claim(turn, lease, interrupt, wait, with_state, meanwhile)

    async def resume(
        self,
        conversation: Place,
        *,
        advancement_key: str | None = None,
        lease: float = LEASE,
        interrupt: bool = False,
        wait: float = 0,
        with_state: tuple[str, str] | None = None,
        meanwhile: Meanwhile | None = None,
    ) -> Attempt:
        """Take up the conversation's draft without knowing its input."""
        target, key = validation.target(conversation), validation.optional_key(advancement_key)
        turn = NewTurn(target.session_key, key or "", [], 0, session_id=target.session_id)
        return await self._claim(turn, lease, interrupt, wait, with_state, meanwhile)

    async def get(self, conversation: Place) -> Draft | None:
        """The conversation's draft, if it has one. Looking takes no lease."""
        return await self._backend.read(watching.find, validation.session_key(conversation))

    def watch(self, conversation: Place) -> AsyncIterator[Draft]:
        """The draft as it is, and again whenever it has changed, until its turn ends.

        Any process may watch. One that is slow misses states in between, and nothing else.
        """
        return watching.watch(self._backend, self._watchers, validation.session_key(conversation))

    async def steer(self, conversation: Place, message: Any, *, advancement_key: str) -> bool:
        """Give the running turn a user's message. False means that there is none to take it.

        Once a key was taken, or is that of a turn in the log, it answers True and stores nothing.
        """
        session_key, [record] = validation.session_key(conversation), validation.records([message])
        if record.role != "user" or links_of(decode(record.body)).results:
            raise InvalidMessage("Only a user's message can steer a turn. Pass one, or its text.")
        [record] = await self._gate.records([record])
        asked = steering.Message(session_key, validation.key(advancement_key), record)
        taken: bool = await self._backend.step(steering.STEER, asked, record.size)
        return taken

    async def stop(self, conversation: Place, *, advancement_key: str | None = None) -> bool:
        """End the conversation's turn as aborted, or only the one with this key. False if none.

        It returns once the turn has ended, or its holder has answered that it will end it. One
        that does not answer within its lease has it ended here.
        """
        session_key = validation.session_key(conversation)
        only = validation.optional_key(advancement_key)
        if (stopped := await self._backend.write(steering.stop, session_key, only)) is None:
            return False
        key, lease_until = stopped

        def is_silent(now: looks.Progress | None) -> bool:
            ours = now and (now.status.advancement_key, now.lease_until) == (key, lease_until)
            return bool(now and ours and now.status.running)

        if lease_until:
            self._holders.wake(session_key)
            now = await self._watchers.until(session_key, lambda now: not is_silent(now))
            if now and now.status.stopped and not now.status.running:
                await self._backend.write(steering.stop, session_key, key)
        self._waiters.wake(session_key)
        return True

    async def unrun(self, conversation: Place, advancement_keys: Iterable[str]) -> set[str]:
        """Those of these turns that were aborted with calls pending that had certainly not run."""
        keys = [*map(validation.key, validation.listed(advancement_keys, "advancement_keys"))]
        return await self._backend.read(turns.unrun, validation.session_key(conversation), keys)

    async def list(
        self, *, prefix: str = "", after: str = "", running: bool | None = None, limit: int = 100
    ) -> list[Draft]:
        """Drafts in the order of their session keys, from the one that follows `after`.

        `running` keeps to those that an attempt holds or, if False, to those that wait.
        """
        after = validation.key(after, "session key", may_be_empty=True)
        prefix, limit = validation.closed_prefix(prefix), validation.limit(limit)
        return await self._backend.read(watching.listing, prefix, after, running, limit)

    async def _claim(
        self,
        turn: NewTurn,
        lease: float,
        interrupt: bool,
        wait: float,
        with_state: tuple[str, str] | None,
        meanwhile: Meanwhile | None,
    ) -> Attempt:
        owner, name = validation.state_name(with_state)
        turn.token, micros = new_nonce(), validation.micros(lease, "lease")
        claim = Claim(
            *astuple(turn),
            lease=micros,
            interrupt=bool(interrupt),
            waits=bool(validation.micros(wait, "wait", may_be_zero=True)),
            state_owner=owner,
            state_name=name,
        )
        try:
            start = await self._backend.step(
                ADMIT, claim, turn.weight, None, meanwhile and partial(meanwhile, turn.records)
            )
        except asyncio.CancelledError:  # or a retry would be turned away by its own lease
            self._backend.step_unawaited(WITHDRAW, claim.hold)
            raise
        if isinstance(start, Queued):
            start = await self._wait(claim, start, wait)
        if interrupt:
            self._holders.wake(turn.session_key)
        return Attempt(self, start, micros, meanwhile)

    async def _wait(self, claim: Claim, queued: Queued, wait: float) -> Admitted | CommitResult:
        deadline = asyncio.get_running_loop().time() + wait
        claim = replace(claim, queued_in=queued.conversation)
        start: Admitted | Queued | CommitResult = queued
        try:
            with self._places.renewing(claim.hold):
                while isinstance(start, Queued):
                    try:
                        async with asyncio.timeout_at(deadline):
                            is_due = partial(_is_due, claim.advancement_key, start.joins)
                            await self._waiters.until(claim.session_key, is_due)
                    except TimeoutError:
                        claim = replace(claim, waits=False)
                    start = await self._backend.step(ADMIT, claim, claim.weight)
        except BaseException:
            await self._backend.shielded_cleanup(self._backend.step(WITHDRAW, claim.hold))
            self._waiters.wake(claim.session_key)
            raise
        return start


def _is_due(key: str, joins: str | None, line: looks.Line | None) -> bool:
    """Whether to claim again: it is this waiter's turn, or what it waited for is gone."""
    if line is None or joins:
        return line is None or line.running != joins
    return key not in line.places or not (line.running or line.places[key])
