"""Writing one source, a batch to a transaction.

Each step has a key, so an import saves no state and can be repeated.
"""

import asyncio
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace

from sqlalchemy import BigInteger, Connection, case, literal, update

from transcript import subagents, validation
from transcript.db import schema
from transcript.errors import Conflict
from transcript.exchange import report
from transcript.exchange.batches import Ready, batches
from transcript.exchange.merging import ELSEWHERE, Merge, Progress
from transcript.exchange.report import Imported
from transcript.exchange.steps import Source
from transcript.ids import now
from transcript.log import conversations, heads, turns
from transcript.models import SessionTarget
from transcript.store import Store

_c = schema.conversations.c


async def write(store: Store, source: Source, result: Imported, tick: Callable[[], None]) -> None:
    """Store what the log lacks of a source, counting in `result` as each batch is committed."""
    validation.session_key(source.session_key)
    source = source._replace(metadata=await store.gate.value(source.metadata, 0))
    progress, pending = Progress(), batches(source.steps, result, store.gate)
    batch = await asyncio.to_thread(next, pending, None)
    while batch:
        applied = threading.Event()
        following = asyncio.ensure_future(asyncio.to_thread(_next_after, applied, pending))
        try:
            done = await store.backend.write(_apply, source, progress, batch, applied)
        finally:
            applied.set()
            await asyncio.gather(following, return_exceptions=True)
        progress.seqs += done.seqs
        progress.last, progress.at = done.last, done.at
        report.count(result, done.added)
        for problem in done.problems:
            report.problem(result, *problem)
        tick()
        batch = following.result()


def _next_after(applied: threading.Event, pending: Iterator[list[Ready]]) -> list[Ready] | None:
    """Parse while the last batch goes to disk. Any sooner, the two would fight over the GIL."""
    applied.wait()
    return next(pending, None)


def _apply(
    connection: Connection,
    source: Source,
    progress: Progress,
    batch: list[Ready],
    applied: threading.Event,
) -> Merge:
    at = progress.at or next((ready.step.at for ready in batch if ready.step.at), now())
    head = heads.lock(connection, source.session_key, create_at=at)
    _claim(connection, source, head, batch)
    if progress.last > head.head_seq:
        raise Conflict(f"{head.session_key!r} was deleted during the import. Run it again.")
    before = replace(head)
    merge = Merge(connection, head, progress, at)
    merge.apply(batch)
    if merge.head.head_seq > before.head_seq:
        _widen(connection, before, [at, *(ready.step.at for ready in batch if ready.step.at)])
    applied.set()
    return merge


def _widen(connection: Connection, before: heads.Head, times: list[int]) -> None:
    """A source's times step back, and date filters and pruning need the earliest and the latest."""
    ours, first = _c.id == before.id, min(times)
    created_at = case((_c.created_at < first, _c.created_at), else_=literal(first, BigInteger))
    updated_at = max(*times, before.updated_at if before.head_seq else 0)
    widened = update(schema.conversations).values(created_at=created_at, updated_at=updated_at)
    connection.execute(widened.where(ours))


def _claim(connection: Connection, source: Source, head: heads.Head, batch: list[Ready]) -> None:
    key, origin = source.session_key, validation.label(source.origin)
    existing = conversations.find(connection, key)
    held = existing and existing.metadata.get("imported_from")
    if held == origin:
        return
    # A header that was damaged left the origin without an id, so a shared turn has to vouch.
    repaired = held == origin.partition(":")[0] + ":" and any(
        turns.span(connection, head, ready.key) for ready in batch if ready.opens
    )
    if head.head_seq and not repaired:
        raise Conflict(f"{key!r} holds another conversation. {ELSEWHERE}")
    if source.parent_key is not None and not existing:
        subagents.spawn(
            connection, validation.session_key(source.parent_key), key, "isolated", None
        )
        subagents.end(connection, key, "completed")
        subagents.acknowledge(connection, key, "")  # no engine saw it start
    metadata = {**(source.metadata or {}), "imported_from": origin}
    conversations.update_metadata(connection, SessionTarget(key), metadata)
