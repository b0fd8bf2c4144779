"""The classes that plugins extend, and the two services that they may call from their methods."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from engines.contract import (
    DURABLE,
    AfterTurnParams,
    AssembleParams,
    AssembleResult,
    BootstrapParams,
    BootstrapResult,
    CitationsMode,
    CommitTurnParams,
    CommitTurnResult,
    CompactParams,
    CompactResult,
    EngineInfo,
    EngineTool,
    IngestBatchParams,
    IngestBatchResult,
    IngestParams,
    IngestResult,
    MaintainParams,
    MaintainResult,
    MemoryParams,
    SubagentEndedParams,
    SubagentPreparation,
    SubagentSpawnParams,
    ToolParams,
)
from transcript import InvalidInput, Quote, RewriteResult


class ContextEngine:
    """Decides what the model sees. Set `info`, and override only what your engine changes.

    Keep what you derive in `params.state`: it is stored together with the engine's position, so
    each turn has its effect once. An effect anywhere else may be repeated after a crash.
    """

    info: EngineInfo
    tools: Sequence[EngineTool] = ()
    reading_hint: str | None = None  # tells the model how to read a result that was shortened
    # Seconds for which a conversation's first `host.assemble` waits for background `maintain`.
    warm_up: float = 0

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if isinstance(info := vars(cls).get("info"), EngineInfo):
            cls.info = declared(info)

    async def bootstrap(self, params: BootstrapParams) -> BootstrapResult | None:
        """This instance meets a conversation. It may be told again."""
        return BootstrapResult(bootstrapped=False)

    async def assemble(self, params: AssembleParams) -> AssembleResult:
        """Choose the history for one model call. The host adds the rest, and makes it fit."""
        return AssembleResult(messages=params.messages)

    async def commit_turn(self, params: CommitTurnParams) -> CommitTurnResult:
        """A turn is in the log. Every turn comes here, in order."""
        state, seq = params.state, params.terminal.raw_seq
        if state is not None and state.position >= seq:
            return CommitTurnResult(status="duplicate")
        shared = _carried(params)
        await self.ingest_batch(
            IngestBatchParams(messages=params.messages, entries=params.entries, **shared)
        )
        if state is not None:
            state.position = seq
        return CommitTurnResult(status="committed")

    async def ingest_batch(self, params: IngestBatchParams) -> IngestBatchResult | None:
        """The messages of one turn. By default each goes to `ingest`."""
        count, shared = 0, _carried(params)
        for index, message in enumerate(params.messages):
            entry = params.entries[index] if params.entries else None
            result = await self.ingest(IngestParams(message=message, entry=entry, **shared))
            count += bool(getattr(result, "ingested", True))
        return IngestBatchResult(ingested_count=count)

    async def ingest(self, params: IngestParams) -> IngestResult | None:
        """One message of a turn that is being delivered."""
        return IngestResult(ingested=False)

    async def after_turn(self, params: AfterTurnParams) -> None:
        """The engine has had every turn up to this one."""

    async def maintain(self, params: MaintainParams) -> MaintainResult | RewriteResult | None:
        """Runs after bootstrap, a turn and a compaction. The one method that may rewrite."""
        return MaintainResult()

    async def compact(self, params: CompactParams) -> CompactResult:
        """Make the session smaller. By default the host summarises its older part."""
        return await delegate_compaction_to_runtime(params)

    async def call_tool(self, params: ToolParams) -> str:
        """Answer the model's call of one of `tools`. Answer bad arguments too: do not raise."""
        raise NotImplementedError(f"{params.name} is in `tools`, so override call_tool")

    async def prepare_subagent_spawn(
        self, params: SubagentSpawnParams
    ) -> SubagentPreparation | None:
        """A child exists and is about to start. Its `rollback` runs if it then fails to."""
        return None

    async def on_subagent_ended(self, params: SubagentEndedParams) -> None:
        """A child has ended. After a crash it may be reported again."""

    async def dispose(self) -> None:
        """The host is closing, and its background work is over."""


def declared(info: EngineInfo) -> EngineInfo:
    """With the semantics that the base class provides, unless the engine has said otherwise."""
    if "transcript_semantics" in info.model_fields_set:
        return info
    return info.model_copy(update={"transcript_semantics": DURABLE})


def _carried(params: CommitTurnParams | IngestBatchParams) -> dict[str, Any]:
    names = ("session_id", "session_key", "state", "is_heartbeat")
    return {name: getattr(params, name) for name in names}


class Recalled(NamedTuple):
    """A memory plugin's snapshot that the host sends last, as it does an engine's `recalled`.

    `quotes` says which stored messages it repeats.
    """

    text: str | None
    quotes: Sequence[Quote] = ()


class MemoryPlugin:
    """Fills the memory slot: a section of the system prompt, fixed for the length of a turn."""

    async def prepare(self, params: MemoryParams) -> Any:
        """Take a snapshot, before the turn's first assembly. `Recalled` is sent as passages."""
        raise NotImplementedError("a memory plugin overrides prepare")

    def render(
        self,
        snapshot: Any,
        *,
        available_tools: Collection[str],
        citations_mode: CitationsMode | None,
    ) -> str | None:
        """The section's text. By default the snapshot is that text."""
        return None if isinstance(snapshot, Recalled) else snapshot or None

    async def dispose(self) -> None:
        """The host is closing."""


# Renders the memory plugin's section for these tools and citations. None means the host's own.
Section = Callable[[Collection[str] | None, CitationsMode | None], str | None]


class Services(NamedTuple):
    """What the host offers to the engine call under way, whichever parameters it accepts."""

    compact: Callable[[CompactParams], Awaitable[CompactResult]]
    memory: Section


services: ContextVar[Services] = ContextVar("engines.services")


async def delegate_compaction_to_runtime(params: CompactParams) -> CompactResult:
    """Have the host summarise older history into a successor, as it does for `legacy`."""
    current = services.get(None)
    if current is None:
        raise InvalidInput("No host is calling this engine. Delegate from inside its methods.")
    return await current.compact(params)


def build_memory_system_prompt_addition(
    *, available_tools: Collection[str] | None = None, citations_mode: CitationsMode | None = None
) -> str | None:
    """The memory plugin's section for this assembly, if there is one. Call it from `assemble`."""
    current = services.get(None)
    return current.memory(available_tools, citations_mode) if current else None
