"""An attempt: the one writer of a draft, with its own copy of it."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from transcript import telemetry, validation
from transcript.calls.recorder import CallOutcome, Recorder
from transcript.calls.steps import END_CALL, START_CALL
from transcript.db.steps import R, Step
from transcript.drafts import steps
from transcript.drafts.steps import ADD, ADD_REPLY, RELEASE, RENEW, Addition, Admitted, Hold, Reply
from transcript.errors import TranscriptError
from transcript.log import commit, heads
from transcript.log.commit import COMMIT_DRAFT, NewTurn
from transcript.messages.codec import decode
from transcript.models import CommitResult, Json, Message, SessionTarget, StoredMessage
from transcript.windows.window import Window

if TYPE_CHECKING:
    from transcript.drafts.drafts import Drafts


Meanwhile = Callable[[Sequence[StoredMessage]], None]


class Attempt:
    """One try at a turn. Once another takes the draft over, its writes raise `LeaseLost`.

    `result` is set when the turn is in the log, which it may be from the start. `target` is the
    log as its last step found it, and `state` the value that was asked for with it, or None.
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
        self._calls = Recorder(drafts._last_calls, turn)
        self._size = commit.size_of(turn.records)
        self._order = asyncio.Lock()
        self._landed = asyncio.Event()  # a cancelled caller lets go of the lock before that
        self._landed.set()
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
        return self._landed.is_set() and not self._order.locked() and self._calls.open is None

    async def add(
        self,
        messages: Iterable[Any],
        *,
        position: int | None = None,
        pinned: Collection[int] = (),
        ends_call: CallOutcome | None = None,
    ) -> None:
        """Store a step durably, by default at the end. The same step there again is a no-op.

        `ends_call` records in the same write how the open model call ended.
        """
        step = validation.records(messages, pinned)
        async with self._order:
            await self._landed.wait()
            records = self._open().records
            start = len(records) if position is None else position
            validation.number(start, "position", 0, len(records))
            new = step[len(records) - start :]
            size = self._size + commit.size_of(new)
            validation.check_turn_size(len(records) + len(new), size)
            ending = ends_call and self._calls.ending(ends_call)

            def added(found: Any) -> None:
                records.extend(new)
                self._size, self.target = size, heads.target_of(self.session_key, found)
                if ending:
                    self._calls.open = None

            adding = (
                Reply(*self._hold, start, step, ending)
                if ending
                else Addition(*self._hold, start, step)
            )
            meanwhile = self._meanwhile and partial(self._meanwhile, step)
            await self._run(
                ADD_REPLY if ending else ADD, adding, added, commit.weight(step), meanwhile
            )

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
        if_current: bool = False,
    ) -> bool:
        """Record a model call before it is sent. It outlives the process, but is not synced.

        `messages` are JSON texts. Each has as its source the index, in `window.stored` followed by
        `stored`, of the message that it was made from, or None. With `if_current`, nothing is
        recorded and the answer is False if the log has changed since the window.
        """
        async with self._order:
            await self._landed.wait()
            self._open()
            sent = self._calls.sent(window.stored, messages, sources, system_prompt, tools)
            start, keep = await self._calls.start(
                sent, window.target, if_current, engine, model, tokens, budget, repairs
            )
            size = sum([len(text.body) for text in start.texts])
            return await self._run(START_CALL, start, keep, size) is not None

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

        if not self.is_settled:
            await self._backend.shielded_cleanup(end())

    async def renew(self) -> None:
        """Extend the lease. Adding a step does so too."""
        self._open()
        await self._backend.step(RENEW, self._hold)

    async def check(self) -> None:
        """Raise `LeaseLost` if the draft was taken over, ended or erased from. It only reads."""
        await self._backend.read(steps.held, self._open(), False, snapshot=False)

    def renewing(self) -> AbstractContextManager[None]:
        """Keep the lease for the length of a `with` block."""
        if self.result is not None:  # a duplicate's token is 0, as is that of any released draft
            return nullcontext()
        return self._drafts._renewals.renewing(self._hold)

    async def release(self) -> None:
        """End this attempt, and leave the draft for the next. Failing that, its lease runs out."""
        if self.result is None:
            with suppress(TranscriptError):
                await self._backend.step(RELEASE, self._hold)

    async def commit(self, last_step: Iterable[Any] | None = None) -> CommitResult:
        """Move the draft into the log, with `last_step` if given, in one transaction."""
        step = [] if last_step is None else validation.records(last_step)
        async with self._order:
            await self._landed.wait()
            if self.result is None:
                turn = replace(self._turn, records=self._turn.records + step)
                size = self._size + commit.size_of(step)
                validation.check_turn_size(turn.length, size)

                def committed(before: Any) -> None:
                    self.result = commit.receipt(turn, before)
                    self._drafts._windows.extend(turn, before)

                with telemetry.span("commit", self.session_key) as about:
                    await self._run(COMMIT_DRAFT, turn, committed, turn.weight)
                    assert self.result is not None
                    about.update(outcome=self.result.status, messages=turn.length, bytes=size)
            return self.result

    async def abort(self) -> CommitResult:
        """Commit the draft as it stands, marked aborted."""
        async with self._order:
            await self._landed.wait()
            if self.result is None:
                self.result = await self._backend.write(steps.abort, self._turn)
            return self.result

    async def discard(self) -> None:
        """Drop the draft. Nothing of it reaches the log, and its key is free again."""
        async with self._order:
            await self._landed.wait()
            await self._backend.write(steps.discard, self._open())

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
