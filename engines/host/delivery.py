"""Keeping an engine up with a conversation: bootstrap, each turn in order, then maintenance."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from engines.contract import (
    AfterTurnParams,
    Anchor,
    BootstrapParams,
    CommitTurnParams,
    CommitTurnResult,
    MaintainParams,
)
from engines.errors import EngineError
from engines.host.scope import Scope
from engines.plugins.guard import NOT_ITS_FAULT
from transcript import CommitResult, Consumer, Entry, Lease, Progress, Turn, seq_of
from transcript.messages import dialect_for

log = logging.getLogger("engines")

HEARTBEAT = "is_heartbeat"  # the name in a turn's metadata


async def ready(scope: Scope, *, upkeep: bool = True) -> None:
    """Before an engine assembles or compacts, it has met the conversation and had every turn.

    Without `upkeep` it does not maintain, which could change the log.
    """
    engine, first_sight = scope.engine, not scope.memo.bootstrapped
    writable = not scope.store.read_only
    consumer = None
    if engine.takes_turns:
        consumer = await scope.store.consumers.get(scope.key, engine.consumer)
        # A new host may hold the repair, so it does not wait out a backoff.
        if consumer.parked or (consumer.backing_off and not first_sight):
            scope.fall_back(_stuck(consumer))
            return
    if first_sight and engine is not scope.runtime.slots.legacy:
        async with tolerated(scope):
            await _bootstrap(scope)
        empty = scope.as_of is not None and not seq_of(scope.as_of.head)
        if writable and upkeep and not (empty and engine.in_background):
            await maintain(scope)
    if consumer and consumer.lag and writable and scope.engine is engine:
        last = await catch_up(scope, consumer.head_seq)
        if last is not None and upkeep:
            await follow_up(scope, last)


async def after_commit(scope: Scope, result: CommitResult) -> None:
    await scope.check()
    if not scope.engine.takes_turns:
        await maintain(scope)
    elif last := await catch_up(scope, seq_of(result.target.head) or 0):
        await follow_up(scope, last)


async def catch_up(scope: Scope, through: int) -> Turn | None:
    """Deliver up to an entry, or wait a while for whoever else is. Returns our last delivery."""
    deadline = time.monotonic() + scope.runtime.slots.timeout
    while True:
        progress = await deliver(scope, eager=True)
        consumer = progress.consumer
        if progress.error or consumer.parked:
            await _give_up(scope, progress)
            return None
        if not consumer.running or consumer.position >= through:
            return progress.last
        if time.monotonic() > deadline:  # what it would assemble now lacks turns
            scope.fall_back(f"{consumer.name} is still catching up in another process")
            return None
        await asyncio.sleep(0.02)


async def deliver(scope: Scope, *, eager: bool = False, batches: int | None = None) -> Progress:
    """Give the engine the turns that it lacks. A failure is recorded for the caller to judge."""

    async def commit_turn(turn: Turn, lease: Lease) -> None:
        def anchor(entry: Entry) -> Anchor:
            return Anchor(
                entry_id=entry.id,
                raw_seq=entry.seq,
                session_id=lease.target.session_id,
                session_key=scope.key,
                logical_turn_id=turn.advancement_key,
            )

        await _bootstrap(scope)
        if not scope.engine.ingests:
            return
        result = await scope.call(
            "commit_turn",
            CommitTurnParams,
            lease=lease,
            advancement_key=turn.advancement_key,
            admission=anchor(turn.entries[0]),
            terminal=anchor(turn.entries[-1]),
            messages=turn.messages,
            entries=turn.entries,
            is_heartbeat=turn.metadata.get(HEARTBEAT) is True,
        )
        scope.checked("commit_turn", CommitTurnResult, result)

    consumers = scope.store.consumers
    return await consumers.catch_up(
        scope.key,
        scope.engine.consumer,
        commit_turn,
        lease=scope.runtime.lease,
        eager=eager,
        batches=batches,
    )


async def follow_up(scope: Scope, turn: Turn) -> None:
    if scope.engine.has("after_turn"):
        window = await scope.window()
        dialect = scope.settings.dialect or dialect_for(window.messages[-32:])
        summary = [] if window.summary is None else [dialect.summary_message(window.summary)]
        earlier = sum(entry.seq < turn.entries[0].seq for entry in window.entries)
        async with tolerated(scope):
            await scope.call(
                "after_turn",
                AfterTurnParams,
                messages=summary + window.messages,
                pre_prompt_message_count=len(summary) + earlier,
                is_heartbeat=turn.metadata.get(HEARTBEAT) is True,
                token_budget=scope.budget,
            )
    await maintain(scope)


async def maintain(scope: Scope) -> None:
    if scope.engine.in_background:
        name = scope.key, scope.engine.maintainer
        scope.runtime.defer(name, partial(_in_background, replace(scope, as_of=None)))
    elif scope.engine.has("maintain"):
        await scope.refresh()
        async with tolerated(scope):
            await scope.call("maintain", MaintainParams)


async def maintain_deferred(scope: Scope) -> Progress:
    """Run background maintenance under its lease, if anything has happened since it last ran."""

    async def job(lease: Lease) -> Any:
        await _bootstrap(scope)
        return await scope.call(
            "maintain",
            MaintainParams,
            timeout=scope.runtime.maintenance_timeout,
            lease=lease,
            context={"allow_deferred_compaction_execution": True},
        )

    return await scope.store.consumers.run(
        scope.key, scope.engine.maintainer, job, lease=scope.runtime.lease
    )


@asynccontextmanager
async def tolerated(scope: Scope) -> AsyncIterator[None]:
    """For a step that a reply can do without."""
    try:
        yield
    except EngineError as error:
        await scope.blame(error)
    except NOT_ITS_FAULT as error:
        log.warning("A step of engine %r met %s", scope.engine.id, type(error).__name__)


async def _bootstrap(scope: Scope) -> None:
    if not scope.memo.bootstrapped and scope.engine.has("bootstrap"):
        await scope.refresh()
        await scope.call("bootstrap", BootstrapParams)
    scope.memo.bootstrapped = True


async def _in_background(scope: Scope) -> None:
    await scope.check()
    if scope.engine.in_background:
        async with tolerated(scope):
            progress = await maintain_deferred(scope)
            if progress.error:
                await _give_up(scope, progress)


async def _give_up(scope: Scope, progress: Progress) -> None:
    """Only the first failure quarantines. A turn that fails again is the more likely culprit."""
    error = progress.error
    first = progress.consumer.failures == 1
    if isinstance(error, EngineError) and (first or scope.runtime.slots.strict):
        await scope.blame(error)
    else:
        scope.fall_back(_stuck(progress.consumer))


def _stuck(consumer: Consumer) -> str:
    state = "parked" if consumer.parked else "backing off"
    return f"{consumer.name} is {state} for this conversation, after {consumer.error}"
