"""Catching a consumer up: the one path for engines, maintenance, and users' jobs and feeds."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from transcript import leases, telemetry, validation
from transcript.consumers import feeds, positions, state
from transcript.consumers.positions import FEED, Batch, Hold
from transcript.consumers.state import Changes, State
from transcript.errors import InvalidInput, LeaseLost, StaleTarget, TranscriptError
from transcript.ids import new_nonce
from transcript.log import rewrites
from transcript.models import Change, Consumer, Replacement, RewriteResult, SessionTarget, Turn
from transcript.validation import Place

if TYPE_CHECKING:
    from transcript.store import Store

_FEEDING = 1_000_000  # microseconds; then a feed's position is saved, and its lease checked


class Lease:
    """What a consumer's code works through. Once the lease is lost, its writes are refused.

    `again` says that the consumer has finished this turn before. A rewrite, a switch of branches,
    an erasure or a rebuild has it delivered again.
    """

    def __init__(self, store: "Store", hold: Hold, batch: Batch, *, may_save: bool) -> None:
        self.store, self._backend, self._hold = store, store.backend, hold
        self.target: SessionTarget = batch.target
        self.position: int = batch.position
        self.state: State = State(
            store.backend, store.gate, batch.target, hold.owner, self._save if may_save else None
        )
        self.again: bool = False
        self.rewrites = 0  # entries that it has appended itself
        self.state.position = batch.position

    async def rewrite_transcript_entries(
        self, replacements: Iterable[Replacement]
    ) -> RewriteResult:
        """As the store's method, in this conversation and only while the lease holds."""
        planned = await self.store.gate.records(rewrites.changes(replacements))
        size = sum([change.size for change in planned])
        result = await self._backend.write(positions.rewrite, self._hold, planned, size=size)
        self.rewrites += result.changed
        return result

    async def _save(self, read: SessionTarget, changes: Changes) -> None:
        await self._backend.write(positions.save, self._hold, read, changes, size=_size(changes))


@dataclass(slots=True)
class Progress:
    """How a consumer stood before a run or, with an `error`, after the failure that ended it."""

    consumer: Consumer
    ran: bool = False
    last: Turn | None = None  # the newest turn that was applied and stored
    error: Exception | None = None


class Consumers:
    """`store.consumers`. A failure of the consumer's code is recorded and returned, not raised.

    It then backs off, and after five in a row it is parked until `retry`. While the store itself
    is down nothing can be recorded, so that is raised and counts for nothing.
    """

    def __init__(self, store: "Store") -> None:
        self._store, self._backend = store, store.backend
        self._renewals = leases.Renewals(store.backend, positions.RENEW)

    async def catch_up(
        self,
        conversation: Place,
        name: str,
        apply: Callable[[Turn, Lease], Awaitable[object]],
        *,
        lease: float = leases.LEASE,
        eager: bool = False,
        batches: int | None = None,
    ) -> Progress:
        """Give `apply` each turn past the consumer's position, in order, if nobody else is.

        `eager` does not wait out a backoff. `batches` bounds the run, and leaves the rest due.
        """

        if batches is not None:
            validation.number(batches, "batches", 1)

        async def deliver(hold: Hold, progress: Progress, batch: Batch | None) -> None:
            left = batches
            while batch is not None:
                left = None if left is None else left - 1
                work, last = Lease(self._store, hold, batch, may_save=False), None
                for turn in batch.turns:
                    try:
                        work.again = batch.had(turn, batch.delivered)
                        with work.state.step(replay=batch.had(turn, batch.reached)):
                            await apply(turn, work)
                    except Exception as error:
                        done = batch._replace(through=turn.entries[0].seq - 1)
                        await self._fail(hold, progress, done, work.state.changes, error)
                        progress.last = last or progress.last
                        return
                    last = turn
                changes, go_on = work.state.changes, left is None or left > 0
                batch = await self._backend.write(
                    positions.advance, hold, batch, changes, go_on, size=_size(changes)
                )
                progress.last = last or progress.last

        return await self._hold(conversation, _named(name), deliver, lease, eager, with_turns=True)

    async def run(
        self,
        conversation: Place,
        name: str,
        job: Callable[[Lease], Awaitable[object]],
        *,
        lease: float = leases.LEASE,
        eager: bool = False,
    ) -> Progress:
        """Call `job` once for everything past the consumer's position, if nobody else is."""

        async def once(hold: Hold, progress: Progress, batch: Batch) -> None:
            work = Lease(self._store, hold, batch, may_save=True)
            try:
                await job(work)
            except Exception as error:
                await self._fail(hold, progress, batch._replace(through=0), {}, error)
                return
            changes = work.state.changes
            finishing = positions.Finishing(*hold, batch, changes, work.rewrites)
            await self._backend.step(positions.FINISH, finishing, _size(changes))

        return await self._hold(conversation, _named(name), once, lease, eager, with_turns=False)

    async def feed(
        self,
        conversation: Place,
        name: str,
        hear: Callable[[Change], Awaitable[object]],
        *,
        lease: float = leases.LEASE,
    ) -> Progress:
        """Give `hear` the next changes of a session key, in order, if nobody else is.

        The name begins with "feed:". A run is about a second's worth, and leaves the rest due.
        """

        async def deliver(hold: Hold, progress: Progress, batch: Batch) -> None:
            deadline = time.monotonic() + min(_FEEDING, hold.lease / 3) / 1e6
            done = batch._replace(through=batch.position)
            for through, change in await self._backend.read(feeds.page, hold, batch.position):
                async for part in feeds.parts(self._backend, hold, batch.position, change):
                    try:
                        await hear(part)
                    except Exception as error:
                        await self._fail(hold, progress, done, {}, error)
                        return
                done = done._replace(through=through)
                if time.monotonic() > deadline:
                    break
            await self._backend.write(positions.advance, hold, done, {}, False)

        name = _named(name, is_feed=True)
        return await self._hold(conversation, name, deliver, lease, False, with_turns=False)

    def state(self, read: SessionTarget, owner: str) -> State:
        """An owner's state outside any lease, for changes derived from the log as of `read`."""

        async def write(read: SessionTarget, changes: Changes) -> None:
            await self._backend.write(state.save, read, owner, changes, size=_size(changes))

        return State(self._backend, self._store.gate, read, validation.key(owner, "owner"), write)

    async def get(self, conversation: Place, name: str) -> Consumer:
        """How a consumer stands. One that has never run is at position 0."""
        key, name = validation.session_key(conversation), validation.consumer(name)
        return await self._backend.read(positions.status, key, name, snapshot=False)

    async def failing(self, *, prefix: str = "", limit: int = 1000) -> list[Consumer]:
        """The consumers that are backing off or parked."""
        prefix, limit = validation.prefix(prefix), validation.limit(limit)
        return await self._backend.read(positions.failing, prefix, limit)

    async def retry(self, conversation: Place, name: str) -> bool:
        """Make a failing or parked consumer due now. Returns whether it was either."""
        key, name = validation.session_key(conversation), validation.consumer(name)
        return await self._backend.write(positions.retry, key, name)

    async def _hold(
        self,
        conversation: Place,
        name: str,
        work: Callable[[Hold, Progress, Batch], Awaitable[None]],
        lease: float,
        eager: bool,
        *,
        with_turns: bool,
        again: bool = False,
    ) -> Progress:
        key = validation.session_key(conversation)
        hold = Hold(key, name, new_nonce(), validation.micros(lease, "lease"))
        try:
            claiming = positions.Claiming(*hold, bool(eager), with_turns)
            consumer, batch = await self._backend.step(positions.CLAIM, claiming)
        except asyncio.CancelledError:  # or a retry would be turned away by its own lease
            self._backend.step_unawaited(positions.RELEASE, hold)
            raise
        progress = Progress(consumer, ran=batch is not None)
        telemetry.lag(name, consumer.lag)
        if batch is None:
            return progress
        try:
            with (
                self._renewals.renewing(hold),
                telemetry.span("consume", key) as about,
            ):
                about.update(consumer=name, lag=consumer.lag)
                try:
                    await work(hold, progress, batch)
                except StaleTarget as error:
                    if not again:
                        raise
                    # Twice in a row, it is most likely changing its own source.
                    await self._fail(hold, progress, batch._replace(through=0), {}, error)
                about["outcome"] = "failed" if progress.error else "done"
        except BaseException as error:
            with suppress(TranscriptError):  # then it runs out
                await self._backend.step(positions.RELEASE, hold)
            if isinstance(error, StaleTarget):  # a rewrite overtook it, and nothing landed
                return await self._hold(
                    key, name, work, lease, eager, with_turns=with_turns, again=True
                )
            if not isinstance(error, LeaseLost):  # the work is its new holder's
                raise
        return progress

    async def _fail(
        self, hold: Hold, progress: Progress, done: Batch, changes: Changes, error: Exception
    ) -> None:
        if isinstance(error, LeaseLost):
            raise error
        reason = self._store.gate.error(error)
        progress.consumer = await self._backend.write(
            positions.fail, hold, done, changes, reason, size=_size(changes)
        )
        progress.error = error


def _named(name: str, *, is_feed: bool = False) -> str:
    if validation.consumer(name).startswith(FEED) != is_feed:
        raise InvalidInput(f"The name of a feed, and of no other consumer, begins with {FEED!r}.")
    return name


def _size(changes: Changes) -> int:
    return sum([len(value.body) for value in changes.values() if value])
