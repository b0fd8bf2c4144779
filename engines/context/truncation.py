"""Noticing a server that cuts a prompt to its window without a word, as Ollama does.

It reports the count of what it kept. So its count follows ours, and then stops while ours grows on.
A server that leaves cached tokens out also reports less, but only about as much as was new.
"""

from dataclasses import dataclass


@dataclass(slots=True)
class Counts:
    """Those of one conversation's requests, where they held nothing but text."""

    model: str | None = None
    ours: int = 0  # at the provider's highest count
    theirs: int = 0
    followed: bool = False  # whether theirs has been seen to grow in step with ours
    last: int = 0  # ours

    def window(self, ours: int, theirs: int) -> int | None:
        """The least that the window can be, if these counts show that the prompt was cut."""
        if not self.followed or ours <= self.ours:
            return None
        ratio = self.theirs / self.ours
        stopped = theirs - self.theirs < 0.4 * ratio * (ours - self.ours)
        only_new = theirs < self.theirs / 2 or theirs < 2 * ratio * (ours - self.last)
        cut = stopped and theirs < 0.85 * ratio * ours and not only_new
        return max(theirs, self.theirs) if cut else None

    def add(self, ours: int, theirs: int) -> None:
        self.last = ours
        if theirs > self.theirs and theirs >= 0.6 * ours:
            grown = theirs - self.theirs >= 0.6 * (ours - self.ours) > 0
            self.followed |= bool(self.theirs) and grown
            self.ours, self.theirs = ours, theirs
