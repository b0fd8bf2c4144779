"""An attempt: the one writer of a draft, with its own copy of it."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from transcript import telemetry, validation
from transcript.calls.recorder import CallOutcome, Recorder
from transcript.calls.steps import END_CALL, START_CALL
from transcript.db.steps import R, Step
from transcript.drafts import steps
from transcript.drafts.admission import Admitted
from transcript.drafts.emitting import CLEAR, Emitter
from transcript.drafts.looks import Status
from transcript.drafts.steering import TAKE
from transcript.drafts.steps import (
    ADD,
    ADD_REPLY,
    ADD_STREAMED,
    RELEASE,
    RENEW,
    Added,
    Addition,
    Hold,
    Leaving,
    Reply,
)
from transcript.errors import TranscriptError, TurnAborted
from transcript.log import commit, heads
from transcript.log.commit import COMMIT_DRAFT, NewTurn
from transcript.messages.codec import decode
from transcript.models import CommitResult, Json, Message, Quote, SessionTarget, StoredMessage
from transcript.windows.window import Window

if TYPE_CHECKING:
    from transcript.drafts.drafts import Drafts


Meanwhile = Callable[[Sequence[StoredMessage]], None]

_ANSWER_AFTER = 0.25  # seconds; a stopped turn that has not ended by then tells that it is alive


class Attempt:
    """One try at a turn. Once another takes the draft over, its writes raise `LeaseLost`.

    `result` is set when the turn is in the log, which it may be from the start. `target` is the
    log as its last step found it, and `state` the value that was asked for with it, or None.
    `steered` says that a message waits to join the turn, and `stopped` that someone has stopped
    it. `in_doubt` says that an earlier attempt may have run the calls that it left pending.
    """

    def __init__(
        self,
        drafts: "Drafts",
        start: Admitted | CommitResult,
        lease: int,
        meanwhile: Meanwhile | None,
    ) -> None:
        self._drafts, self._backend, self._meanwhile = drafts, drafts._backend, meanwhile
        self.result: CommitResult | None = None
        if isinstance(start, CommitResult):
            self.result = start
            key = start.entries[0].advancement_key or ""
            start = Admitted(NewTurn(start.target.session_key, key, [], 0), start.target, None)
        turn = self._turn = replace(start.turn, records=start.turn.records.copy())
        self._hold = Hold(turn.session_key, turn.advancement_key, turn.token or 0, lease)
        self._calls = Recorder(drafts._last_calls, turn, self._backend.keys.secret, drafts._gate)
        self._size = commit.size_of(turn.records)
        self._order = asyncio.Lock()
        self._landed = asyncio.Event()  # a cancelled caller lets go of the lock before that
        self._landed.set()
        self._emitter: Emitter | None = None
        self._interruptible: set[asyncio.Timeout] = set()
        self._lost = False
        self.steered: bool = start.steered
        self.stopped: bool = False
        self.in_doubt: bool = start.in_doubt
        self.session_key: str = turn.session_key
        self.advancement_key: str = turn.advancement_key
        self.replaces: str | None = turn.replaces
        self.target: SessionTarget = start.target
        self.state: Any = start.state and decode(start.state)["value"]

    @property
    def stored(self) -> Sequence[StoredMessage]:
        """The draft's messages as they are stored."""
        return self._turn.records

    @property
    def messages(self) -> list[Message]:
        """The turn so far or, once it has ended, as the log holds it."""
        if self.result is not None:
            return self.result.messages
        return [decode(record.body) for record in self._turn.records]

    @property
    def is_settled(self) -> bool:
        """Whether no step is under way and no model call is open."""
        in_call = self._calls.open or self._emitter
        return self._landed.is_set() and not self._order.locked() and not in_call

    async def add(
        self,
        messages: Iterable[Any],
        *,
        position: int | None = None,
        pinned: Collection[int] = (),
        ends_call: CallOutcome | None = None,
        final: bool = False,
    ) -> None:
        """Store a step durably, by default at the end. The same step there again is a no-op.

        `ends_call` records in the same write how the open model call ended. A `final` step closes
        the turn to steering, unless a message waits.
        """
        step = validation.records(messages, pinned)
        async with self._order:
            step = await self._drafts._gate.records(step)
            await self._landed.wait()
            records = self._open().records
            start = len(records) if position is None else position
            validation.number(start, "position", 0, len(records))
            new = step[len(records) - start :]
            size = self._size + commit.size_of(new)
            validation.check_turn_size(len(records) + len(new), size)
            ending = ends_call and self._calls.ending(ends_call)

            emitter = self._emitter if ending else None

            def added(outcome: Added) -> None:
                records.extend(new)
                self._size, self.target = size, heads.target_of(self.session_key, outcome.found)
                self.steered = outcome.steered
                self.stopped |= outcome.stopped
                if ending:
                    self._calls.open = self._emitter = None

            kind, adding = ADD, Addition(*self._hold, start, step, final)
            if ending:
                kind = ADD_STREAMED if emitter and emitter.close() else ADD_REPLY
                adding = Reply(*self._hold, start, step, final, ending=ending)
            meanwhile = self._meanwhile and partial(self._meanwhile, step)
            await self._run(kind, adding, added, commit.weight(step), meanwhile)

    async def take_steering(self) -> None:
        """Add the steering messages that wait, in order of arrival, unless the turn is stopped."""
        async with self._order:
            await self._landed.wait()
            records = self._open().records

            def taken(outcome: tuple[list[StoredMessage], bool]) -> None:
                records.extend(outcome[0])
                self._size += commit.size_of(outcome[0])
                self.steered = False
                self.stopped |= outcome[1]

            await self._run(TAKE, Addition(*self._hold, len(records), []), taken, 0)

    async def start_call(
        self,
        window: Window,
        messages: Sequence[str],
        sources: Sequence[int | None],
        *,
        engine: str,
        model: str | None,
        tokens: int,
        budget: int,
        system_prompt: str | None = None,
        tools: Sequence[Json] = (),
        repairs: Sequence[str] = (),
        quotes: Sequence[Quote] = (),
        if_current: bool = False,
    ) -> bool:
        """Record a model call before it is sent. It outlives the process, but is not synced.

        `messages` are JSON texts. Each has as its source the index, in `window.stored` followed by
        `stored`, of the message that it was made from, or None. Nothing is recorded, and the
        answer is False, if the turn was steered or stopped or, with `if_current`, if the log has
        changed since the window. Of `quotes`, the record keeps only references.
        """
        async with self._order:
            await self._landed.wait()
            self._open()
            sent = self._calls.sent(window.stored, messages, sources, system_prompt, tools, quotes)
            start, keep = await self._calls.start(
                sent, window.target, if_current, engine, model, tokens, budget, repairs
            )
            size = sum([len(text.body) for text in start.texts])
            return await self._run(START_CALL, start, keep, size) is not None

    def emitter(self) -> Callable[[str], None]:
        """A function that shows watchers the open call's text as it comes. Any thread may call it.

        It raises once the turn is known to be stopped or lost, and does nothing after the call.
        """
        self._emitter = self._emitter or Emitter(self._drafts._emitters, self._hold, self.stored)
        return self._emitter

    def interruptible(self) -> AbstractAsyncContextManager[None]:
        """Within `renewing`, a block that is cancelled as soon as the turn is stopped or lost.

        It then raises `TurnAborted` or `LeaseLost`. A stopped turn is still to be aborted.
        """
        return _Interruptible(self)

    async def end_call(self, outcome: CallOutcome) -> None:
        """Record how the open call ended, if one is, even if the caller is cancelled meanwhile.

        If the store refuses, the record shows no end.
        """

        async def end() -> None:
            async with self._order:
                await self._landed.wait()
                ending, self._calls.open = self._calls.ending(outcome), None
                if ending:
                    await self._backend.step(END_CALL, ending)
                if not self.stopped:  # or the text is to be its last reply
                    await self._drop_emitted()

        if not self.is_settled:
            await self._backend.shielded_cleanup(end())

    async def renew(self) -> None:
        """Extend the lease. Adding a step does so too."""
        self._open()
        await self._backend.step(RENEW, self._hold)

    async def check(self) -> None:
        """Raise `LeaseLost` if the draft was taken over, ended or erased from. It only reads."""
        await self._backend.read(commit.held, self._open(), False, snapshot=False)

    @contextmanager
    def renewing(self) -> Iterator[None]:
        """Keep the lease, and look out for a stop, for the length of a `with` block."""
        if self.result is not None:  # a duplicate's token is 0, as is that of any released draft
            yield
            return
        self._drafts._holders.add(self.session_key, self._hear)
        try:
            with self._drafts._renewals.renewing(self._hold):
                yield
        finally:
            self._drafts._holders.remove(self._hear)

    async def release(self, *, unrun: bool = False) -> None:
        """End this attempt, and leave the draft for the next. Failing that, its lease runs out.

        With `unrun`, its pending calls are known not to have run. A stopped draft is aborted.
        """
        if self.result is None:
            with suppress(TranscriptError):
                await self._keep_emitted()
                if aborted := await self._backend.step(RELEASE, Leaving(*self._hold, unrun)):
                    self.result, self.stopped = aborted, True
                self._drafts._waiters.wake(self.session_key)

    async def commit(self, last_step: Iterable[Any] | None = None) -> CommitResult:
        """Move the draft into the log, with `last_step` if given, in one transaction.

        Steering that waits is stored with it. If the turn was stopped, it is marked aborted.
        """
        step = [] if last_step is None else validation.records(last_step)
        async with self._order:
            step = await self._drafts._gate.records(step)
            await self._landed.wait()
            if self.result is None:
                turn = replace(self._turn, records=self._turn.records + step)
                size = self._size + commit.size_of(step)
                validation.check_turn_size(turn.length, size)

                def committed(before: Any) -> None:
                    self.result = commit.receipt(turn, before)
                    self._drafts._windows.extend(turn, before)
                    if isinstance(before, CommitResult):
                        self.stopped = before.entries[0].aborted
                        self._drafts._waiters.wake(self.session_key)

                if self._emitter:
                    await self._drop_emitted()
                with telemetry.span("commit", self.session_key) as about:
                    await self._run(COMMIT_DRAFT, turn, committed, turn.weight)
                    assert self.result is not None
                    about.update(outcome=self.result.status, messages=turn.length, bytes=size)
            return self.result

    async def abort(self, *, unrun: bool = False) -> CommitResult:
        """Commit the draft as it stands, marked aborted. Emitted text becomes its last reply."""
        async with self._order:
            await self._landed.wait()
            if self.result is None:
                await self._keep_emitted()
                self.result = await self._backend.write(steps.abort, self._turn, unrun)
                self._drafts._waiters.wake(self.session_key)
            return self.result

    async def discard(self) -> None:
        """Drop the draft, and free its key. Steering messages wait for the next turn."""
        async with self._order:
            await self._landed.wait()
            await self._backend.write(steps.discard, self._open())
            if self._emitter:
                self._emitter.close()
            self._drafts._waiters.wake(self.session_key)

    def _hear(self, status: Status | None, error: TranscriptError | None) -> None:
        """A failed look changes nothing: each write checks for itself."""
        self._lost = error is None and (status is None or status.token != self._hold.token)
        if not self._lost and not (status and status.stopped):
            return
        self._drafts._holders.remove(self._hear)
        if not self._lost:
            self.stopped = True
            answer = partial(self._backend.step_unawaited, RENEW, self._hold)
            asyncio.get_running_loop().call_later(_ANSWER_AFTER, answer)
        if self._emitter:
            self._emitter.refusal = self._refusal
        for block in self._interruptible:
            if not block.expired():
                block.reschedule(0)

    def _refusal(self) -> TranscriptError:
        if self.stopped:
            return TurnAborted(self.session_key, self.advancement_key, self.messages)
        return commit.lease_lost(self._turn)

    async def _keep_emitted(self) -> None:
        if (emitter := self._emitter) and emitter.close():
            await emitter.flush()

    async def _drop_emitted(self) -> None:
        if self._emitter and self._emitter.close():
            await self._backend.step(CLEAR, self._hold)
        self._emitter = None

    async def _run(
        self,
        step: Step[R, Any],
        request: R,
        keep: Callable[[Any], None],
        size: int,
        meanwhile: Callable[[], None] | None = None,
    ) -> Any:
        """`keep` takes the outcome even if the caller is cancelled, so our copy stays true."""

        def landed(outcome: Any, error: BaseException | None) -> None:
            self._landed.set()
            if error is None:
                keep(outcome)

        self._landed.clear()
        return await self._backend.step(step, request, size, landed, meanwhile)

    def _open(self) -> NewTurn:
        if self.result is not None:
            raise commit.lease_lost(self._turn)
        return self._turn


class _Interruptible:
    """A timeout with no deadline, since asyncio's tells its own cancellation from any other."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    async def __aenter__(self) -> None:
        attempt = self._attempt
        self._timeout = await asyncio.timeout(None).__aenter__()
        attempt._interruptible.add(self._timeout)
        if attempt.stopped or attempt._lost:
            self._timeout.reschedule(0)

    async def __aexit__(self, *outcome: Any) -> None:
        self._attempt._interruptible.remove(self._timeout)
        try:
            await self._timeout.__aexit__(*outcome)
        except TimeoutError:
            if not self._attempt.stopped:
                await self._attempt.check()  # for what has become of it
            raise self._attempt._refusal() from None
