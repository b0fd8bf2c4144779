"""The runtime's compaction: summarise the older part of a session into its successor."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from engines.compaction.summarise import Summariser, Summary, summarise
from engines.context import recall
from engines.context.fit import newest_that_fit, tokens
from engines.context.pieces import RequestMessage, is_request
from engines.context.prune import PrunedTo, Pruner, Pruning
from engines.contract import Compacted, CompactParams, CompactResult, SessionTarget
from transcript import InvalidInput, Message, StaleTarget, Store, Window, validation
from transcript.messages import DIALECTS, CachedMessage

_AT_ONCE = 10_000  # messages held in memory; an older backlog is condensed a page at a time
_REDONE = 3  # extractive summaries in a row; a message that the model refuses falls out of reach
_SMALLEST_SUMMARY = 24  # tokens
_WRAPPER = 50  # tokens that mark a summary as history


@dataclass(frozen=True, slots=True)
class Compaction:
    """How much stays word for word, and how long a summary may be. A small window lowers both.

    With `share`, only that fraction of the session's tokens is summarised, oldest first.
    """

    keep_recent_tokens: int = 20_000
    summary_tokens: int = 4_000
    share: float | None = None
    timeout: float = 180  # seconds

    def __post_init__(self) -> None:
        validation.number(self.keep_recent_tokens, "keep_recent_tokens", 0)
        validation.number(self.summary_tokens, "summary_tokens", 1)
        validation.seconds(self.timeout, "timeout")
        if self.share is not None and not 0 < self.share <= 1:
            raise InvalidInput(f"share is {self.share}. Pass a fraction above 0 and up to 1.")


@dataclass(frozen=True, slots=True)
class Compactor:
    store: Store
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
        # Both limits leave time to fall back and store.
        timeout = min(self.policy.timeout * 2 / 3, self.deadline - time.monotonic())
        return await summarise(
            messages,
            summariser=self.summariser if timeout > 0 else None,
            max_tokens=max_tokens,
            earlier=earlier,
            instructions=instructions,
            context_window=self.context_window,
            timeout=timeout,
        )

    async def compact(self, session_key: str, params: CompactParams) -> CompactResult:
        window = await self.store.window(session_key, last=_AT_ONCE)
        room = self.budget if params.token_budget is None else params.token_budget
        items, old, cut = await asyncio.to_thread(self._plan, window, room, params.force)
        covered, kept = old + tokens(items[:cut]), tokens(items[cut:])
        limit = min(self.summary_tokens, (covered - _WRAPPER) * 3 // 4)
        if window.complete:
            if not params.force and covered + kept <= room:
                return _nothing("the session fits its budget")
            worthwhile = 0 if params.force or self.policy.share else self.budget // 20
            if not cut or limit < _SMALLEST_SUMMARY or covered - old < worthwhile:
                return _nothing("too little lies before the recent messages")
        earlier = [window.summary] if window.summary else []
        messages = window.messages[:cut]
        if not window.complete:
            earlier, limit = await self._backlog(window, earlier), self.summary_tokens
        elif self.summariser and (sources := await self._behind_extractive(window)):
            earlier, messages = sources[0], sources[1] + messages
        summary = await self.summarise(messages, limit, earlier, params.custom_instructions)
        after = kept + await asyncio.to_thread(self._summary_size, summary.text)
        if window.complete and after >= covered + kept:
            return _nothing("a summary would be no smaller than what it covers")
        if params.abort_signal is not None and params.abort_signal.is_set():
            return CompactResult(ok=False, compacted=False, reason="it was aborted")
        first_kept = window.entries[cut].id if cut < len(items) else None
        details = {
            "method": summary.method,
            "fallback_reason": summary.reason,
            "summariser_calls": summary.calls,
            "messages_covered": cut,
            "through_seq": window.entries[cut - 1].seq if cut else None,
            "tokens_before": covered + kept,
            "tokens_after": after,
        }
        try:
            successor = await self.store.create_successor(
                window.target,
                summary=summary.text,
                first_kept_entry_id=first_kept,
                metadata=details,
            )
        except StaleTarget as error:
            return CompactResult(ok=False, compacted=False, reason=error.reason)
        result = Compacted(
            tokens_before=covered + kept,
            tokens_after=after,
            summary=successor.summary,
            first_kept_entry_id=successor.first_kept_entry_id,
            details=details,
            session_target=SessionTarget.model_validate(successor),
        )
        return CompactResult(ok=True, compacted=True, reason=summary.reason, result=result)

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

    async def _behind_extractive(self, window: Window) -> tuple[list[str], list[Message]] | None:
        """If the live summary was made without a model, the summary and messages it came from."""
        if window.summary is None:
            return None
        key = window.target.session_key
        start = live = await self.store.session(key, window.target.session_id)
        if start is None or live is None:
            return None
        for _ in range(_REDONE):
            if start.predecessor_id is None or start.metadata.get("method") != "extractive":
                break
            before = await self.store.session(key, start.predecessor_id)
            if before is None or live.first_kept_seq - before.first_kept_seq > _AT_ONCE:
                break
            start = before
        if start is live:
            return None
        pages = self._pages(key, start.first_kept_seq, live.first_kept_seq)
        messages = [message async for page in pages for message in page]
        return [start.summary] if start.summary else [], messages

    async def _backlog(self, window: Window, earlier: list[str]) -> list[str]:
        """Fold in the session's messages that lie before the window, with no model."""
        key = window.target.session_key
        session = await self.store.session(key, window.target.session_id)
        if session is None:  # it was deleted, so the successor will be refused
            return earlier
        end = window.entries[0].seq if window.entries else math.inf
        async for messages in self._pages(key, session.first_kept_seq, end):
            size = 2 * self.summary_tokens
            folded = await summarise(messages, summariser=None, max_tokens=size, earlier=earlier)
            earlier = [folded.text]
        return earlier

    async def _pages(self, key: str, first: int, end: float) -> AsyncIterator[list[Message]]:
        """The messages from one `seq` up to another."""
        cursor = await recall.cursor_before(self.store, key, first)
        while True:
            page = await self.store.read(key, cursor, limit=_AT_ONCE)
            messages = [entry.message for entry in page.entries if entry.seq < end]
            if not messages:
                return
            yield messages
            cursor = page.cursor


def _nothing(reason: str) -> CompactResult:
    return CompactResult(ok=True, compacted=False, reason=reason)
