"""Writing a file's sources, a batch to a transaction. Short ones share theirs.

Each step has a key, so an import saves no state and can be repeated.
"""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from sqlalchemy import Connection, bindparam, insert, select, update

from transcript import subagents, validation
from transcript.db import schema
from transcript.db.query import Query
from transcript.errors import Conflict, TranscriptError
from transcript.exchange import report
from transcript.exchange.batches import Ready, batches, is_full
from transcript.exchange.merging import ELSEWHERE, Merge, Progress
from transcript.exchange.report import Imported
from transcript.exchange.steps import LeftOut, Source
from transcript.ids import now
from transcript.log import heads, turns
from transcript.messages.codec import decode
from transcript.models import Json
from transcript.store import Store

_TOGETHER = 200  # conversations in one transaction

_c = schema.conversations.c
_ours = _c.id == bindparam("conversation")
_DETAILS = Query(select(_c.created_at, _c.metadata).where(_ours))
_DESCRIBE = Query(
    update(schema.conversations)
    .values({name: bindparam(name) for name in ("created_at", "updated_at", "metadata")})
    .where(_ours)
)


@dataclass
class _Job:
    source: Source
    result: Imported
    pending: Iterator[list[Ready]]
    batch: list[Ready]  # the next to be written
    progress: Progress = field(default_factory=Progress)

    def count(self, done: Merge) -> None:
        self.progress.seqs += done.seqs
        self.progress.last, self.progress.at = done.last, done.at
        self.progress.grew |= done.added["messages"] > 0
        report.count(self.result, done.added)
        for problem in done.problems:
            report.problem(self.result, *problem)


async def write(
    store: Store,
    sources: Iterator[Source | LeftOut],
    blank: Callable[[str], Imported],
    tick: Callable[[], None],
) -> AsyncIterator[Imported]:
    """Store what the log lacks of each source, and yield what it added once that is committed."""

    def gather(results: list[Imported], jobs: list[_Job]) -> bool:
        """Read on until there is a transaction's worth. Only the last job can have more batches."""
        steps = size = 0
        for source in sources:
            results.append(result := blank(source.session_key))
            if isinstance(source, LeftOut):
                result.status, result.reason = "skipped", source.reason
            elif job := _begin(store, source, result):
                jobs.append(job)
                steps, size = steps + len(job.batch), size + sum(each.size for each in job.batch)
            if is_full(steps, size) or len(results) == _TOGETHER:
                return True
        return False

    more = True
    while more:
        results: list[Imported] = []
        jobs: list[_Job] = []
        failure = None
        try:
            more = await asyncio.to_thread(gather, results, jobs)
        except report.UNREADABLE as error:  # what came before it is sound
            failure = error
        if len(jobs) > 1:
            with suppress(TranscriptError, *report.UNREADABLE):  # then each is written alone
                done = await store.backend.write(_apply_all, jobs[:-1])
                for job, merge in zip(jobs, done, strict=False):
                    job.count(merge)
                del jobs[:-1]
        for job in jobs:
            try:
                await _finish(store, job, tick)
            except (Conflict, *report.UNREADABLE) as error:
                report.fail(job.result, error)
        for result in results:
            yield result
        if failure:
            raise failure


def _begin(store: Store, source: Source, result: Imported) -> _Job | None:
    try:
        validation.session_key(source.session_key)
        if store.gate.redactor:
            source = source._replace(metadata=store.gate.redactor.value(source.metadata))
        pending = batches(source.steps, result, store.gate)
        return _Job(source, result, pending, batch) if (batch := next(pending, None)) else None
    except report.UNREADABLE as error:
        report.fail(result, error)
        return None


async def _finish(store: Store, job: _Job, tick: Callable[[], None]) -> None:
    while job.batch:
        applied = threading.Event()
        following = asyncio.ensure_future(asyncio.to_thread(_next_after, applied, job.pending))
        try:
            done = await store.backend.write(_apply, job, applied.set)
        finally:
            applied.set()
            await asyncio.gather(following, return_exceptions=True)
        job.count(done)
        tick()
        job.batch = following.result()


def _next_after(applied: threading.Event, pending: Iterator[list[Ready]]) -> list[Ready]:
    """Parse while the last batch goes to disk. Any sooner, the two would fight over the GIL."""
    applied.wait()
    return next(pending, [])


def _apply_all(connection: Connection, jobs: list[_Job]) -> list[Merge]:
    return [_apply(connection, job) for job in jobs]


def _apply(connection: Connection, job: _Job, applied: Callable[[], None] = lambda: None) -> Merge:
    source, progress = job.source, job.progress
    times = [ready.step.at for ready in job.batch if ready.step.at]
    at = progress.at or next(iter(times), now())
    head = heads.lock(connection, source.session_key, create_at=at)
    [(created_at, stored)] = _DETAILS.rows(connection, conversation=head.id)
    held = decode(stored or "{}")
    metadata = _claim(connection, job, head, held)
    if progress.last > head.head_seq:
        raise Conflict(f"{head.session_key!r} was deleted during the import. Run it again.")
    _link(connection, source, head)
    length, updated_at = head.head_seq, head.updated_at
    merge = Merge(connection, head, progress, at)
    merge.apply(job.batch)
    # A title that the file never had was given here, or erased here, and stays.
    if merge.title and str(metadata.get("title", "")) in progress.titles:
        metadata = metadata | {"title": merge.title}
    progress.titles.add(merge.title)
    # A source's times step back, and date filters and pruning need the earliest and the latest.
    if grew := merge.head.head_seq > length:
        created_at = min(at, created_at, *times)
        updated_at = max(at, updated_at if length else 0, *times)
    if grew or metadata != held:
        _DESCRIBE.run(
            connection,
            conversation=head.id,
            created_at=created_at,
            updated_at=updated_at,
            metadata=validation.metadata(metadata),
        )
    applied()
    return merge


def _claim(connection: Connection, job: _Job, head: heads.Head, held: Json) -> Json:
    """The conversation's metadata, once it is known to be this source's."""
    origin, theirs = validation.label(job.source.origin), held.get("imported_from")
    if theirs == origin:
        return held
    # A header that was damaged left the origin without an id, so a shared turn has to vouch.
    repaired = theirs == origin.partition(":")[0] + ":" and any(
        turns.span(connection, head, ready.key) for ready in job.batch if ready.opens
    )
    if head.head_seq and not repaired:
        raise Conflict(f"{head.session_key!r} holds another conversation. {ELSEWHERE}")
    given = {
        name: value for name, value in (job.source.metadata or {}).items() if value is not None
    }
    return held | given | {"imported_from": origin}


def _link(connection: Connection, source: Source, head: heads.Head) -> None:
    """As a subagent that has ended, with nothing due: no engine saw it start."""
    key = source.session_key
    if source.parent_key not in (None, key) and subagents.find(connection, key) is None:
        parent = validation.key(source.parent_key, "session key")
        link = {"parent_key": parent, "mode": "isolated", "reason": "completed"}
        connection.execute(insert(schema.subagents).values(conversation_id=head.id, **link))
