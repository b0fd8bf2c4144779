"""Asking for a compaction, and adopting the successor whoever made it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from engines.contract import Compacted, CompactParams, CompactResult
from engines.errors import EngineError
from engines.host import delivery
from engines.host.scope import Scope
from transcript import (
    Conflict,
    InvalidInput,
    Model,
    NotFound,
    SessionTarget,
    event_of,
    telemetry,
)


@dataclass(slots=True)
class CompactOutcome(Model):
    """What `host.compact` did. `session_target` is the live session afterwards.

    `ok` without `compacted` means that there was nothing to do, or that the work is queued.
    """

    ok: bool
    compacted: bool
    reason: str | None
    session_target: SessionTarget
    tokens_before: int | None = None
    tokens_after: int | None = None
    summary: str | None = None
    details: Any = None


async def compacted_under(scope: Scope, key: str) -> CompactOutcome | None:
    """The first try leaves a note. A compaction that follows that note has done its work."""
    store = scope.store
    if await store.conversation(scope.key) is None:
        return None
    note = await store.add_note(scope.key, {"asked": "compaction"}, advancement_key=key)
    later = await store.read(
        scope.key, store.cursor_at(scope.key, note.id), kinds="compaction", limit=1
    )
    if not later.entries:
        return None
    await scope.refresh()
    summary = event_of(later.entries[0])["summary"]
    return CompactOutcome(True, True, "done before, under this key", scope.target, summary=summary)


async def compact_on_request(
    scope: Scope,
    maintained: Callable[[Scope], Awaitable[None]],
    force: bool,
    instructions: str | None,
    share: float | None,
) -> CompactOutcome:
    """What a caller asks for, which background maintenance may have done, or may be left to do."""
    if share is not None:
        scope.compaction = replace(scope.compaction, share=share)
    await scope.refresh()
    session = scope.target.session_id
    await delivery.ready(scope, upkeep=share is None)
    engine = scope.engine
    if not force and share is None and engine.info.owns_compaction and engine.in_background:
        await delivery.maintain(scope)
        await scope.refresh()
        return CompactOutcome(True, False, "queued as background maintenance", scope.target)
    await maintained(scope)  # which may be compacting too
    live = await scope.store.session(scope.key)
    if live and live.session_id != session and live.metadata.get("limited"):  # of its calls
        await scope.refresh()
        return CompactOutcome(True, True, "maintenance came first", scope.target)
    outcome = await compact(
        scope,
        by="engine" if share is None else "runtime",
        force=force,
        token_budget=scope.budget,
        compaction_target="threshold" if force else "budget",
        custom_instructions=instructions,
        context={"trigger": "manual" if force else "budget"},
    )
    if not outcome.compacted and await _compacted_since(scope, session):
        return replace(outcome, ok=True, compacted=True, reason="maintenance came first")
    return outcome


async def compact(scope: Scope, **options: Any) -> CompactOutcome:
    """Takes `by`, the engine's `context`, and the fields of `CompactParams`."""
    with telemetry.span("compact", scope.key) as about:
        about["engine"] = scope.engine.id
        outcome = await _compact(scope, **options)
        about["outcome"] = (
            "compacted" if outcome.compacted else "unchanged" if outcome.ok else "failed"
        )
        about.update(
            tokens_before=outcome.tokens_before or 0, tokens_after=outcome.tokens_after or 0
        )
        return outcome


async def _compact(
    scope: Scope,
    *,
    by: Literal["engine", "runtime"] = "engine",
    context: dict[str, Any] | None = None,
    **fields: Any,
) -> CompactOutcome:
    await scope.refresh()
    before = scope.target
    try:
        if by == "engine" and scope.engine.has("compact"):
            patience = scope.compaction.timeout
            answer = await scope.call(
                "compact", CompactParams, timeout=patience, context=context, **fields
            )
            result = scope.checked("compact", CompactResult, answer)
        else:
            result = await scope.compactor.compact(CompactParams(**fields))
        if result.ok and result.compacted and result.result:
            result = await _adopt(scope, before, result, result.result)
    except EngineError as error:
        await scope.blame(error)
        await scope.refresh()
        saved = await _compacted_since(scope, before.session_id)
        result = CompactResult(ok=saved, compacted=saved, reason=str(error))
    except Conflict as error:
        result = CompactResult(ok=False, compacted=False, reason=str(error))
    compacted = result.ok and result.compacted
    if compacted:
        await delivery.maintain(scope)
    await scope.refresh()
    outcome = CompactOutcome(result.ok, compacted, result.reason, scope.target)
    if made := result.result:
        outcome.tokens_before, outcome.tokens_after = made.tokens_before, made.tokens_after
        outcome.summary, outcome.details = made.summary, made.details
    return outcome


async def _compacted_since(scope: Scope, session_id: str | None) -> bool:
    """A reset or a deletion changes the session too."""
    if scope.target.session_id == session_id:
        return False
    live = await scope.store.session(scope.key)
    return live is not None and live.reason == "compaction"


async def _adopt(
    scope: Scope, before: SessionTarget, result: CompactResult, made: Compacted
) -> CompactResult:
    """Check the successor that the engine names, or make the one that it describes."""

    def refuse(reason: str) -> CompactResult:
        return CompactResult(ok=False, compacted=False, reason=f"the engine's result {reason}")

    given = made.session_target
    names = {name for name in (made.session_id, given and given.session_id) if name}
    if given and given.session_key not in (None, scope.key):
        return refuse("names another conversation")
    if len(names) > 1:
        return refuse("names two different sessions")
    names -= {before.session_id}
    await scope.refresh()
    live = scope.target.session_id
    moved = await _compacted_since(scope, before.session_id)
    if live != before.session_id and not moved:
        return refuse("is for a session that was reset or deleted meanwhile")
    if moved and names <= {live}:
        return result
    if names and await scope.store.session(scope.key, *names):
        return result if moved else refuse("names a session that has ended")
    if not made.summary:
        return refuse("names a session that this store does not have") if names else result
    try:
        await scope.store.create_successor(
            before,
            summary=made.summary,
            first_kept_entry_id=made.first_kept_entry_id,
            metadata={"engine": scope.engine.id, "details": made.details},
        )
    except (InvalidInput, NotFound) as error:
        return refuse(f"cannot be stored: {error}")
    return result
