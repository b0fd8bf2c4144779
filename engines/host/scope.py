"""One operation on one conversation: which engine serves it, and how that engine is called."""

import asyncio
import logging
import math
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic.alias_generators import to_snake

from engines import contract
from engines.base import Section, Services, services
from engines.compaction.compactor import Compaction, Compactor
from engines.compaction.summarise import Summariser
from engines.context.preparation import prepare_ahead
from engines.context.prune import Pruning
from engines.context.truncation import Counted
from engines.contract import HostedParams, Reason, WireModel
from engines.errors import EngineError, reason_of
from engines.host.limits import UNKNOWN, Limits, ModelLimits
from engines.host.llm import Models
from engines.host.origins import OriginCache
from engines.host.settings import Settings
from engines.plugins.engine import Engine
from engines.plugins.guard import guarded
from engines.plugins.slots import Slots
from transcript import (
    Conflict,
    Json,
    Lease,
    LeaseLost,
    NotFound,
    Replacement,
    RewriteResult,
    SessionTarget,
    Store,
    StoredMessage,
    Window,
)
from transcript.messages import Dialect, dialect_of

log = logging.getLogger("engines")

R = TypeVar("R", bound=WireModel)

_HOST_PARAMS = frozenset(
    (
        "session_key",
        "prompt",
        "runtime_settings",
        "session_target",
        "runtime_context",
        "abort_signal",
    )
)
_REMEMBERED = 10_000  # conversations
_LONGEST_WINDOW = 50_000  # messages


@dataclass(slots=True)
class Trial:
    """The repairs being tried on one turn's refused request. The turn may go on in a new block."""

    turn: str | None
    model: str | None
    error: BaseException  # the first
    wording: str
    rungs: list[list[Json]]  # the first is the one now tried
    climbed: bool = False


@dataclass(slots=True)
class Memo:
    """What this host has learnt of a conversation. Forgetting it costs only time."""

    bootstrapped: bool = False
    dialect: Dialect | None = None  # of its last assembly
    model: str | None = None  # as its last reply named it
    limits: tuple[str | None, ModelLimits] | None = None  # of a model, as seen here
    counted: Counted = field(default_factory=Counted)
    trial: Trial | None = None
    unrun: dict[tuple[int, str], bool] = field(default_factory=dict)  # by a turn's nonce and key
    overflowed: bool = False  # the provider took a request larger than its window


@dataclass(slots=True)
class Runtime:
    """What all the operations of one host share."""

    store: Store
    slots: Slots
    summariser: Summariser | None
    compaction: Compaction
    pruning: Pruning
    maintenance_timeout: float
    lease: float
    # Takes background maintenance. A worker leaves it to be found due, like its other work.
    defer: Callable[[tuple[str, str], Callable[[], Awaitable[object]]], object]
    memos: OrderedDict[str, Memo] = field(default_factory=OrderedDict)
    # By model and wording, until when a refusal that no repair cured gets none.
    incurable: dict[tuple[str | None, str], float] = field(default_factory=dict)
    limits: Limits = field(init=False)
    origins: OriginCache = field(init=False)

    def __post_init__(self) -> None:
        self.limits, self.origins = Limits(self.store), OriginCache(self.store)

    async def scope(self, operation: contract.Operation, key: str, settings: Settings) -> "Scope":
        await self.limits.refresh()
        return await self.begin(operation, key, settings)

    async def begin(self, operation: contract.Operation, key: str, settings: Settings) -> "Scope":
        """Once the plugins have started, it waits for nothing. The limits may be out of date."""
        engine, reason = await self.slots.select(operation)
        memo = self.memos[key] = self.memos.pop(key, Memo())
        if len(self.memos) > _REMEMBERED:
            self.memos.popitem(last=False)
        return Scope(self, engine, reason, settings, memo, SessionTarget(key), self.compaction)


@dataclass(slots=True)
class Scope:
    runtime: Runtime
    engine: Engine
    reason: str | None  # why the engine is not the selected one
    settings: Settings
    memo: Memo
    target: SessionTarget  # as last read
    compaction: Compaction
    degraded: Reason | None = None
    deadline: float = math.inf  # for the summariser, within an engine call
    unattended: bool = False  # no reply waits for this, and one conversation must not stop the rest
    memory: Section = lambda *_: None
    # The log as a step has just found it. It spares the next window its read, unless the engine
    # runs first, which may change the log.
    as_of: SessionTarget | None = None

    @property
    def store(self) -> Store:
        return self.runtime.store

    @property
    def key(self) -> str:
        return self.target.session_key

    @property
    def model(self) -> str | None:
        """As it was set or, failing that, as replies name it if they leave no doubt."""
        reported = self.runtime.limits.reported
        sole = next(iter(reported)) if len(reported) == 1 else None
        return self.settings.model or self.memo.model or sole

    @property
    def limits(self) -> ModelLimits:
        """The scale depends on the text, so a conversation's own is better than the model's."""
        model, seen = self.model, self.memo.limits
        shared = self.runtime.limits.known.get(model or "", UNKNOWN)
        if seen is None or seen[0] != model:
            return shared
        return (
            ModelLimits(shared.window, seen[1].scale)
            if model and self.settings.share_limits
            else seen[1]
        )

    async def learn(self, limits: ModelLimits) -> None:
        self.memo.limits = self.model, limits
        if (model := self.model) and self.settings.share_limits:
            await self.runtime.limits.learn(model, limits)

    @property
    def context_window(self) -> int:
        return min(self.settings.context_window, self.limits.window or self.settings.context_window)

    @property
    def budget(self) -> int:
        settings, limits = self.settings, self.limits
        own = settings.token_budget or int(settings.budget / limits.scale)
        if limits.window is None:
            return own
        room = max(settings.budget_in(limits.window), limits.window // 2)
        return min(own, int(room / limits.scale))

    @property
    def compactor(self) -> Compactor:
        runtime, window = self.runtime, self.context_window
        return Compactor(
            self.store,
            self.key,
            self.settings.dialect or self.memo.dialect,
            runtime.summariser,
            self.compaction,
            window,
            self.budget,
            self.deadline,
        )

    def fall_back(self, reason: str) -> None:
        """`legacy` serves the rest of this operation."""
        self.engine, self.reason = self.runtime.slots.legacy, reason

    async def blame(self, error: EngineError) -> None:
        if self.unattended:
            log.warning("%r failed in %s for %r", error.engine_id, error.operation, self.key)
        else:
            await self.runtime.slots.quarantine(error)
        self.fall_back(f"{error.engine_id!r} failed in {error.operation}: {error.reason}")

    async def check(self) -> None:
        """Notice a quarantine that another operation has brought about."""
        if not self.runtime.slots.serves(self.engine):
            self.engine, self.reason = await self.runtime.slots.select("agent-run")

    async def refresh(self) -> None:
        self.target, self.as_of = (await self.store.window(self.key, last=0)).target, None

    async def window(self, before_key: str | None = None) -> Window:
        """The live session, or at least as much of it as could ever fit, with no tokens counted."""
        room = max(self.context_window, self.budget)
        last, as_of, self.as_of = max(256, room // 64), self.as_of, None
        while True:
            window = await self.store.window(
                self.key, last=last, before_key=before_key, as_of=as_of
            )
            # A huge result is capped before it is sent, so it must not pass for a full window.
            if (
                window.complete
                or last >= _LONGEST_WINDOW
                or sum([min(row.size, room // 2, 16_000) for row in window.stored]) >= 8 * room
            ):
                self.target = window.target
                return window
            last = min(last * 4, _LONGEST_WINDOW)

    def prepare_ahead(self, step: Sequence[StoredMessage]) -> None:
        """Count a small step now, which the next assembly would otherwise have to."""
        cache, bodies = self.store.cache, [each.body for each in step]
        with suppress(Exception):  # that assembly will meet it too
            for item in map(cache.of_body, bodies if cache.is_quick(bodies) else ()):
                dialect = self.settings.dialect or self.memo.dialect or dialect_of(item.value)
                prepare_ahead(item, dialect)

    async def call(
        self,
        method: str,
        kind: type[HostedParams],
        *,
        timeout: float | None = None,
        lease: Lease | None = None,
        context: dict[str, Any] | None = None,
        **fields: Any,
    ) -> Any:
        """Call the engine, and store the changes to its state unless a lease will."""
        engine, abort, self.as_of = self.engine, asyncio.Event(), None
        patience = timeout or self.runtime.slots.timeout
        deadline = time.monotonic() + patience * 2 / 3
        scope = replace(self, target=lease.target if lease else self.target, deadline=deadline)
        if method == "maintain":
            context = {
                "rewrite_transcript_entries": partial(self._rewrite, lease, abort),
                **(context or {}),
            }
        state = lease.state if lease else self.store.consumers.state(self.target, engine.consumer)
        values: dict[str, Any] = scope.fields(**(context or {}))
        values |= {"state": state, "abort_signal": abort} | fields
        accepted = engine.info.accepted_host_params
        if accepted is not None:
            for name in _HOST_PARAMS - set(map(to_snake, accepted)):
                if (name, method) != ("abort_signal", "compact"):
                    values.pop(name, None)
        params = kind.model_construct(**{n: v for n, v in values.items() if n in kind.model_fields})

        def invoke() -> Any:  # in the call's own task, so the services are its alone
            services.set(Services(scope.compactor.compact, self.memory))
            return getattr(engine.instance, method)(params)

        result = await guarded(engine.id, method, invoke, patience, abort)
        if lease is None and not self.store.read_only:
            with suppress(Conflict, NotFound):  # what it was derived from has changed or gone
                await state.save()
        return result

    def checked(self, method: str, kind: type[R], result: object) -> R:
        try:
            return kind.model_validate(result)
        except ValidationError as error:
            raise EngineError(self.engine.id, method, reason_of(error)) from None

    def fields(self, **context: Any) -> dict[str, Any]:
        """The parameters that every method on a conversation shares."""
        slots, settings = self.runtime.slots, self.settings
        fallback: Reason | None = None if self.reason is None else "runtime_unavailable"
        runtime_settings = contract.RuntimeSettings(
            runtime=contract.RuntimeIdentity(
                mode="degraded" if self.degraded else "fallback" if fallback else "normal"
            ),
            model=contract.ModelIdentity(requested=settings.model, resolved=settings.model),
            context_engine_selection=contract.EngineSelection(
                selected_id=self.engine.id,
                source="default" if self.engine.id == "legacy" else "configured",
            ),
            limits=contract.Limits(
                prompt_token_budget=self.budget, max_output_tokens=settings.max_output_tokens
            ),
            diagnostics=contract.Diagnostics(
                fallback_reason=fallback, degraded_reason=self.degraded
            ),
        )
        lends_model = "runtime-llm-complete" in slots.capabilities
        models = Models(self.compactor if lends_model else replace(self.compactor, summariser=None))
        runtime_context = contract.RuntimeContext(
            token_budget=self.budget,
            store=self.store,
            read=partial(self.store.read, self.key),
            llm=models if lends_model else None,
            summarise=models.summarise,
            has_summariser=models.compactor.summariser is not None,
            **context,
        )
        return {
            "session_id": self.target.session_id,
            "session_key": self.key,
            "session_target": replace(self.target),
            "runtime_settings": runtime_settings,
            "runtime_context": runtime_context,
        }

    async def _rewrite(
        self, lease: Lease | None, abort: asyncio.Event, replacements: Iterable[Replacement]
    ) -> RewriteResult:
        if abort.is_set():
            raise LeaseLost(self.key, "maintenance")
        if lease is not None:
            return await lease.rewrite_transcript_entries(replacements)
        return await self.store.rewrite_transcript_entries(self.target, replacements)
