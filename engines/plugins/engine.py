"""What makes an object an engine, and which of its methods a host has to call."""

from dataclasses import dataclass
from typing import Any

from engines.base import ContextEngine, declared
from engines.contract import DURABLE, Capability, EngineInfo, EngineTool

_MANDATORY = ("ingest", "assemble", "compact")
_CAPABILITY: dict[str, Capability] = {
    "bootstrap": "bootstrap",
    "assemble": "assemble-before-prompt",
    "after_turn": "after-turn",
    "maintain": "maintain",
    "compact": "compact",
}


@dataclass(frozen=True, slots=True)
class Engine:
    """An instance that passed validation, as a host with these capabilities uses it."""

    id: str
    instance: Any
    capabilities: frozenset[str]

    @property
    def info(self) -> EngineInfo:
        info: EngineInfo = self.instance.info
        return declared(info) if isinstance(self.instance, ContextEngine) else info

    @property
    def consumer(self) -> str:
        return f"engine:{self.id.replace('%', '%25').replace('/', '%2F')}"

    @property
    def maintainer(self) -> str:
        """Background maintenance has a lease of its own, so that delivery never waits for it."""
        return f"{self.consumer}/maintain"

    @property
    def tools(self) -> list[EngineTool]:
        return list(getattr(self.instance, "tools", ()))

    @property
    def ingests(self) -> bool:
        return any(map(self.has, ("commit_turn", "ingest_batch", "ingest")))

    @property
    def takes_turns(self) -> bool:
        """An engine that would ignore them needs no position, and catches up if it ever changes."""
        maintains = self.has("maintain") and not self.in_background
        return self.ingests or maintains or self.has("after_turn")

    @property
    def in_background(self) -> bool:
        return self.info.turn_maintenance_mode == "background" and self.has("maintain")

    def has(self, method: str) -> bool:
        """Whether it has a method of its own by that name, which this host calls."""
        found = getattr(self.instance, method, None)
        inherited = getattr(found, "__func__", None) is getattr(ContextEngine, method)
        allowed = method not in _CAPABILITY or _CAPABILITY[method] in self.capabilities
        return callable(found) and not inherited and allowed

    def why_not_durable(self) -> str | None:
        if self.info.transcript_semantics != DURABLE:
            return f"engine {self.id!r} does not declare both transcript_semantics"
        if not callable(getattr(self.instance, "commit_turn", None)):
            return f"engine {self.id!r} has no commit_turn"
        return None


def faults(instance: object) -> list[str]:
    """All that keeps an object from being an engine."""
    found = []
    info = getattr(instance, "info", None)
    if not isinstance(info, EngineInfo):
        found.append("`info` is not an EngineInfo")
    else:
        found += [
            f"info.{name} is blank" for name in ("id", "name") if not getattr(info, name).strip()
        ]
    found += [
        f"it has no {name}()" for name in _MANDATORY if not callable(getattr(instance, name, 0))
    ]
    tools = getattr(instance, "tools", ())
    if not isinstance(tools, list | tuple) or not all(isinstance(t, EngineTool) for t in tools):
        found.append("`tools` is not a list of EngineTool")
    return found
