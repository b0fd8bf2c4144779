"""What a turn learns from each model call, and what it tries when one is refused."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from engines.context.overflow import Overflow, Refusal, overflow_of, refusal_of, silent_overflow
from engines.context.plan import Plan
from engines.context.repairs import Repair, ladder
from engines.context.rules import without_oversized
from engines.host import compaction, pruning_state
from engines.host.assembly import Assembled, Assembly
from engines.host.limits import MOST_SCALE, with_window
from engines.host.scope import Scope
from transcript.messages import CachedMessage, Extra, Reply, dialect_of

_ROUNDS = 3  # of compaction for one overflow; one more try follows, with the request cut down
_INCURABLE_FOR = 60  # seconds


@dataclass(slots=True)
class _Climb:
    """The tries at one refused request."""

    error: BaseException
    refusal: Refusal
    plan: Plan
    rungs: Iterator[list[Repair]]
    tried: set[int]  # the hashes of the requests


class Recovery:
    def __init__(self, scope: Scope, assembly: Assembly, *, may_compact: bool) -> None:
        self._scope, self._assembly, self._may_compact = scope, assembly, may_compact
        self._overflows = 0
        self._climb: _Climb | None = None
        self.cause: BaseException | None = None  # the first error, once no repair has worked

    async def failed(self, error: BaseException, sent: Assembled | None) -> bool:
        """Whether another assembly may be accepted."""
        overflow, refusal, self.cause = overflow_of(error), refusal_of(error), None
        if sent and refusal and not overflow and await self._repair(error, refusal, sent):
            return True
        # Too many bytes are more likely files than text, and a compaction may leave those.
        heavy = overflow and refusal and refusal.remedy == "no-media" and not self._climb
        if sent and refusal and heavy and await self._repair(error, refusal, sent, only_named=True):
            return True
        if overflow and overflow.recoverable and await self._shrink(overflow, sent):
            return True
        self._climb, self._assembly.on_trial = None, []
        return False

    async def answered(self, reply: Reply, sent: Assembled) -> None:
        """Keep the repair that worked, and let the provider's own count correct the budget."""
        scope, self._overflows, self._climb = self._scope, 0, None
        if self._assembly.on_trial:
            await self._assembly.keep_repairs(sent.plan.scene.window)
        if reply.model and not scope.settings.model:
            scope.memo.model, reported = reply.model, scope.runtime.limits.reported
            reported |= {reply.model} if len(reported) < 2 else set()
        if reply.usage is None or not reply.usage.input_tokens or _ran_tools(reply):
            return
        scope.memo.overflowed = self.overflowed(reply)
        ours, theirs = sent.context.estimated_tokens, reply.usage.input_tokens
        if ours >= scope.budget // 4:
            scale = min(max(1.0, round(theirs / max(1, ours) * 20) / 20), MOST_SCALE)
            await scope.learn(replace(scope.limits, scale=scale))

    def overflowed(self, reply: Reply) -> bool:
        return reply.usage is not None and silent_overflow(
            stop_reason=reply.stop_reason,
            input_tokens=reply.usage.input_tokens or 0,
            output_tokens=reply.usage.output_tokens or 0,
            context_window=max(self._scope.context_window, self._scope.budget),
        )

    async def _repair(
        self, error: BaseException, refusal: Refusal, sent: Assembled, *, only_named: bool = False
    ) -> bool:
        incurable, model = self._scope.runtime.incurable, self._scope.settings.model
        if (climb := self._climb) is None:
            scene, now = sent.plan.scene, time.monotonic()
            for lapsed in [name for name, until in incurable.items() if until < now]:
                del incurable[lapsed]
            rungs = ladder(scene.window.stored, len(scene.draft), refusal.remedy)
            if hopeless := only_named or (model, refusal.wording) in incurable:
                rungs = iter([next(rungs)] if refusal.remedy else [])
            tried = {_hash(sent.prepared.items)}
            climb = self._climb = _Climb(error, refusal, sent.plan, rungs, tried)
            if not hopeless and refusal.remedy is None:
                return True  # a passing fault must not degrade the conversation
        if rung := await asyncio.to_thread(_next_rung, climb):
            self._assembly.on_trial = [pruning_state.note(each, climb.plan.scene) for each in rung]
            return True
        if not only_named:
            self.cause = climb.error
            if len(climb.tried) > 1:
                incurable.setdefault(
                    (model, climb.refusal.wording), time.monotonic() + _INCURABLE_FOR
                )
        return False

    async def _shrink(self, overflow: Overflow, sent: Assembled | None) -> bool:
        scope = self._scope
        if self._overflows > _ROUNDS:
            return False
        self._overflows += 1
        ours, share = sent.context.estimated_tokens if sent else scope.budget, 0.7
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


def _next_rung(climb: _Climb) -> list[Repair] | None:
    """The next that makes a request which has not been tried."""
    plan = climb.plan
    for rung in climb.rungs:
        items = replace(plan, repairs=[*plan.repairs, *rung]).finish(plan.scene.budget).items
        if items and (request := _hash(items)) not in climb.tried:
            climb.tried.add(request)
            return rung
    return None


def _hash(items: Sequence[CachedMessage]) -> int:
    return hash(tuple([item.body for item in items]))


def _eased(plan: Plan, ceiling: int) -> bool:
    """Whether an unanswered input of an earlier turn gives way under this budget."""
    return without_oversized(plan.whole, plan.scene.window.stored, ceiling) is not plan.whole


def _ran_tools(reply: Reply) -> bool:
    """A provider that runs tools itself reports the sum of all its passes over the prompt."""
    parts = (part for each in reply.messages for part in dialect_of(each).parts(each))
    return any(isinstance(part, Extra) for part in parts)
