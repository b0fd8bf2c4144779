"""Which of a session's messages are shown."""

from dataclasses import dataclass
from functools import partial

from engines.builtin.retrieval.options import SMALL
from engines.context import clip, is_request, newest_that_fit, tokens
from transcript import Window
from transcript.messages import CachedMessage, MessageCache, dialect_of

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

    @property
    def share(self) -> int:
        """The tokens of a new end."""
        return round(self.room * (0.08 if self.budget <= SMALL else 0.5))

    def items(self, start: int) -> list[CachedMessage]:
        return [self.cache.of_body(row.body) for row in self.window.stored[start:]]

    def clipped(self, start: int) -> list[CachedMessage]:
        """An end whose last group alone would crowd out the passages has that group cut short."""
        items = self.items(start)
        last = newest_that_fit(items, 0)
        if tokens(items[last:]) <= self.room * 3 // 4:
            return items
        shorter = partial(clip, limit_chars=max(_SHORTEST, self.budget // len(items[last:])))
        whole = [item.message() for item in items[last:]]
        return items[:last] + [self.cache.of(dialect_of(m).shorten(m, shorter)) for m in whole]

    def overflows(self, start: int | None = None) -> bool:
        """Whether the messages from an index, or else the whole session, cannot be shown."""
        if self.may_compact and self.budget > SMALL:
            return False
        if start is None and not self.window.complete:
            return True
        rows = self.window.stored
        total, earlier = 0, 0
        if start is None and self.window.summary:
            total = earlier = self.cache.of({"role": "user", "content": self.window.summary}).tokens
        for index in reversed(range(start or 0, len(rows))):
            if self._too_much(total, earlier):
                break
            item = self.cache.of_body(rows[index].body)
            size = min(item.tokens, _CLEARED) if item.links.results else item.tokens
            total, earlier = (
                total + size,
                earlier + size * (rows[index].advancement_key != rows[-1].advancement_key),
            )
        return self._too_much(total, earlier)

    def index_of(self, seq: int) -> int | None:
        rows = self.window.stored
        return next((n for n in reversed(range(len(rows))) if rows[n].seq == seq), None)

    def end(self) -> int:
        """Where a new end starts: at a request, and two exchanges back if half the room allows."""
        base = max(0, len(self.window.stored) - max(32, self.room // 16))
        items = self.items(base)
        half = newest_that_fit(items, self.room // 2)
        start = max(half, newest_that_fit(items, self.share, at_least=_FEW))
        requests = [n for n in range(half, len(items)) if is_request(items[n])]
        if earlier := [n for n in requests if n <= start]:
            near = earlier[-1] == requests[-1] or tokens(items[earlier[-1] : start]) <= self.share
            return base + (earlier[-1] if near else requests[len(earlier)])
        return base + next(iter(requests), start)

    def _too_much(self, total: int, before_last_turn: int) -> bool:
        # What grew under this budget fitted it one turn ago.
        if self.may_compact:
            return before_last_turn > self.budget or total > 2 * self.budget
        return total > self.room
