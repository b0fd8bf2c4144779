"""The messages of a request while it is being finished."""

from enum import IntEnum

from msgspec import Struct

from transcript.messages import CachedMessage


class Protection(IntEnum):
    """What the host may do to a message in order to make a request fit."""

    DROPPABLE = 0
    SHORTENABLE = 1
    VERBATIM = 2


class RequestMessage(Struct, frozen=True, gc=False):
    """`place` counts the window's messages and then the draft's, from 1.

    A message that an engine made is not `stored`, and takes the place of the one before it.
    One that is `carried` is sent although a summary covers it, and its place is below 0 if that is
    the session's summary.
    Every call makes one for each message, and a struct costs a fraction of a named tuple.
    """

    item: CachedMessage
    place: int
    stored: bool = False
    turn: str | None = None
    protection: Protection = Protection.DROPPABLE
    carried: bool = False

    def holding(self, item: CachedMessage) -> "RequestMessage":
        return RequestMessage(
            item, self.place, self.stored, self.turn, self.protection, self.carried
        )

    def ranked(self, protection: Protection) -> "RequestMessage":
        return RequestMessage(
            self.item, self.place, self.stored, self.turn, protection, self.carried
        )


def is_request(item: CachedMessage) -> bool:
    """Whether a user said it. Some families send tool results as the user too."""
    return item.links.role == "user" and not item.links.results
