"""What passes between a host and an engine: OpenClaw's context-engine contract, in snake_case.

Every model is read-only, and reads and writes the camelCase wire names (`to_wire`). Fields that
hold live objects never go on the wire.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, InstanceOf, SkipValidation
from pydantic.alias_generators import to_camel
from pydantic.json_schema import SkipJsonSchema

from transcript import Entry, Message, Page, Quote, Replacement, RewriteResult, State, Store, Window
from transcript import SessionTarget as StoreTarget
from transcript.messages import Dialect

Capability = Literal[
    "bootstrap",
    "assemble-before-prompt",
    "after-turn",
    "maintain",
    "compact",
    "runtime-llm-complete",
    "thread-bootstrap-projection",
]
CAPABILITIES: frozenset[Capability] = frozenset(get_args(Capability))
Operation = Literal["agent-run", "manual-compact", "subagent-spawn"]
CitationsMode = Literal["auto", "on", "off"]
ContextMode = Literal["isolated", "fork"]
EndReason = Literal["deleted", "completed", "swept", "released"]
Reason = Literal[
    "provider_timeout",
    "rate_limited",
    "context_overflow",
    "runtime_unavailable",
    "provider_unavailable",
    "unknown",
]

T = TypeVar("T")
Live = Annotated[T, SkipValidation, SkipJsonSchema(), Field(exclude=True, repr=False)]


class WireModel(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        alias_generator=to_camel,
        validate_by_name=True,
        arbitrary_types_allowed=True,
        defer_build=True,
    )

    def to_wire(self) -> dict[str, Any]:
        """The fields as JSON values under their camelCase names, without those that are None."""
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


# What an engine declares


class TranscriptSemantics(WireModel):
    """An engine's promises: it reads nothing of the turn under way, and takes each turn once."""

    current_turn_fence: str | None = None
    turn_advancement_idempotency: str | None = None


DURABLE = TranscriptSemantics(
    current_turn_fence="before-current-turn-entry-v1",
    turn_advancement_idempotency="atomic-idempotent-v1",
)


class HostRequirement(WireModel):
    """The capabilities that an operation needs, and what to tell a host that lacks them."""

    required_capabilities: tuple[str, ...] = ()
    unsupported_message: str | None = None


class EngineInfo(WireModel):
    """What an engine is called, and how it wants to be run.

    With `accepted_host_params`, the host's optional parameters that it omits arrive as None.
    """

    id: str
    name: str
    version: str | None = None
    owns_compaction: bool = False
    turn_maintenance_mode: Literal["foreground", "background"] = "foreground"
    accepted_host_params: tuple[str, ...] | None = None
    host_requirements: Mapping[Operation, HostRequirement] = {}
    transcript_semantics: TranscriptSemantics | None = None  # `ContextEngine` declares both


class EngineTool(WireModel):
    """A tool that the model is offered, and that the engine's `call_tool` answers."""

    name: str
    description: str
    parameters: dict[str, Any]


class FactoryContext(WireModel):
    """What a plugin's factory may ask for: its settings, and the host's folders."""

    config: Mapping[str, Any] = {}
    agent_dir: Path | None = None
    workspace_dir: Path | None = None


# What the host says of itself


class RuntimeIdentity(WireModel):
    host: str = "transcript"
    mode: Literal["normal", "fallback", "degraded"] = "normal"
    harness_id: str | None = None
    runtime_id: str | None = None


class ModelIdentity(WireModel):
    requested: str | None = None
    resolved: str | None = None
    provider: str | None = None
    family: str | None = None


class EngineSelection(WireModel):
    selected_id: str | None = None
    source: Literal["configured", "default", "unknown"] = "unknown"


class ExecutionHost(WireModel):
    id: str | None = None
    label: str | None = None


class Limits(WireModel):
    prompt_token_budget: int | None = None
    max_output_tokens: int | None = None


class Diagnostics(WireModel):
    fallback_reason: Reason | None = None
    degraded_reason: Reason | None = None


class RuntimeSettings(WireModel):
    """What the host says of itself: its model, its limits, and whether it is falling back."""

    schema_version: Literal[1] = 1
    runtime: RuntimeIdentity = RuntimeIdentity()
    model: ModelIdentity = ModelIdentity()
    context_engine_selection: EngineSelection = EngineSelection()
    execution_host: ExecutionHost = ExecutionHost()
    limits: Limits = Limits()
    diagnostics: Diagnostics = Diagnostics()


# What the host lends


class Completion(WireModel):
    text: str


class Llm(Protocol):
    async def complete(
        self, messages: Sequence[Message], *, system_prompt: str = "", max_tokens: int = 1024
    ) -> Completion:
        """Ask the host's summariser. Without one, the text is an extractive summary."""


class Extractive(str):
    """A summary of which any part was made without a model, since there is none or it failed."""


class Summarise(Protocol):
    """The host's summariser, which falls back to an extractive summary."""

    async def __call__(
        self,
        messages: Sequence[Message],
        *,
        max_tokens: int,
        earlier: Sequence[str] = (),
        instructions: str | None = None,
    ) -> str:
        """A checked summary within `max_tokens`. Instead of failing, it is `Extractive`."""


class Read(Protocol):
    async def __call__(self, cursor: str | None = None, *, limit: int = 1000) -> Page:
        """A page of this conversation's whole history, which never holds the turn under way."""


Rewrite = Callable[[Iterable[Replacement]], Awaitable[RewriteResult]]


class RuntimeContext(WireModel):
    """What the host lends to a call: the store, the whole history, and its summariser.

    Only `maintain` is given `rewrite_transcript_entries`.
    """

    model_config = ConfigDict(extra="allow")

    token_budget: int | None = None
    current_token_count: int | None = None
    allow_deferred_compaction_execution: bool = False
    replaces: str | None = None  # the key of the turn that the one under way is to replace
    may_compact: bool = True  # whether the host can compact if this assembly is too long
    replies: int = 0  # the model's messages so far in the turn under way
    has_recalled: bool = False  # the turn keeps the passages of an earlier assembly
    pruned: tuple[int, ...] = ()  # the `seq`s in the window that the host shortens or leaves out
    has_summariser: bool = False  # otherwise every summary is extractive
    trigger: str | None = None
    attempt: int | None = None
    max_attempts: int | None = None
    store: Live[Store | None] = None
    read: Live[Read | None] = None
    llm: Live[Llm | None] = None
    summarise: Live[Summarise | None] = None
    rewrite_transcript_entries: Live[Rewrite | None] = None


# Parameters


class SessionTarget(WireModel):
    """The wire's form of the store's `SessionTarget`, which is accepted wherever this is."""

    model_config = ConfigDict(from_attributes=True)

    session_key: str | None = None
    session_id: str | None = None
    agent_id: str | None = None
    store_path: str | None = None
    thread_id: str | int | None = None


class Anchor(WireModel):
    """The first or the last entry of a turn."""

    entry_id: str
    raw_seq: int
    session_id: str | None = None
    session_key: str | None = None
    logical_turn_id: str | None = None


class ConversationParams(WireModel):
    """`state` is the engine's own for this conversation. The host stores its changes on return."""

    session_id: str | None = None
    session_key: str | None = None
    state: Live[State | None] = None


class HostedParams(ConversationParams):
    """What the parameters of every method on a conversation share."""

    session_target: InstanceOf[StoreTarget] | SessionTarget | None = None
    runtime_settings: RuntimeSettings | None = None
    runtime_context: RuntimeContext | None = None


class BootstrapParams(HostedParams):
    """The conversation that an engine meets."""


class MaintainParams(HostedParams):
    """The conversation to maintain. `abort_signal` is set once the host stops waiting."""

    abort_signal: Live[asyncio.Event | None] = None


class IngestParams(ConversationParams):
    """One message, and the `entry` that holds it."""

    message: Message
    is_heartbeat: bool = False
    entry: Live[Entry | None] = None


class IngestBatchParams(ConversationParams):
    """The messages of one turn, and the `entries` that hold them."""

    messages: list[Message]
    is_heartbeat: bool = False
    entries: Live[Sequence[Entry]] = ()


class CommitTurnParams(HostedParams):
    """A turn that is in the log, from the entry `admission` through the entry `terminal`."""

    advancement_key: str
    admission: Anchor
    terminal: Anchor
    messages: list[Message]
    is_heartbeat: bool = False
    entries: Live[Sequence[Entry]] = ()


class AfterTurnParams(HostedParams):
    """`messages` is the window, summary first. The turn begins at `pre_prompt_message_count`."""

    messages: list[Message]
    pre_prompt_message_count: int
    is_heartbeat: bool = False
    token_budget: int | None = None


class AssembleParams(HostedParams):
    """`messages` is the window, summary first. `token_budget` is what is left for the result."""

    messages: list[Message]
    token_budget: int | None = None
    available_tools: frozenset[str] = frozenset()
    citations_mode: CitationsMode | None = None
    model: str | None = None
    prompt: str | None = None
    window: Live[Window | None] = None
    dialect: Live[Dialect | None] = None


class CompactParams(HostedParams):
    """A request to bring the session within `token_budget` or, with `force`, to compact anyway."""

    agent_id: str | None = None
    token_budget: int | None = None
    force: bool = False
    current_token_count: int | None = None
    compaction_target: Literal["budget", "threshold"] = "budget"
    custom_instructions: str | None = None
    abort_signal: Live[asyncio.Event | None] = None


class ToolParams(HostedParams):
    """`token_budget` is the most that the answer may take; the host shortens a longer one."""

    name: str
    arguments: dict[str, Any] | str
    token_budget: int | None = None


class SubagentSpawnParams(WireModel):
    """A child that is about to start: empty, or with `fork` a copy of its parent."""

    parent_session_key: str
    child_session_key: str
    context_mode: ContextMode = "isolated"
    parent_session_id: str | None = None
    child_session_id: str | None = None
    ttl_ms: int | None = None


class SubagentEndedParams(WireModel):
    """A child that has ended, and why."""

    child_session_key: str
    reason: EndReason


class MemoryParams(HostedParams):
    """The turn for which a memory plugin takes its snapshot. `prompt` is the user's request."""

    prompt: str | None = None
    available_tools: frozenset[str] = frozenset()
    citations_mode: CitationsMode | None = None


# Results


class BootstrapResult(WireModel):
    """What `bootstrap` did. The host acts on none of it."""

    bootstrapped: bool
    imported_messages: int | None = None
    reason: str | None = None


class MaintainResult(WireModel):
    """What `maintain` changed. The host acts on none of it."""

    model_config = ConfigDict(from_attributes=True)  # so that a rewrite's result will do

    changed: bool = False
    bytes_freed: int = 0
    rewritten_entries: int = 0
    reason: str | None = None


class IngestResult(WireModel):
    """Whether the engine had a use for the message."""

    ingested: bool


class IngestBatchResult(WireModel):
    """How many of the messages the engine had a use for."""

    ingested_count: int


class CommitTurnResult(WireModel):
    """`duplicate` if the engine has had this turn before."""

    status: Literal["committed", "duplicate"]


class ContextProjection(WireModel):
    """For a backend that keeps its own thread: it is seeded again only when `epoch` changes."""

    mode: Literal["per_turn", "thread_bootstrap"] = "per_turn"
    epoch: str | None = None
    fingerprint: str | None = None


class AssembleResult(WireModel):
    """The history that an engine chose, and what it adds to the system prompt.

    `recalled` is history chosen for this prompt. It follows the turn's input, to spare the prompt
    cache. The host keeps a turn's first, and asks again only after a compaction. `quotes` says
    which stored messages it repeats, so that the call's record holds no copy of them.
    """

    messages: list[Any]
    estimated_tokens: int | None = None
    system_prompt_addition: str | None = None
    prompt_authority: Literal["assembled", "preassembly_may_overflow"] = "assembled"
    context_projection: ContextProjection | None = None
    recalled: str | None = None
    quotes: Annotated[Sequence[InstanceOf[Quote]], SkipJsonSchema(), Field(exclude=True)] = ()


class Compacted(WireModel):
    """Name a successor that you made, or give a `summary` and the host makes it."""

    tokens_before: int = 0
    tokens_after: int | None = None
    summary: str | None = None
    first_kept_entry_id: str | None = None
    details: Any = None
    session_id: str | None = None
    session_target: SessionTarget | None = None


class CompactResult(WireModel):
    """`ok` without `compacted` means that there was nothing to do, or that the work is queued."""

    ok: bool
    compacted: bool
    reason: str | None = None
    result: Compacted | None = None


class SubagentPreparation(WireModel):
    """`rollback` is called if the child then fails to start."""

    rollback: Live[Callable[[], Awaitable[object] | object] | None] = None
