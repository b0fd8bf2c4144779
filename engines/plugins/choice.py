"""Choosing what fills each slot, and making it. No other plugin's code is ever imported."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from engines.contract import FactoryContext
from engines.errors import ConfigError, EngineError, reason_of
from engines.plugins import discovery, registry
from engines.plugins.config import Config, File
from engines.plugins.registry import NOUN, UNSELECTED, Factory, Kind


@dataclass(frozen=True, slots=True)
class Choice:
    """What will fill a slot. `create` returns an instance, unvalidated, or raises EngineError.

    A bare factory is not `named`. `reason` says why `legacy` stands in for a plugin that is off.
    """

    id: str
    create: Callable[[], Awaitable[object]]
    named: bool = True
    source: Literal["configured", "default"] = "configured"
    reason: str | None = None


class Plugins:
    def __init__(
        self, config: Config, *, agent_dir: File | None = None, workspace_dir: File | None = None
    ) -> None:
        self._config = config
        self._agent_dir, self._workspace_dir = (
            None if folder is None else Path(folder).absolute()
            for folder in (agent_dir, workspace_dir)
        )

    def engine(self, choice: str | Factory | None = None) -> Choice:
        """The given engine, or else the slot's, or else `legacy`."""
        choice = self._selected("engine", choice)
        reason = self.why_off("engine", choice) if isinstance(choice, str) else None
        if reason or choice == "legacy":
            create = partial(self._create, "engine", "legacy", None)
            return Choice("legacy", create, source="default", reason=reason)
        return self._choose("engine", choice)

    def memory(self, choice: str | Factory | None = None) -> Choice | None:
        """The given memory plugin, or else the slot's. None for "none", or one that is off."""
        choice = self._selected("memory", choice)
        if isinstance(choice, str) and (choice == "none" or self.why_off("memory", choice)):
            return None
        return self._choose("memory", choice)

    def why_off(self, kind: Kind, id: str) -> str | None:
        if id == UNSELECTED[kind]:
            return None
        if not self._config.plugins.enabled:
            return f"{id!r} is off, because plugins.enabled is false"
        for name in _entries(kind, id):
            if not self._config.entry(name).enabled:
                return f"{id!r} is off, because plugins.entries.{name}.enabled is false"
        return None

    def _selected(self, kind: Kind, choice: str | Factory | None) -> str | Factory:
        if choice is None:
            return self._config.slot(kind) or UNSELECTED[kind]
        if not isinstance(choice, str) and not callable(choice):
            raise ConfigError(
                f"The {NOUN[kind]} is an instance of {type(choice).__name__}. "
                "Pass an id, a class, or a function that returns the instance."
            )
        return choice

    def _choose(self, kind: Kind, choice: str | Factory) -> Choice:
        if isinstance(choice, str):
            return Choice(choice, partial(self._create, kind, choice, None))
        id = _name(choice)
        return Choice(id, partial(self._create, kind, id, choice), named=False)

    async def _create(self, kind: Kind, id: str, factory: Factory | None) -> object:
        if factory is None:
            factory = await _off_the_loop(partial(self._load, kind, id))
        try:
            made = _call(factory, self._context(kind, id))
            return await made if inspect.isawaitable(made) else made
        except (Exception, SystemExit) as error:
            raise EngineError(id, "factory", reason_of(error)) from error

    def _context(self, kind: Kind, id: str) -> FactoryContext:
        settings: dict[str, Any] = {}
        for name in _entries(kind, id):
            settings |= deepcopy(self._config.entry(name).config)
        return FactoryContext(
            config=settings, agent_dir=self._agent_dir, workspace_dir=self._workspace_dir
        )

    def _load(self, kind: Kind, id: str) -> Factory:
        try:
            found = next((f for f in discovery.candidates(self._config, kind) if f.id == id), None)
            if found is None:
                problem = discovery.missing(NOUN[kind], id, discovery.available(self._config, kind))
            elif found.problem:
                problem = found.problem
            elif callable(factory := found.load()):
                return factory  # type: ignore[no-any-return]
            else:
                problem = f"{found.location} names something that is not a class or a function"
        except BaseException as error:  # a module may even call sys.exit
            raise EngineError(id, "resolve", f"it failed to load: {reason_of(error)}") from error
        raise EngineError(id, "resolve", problem)


def _entries(kind: Kind, id: str) -> list[str]:
    """The entries of the configuration that govern an id: its owner's, then its own."""
    held = registry.registered(kind).get(id)
    return [held.owner, id] if held else [id]


def _name(factory: Factory) -> str:
    while isinstance(factory, partial):
        factory = factory.func
    id = getattr(getattr(factory, "info", None), "id", None)
    if isinstance(id, str) and id.strip():
        return id
    return getattr(factory, "__qualname__", type(factory).__qualname__)


def _call(factory: Factory, context: FactoryContext) -> Any:
    """Pass the context to a parameter that asks for it, and never to one like `keep=10`."""
    try:
        parameters = inspect.signature(factory).parameters.values()
    except ValueError:  # compiled code may have no signature
        return factory()
    for parameter in parameters:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        asks = parameter.name in ("context", "ctx") or "FactoryContext" in str(parameter.annotation)
        if asks or parameter.default is parameter.empty:
            if parameter.kind is parameter.POSITIONAL_ONLY:
                return factory(context)
            return factory(**{parameter.name: context})
    return factory()


async def _off_the_loop(load: Callable[[], Factory]) -> Factory:
    """On a daemon thread: an import that hangs in an executor would keep the process alive."""
    future: Future[Factory] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(load())
        except EngineError as error:
            future.set_exception(error)

    threading.Thread(target=run, name="plugin import", daemon=True).start()
    return await asyncio.wrap_future(future)
