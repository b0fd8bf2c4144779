"""What a turn learns from each model call, and what it tries when one is refused."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace

from engines.context.overflow import Overflow, Refusal, overflow_of, refusal_of, silent_overflow
from engines.context.plan import Plan
from engines.context.repairs import ladder
from engines.context.rules import without_oversized
from engines.context.truncation import Counted
from engines.host import compaction, pruning_state
from engines.host.assembly import Assembled, Assembly
from engines.host.limits import MOST_SCALE, with_window
from engines.host.scope import Scope, Trial
from transcript import Json
from transcript.messages import CachedMessage, Extra, Reply, dialect_of

_ROUNDS = 3  # of compaction for one overflow; one more try follows, with the request cut down
_INCURABLE_FOR = 60  # seconds


class Recovery:
    def __init__(self, scope: Scope, assembly: Assembly, *, may_compact: bool) -> None:
        self._scope, self._assembly, self._may_compact = scope, assembly, may_compact
        self._overflows = 0
        self._window: int | None = None  # of a model that only its next reply can name
        self.cause: BaseException | None = None  # the first error, once no repair has worked

    async def failed(self, error: BaseException, sent: Assembled | None) -> bool:
        """Whether another assembly may be accepted."""
        overflow, refusal, self.cause = overflow_of(error), refusal_of(error), None
        if sent and refusal and not overflow and await self._repair(error, refusal, sent):
            return True
        # Too many bytes are more likely files than text, and a compaction may leave those.
        uncounted = overflow and not overflow.tokens and not self._assembly.trial
        heavy = uncounted and refusal and refusal.remedy == "no-media"
        if sent and refusal and heavy and await self._named_repair(error, refusal, sent):
            return True
        if overflow and overflow.recoverable and await self._shrink(overflow, sent):
            return True
        self._scope.memo.trial = None
        return False

    async def answered(self, reply: Reply, sent: Assembled) -> None:
        """Keep the repair that worked, and let the provider's own count correct the budget."""
        scope, trial, self._overflows = self._scope, self._assembly.trial, 0
        scope.memo.trial = None
        if trial and trial.rungs[0]:
            await self._assembly.keep_repairs(sent.plan.scene.window, trial.rungs[0])
        if reply.model and not scope.settings.model:
            scope.memo.model, reported = reply.model, scope.runtime.limits.reported
            reported |= {reply.model} if len(reported) < 2 else set()
        if window := self._window:
            self._window = None
            await scope.learn(with_window(scope.limits, window))
        if reply.usage is None or not reply.usage.input_tokens or _ran_tools(reply):
            return
        scope.memo.overflowed = self.overflowed(reply)
        ours, theirs = sent.context.estimated_tokens, reply.usage.input_tokens
        counted = scope.memo.counted = self._counted(reply, sent)
        if counted.window:
            scope.memo.overflowed = True
            await scope.learn(with_window(scope.limits, counted.window))
        if ours >= scope.budget // 4:
            scale = min(max(1.0, round(theirs / max(1, ours) * 20) / 20), MOST_SCALE)
            await scope.learn(replace(scope.limits, scale=scale))

    def cut_at(self, reply: Reply, sent: Assembled) -> int | None:
        """The window of a server that has silently cut this request."""
        return self._counted(reply, sent).window if self._scope.memo.counted.still else None

    def _counted(self, reply: Reply, sent: Assembled) -> Counted:
        if reply.usage is None or not reply.usage.input_tokens:
            return Counted()
        request = sent.plan.preamble + sent.prepared.items
        return self._scope.memo.counted.then(request, reply.usage.input_tokens)

    def overflowed(self, reply: Reply) -> bool:
        return reply.usage is not None and silent_overflow(
            stop_reason=reply.stop_reason,
            input_tokens=reply.usage.input_tokens or 0,
            output_tokens=reply.usage.output_tokens or 0,
            context_window=max(self._scope.context_window, self._scope.budget),
        )

    async def _repair(self, error: BaseException, refusal: Refusal, sent: Assembled) -> bool:
        scope, now = self._scope, time.monotonic()
        incurable, model = scope.runtime.incurable, scope.settings.model
        for lapsed in [name for name, until in incurable.items() if until < now]:
            del incurable[lapsed]
        if trial := self._assembly.trial:
            trial.climbed |= bool(trial.rungs.pop(0))
        elif (model, refusal.wording) in incurable:
            return await self._named_repair(error, refusal, sent)
        else:
            rungs = await asyncio.to_thread(_rungs, sent, refusal)
            if rungs and not _is_named(rungs[0], refusal):
                rungs.insert(0, [])  # the same again: a passing fault must not degrade anything
            turn = sent.plan.scene.turn
            trial = scope.memo.trial = Trial(turn, model, error, refusal.wording, rungs)
        if not trial.rungs:
            self.cause = trial.error
            if trial.climbed:
                incurable.setdefault((model, trial.wording), now + _INCURABLE_FOR)
        return bool(trial.rungs)

    async def _named_repair(self, error: BaseException, refusal: Refusal, sent: Assembled) -> bool:
        """Try only what the error's wording points to."""
        rungs = await asyncio.to_thread(_rungs, sent, refusal) if refusal.remedy else []
        if rungs := [rung for rung in rungs[:1] if _is_named(rung, refusal)]:
            scene = sent.plan.scene
            self._scope.memo.trial = Trial(scene.turn, scene.model, error, refusal.wording, rungs)
        return bool(rungs)

    async def _shrink(self, overflow: Overflow, sent: Assembled | None) -> bool:
        scope = self._scope
        if self._overflows > _ROUNDS:
            return False
        self._overflows += 1
        ours, share = sent.context.estimated_tokens if sent else scope.budget, 0.7
        if not scope.settings.model:
            self._window = overflow.limit or self._window
        if scope.model == scope.settings.model:  # any other name is a guess
            await scope.learn(with_window(scope.limits, overflow.limit))
        if overflow.tokens and overflow.limit:
            if sent and sent.plan.least / ours * overflow.tokens > overflow.limit:
                return False  # it is the turn's own input, so the history is left as it is
            room = overflow.limit - min(scope.settings.max_output_tokens or 0, overflow.limit // 2)
            share = max(0.1, min(0.85, 0.85 * room / overflow.tokens))
        ceiling = self._assembly.ceiling = max(1, int(ours * share))
        if (
            self._overflows > _ROUNDS
            or not self._may_compact
            or (sent and _eased(sent.plan, ceiling))
        ):
            return True
        scope.degraded, count = "context_overflow", overflow.tokens or ours
        context = {"trigger": "overflow", "attempt": self._overflows, "max_attempts": _ROUNDS}
        try:
            await compaction.compact(
                scope,
                force=True,
                token_budget=ceiling,
                current_token_count=count,
                context={**context, "current_token_count": count},
            )
        finally:
            scope.degraded = None
        return True


def _rungs(sent: Assembled, refusal: Refusal) -> list[list[Json]]:
    """Those of the ladder that each make a request of their own."""
    plan, scene = sent.plan, sent.plan.scene
    found, requests = [], {_hash(sent.prepared.items)}
    for rung in ladder(scene.window.stored, len(scene.draft), refusal.remedy):
        items = replace(plan, repairs=[*plan.repairs, *rung]).finish(scene.budget).items
        if items and (request := _hash(items)) not in requests:
            requests.add(request)
            found.append([pruning_state.note(repair, scene) for repair in rung])
    return found


def _is_named(rung: list[Json], refusal: Refusal) -> bool:
    return [note["kind"] for note in rung] == [refusal.remedy]


def _hash(items: Sequence[CachedMessage]) -> int:
    return hash(tuple([item.body for item in items]))


def _eased(plan: Plan, ceiling: int) -> bool:
    """Whether an unanswered input of an earlier turn gives way under this budget."""
    return without_oversized(plan.whole, plan.scene.window.stored, ceiling) is not plan.whole


def _ran_tools(reply: Reply) -> bool:
    """A provider that runs tools itself reports the sum of all its passes over the prompt."""
    parts = (part for each in reply.messages for part in dialect_of(each).parts(each))
    return any(isinstance(part, Extra) for part in parts)
