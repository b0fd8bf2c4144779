"""Which of a session's messages are shown."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import partial

from engines.builtin.retrieval.options import SMALL
from engines.context import clip, is_request, newest_that_fit, tokens
from transcript import Window
from transcript.limits import END
from transcript.messages import CachedMessage, MessageCache, count_text, dialect_of

_CLEARED = 40  # tokens of a tool result that has been pruned
_FEW = 4  # groups, which make two exchanges
_SHORTEST = 200  # characters of a message


@dataclass(frozen=True, slots=True)
class Recent:
    """As a rule the whole session is shown, and the host compacts it when it grows too long.

    Only its end is shown where it cannot be compacted, and where a small budget meets a history
    that did not grow under it. Counting is slow, so use this from a thread.
    """

    window: Window
    cache: MessageCache
    budget: int
    room: int
    may_compact: bool
    recall_tokens: int

    @property
    def share(self) -> int:
        """The tokens of a new end."""
        return round(self.room * (0.08 if self.budget <= SMALL else 0.5))

    @property
    def longest(self) -> int:
        """The tokens of a text in a new end. One long reply would take half a small budget."""
        if self.budget > SMALL:
            return END
        return max(self.budget // 10, (self.budget - self.recall_tokens) // 2)

    def items(self, start: int, brief: range = range(0)) -> list[CachedMessage]:
        return [self._item(n, n in brief) for n in range(start, len(self.window.stored))]

    def clipped(self, end: range) -> list[CachedMessage]:
        """An end and what has followed it. A last group that would fill the room is cut short."""
        items = self.items(end.start, end)
        last = newest_that_fit(items, 0)
        if tokens(items[last:]) <= self.room * 3 // 4:
            return items
        shorter = partial(clip, limit_chars=max(_SHORTEST, self.budget // len(items[last:])))
        whole = [item.message() for item in items[last:]]
        return items[:last] + [self.cache.of(dialect_of(m).shorten(m, shorter)) for m in whole]

    def overflows(self, end: range | None = None) -> bool:
        """Whether an end and what has followed it, or else the whole session, cannot be shown."""
        if self.may_compact and self.budget > SMALL:
            return False
        if end is None and not self.window.complete:
            return True
        rows = self.window.stored
        total, earlier = 0, 0
        if end is None and self.window.summary:
            total = earlier = self.cache.of({"role": "user", "content": self.window.summary}).tokens
        for index in reversed(range(end.start if end else 0, len(rows))):
            if self._too_much(total, earlier):
                break
            item = self._item(index, index in (end or ()))
            size = min(item.tokens, _CLEARED) if item.links.results else item.tokens
            total, earlier = (
                total + size,
                earlier + size * (rows[index].advancement_key != rows[-1].advancement_key),
            )
        return self._too_much(total, earlier)

    def between(self, first: int, last: int) -> range | None:
        """The end that was chosen at these `seq`s, if its first message is still here."""
        seqs = [row.seq for row in self.window.stored]
        return range(seqs.index(first), bisect_right(seqs, last)) if first in seqs else None

    def end(self) -> range:
        """A new end starts at a request, and two exchanges back if its part of the room allows."""
        count = len(self.window.stored)
        most = self.room // 2
        if self.budget <= SMALL:
            most = min(most, max(self.room // 4, self.room - self.recall_tokens))
        first, size = count, 0
        while first and size <= most:
            first -= 1
            size += self._item(first, True).tokens
        return range(self._start(most, range(first, count)), count)

    def _start(self, most: int, brief: range) -> int:
        base = max(0, len(self.window.stored) - max(32, self.room // 16))
        items = self.items(base, brief)
        least = newest_that_fit(items, most)
        start = max(least, newest_that_fit(items, self.share, at_least=_FEW))
        requests = [n for n in range(least, len(items)) if is_request(items[n])]
        if earlier := [n for n in requests if n <= start]:
            near = earlier[-1] == requests[-1] or tokens(items[earlier[-1] : start]) <= self.share
            return base + (earlier[-1] if near else requests[len(earlier)])
        return base + next(iter(requests), start)

    def _item(self, index: int, brief: bool) -> CachedMessage:
        row = self.window.stored[index]
        item = self.cache.of_body(row.body)
        if not brief or row.pinned or item.tokens <= self.longest:
            return item
        [short] = item.derive(
            ("two ends", self.longest), lambda m: [dialect_of(m).shorten(m, self._two_ends)]
        )
        return short

    def _two_ends(self, text: str) -> str:
        sample = text[: 8 * self.longest]
        return clip(text, max(_SHORTEST, len(sample) * self.longest // (count_text(sample) or 1)))

    def _too_much(self, total: int, before_last_turn: int) -> bool:
        # What grew under this budget fitted it one turn ago.
        if self.may_compact:
            return before_last_turn > self.budget or total > 2 * self.budget
        return total > self.room
