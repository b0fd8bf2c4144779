"""Noticing a server that cuts a prompt to its window without a word, as Ollama does.

It reports the count of what it kept, so its count stands still while the request grows. A server
that leaves cached tokens out also reports a steady count, but only about as much as was new.
"""

from collections.abc import Sequence
from typing import NamedTuple

from engines.context.fit import tokens
from transcript.messages import PLAIN, CachedMessage

_STILL = 2  # calls in a row
LEAST_WINDOW = 256  # tokens; a smaller number is some other limit


class Counted(NamedTuple):
    """A conversation's last request, and what the provider counted."""

    length: int = 0
    hash: int = 0
    theirs: int = 0
    highest: int = 0  # while each request extended the one before
    still: int = 0

    @property
    def window(self) -> int | None:
        """The least that the window can be, if the prompt was cut."""
        return self.highest if self.still >= _STILL else None

    def then(self, request: Sequence[CachedMessage], theirs: int) -> "Counted":
        """`request` begins with what stands for its system prompt and tools."""
        bodies, new = tuple([item.body for item in request]), request[self.length :]
        if not self.length or hash(bodies[: self.length]) != self.hash:
            return Counted(len(bodies), hash(bodies), theirs, theirs)
        # Only what the model did not write, since templates take the thinking out of replies.
        asked = tokens([item for item in new if item.links.role != "assistant"])
        still = (
            theirs - self.theirs < 0.4 * asked
            and theirs > max(2 * tokens(new), self.highest / 2)
            and LEAST_WINDOW <= theirs < 2 * tokens(request)  # or it is no window that we filled
            and all(item.traits is PLAIN for item in request)  # files are only estimated
        )
        highest = max(theirs, self.highest)
        return Counted(len(bodies), hash(bodies), theirs, highest, (self.still + 1) * still)
