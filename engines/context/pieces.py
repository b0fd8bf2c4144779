"""The messages of a request while it is being finished."""

from enum import IntEnum

from msgspec import Struct

from engines.context.items import Item


class Standing(IntEnum):
    """What the host may do to a message in order to make a request fit."""

    DROPPABLE = 0
    SHORTENABLE = 1
    VERBATIM = 2


class Piece(Struct, frozen=True, gc=False):
    """`place` counts the window's messages and then the draft's, from 1.

    A message that an engine made is not `stored`, and takes the place of the one before it.
    Every call makes one for each message, and a struct costs a fraction of a named tuple.
    """

    item: Item
    place: int
    stored: bool = False
    turn: str | None = None
    standing: Standing = Standing.DROPPABLE

    def holding(self, item: Item) -> "Piece":
        return Piece(item, self.place, self.stored, self.turn, self.standing)

    def ranked(self, standing: Standing) -> "Piece":
        return Piece(self.item, self.place, self.stored, self.turn, standing)


def is_request(item: Item) -> bool:
    return item.links.role == "user" and not item.links.results
