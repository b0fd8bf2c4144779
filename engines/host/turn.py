"""A turn under way: its steps go into a durable draft, and into the log when it is done."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Unpack

from engines.context.overflow import Overflow, overflow_of, refusal_of
from engines.context.plan import sources_of
from engines.context.reasoning import Origin, digest_of
from engines.context.request import Context
from engines.errors import ContextOverflow, TurnStalled
from engines.host import delivery, tools
from engines.host.assembly import Assembled, Assembly
from engines.host.recovery import Recovery
from engines.host.replies import answer_of, checked, ends_turn, failure_of
from engines.host.scope import Scope
from engines.host.settings import Overrides
from engines.host.steps import Steps
from transcript import (
    Attempt,
    CallOutcome,
    CommitResult,
    InvalidInput,
    LeaseLost,
    Message,
    TranscriptError,
    TurnAborted,
)
from transcript.messages import (
    Call,
    Reply,
    plain,
    read_reply,
    role_of,
    tool_name,
    traits_of,
)

ModelFunction = Callable[[Context], Awaitable[Any]]

_UNHEARD = CallOutcome()  # of a call that was assembled again before any reply
_IDLE_REPLIES = 5  # in a row; a provider that pauses a long turn may send a few


class Turn:
    """One attempt at a turn, from `host.turn` or `host.resume`."""

    def __init__(self, scope: Scope, attempt: Attempt) -> None:
        self._scope, self._attempt = scope, attempt
        self._fence = _Fence(scope, attempt)
        self._assembly = Assembly(
            scope,
            attempt.advancement_key,
            before_key=attempt.replaces,
            state=attempt.state or {},
            fence=self._fence,
        )
        scope.as_of = attempt.target
        self._steps = Steps(attempt, scope.store.cache)
        self._sent: Assembled | None = None  # the request that awaits its reply
        self._recovery = Recovery(scope, self._assembly, may_compact=attempt.replaces is None)
        self._answering = asyncio.Lock()
        self._idle_replies = 0
        self._finished = self._discarded = False
        self._told = False  # whether the caller has learnt that the turn is aborted
        self.session_key: str = attempt.session_key
        self.advancement_key: str = attempt.advancement_key

    @property
    def messages(self) -> list[Message]:
        """The turn so far or, once it is in the log, as the log holds it."""
        return self._attempt.messages

    @property
    def reply(self) -> str | None:
        """The text of the final answer, or None if the turn has none."""
        if self._discarded or self._attempt.stopped or self._told or not self.done:
            return None
        return answer_of(self.messages)

    @property
    def result(self) -> CommitResult | None:
        """The commit's receipt. It is there from the start if the key was committed before."""
        return self._attempt.result

    @property
    def engine(self) -> str:
        """The id of the engine that serves this turn."""
        return self._scope.engine.id

    @property
    def fallback_reason(self) -> str | None:
        """Why `engine` is not the selected one."""
        return self._scope.reason

    @property
    def done(self) -> bool:
        """Whether the last reply is final and no steering waits, or the turn was ended."""
        if self._finished or self._discarded or self.result is not None:
            return True
        return self._steps.has_final_reply and not self._attempt.steered

    @property
    def pending_calls(self) -> list[Call]:
        """The calls of the last reply that have no result. The host answers the engine's own."""
        if self._discarded or self._attempt.stopped or self.result is not None:
            return []
        own = self._engine_tools()
        return [call for call in self._steps.open_calls() if call.name not in own]

    async def call_model(self, model: ModelFunction) -> list[Message]:
        """Assemble, await `model(context)` and add its reply. A refusal is recovered from.

        If the turn is stopped meanwhile, the model is cancelled and this raises `TurnAborted`.
        """
        if self._idle_replies >= _IDLE_REPLIES:
            raise TurnStalled(
                f"The model's last {_IDLE_REPLIES} replies had neither a whole call nor a final "
                "answer. Check them for errors, raise the output limit, or call turn.finish()."
            )
        await self._heed_stop()
        try:
            async with self._attempt.interruptible():
                reply, messages = await self._ask(model)
        except TurnAborted as error:
            await self._attempt.end_call(CallOutcome(error=error))
            await self._heed_stop()
            raise
        before = len(self._attempt.stored)
        # Nobody has seen its calls yet. Any that were pending before it have been handed out.
        await self._add_reply(reply, messages, unrun=not self._steps.has_open_calls)
        whole = [item for item in self._steps.items()[before:] if not item.traits.broken]
        called = not reply.broken and any(item.links.calls for item in whole)
        self._idle_replies = 0 if called or self._steps.has_final_reply else self._idle_replies + 1
        return [*map(self._scope.store.redacted, reply.messages)]

    def configure(self, **overrides: Unpack[Overrides]) -> None:
        """Change settings, such as the tools or the system prompt, for the rest of the turn."""
        self._scope.settings = self._scope.settings.overridden(overrides)

    def interruptible(self) -> AbstractAsyncContextManager[None]:
        """For a model call of your own: a block that a stop cancels, with `TurnAborted`."""
        return self._attempt.interruptible()

    async def _ask(self, model: ModelFunction) -> tuple[Reply, list[Message]]:
        while True:
            context = await self.assemble()
            try:
                reply = read_reply(await _asked(model, context))
                if reply.stop_reason == "length" and self._recovery.overflowed(reply):
                    raise ContextOverflow("The prompt is too long: it left no room for a reply.")
                if self._sent and (window := self._recovery.cut_at(reply, self._sent)):
                    raise ContextOverflow(
                        f"The prompt is too long: it was cut at a limit of {window}."
                    )
                if (failure := failure_of(reply)) and (overflow_of(failure) or refusal_of(failure)):
                    raise failure
                return reply, checked(reply)
            except (asyncio.CancelledError, TurnAborted, LeaseLost) as error:
                await self._attempt.end_call(CallOutcome(error=error))
                raise
            except Exception as error:
                if await self.recover(error):
                    continue
                if (overflow := overflow_of(error)) and not isinstance(error, ContextOverflow):
                    raise ContextOverflow(_still_too_large(overflow)) from error
                if (first := self._recovery.cause) and first is not error:
                    raise first from first.__cause__
                raise

    async def assemble(self, **overrides: Unpack[Overrides]) -> Context:
        """The context for the next model call, which is recorded as sent.

        Settings given here hold for the rest of the turn.
        """
        self._check_open()
        self.configure(**overrides)
        await self._answer_engine_calls()
        await self._attempt.end_call(_UNHEARD)
        # A window taken on a step's word is checked as the call starts, and read again if need be.
        on_trust, missed = self._scope.as_of is not None, False
        while True:
            if missed or self._attempt.steered:
                await self._attempt.take_steering()
            await self._heed_stop()
            sent = await self._assembly.assemble(self._attempt.stored, self._steps.items())
            context, (messages, pieces, *_) = sent.context, sent.prepared
            if await self._attempt.start_call(
                sent.plan.scene.window,
                [each.body for each in messages],
                sources_of(messages, pieces),
                engine=context.engine,
                model=self._scope.settings.model,
                tokens=context.estimated_tokens,
                budget=context.token_budget,
                system_prompt=context.system_prompt,
                tools=context.tools,
                repairs=context.repairs,
                quotes=self._assembly.quotes,
                if_current=on_trust and not missed,
            ):
                break
            missed = True
        self._sent, context._emitter = sent, self._attempt.emitter()
        return context

    async def add(self, messages: Any) -> None:
        """Add a message, a list of them, or a whole SDK response. It is on disk on return."""
        reply = read_reply(messages)
        roles = {role_of(message) for message in reply.messages}
        if "assistant" in roles or (self._sent and roles == {"other"}):
            return await self._add_reply(
                reply, checked(reply) if self._sent or reply.broken else reply.messages
            )
        self._check_open()
        await self._step(reply.messages)
        return await self._heed_stop()

    async def add_result(self, call: Call, content: Any, *, is_error: bool = False) -> None:
        """Answer a pending call with text, a value to send as JSON, or a whole result message.

        If the turn was stopped meanwhile, the result is stored and then `TurnAborted` is raised.
        """
        if not isinstance(content, str):
            content = plain({"result": content}, "tool")["result"]
        async with self._answering:
            self._check_open()
            await self._step([self._steps.answer(call, content, is_error)])
            if self._attempt.stopped and self._steps.has_open_calls:
                raise self._aborted()  # other tools may have results to store yet
            await self._heed_stop()

    async def recover(self, error: BaseException) -> bool:
        """Record a failed call. True means that it was refused, and a new assembly may help."""
        await self._attempt.end_call(CallOutcome(error=error))
        await self._heed_stop()
        sent, self._sent = self._sent, None
        return await self._recovery.failed(error, sent)

    def finish(self) -> "_Done":
        """Call the turn done as it stands, so that leaving the block commits it."""
        self._finished = True
        return _Done()

    async def abort(self) -> CommitResult:
        """Commit the turn as it stands, marked aborted. Emitted text becomes its last reply."""
        self._told = True
        return await self._attempt.abort()

    async def discard(self) -> None:
        """Drop the draft. Nothing of it reaches the log, and its key is free again."""
        await self._attempt.discard()
        self._discarded = True
        if self._assembly.trial:
            self._scope.memo.trial = None

    async def _leave(self, error: BaseException | None) -> None:
        """Commit if done, abort if stopped, and otherwise leave the draft waiting.

        A stop or an abort that was only read may be lost in a failover. So `TurnAborted` leaves
        the block only once a write has confirmed it, and that write's failure takes its place.
        """
        attempt, ours = self._attempt, (self.session_key, self.advancement_key)
        aborted = error if isinstance(error, TurnAborted) and error.args[:2] == ours else None

        async def end() -> None:
            unrun = error is None and not self._told and self._steps.is_sure
            try:
                await attempt.end_call(CallOutcome(error=error))
                if (aborted or attempt.stopped) and not self._discarded:
                    await attempt.abort(unrun=unrun)
                elif self.done and not self._discarded:
                    await attempt.commit()
            finally:
                await attempt.release(unrun=unrun)

        is_usual = error is None and not self._discarded and not attempt.stopped
        if is_usual and self.done and attempt.is_settled:
            try:  # the commit is under way before anything can cancel it
                await attempt.commit()
            except BaseException:
                await attempt.release()
                raise
            return
        with suppress(*() if error is None or aborted else (TranscriptError,)):
            await self._scope.store.shielded(end())
        if aborted and self.result:
            if not self.result.entries[0].aborted:
                raise LeaseLost(self.session_key, f"turn {self.advancement_key!r}")
            aborted.messages[:] = self.messages

    async def _heed_stop(self, *, unrun: bool = False) -> None:
        if self._attempt.stopped:
            await self._attempt.abort(unrun=unrun)
            raise self._aborted()

    def _aborted(self) -> TurnAborted:
        self._told = True
        return TurnAborted(self.session_key, self.advancement_key, self.messages)

    async def _add_reply(self, reply: Reply, messages: list[Message], unrun: bool = False) -> None:
        self._check_open()
        sent, self._sent = self._sent, None
        origin = sent and _origin(self._scope, sent, messages)
        outcome = CallOutcome(reply.model, reply.usage, failure_of(reply), origin and str(origin))
        try:
            await self._step(messages, outcome, ends_turn(messages))
        except BaseException:  # a call that did not end with its reply ends alone
            await self._attempt.end_call(replace(outcome, origin=None))
            raise
        if origin:
            self._scope.runtime.origins.add(self.session_key, origin)
        if sent:
            await self._recovery.answered(reply, sent)
        await self._heed_stop(unrun=unrun)
        await self._answer_engine_calls()

    async def _step(
        self, messages: list[Message], ends_call: CallOutcome | None = None, final: bool = False
    ) -> None:
        await self._attempt.add(messages, ends_call=ends_call, final=final)
        self._scope.as_of = self._attempt.target

    def _engine_tools(self) -> set[str]:
        selected = self._scope.runtime.slots.selected
        own = {tool.name for tool in selected.tools} if selected else set()
        return own - set(map(tool_name, self._scope.settings.tools)) if own else own

    async def _answer_engine_calls(self) -> None:
        own, scope = self._engine_tools(), self._scope
        for call in self._steps.open_calls() if own else ():
            if call.name not in own:
                continue
            await scope.refresh()
            await self._fence()
            answer = await tools.use(scope, call.name, call.arguments, self._attempt.replaces)
            if answer is None:
                await self.add_result(call, tools.UNAVAILABLE, is_error=True)
            else:
                await self.add_result(call, answer)

    def _check_open(self) -> None:
        if self.result is not None and self._attempt.stopped:
            raise self._aborted()
        if self._discarded or self.result is not None:
            raise LeaseLost(self.session_key, f"turn {self.advancement_key!r}")


@asynccontextmanager
async def running(scope: Scope, attempt: Attempt) -> AsyncIterator[Turn]:
    """The block of a turn: the engine catches up before it, and is given the turn after it."""
    turn, known = Turn(scope, attempt), attempt.result is not None
    if attempt.result is not None and attempt.result.entries[0].aborted:
        raise turn._aborted()
    try:
        with attempt.renewing():
            await scope.runtime.limits.refresh()
            await delivery.ready(scope)
            yield turn
    except BaseException as error:
        await turn._leave(error)
        raise
    await turn._leave(None)
    if attempt.result is not None and not known:
        async with delivery.tolerated(scope):  # the turn is stored, and the rest stays due
            await delivery.after_commit(scope, attempt.result)
    if attempt.stopped and not turn._told:
        raise turn._aborted()


@dataclass(slots=True)
class _Fence:
    """An erasure ends the attempt, whose copy of the draft must then reach nothing.

    If it still holds now, any erasure comes after the target just read, which refuses writes.
    """

    scope: Scope
    attempt: Attempt
    checked_at: str | None = None

    async def __call__(self) -> None:
        head = self.scope.target.head
        if head is None or head not in (self.checked_at, self.attempt.target.head):
            await self.attempt.check()
            self.checked_at = head


class _Done:
    """`finish` has nothing to wait for, but stands among methods that do, so it may be awaited."""

    def __await__(self) -> Any:
        return iter(())


def _asked(model: ModelFunction, context: Context) -> Awaitable[Any]:
    answer = model(context)
    if not inspect.isawaitable(answer):
        raise InvalidInput(
            f"The model function returned {type(answer).__name__}, which cannot be awaited. Make "
            "it `async def`, and put a client that blocks in asyncio.to_thread."
        )
    return answer


def _origin(scope: Scope, sent: Assembled, reply: list[Message]) -> Origin | None:
    """It is worth keeping only where there is reasoning."""
    first = next((each for each in reply if traits_of(each).reasoning), None)
    if first is None and not sent.prepared.reasons:
        return None
    return sent.prepared.origin()._replace(
        reply=digest_of(scope.store.cache.of(scope.store.redacted(first))) if first else ""
    )


def _still_too_large(overflow: Overflow) -> str:
    limit = f" Its limit is {overflow.limit:,} tokens." if overflow.limit else ""
    return (
        f"The provider refuses the request as too large, and compaction did not help.{limit} "
        "Set context_window to the model's own, or shorten the system prompt, tools or request."
    )
