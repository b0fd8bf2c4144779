"""Spawning and ending subagents, with the engine told of each."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, cast

from engines.contract import ContextMode, EndReason, SubagentEndedParams, SubagentSpawnParams
from engines.errors import EngineError
from engines.host.scope import Runtime
from engines.plugins.engine import Engine
from engines.plugins.guard import guarded
from transcript import Subagent, TranscriptError

log = logging.getLogger("engines")

_LARGEST_FORK = 100_000  # tokens; a larger parent would fill the child's window from the start

Start = Callable[[Subagent], Awaitable[object]]


async def spawn(
    runtime: Runtime,
    parent: str,
    child: str,
    mode: ContextMode,
    ttl: float | None,
    start: Start | None,
) -> Subagent:
    store, slots = runtime.store, runtime.slots
    engine, _ = await slots.select("subagent-spawn")
    window = await store.window(parent, token_budget=_LARGEST_FORK) if mode == "fork" else None
    if window is not None and not window.complete:
        mode = "isolated"
    created = await store.subagents.spawn(
        parent, child, mode=mode, ttl=ttl, engine=slots.selected_id
    )
    subagent, rollback = Subagent(child, parent, mode, None), None
    born = (await store.window(child, last=0)).target

    async def undo() -> None:
        if rollback is not None:
            try:
                await guarded(engine.id, "rollback", rollback, slots.timeout)
            except TranscriptError:
                log.warning("%r failed in rollback", engine.id)
        untouched = (await store.window(child, last=0)).target == born
        if created and untouched and await store.drafts.get(child) is None:
            await store.delete(born)

    try:
        if engine.has("prepare_subagent_spawn"):
            params = SubagentSpawnParams(
                parent_session_key=parent,
                child_session_key=child,
                context_mode=mode,
                parent_session_id=(await store.window(parent, last=0)).target.session_id,
                child_session_id=born.session_id,
                ttl_ms=None if ttl is None else round(ttl * 1000),
            )
            try:
                prepared = await _call(runtime, engine, "prepare_subagent_spawn", params)
            except EngineError as error:
                await slots.quarantine(error)
                raise
            rollback = getattr(prepared, "rollback", None)
        if start is not None:
            await start(subagent)
    except BaseException:
        await store.shielded(undo())
        raise
    return subagent


async def end(runtime: Runtime, child: str, reason: EndReason) -> None:
    if ended := await runtime.store.subagents.end(child, reason):
        await _report(runtime, ended)


async def sweep(runtime: Runtime, *, blame: bool = True) -> list[Subagent]:
    swept: list[Subagent] = []
    await runtime.slots.start()
    while due := await runtime.store.subagents.claim_due(runtime.slots.selected_id):
        for subagent in due:
            await _report(runtime, subagent, blame)
        swept += due
    return swept


async def _report(runtime: Runtime, ended: Subagent, blame: bool = True) -> None:
    """An end that the engine could not hear stays due, for a host whose engine works."""
    slots = runtime.slots
    await slots.start()
    engine = slots.selected
    heard = engine is not None and slots.serves(engine)
    if engine is not None and heard and engine.has("on_subagent_ended"):
        reason = cast(EndReason, ended.reason)
        params = SubagentEndedParams(child_session_key=ended.session_key, reason=reason)
        try:
            await _call(runtime, engine, "on_subagent_ended", params)
        except EngineError as error:
            heard = False
            if blame:
                await slots.quarantine(error)
    if ended.reason == "deleted":
        await runtime.store.delete(ended.session_key)
    elif heard:
        await runtime.store.subagents.acknowledge(ended.session_key, slots.selected_id)


async def _call(runtime: Runtime, engine: Engine, method: str, params: object) -> Any:
    call = partial(getattr(engine.instance, method), params)
    return await guarded(engine.id, method, call, runtime.slots.timeout)
