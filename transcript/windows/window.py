"""Choosing a window from a tail, and the bounded cache of tails that makes it quick."""

import asyncio
from collections import OrderedDict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from transcript import limits
from transcript.db.backend import Backend
from transcript.db.query import Row
from transcript.errors import InvalidInput
from transcript.ids import entry_id, seq_of
from transcript.log import commit
from transcript.log.commit import NewTurn
from transcript.log.entries import END, to_entries
from transcript.log.packs import Ahead
from transcript.messages import DIALECTS, Links, MessageCache
from transcript.messages.cuts import nearest_cuts
from transcript.models import CommitResult, Entry, Json, Message, SessionTarget, StoredEntry
from transcript.windows import tails
from transcript.windows.tails import Tail

CACHE_BYTES = 64 * limits.MIB
_INLINE_WEIGHT = 3 * limits.MIB  # a heavier window is decoded off the event loop, not on first use
_SLACK = 32  # messages held beyond a window, to see whether its cut splits a group


class Window:
    """The live session's summary and newest messages, as stored. All of it is the caller's own.

    `messages` are those of `entries`, without the summary. `complete` says that no message of the
    session was left out, and `last_key` is what to pass as the next commit's `after_key`.
    """

    def __init__(self, tail: Tail, start: int, cache: MessageCache) -> None:
        self._tail, self._start, self._cache = tail, start, cache
        self.target: SessionTarget = SessionTarget(
            tail.target.session_key, tail.target.session_id, tail.target.head
        )
        self.summary: str | None = tail.summary
        self.last_key: str = tail.last_key
        self.complete: bool = tail.complete and start == 0

    @cached_property
    def messages(self) -> list[Message]:
        """The messages of `entries`, in a list that the caller may add to."""
        return self._as_read.copy()  # callers append to it

    @cached_property
    def _as_read(self) -> list[Message]:
        if self._tail.weight > _INLINE_WEIGHT:  # the cache then finds them while the window lives
            self._decoded = [self._cache.of_body(row.body) for row in self.stored]
        return self._cache.copies(self.stored)

    @cached_property
    def stored(self) -> list[StoredEntry]:
        """`entries` as they are stored, for code that has to know them without decoding."""
        return self._tail.rows[self._start :]

    @cached_property
    def entries(self) -> list[Entry]:
        """The session's newest message entries, oldest first."""
        return to_entries(self.stored, self._as_read)

    @cached_property
    def pinned(self) -> list[Entry]:
        """The pinned and system messages since the last reset that lie before `entries`."""
        first = self.stored[0].seq if self.stored else END
        older = [row for row in self._tail.standing if row.seq < first]
        copies = [self._cache.of_body(row.body).message() for row in older]
        return to_entries(older, copies) if older else []

    @cached_property
    def tokens(self) -> int:
        """Of the summary and the messages.

        A budget has counted them already. Without one they are counted here, in the caller's
        thread; `await window.count()` does that off the event loop.
        """
        counts = [self._cache.of_body(row.body).tokens for row in self.stored]
        return _summary_tokens(self._tail, self._cache) + sum(counts)

    async def count(self) -> int:
        """`tokens`, counted off the event loop."""
        return await asyncio.to_thread(lambda: self.tokens)

    def to_json(self) -> Json:
        """This window as objects that `json.dumps` accepts."""
        return {
            "target": self.target.to_json(),
            "summary": self.summary,
            "entries": [entry.to_json() for entry in self.entries],
            "pinned": [entry.to_json() for entry in self.pinned],
            "tokens": self.tokens,
            "complete": self.complete,
            "last_key": self.last_key,
        }

    def __getstate__(self) -> dict[str, Any]:
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        lazy = ("messages", "stored", "entries", "pinned", "tokens")
        return public | {name: getattr(self, name) for name in lazy}

    def __repr__(self) -> str:
        summary = "a summary and " if self.summary else ""
        return f"<Window of {self.target.session_key!r}: {summary}{len(self.messages)} messages>"


class _TooShort(Exception):
    """The tail has to reach further back."""


class Windows:
    """One store's windows. It keeps the tails last used, and checks each against the log."""

    def __init__(self, backend: Backend, cache: MessageCache) -> None:
        self._backend, self._cache = backend, cache
        self._tails: OrderedDict[str, tuple[Tail, int]] = OrderedDict()
        self._weight = 0

    async def window(
        self,
        key: str,
        last: int | None,
        budget: int | None,
        before_key: str | None,
        as_of: SessionTarget | None,
    ) -> Window:
        known = tail = None
        if before_key is None:
            known, tail = await self._up_to_date(key, as_of)
        count = END // 2 if last is None else last + _SLACK
        size = None if budget is None else min(8 * budget + 65_536, END)
        decoded = None
        while tail is None or (start := await self._start(tail, last, budget)) is None:
            known = tail or known
            # What was never read is decoded as it arrives. A budget may need only some of it.
            ahead = Ahead(lambda pack: pack.messages()) if known is None and size is None else None
            # A budget is in tokens and rows are in bytes, so it may take several rounds.
            step = count if size is None else min(count, size // 1024)
            tail = await self._backend.read(tails.load, key, known, step, size, before_key, ahead)
            decoded = ahead and [ahead.made.get(pack) for pack in tail.parts[0]]
            count, size = min(count * 2, END // 2), size and min(size * 2, END)
        if before_key is None:
            tail.wanted = max(tail.wanted, tail.length - start + _SLACK)
            self._keep(key, tail)
        window = Window(tail, start, self._cache)
        if decoded and all(decoded):
            window._as_read = [each for pack in decoded for each in pack or ()][::-1][start:]
        elif tail.weight > _INLINE_WEIGHT and tails.weigh(window.stored) > _INLINE_WEIGHT:
            await asyncio.to_thread(lambda: window.messages)
        return window

    def extend(self, turn: NewTurn, before: Row | CommitResult) -> None:
        """A draft's commit brings along the tail that ends where it began."""
        tail, _ = self._tails.get(turn.session_key, (None, 0))
        if tail is None or isinstance(before, CommitResult):
            return
        if tail.target.head == entry_id(before[1], before[2]):
            self._keep(turn.session_key, tail.extended(commit.rows_of(turn, before)))

    def forget(self, session_key: str) -> None:
        if cached := self._tails.pop(session_key, None):
            self._weight -= cached[1]

    async def _up_to_date(
        self, key: str, as_of: SessionTarget | None
    ) -> tuple[Tail | None, Tail | None]:
        """The tail that is kept, and that tail at the head if it can be brought there."""
        known, _ = self._tails.get(key, (None, 0))
        if as_of and as_of.head and known and known.target.head == as_of.head:
            return known, known
        if as_of and seq_of(as_of.head) == 0:
            return None, Tail(as_of)
        if known is None or not seq_of(known.target.head):  # with no entry, nothing to check by
            return None, None
        return known, await self._backend.read(tails.catch_up, known, snapshot=False)

    async def _start(self, tail: Tail, last: int | None, budget: int | None) -> int | None:
        """The index at which the window starts, or None if the tail does not reach that far."""
        try:
            if budget is None:
                return _start(tail, last, None, self._cache)
            return await asyncio.to_thread(_start, tail, last, budget, self._cache)
        except _TooShort:
            return None

    def _keep(self, session_key: str, tail: Tail) -> None:
        self.forget(session_key)
        tail = tail.trimmed()
        weight = 2_000 + tail.weight + tails.weigh(tail.standing) + 4 * len(tail.summary or "")
        if tail.target.head and weight <= CACHE_BYTES:
            self._tails[session_key] = tail, weight
            self._weight += weight
            while self._weight > CACHE_BYTES:
                self.forget(next(iter(self._tails)))


def _start(tail: Tail, last: int | None, budget: int | None, cache: MessageCache) -> int:
    start = 0 if last is None else max(0, tail.length - last)
    if budget is not None:
        room, rows = budget - _summary_tokens(tail, cache), tail.rows
        if room < 0:
            raise InvalidInput(
                f"token_budget is {budget:,}, and the summary alone takes {budget - room:,}. "
                "Raise the budget, or make a successor with a shorter summary."
            )
        for index in range(len(rows) - 1, start - 1, -1):
            room -= cache.of_body(rows[index].body).tokens
            if room < 0:
                start = index + 1
                break
    if not start and tail.complete:
        return 0

    def links(indexes: Any) -> Iterator[Links]:
        return (cache.of_body(tail.rows[index].body).links for index in indexes)

    def behind() -> Iterator[Links]:
        yield from links(reversed(range(start)))
        if not tail.complete:
            raise _TooShort

    return start + nearest_cuts(behind(), links(range(start, tail.length)))[1]


def _summary_tokens(tail: Tail, cache: MessageCache) -> int:
    if tail.summary is None:
        return 0
    return cache.of(DIALECTS["openai-chat"].summary_message(tail.summary)).tokens
