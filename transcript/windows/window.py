"""Choosing a window from a tail, and the bounded cache of tails that makes it quick."""

import asyncio
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from transcript import limits
from transcript.db.backend import Backend
from transcript.db.query import Row
from transcript.errors import InvalidInput
from transcript.ids import seq_of
from transcript.log.ahead import Ahead
from transcript.log.entries import END, SEQ, to_entries
from transcript.messages import DIALECTS, Links, TokenCounter
from transcript.messages.cuts import nearest_cuts
from transcript.models import Entry, Json, Message, SessionTarget
from transcript.windows import tails
from transcript.windows.tails import Held, Tail

CACHE_BYTES = 96 * limits.MIB
_INLINE_WEIGHT = 8 * limits.MIB  # a heavier window is decoded off the event loop, not on first use
_SLACK = 32  # messages held beyond a window, to see whether its cut splits a group

Fresh = Mapping[Any, list[Message]]  # by pack, messages decoded for one window alone


class Window:
    """The live session's summary and newest messages, as stored. All of it is the caller's own.

    `messages` are those of `entries`, without the summary. `complete` says that no message of the
    session was left out, and `last_key` is what to pass as the next commit's `after_key`.
    """

    def __init__(self, tail: Tail, start: int, counter: TokenCounter, fresh: Fresh) -> None:
        self._tail, self._held, self._counter = tail, tail.held[start:], counter
        self._fresh = fresh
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
        fresh, self._fresh = self._fresh, {}
        if not fresh:
            return tails.messages(self._held)
        return [
            decoded[each.index] if (decoded := fresh.get(each.pack)) else each.message()
            for each in self._held
        ]

    @cached_property
    def rows(self) -> list[Row]:
        """The stored form of `entries`, for code that has to know it without decoding."""
        return [each.row for each in self._held]

    @cached_property
    def entries(self) -> list[Entry]:
        """The session's newest message entries, oldest first."""
        return to_entries(self.rows, self._as_read)

    @cached_property
    def pinned(self) -> list[Entry]:
        """The pinned and system messages since the last reset that lie before `entries`."""
        first = self._held[0].row[SEQ] if self._held else END
        older = [each for each in self._tail.standing if each.row[SEQ] < first]
        return to_entries([each.row for each in older], tails.messages(older))

    @cached_property
    def tokens(self) -> int:
        """Of the summary and the messages.

        A budget has counted them already. Without one they are counted here, in the caller's
        thread; `await window.count()` does that off the event loop.
        """
        summary = _summary_tokens(self._tail, self._counter)
        return summary + sum([each.tokens(self._counter) for each in self._held])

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
        public.pop("rows", None)
        public["messages"] = self.messages
        return public | {"entries": self.entries, "pinned": self.pinned, "tokens": self.tokens}

    def __repr__(self) -> str:
        summary = "a summary and " if self.summary else ""
        return f"<Window of {self.target.session_key!r}: {summary}{len(self.messages)} messages>"


class _TooShort(Exception):
    """The tail has to reach further back."""


class Windows:
    """One store's windows. It keeps the tails last used, and checks each against the log."""

    def __init__(self, backend: Backend, counter: TokenCounter) -> None:
        self._backend, self._counter = backend, counter
        self._cache: OrderedDict[str, tuple[Tail, int]] = OrderedDict()
        self._weight = 0

    async def window(
        self, session_key: str, last: int | None, budget: int | None, before_key: str | None
    ) -> Window:
        ahead = Ahead(lambda pack: pack.messages())
        # A budget decodes as it counts, and may need only some of what is loaded.
        early = ahead if budget is None else None
        tail, start = await self._choose(session_key, last, budget, before_key, early)
        window = Window(tail, start, self._counter, ahead.made)
        left = tail.weight - sum([tails.weight(pack.sizes) for pack in ahead.made])
        if left > _INLINE_WEIGHT and tails.weigh(tail.held[start:]) > _INLINE_WEIGHT:
            await asyncio.to_thread(lambda: window.messages)
        return window

    async def _choose(
        self,
        session_key: str,
        last: int | None,
        budget: int | None,
        before_key: str | None,
        ahead: Ahead[list[Message]] | None,
    ) -> tuple[Tail, int]:
        """An up-to-date tail, and the index in it at which the window starts."""
        known = tail = None
        if before_key is None and (cached := self._cache.get(session_key)):
            known = cached[0]
            tail = await self._backend.read(tails.catch_up, known, snapshot=False)
        count = END // 2 if last is None else last + _SLACK
        size = None if budget is None else min(8 * budget + 65_536, END)
        while True:
            if tail is not None:
                try:
                    if budget is None:
                        start = _start(tail, last, None, self._counter)
                    else:
                        start = await asyncio.to_thread(_start, tail, last, budget, self._counter)
                    break
                except _TooShort:
                    known = tail
            # A budget is in tokens and rows are in bytes, so it may take several rounds.
            step = count if size is None else min(count, size // 1024)
            tail = await self._backend.read(
                tails.load, session_key, known, step, size, before_key, ahead
            )
            count, size = min(count * 2, END // 2), size and min(size * 2, END)
        if before_key is None:
            tail.wanted = max(tail.wanted, len(tail.held) - start + _SLACK)
            self._keep(session_key, tails.trim(tail))
        return tail, start

    def forget(self, session_key: str) -> None:
        if cached := self._cache.pop(session_key, None):
            self._weight -= cached[1]

    def _keep(self, session_key: str, tail: Tail) -> None:
        self.forget(session_key)
        weight = 2_000 + tail.weight + tails.weigh(tail.standing) + 4 * len(tail.summary or "")
        if seq_of(tail.target.head) and weight <= CACHE_BYTES:  # no entry, nothing to check by
            self._cache[session_key] = tail, weight
            self._weight += weight
            while self._weight > CACHE_BYTES:
                self.forget(next(iter(self._cache)))


def _start(tail: Tail, last: int | None, budget: int | None, counter: TokenCounter) -> int:
    held = tail.held
    start = 0 if last is None else max(0, len(held) - last)
    if budget is not None:
        room = budget - _summary_tokens(tail, counter)
        if room < 0:
            raise InvalidInput(
                f"token_budget is {budget:,}, and the summary alone takes {budget - room:,}. "
                "Raise the budget, or make a successor with a shorter summary."
            )
        for index in range(len(held) - 1, start - 1, -1):
            room -= held[index].tokens(counter)
            if room < 0:
                start = index + 1
                break
    _, forward = nearest_cuts(_behind(tail, start), map(Held.links, held[start:]))
    return start + forward


def _behind(tail: Tail, start: int) -> Iterator[Links]:
    for index in reversed(range(start)):
        yield tail.held[index].links()
    if not tail.complete:
        raise _TooShort


def _summary_tokens(tail: Tail, counter: TokenCounter) -> int:
    if tail.summary_tokens is None and tail.summary is not None:
        tail.summary_tokens = counter(DIALECTS["openai-chat"].summary_message(tail.summary))
    return tail.summary_tokens or 0
