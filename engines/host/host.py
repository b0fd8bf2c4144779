"""`Host`: runs an engine over a store, and gives each turn a durable place to happen."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self, Unpack, get_args

from engines.compaction.compactor import Compaction
from engines.compaction.provider import provider_summariser
from engines.compaction.summarise import Summariser
from engines.context.prune import Pruning
from engines.context.request import Context
from engines.contract import CAPABILITIES, Capability, ContextMode, EndReason, EngineTool
from engines.host import delivery, pruning_state, subagents, tools
from engines.host.assembly import Assembly
from engines.host.compaction import CompactOutcome, compact_on_request, compacted_under
from engines.host.pruning_state import StandingRepair
from engines.host.scheduler import Scheduler
from engines.host.scope import Runtime, Scope
from engines.host.settings import Overrides, Settings
from engines.host.turn import Turn, running
from engines.plugins.choice import Plugins
from engines.plugins.config import Config, load_config
from engines.plugins.slots import EngineStatus, Slots
from transcript import (
    LEASE,
    Attempt,
    InvalidInput,
    Json,
    Place,
    Store,
    StoreClosed,
    Subagent,
    validation,
)
from transcript.messages import DIALECTS, RawCall, plain

IfBusy = Literal["wait", "raise", "interrupt"]
IfUnsupported = Literal["refuse", "degrade"]
Claim = Callable[..., Awaitable[Attempt]]
Plugin = str | Callable[..., Any] | None

_STATE = pruning_state.OWNER, pruning_state.NAME
_IF_BUSY = get_args(IfBusy)


class Host:
    """Turns, contexts and compaction for one store, under one engine.

    `engine` and `memory` are ids or factories, and default to the configuration's slots. The
    settings of `Overrides` can be given here, and again on any one call. In the background it
    does what a `Worker` would, unless `background=False`.
    """

    def __init__(
        self,
        store: Store,
        engine: Plugin = None,
        *,
        summariser: Summariser | str | None = None,
        memory: Plugin = None,
        config: Config | Mapping[str, Any] | str | os.PathLike[str] | None = None,
        agent_dir: str | os.PathLike[str] | None = None,
        workspace_dir: str | os.PathLike[str] | None = None,
        compaction: Compaction | None = None,
        pruning: Pruning | None = None,
        capabilities: Collection[Capability] = CAPABILITIES,
        if_unsupported: IfUnsupported = "refuse",
        strict: bool = False,
        background: bool = True,
        engine_timeout: float = 30,
        maintenance_timeout: float = 600,
        busy_timeout: float = 60,
        lease: float = LEASE,
        **settings: Unpack[Overrides],
    ) -> None:
        if not isinstance(store, Store):
            raise InvalidInput(
                f"store is {type(store).__name__}. Pass one from `async with Store.open(...)`."
            )
        for name, given, kind in (
            ("compaction", compaction, Compaction),
            ("pruning", pruning, Pruning),
        ):
            if given is not None and not isinstance(given, kind):
                raise InvalidInput(f"{name} is {type(given).__name__}. Pass {kind.__name__}(...).")
        validation.choice(if_unsupported, "if_unsupported", get_args(IfUnsupported))
        if unknown := set(capabilities) - CAPABILITIES:
            known = ", ".join(sorted(CAPABILITIES))
            raise InvalidInput(f"There is no capability {min(unknown)!r}. There are: {known}.")
        if isinstance(summariser, str):
            summariser = provider_summariser(summariser)
        if summariser is not None and not callable(summariser):
            raise InvalidInput("Pass as summariser an async function, or 'provider:model'.")
        plugins = Plugins(load_config(config), agent_dir=agent_dir, workspace_dir=workspace_dir)
        slots = Slots(
            store,
            plugins.engine(engine),
            plugins.memory(memory),
            capabilities=frozenset(capabilities),
            strict=strict,
            degrade=if_unsupported == "degrade",
            timeout=validation.seconds(engine_timeout, "engine_timeout"),
        )
        self.store = store
        self._settings = Settings().overridden(settings)
        self._busy_timeout = validation.seconds(busy_timeout, "busy_timeout")
        self._closed = False
        self._runtime = Runtime(
            store,
            slots,
            summariser,
            compaction or Compaction(),
            pruning or Pruning(),
            validation.seconds(maintenance_timeout, "maintenance_timeout"),
            validation.seconds(lease, "lease"),
            lambda name, work: self._scheduler.request(name, work),
        )
        self._scheduler = Scheduler(
            self._runtime, self._settings, jobs={}, prefix=None, concurrency=2
        )
        self._finds_work = background and not store.read_only
        self._serving: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        try:
            await self._runtime.slots.start()
        except BaseException:
            await self.close()
            raise
        self._use()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self.close(wait=kind is None or issubclass(kind, Exception))

    async def close(self, *, wait: bool = True) -> None:
        """Wait for background work, or cancel it and leave it due. Then dispose of the plugins."""
        self._closed = True
        try:
            if wait:
                await self._scheduler.stop_finding()
                await self._scheduler.settle()
        finally:
            # It goes on however often the caller is cancelled, and closing the store waits for it.
            await self.store.shielded(self._wind_up())

    async def _wind_up(self) -> None:
        await self._scheduler.stop(0)
        if self._serving is not None:
            self._serving.cancel()
            await asyncio.wait([self._serving])
        await self._runtime.slots.close()

    async def idle(self) -> None:
        """Wait for this host's background work, doing now whatever it would come to."""
        await self._scheduler.settle()
        if self._finds_work:
            await self._runtime.slots.start()
            await self._scheduler.drain()
            await self._scheduler.settle()

    async def status(self) -> EngineStatus:
        """Which engine would serve a turn now, and why."""
        return await self._runtime.slots.status()

    async def engine(self) -> Any:
        """The instance that would serve a turn now."""
        return (await self._runtime.slots.select("agent-run"))[0].instance

    async def tools(self) -> list[EngineTool]:
        """The engine's own tools, for a framework that runs every tool itself."""
        return (await self._runtime.slots.select("agent-run"))[0].tools

    async def use_tool(self, conversation: Place, name: str, arguments: Json | str) -> str:
        """Answer a call of one of `tools`. Arguments may be their JSON text."""
        scope = await self._scope("agent-run", conversation, self._settings)
        await delivery.ready(scope)
        await scope.refresh()
        answer = await tools.use(scope, name, RawCall("", name, arguments).parse().arguments)
        return tools.UNAVAILABLE if answer is None else answer

    def turn(
        self,
        conversation: Place,
        message: Any,
        *,
        advancement_key: str,
        if_busy: IfBusy = "wait",
        after_key: str | None = None,
        replaces: str | None = None,
        heartbeat: bool = False,
        pin: bool = False,
        metadata: Mapping[str, Any] | None = None,
        **overrides: Unpack[Overrides],
    ) -> AbstractAsyncContextManager[Turn]:
        """Begin a turn with its input (text, a message or a list), or go on with it after a crash.

        Leaving the block commits the turn if it is done, and otherwise leaves its draft waiting.
        The key of a turn that was aborted raises `TurnAborted`. With `pin`, the input is in every
        later context, word for word.
        """
        settings = self._settings.overridden(overrides)
        messages = _input(message, settings)
        if heartbeat:
            metadata = {**plain(metadata or {}, "metadata"), delivery.HEARTBEAT: True}
        admit = partial(
            self.store.drafts.admit,
            conversation,
            messages,
            advancement_key=advancement_key,
            after_key=after_key,
            replaces=replaces,
            metadata=metadata,
            pinned=range(len(messages)) if pin else (),
        )
        return self._attempt(conversation, settings, admit, if_busy)

    def resume(
        self,
        conversation: Place,
        *,
        advancement_key: str | None = None,
        if_busy: IfBusy = "wait",
        **overrides: Unpack[Overrides],
    ) -> AbstractAsyncContextManager[Turn]:
        """Go on with the conversation's waiting draft, in any process."""
        resume = partial(self.store.drafts.resume, conversation, advancement_key=advancement_key)
        return self._attempt(conversation, self._settings.overridden(overrides), resume, if_busy)

    async def steer(self, conversation: Place, message: Any, *, advancement_key: str) -> bool:
        """Have the running turn, in any process, take a user's message before its next model call.

        On False, start a turn with the message. A key that was taken answers True for ever.
        """
        self._use()
        said = _input(message, self._settings)
        if len(said) != 1:
            raise InvalidInput("A turn is steered by one message at a time. Give each its own key.")
        return await self.store.drafts.steer(conversation, said[0], advancement_key=advancement_key)

    async def stop(self, conversation: Place, *, advancement_key: str | None = None) -> bool:
        """Stop the conversation's turn, in any process. False means that there was none to stop.

        A model call is cancelled, and a tool may finish. With a key, only that turn is stopped.
        """
        self._use()
        return await self.store.drafts.stop(conversation, advancement_key=advancement_key)

    async def assemble(
        self,
        conversation: Place,
        *,
        prompt: Any = None,
        compact: bool = True,
        **overrides: Unpack[Overrides],
    ) -> Context:
        """What the model would see, outside any turn. The prompt is not stored.

        With `compact=False`, or on a read-only store, what does not fit is only left out. So it is
        under a `token_budget` that is smaller than the host's, unless `context_window` is given.
        """
        settings = self._settings.overridden(overrides)
        lasting = replace(settings, token_budget=self._settings.token_budget)
        one_off = "context_window" not in overrides and settings.budget < lasting.budget
        scope = await self._scope("agent-run", conversation, lasting if one_off else settings)
        records = [] if prompt is None else validation.records(_input(prompt, scope.settings))
        draft = [self.store.cache.of_body(record.body) for record in records]
        first_sight = not scope.memo.bootstrapped
        await delivery.ready(scope, upkeep=compact)
        if compact and scope.engine.in_background and not self.store.read_only:
            await self._warm_up(scope, first_sight)
        scope.settings = settings
        assembly = Assembly(scope, None, compact=compact and not one_off)
        context = (await assembly.assemble(records, draft)).context
        if compact and (scope.engine.in_background or scope.engine.takes_turns):
            await pruning_state.note_budget(
                self.store, scope.target, max(settings.budget, lasting.budget)
            )
        return context

    async def catch_up(self, conversation: Place, **overrides: Unpack[Overrides]) -> None:
        """Give the engine the turns committed straight to the store, and await its maintenance."""
        scope = await self._scope("agent-run", conversation, self._settings.overridden(overrides))
        await delivery.ready(scope)
        await self._scheduler.maintained(scope)

    async def compact(
        self,
        conversation: Place,
        *,
        force: bool = False,
        instructions: str | None = None,
        share: float | None = None,
        advancement_key: str | None = None,
        **overrides: Unpack[Overrides],
    ) -> CompactOutcome:
        """Compact if the session is over its budget or, with `force`, anyway.

        `instructions` tell the summariser what to keep. `share` covers only that oldest fraction.
        With a key, a retry compacts nothing more.
        """
        settings = self._settings.overridden(overrides)
        scope = await self._scope("manual-compact", conversation, settings)
        self.store.check_writable()
        if advancement_key and (done := await compacted_under(scope, advancement_key)):
            return done
        return await compact_on_request(
            scope, self._scheduler.maintained, force, instructions, share
        )

    async def repairs(self, conversation: Place, *, clear: bool = False) -> list[StandingRepair]:
        """What is left out of this conversation's requests because a provider refused it.

        With `clear` they are also removed, so the next request has the history whole again.
        """
        find = pruning_state.clear_repairs if clear else pruning_state.standing_repairs
        return await find(self.store, validation.session_key(conversation))

    async def spawn(
        self,
        parent: Place,
        child: str,
        *,
        mode: ContextMode = "isolated",
        ttl: float | None = None,
        start: subagents.Start | None = None,
    ) -> Subagent:
        """Create a subagent's conversation, have the engine prepare for it, then await `start`.

        If any of that fails, it is rolled back. After `ttl` seconds, `sweep` ends the child.
        """
        self._use()
        return await subagents.spawn(
            self._runtime, validation.session_key(parent), child, mode, ttl, start
        )

    async def end_subagent(self, child: Place, reason: EndReason = "completed") -> None:
        """Tell the engine that a child has ended. Only `deleted` removes its conversation."""
        self._use()
        await subagents.end(self._runtime, validation.session_key(child), reason)

    async def sweep(self) -> list[Subagent]:
        """End the subagents whose time is up. Their conversations stay."""
        self._use()
        return await subagents.sweep(self._runtime)

    @asynccontextmanager
    async def _attempt(
        self, conversation: Place, settings: Settings, claim: Claim, if_busy: IfBusy
    ) -> AsyncIterator[Turn]:
        validation.choice(if_busy, "if_busy", _IF_BUSY)
        self._use()
        # Nothing waits before the claim, so turns take their places in the order asked.
        scope = await self._runtime.begin(
            "agent-run", validation.session_key(conversation), settings
        )
        attempt = await claim(
            lease=self._runtime.lease,
            interrupt=if_busy == "interrupt",
            wait=self._busy_timeout if if_busy == "wait" else 0,
            with_state=_STATE,
            meanwhile=scope.prepare_ahead,
        )
        async with running(scope, attempt) as turn:
            yield turn

    async def _scope(
        self,
        operation: Literal["agent-run", "manual-compact"],
        conversation: Place,
        settings: Settings,
    ) -> Scope:
        self._use()
        return await self._runtime.scope(operation, validation.session_key(conversation), settings)

    async def _warm_up(self, scope: Scope, first_sight: bool) -> None:
        """A conversation that was empty at first sight, or deleted since, is met only now."""
        if not first_sight:
            known = await self.store.consumers.get(scope.key, scope.engine.maintainer)
            if known.position or known.running or known.failures or not known.lag:
                return
            await delivery.maintain(scope)
        if patience := getattr(scope.engine.instance, "warm_up", 0):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._scheduler.maintained(scope), patience)

    def _use(self) -> None:
        if self._closed:
            raise StoreClosed("The host is closed. Make a new one.")
        if self._finds_work and self._serving is None:
            # It leaves alone what has only just come due, which a turn is about to do itself.
            self._serving = asyncio.create_task(self._scheduler.serve(1, waited=1))


def _input(message: Any, settings: Settings) -> list[Any]:
    if isinstance(message, str):
        return [(settings.dialect or DIALECTS["openai-chat"]).user_message(message)]
    return list(message) if isinstance(message, list | tuple) else [message]
