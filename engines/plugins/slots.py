"""The host's engine and memory plugin: made once, quarantined on failure, disposed at the end."""

import asyncio
import logging
from dataclasses import dataclass
from typing import Any

from engines.base import MemoryPlugin
from engines.builtin.legacy import Legacy
from engines.contract import CAPABILITIES, Operation
from engines.errors import EngineError, UnmetRequirements
from engines.plugins.choice import Choice
from engines.plugins.engine import Engine, faults
from engines.plugins.guard import guarded
from engines.plugins.notices import Quarantines
from transcript import Model, Store, TranscriptError

log = logging.getLogger("engines")

_DISPOSAL = 10  # seconds


@dataclass(slots=True)
class EngineStatus(Model):
    """Which plugins a host uses. `active` would serve a turn now.

    Where that is not the `selected` engine, `reason` says why, and `fault` whether to repair it.
    """

    selected: str
    active: str
    source: str
    reason: str | None
    fault: bool
    memory: str | None
    memory_error: str | None


class Slots:
    def __init__(
        self,
        store: Store,
        engine: Choice,
        memory: Choice | None,
        *,
        capabilities: frozenset[str],
        strict: bool,
        degrade: bool,
        timeout: float,
    ) -> None:
        self.choice, self.memory_choice = engine, memory
        self.capabilities, self.strict, self.timeout = capabilities, strict, timeout
        self._degrade = degrade
        self.legacy = Engine("legacy", Legacy(), frozenset(CAPABILITIES))
        self.selected: Engine | None = None  # even while it is quarantined
        self._memory: MemoryPlugin | None = None
        self._failures: dict[str, EngineError] = {}  # the first, by slot
        self._made: list[tuple[str, Any]] = []
        self._starting: asyncio.Task[None] | None = None
        self._quarantines = Quarantines(store)

    @property
    def memory(self) -> MemoryPlugin | None:
        return None if "memory" in self._failures else self._memory

    async def start(self) -> None:
        if self._starting is None:
            self._starting = asyncio.create_task(self._start())
        if not self._starting.done():
            await asyncio.shield(self._starting)
        self._starting.result()

    async def select(self, operation: Operation) -> tuple[Engine, str | None]:
        """The engine for one operation, and the reason if it is not the selected one."""
        await self.start()
        engine = self.selected
        if engine is None or "engine" in self._failures:
            failure = self._failures["engine"]
            return self.legacy, f"{failure.engine_id!r} is quarantined, {_why(failure)}"
        needs = engine.info.host_requirements.get(operation)
        if needs and (missing := set(needs.required_capabilities) - self.capabilities):
            unmet = UnmetRequirements(
                engine.id, operation, tuple(sorted(missing)), needs.unsupported_message
            )
            if not self._degrade:
                raise unmet
            return self.legacy, str(unmet)
        if operation == "agent-run" and (reason := engine.why_not_durable()):
            if self.strict:
                raise EngineError(engine.id, "contract-validation", reason)
            log.warning("legacy serves this turn: %s", reason)
            return self.legacy, reason
        return engine, self.choice.reason

    def serves(self, engine: Engine) -> bool:
        return engine is self.legacy or "engine" not in self._failures

    @property
    def selected_id(self) -> str:
        return self.selected.id if self.selected else self.choice.id

    async def status(self) -> EngineStatus:
        try:
            engine, reason = await self.select("agent-run")
        except UnmetRequirements as error:
            engine, reason = self.legacy, str(error)
        memory, broken = self.memory_choice, self._failures.get("memory")
        return EngineStatus(
            self.selected_id,
            engine.id,
            self.choice.source,
            reason,
            reason is not None and reason != self.choice.reason,
            memory.id if memory else None,
            _why(broken) if broken else None,
        )

    async def quarantine(self, error: EngineError, slot: str = "engine") -> None:
        """Use this plugin no more, and tell operators. Strict mode raises instead."""
        if self.strict:
            raise error
        if slot in self._failures:
            return
        self._failures[slot] = error
        # The reason may quote a message, so it goes to the store and stays out of the log.
        log.error(
            "%r is quarantined: it failed in %s; `transcript doctor` has the reason",
            error.engine_id,
            error.operation,
        )
        await self._quarantines.add(error)

    async def close(self) -> None:
        if self._starting is not None:
            await asyncio.wait([self._starting])
        while self._made:
            name, instance = self._made.pop()
            if dispose := getattr(instance, "dispose", None):
                try:
                    await guarded(name, "dispose", dispose, min(_DISPOSAL, self.timeout))
                except TranscriptError:
                    log.warning("%r failed in dispose", name)
        await self._quarantines.close()

    async def _start(self) -> None:
        try:
            instance = await self._make(self.choice)
            if found := faults(instance):
                raise EngineError(self.choice.id, "contract-validation", "; ".join(found))
            name = self.choice.id if self.choice.named else instance.info.id
            self.selected = Engine(name, instance, self.capabilities)
        except EngineError as error:
            await self.quarantine(error)
        if self.memory_choice is not None:
            try:
                memory = await self._make(self.memory_choice)
                if not isinstance(memory, MemoryPlugin):
                    reason = "it is not a MemoryPlugin"
                    raise EngineError(self.memory_choice.id, "contract-validation", reason)
                self._memory = memory
            except EngineError as error:
                await self.quarantine(error, "memory")

    async def _make(self, choice: Choice) -> Any:
        instance = await guarded(choice.id, "factory", choice.create, self.timeout)
        self._made.append((choice.id, instance))
        return instance


def _why(error: EngineError) -> str:
    return f"having failed in {error.operation}: {error.reason}"
