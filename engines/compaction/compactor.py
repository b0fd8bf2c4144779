"""The runtime's compaction: summarise the older part of a session into its successor."""

import asyncio
import math
import time
from dataclasses import dataclass
from functools import partial

from engines.compaction import provisional
from engines.compaction.summarise import NoSummaryError, Part, Summariser, SummaryRequest, Writer
from engines.compaction.summary import PAGE, Placed, Summary, reading, summarise
from engines.context import recall
from engines.context.fit import newest_that_fit, tokens
from engines.context.pieces import RequestMessage, is_request
from engines.context.prune import PrunedTo, Pruner, Pruning
from engines.contract import Compacted, CompactParams, CompactResult, SessionTarget
from transcript import (
    LEASE,
    SUMMARISER,
    InvalidInput,
    Json,
    Lease,
    Message,
    NotFound,
    Progress,
    Session,
    StaleCursor,
    StaleTarget,
    Store,
    Window,
    seq_of,
    validation,
)
from transcript.messages import DIALECTS, CachedMessage, Dialect, dialect_for

_AT_ONCE = 10_000  # messages held in memory; an older backlog is read a page at a time
_SMALLEST_SUMMARY = 24  # tokens
_WRAPPER = 50  # tokens that mark a summary as history


@dataclass(frozen=True, slots=True)
class Compaction:
    """How much stays word for word, and how long a summary may be. A small window lowers both.

    With `share`, only that fraction of the session's tokens is summarised, oldest first.
    `max_calls` is the most that the summariser is called for one summary.
    """

    keep_recent_tokens: int = 20_000
    summary_tokens: int = 4_000
    share: float | None = None
    timeout: float = 180  # seconds
    max_calls: int = 32

    def __post_init__(self) -> None:
        validation.number(self.keep_recent_tokens, "keep_recent_tokens", 0)
        validation.number(self.summary_tokens, "summary_tokens", 1)
        validation.number(self.max_calls, "max_calls", 1)
        validation.seconds(self.timeout, "timeout")
        if self.share is not None and not 0 < self.share <= 1:
            raise InvalidInput(f"share is {self.share}. Pass a fraction above 0 and up to 1.")


@dataclass(frozen=True, slots=True)
class Compactor:
    store: Store
    key: str
    dialect: Dialect | None  # of the conversation's requests, if the host knows it
    summariser: Summariser | None
    policy: Compaction
    context_window: int
    budget: int
    deadline: float = math.inf  # on the monotonic clock, for waiting on the summariser

    @property
    def summary_tokens(self) -> int:
        return max(_SMALLEST_SUMMARY, min(self.policy.summary_tokens, self.budget // 5))

    async def summarise(
        self,
        messages: list[Message],
        max_tokens: int,
        earlier: list[str],
        instructions: str | None = None,
    ) -> Summary:
        gap, read = reading(messages)
        parts = [*(Part("summary", 0, 0, text) for text in earlier), gap]
        writer = await self._writer(max_tokens, instructions)
        return await summarise(parts, read, writer, max_tokens, instructions)

    async def asking(self) -> "partial[SummaryRequest]":
        """Makes requests in the conversation's dialect, which its model function expects."""
        window = await self.store.window(self.key, last=0 if self.dialect else 32)
        dialect = self.dialect or dialect_for(window.messages)
        return partial(SummaryRequest, dialect=dialect.name, target=window.target)

    async def compact(self, params: CompactParams) -> CompactResult:
        try:
            return await self._compact(params)
        except StaleTarget as error:
            return CompactResult(ok=False, compacted=False, reason=error.reason)
        except (NotFound, StaleCursor):
            return CompactResult(ok=False, compacted=False, reason="the conversation was deleted")

    async def remake(self, lease: float = LEASE) -> Progress:
        """Have the summariser write what a provisional summary lacks, unless it is backing off."""
        return await self.store.consumers.run(self.key, SUMMARISER, self._remake, lease=lease)

    async def _remake(self, lease: Lease) -> None:
        session = await self.store.session(lease.target, lease.target.session_id)
        if session is None or not provisional.is_due(session, lease.target):
            return
        instructions = provisional.instructions(session)
        before = await provisional.parts_of(self.store, session)
        summary, metadata = await self._write(session, before, self.summary_tokens, instructions)
        if summary.reason and provisional.missing(summary.parts) >= provisional.missing(before):
            raise NoSummaryError(f"The summary is still extractive: {summary.reason}.")
        cursor = await recall.cursor_before(self.store, self.key, session.first_kept_seq)
        kept = (await self.store.read(self.key, cursor, limit=1)).entries
        await self.store.create_successor(
            lease.target,
            summary=summary.text,
            first_kept_entry_id=kept[0].id if kept else None,
            metadata=metadata,
        )

    async def _compact(self, params: CompactParams) -> CompactResult:
        window = await self.store.window(self.key, last=_AT_ONCE)
        room = self.budget if params.token_budget is None else params.token_budget
        items, old, cut = await asyncio.to_thread(self._plan, window, room, params.force)
        covered, kept = old + tokens(items[:cut]), tokens(items[cut:])
        limit = min(self.summary_tokens, (covered - _WRAPPER) * 3 // 4)
        session = await self.store.session(self.key, window.target.session_id)
        if window.complete and not params.force and covered + kept <= room:
            if self.summariser and session and session.provisional:
                await self.remake()
            return _nothing("the session fits its budget")
        # A backlog, or a summary to make again, is worth it whatever it saves.
        anyway = not window.complete or bool(
            params.force and self.summariser and session and provisional.is_unfinished(session)
        )
        worthwhile = 0 if params.force or self.policy.share else self.budget // 20
        little = not cut or limit < _SMALLEST_SUMMARY or covered - old < worthwhile
        if session is None or (little and not anyway):
            return _nothing("too little lies before the recent messages")
        limit = self.summary_tokens if anyway else limit
        parts = provisional.whole(session)
        if self.summariser:
            parts = await provisional.parts_of(self.store, session)
        end = window.stored[cut].seq if cut < len(items) else (seq_of(window.target.head) or 0) + 1
        parts.append(Part("gap", session.first_kept_seq, end - 1))
        summary, details = await self._write(session, parts, limit, params.custom_instructions)
        after = kept + await asyncio.to_thread(self._summary_size, summary.text)
        if not anyway and after >= covered + kept:
            return _nothing("a summary would be no smaller than what it covers")
        if params.abort_signal is not None and params.abort_signal.is_set():
            return CompactResult(ok=False, compacted=False, reason="it was aborted")
        first_kept = window.entries[cut].id if cut < len(items) else None
        details |= {
            "messages_covered": cut,
            "through_seq": window.entries[cut - 1].seq if cut else None,
            "tokens_before": covered + kept,
            "tokens_after": after,
        }
        successor = await self.store.create_successor(
            window.target,
            summary=summary.text,
            first_kept_entry_id=first_kept,
            metadata=details,
        )
        result = Compacted(
            tokens_before=covered + kept,
            tokens_after=after,
            summary=successor.summary,
            first_kept_entry_id=successor.first_kept_entry_id,
            details=details,
            session_target=SessionTarget.model_validate(successor),
        )
        return CompactResult(ok=True, compacted=True, reason=summary.reason, result=result)

    async def _write(
        self, session: Session, parts: list[Part], max_tokens: int, instructions: str | None
    ) -> tuple[Summary, Json]:
        """A summary of parts of the log, and its successor's metadata."""
        writer = await self._writer(max_tokens, instructions)
        summary = await summarise(parts, self._page, writer, max_tokens, instructions)
        return summary, provisional.metadata(session, summary, writer, instructions)

    async def _writer(self, max_tokens: int, instructions: str | None) -> Writer | None:
        if self.summariser is None:
            return None
        return await asyncio.to_thread(
            Writer,
            self.summariser,
            await self.asking(),
            max_tokens=max_tokens,
            instructions=instructions,
            context_window=self.context_window,
            max_calls=self.policy.max_calls,
            # Both limits leave time to fall back and store.
            timeout=min(self.policy.timeout * 2 / 3, self.deadline - time.monotonic()),
        )

    async def _page(self, first: int, last: int, newest: bool) -> Placed:
        store, key, limit = self.store, self.key, min(PAGE, last - first + 1)
        edge = await store.entry(key, last if newest else first)
        cursor = store.cursor_at(key, edge.id, newest_first=newest)
        page = await store.read(key, cursor, limit=limit, newest_first=newest)
        shown = [edge] * (edge.kind == "message" and not edge.retracted) + page.entries
        return sorted((entry.seq, entry.message) for entry in shown if first <= entry.seq <= last)

    def _plan(self, window: Window, room: int, force: bool) -> tuple[list[CachedMessage], int, int]:
        """The messages as they would be sent, the old summary's tokens, and where to cut."""
        pieces = [RequestMessage(self.store.cache.of_body(row.body), 0) for row in window.stored]
        capped = Pruner(Pruning(), self.context_window).apply(pieces, PrunedTo())
        items = [piece.item for piece in capped]
        old, total = self._summary_size(window.summary), tokens(items)
        if self.policy.share is not None:
            return items, old, newest_that_fit(items, round(total * (1 - self.policy.share)))
        most = min(self.policy.keep_recent_tokens, room * 3 // 10)
        cut = newest_that_fit(items, min(most, total // 4) if force else most)
        openings = [index for index, item in enumerate(items) if is_request(item)]
        if later := [index for index in openings if index >= cut]:
            cut = later[0]
        elif openings and openings[-1] and tokens(items[openings[-1] :]) <= most:
            cut = openings[-1]
        # The newest call is what the next reply builds on, if little has been said since.
        recent = range(newest_that_fit(items, 0, at_least=3), cut)
        if not force and (calls := [index for index in recent if items[index].links.calls]):
            cut = newest_that_fit(items[: calls[-1] + 1], 0)
        return items, old, cut

    def _summary_size(self, summary: str | None) -> int:
        return (
            self.store.cache.of(DIALECTS["openai-chat"].summary_message(summary)).tokens
            if summary
            else 0
        )


def _nothing(reason: str) -> CompactResult:
    return CompactResult(ok=True, compacted=False, reason=reason)
