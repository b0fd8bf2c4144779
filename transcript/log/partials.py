"""The text that a draft's model call has emitted so far, in pieces that are each written once."""

from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, delete, select

from transcript.db.query import Query
from transcript.db.schema import partials
from transcript.log.heads import Head
from transcript.messages.codec import decode, encode


class Piece(NamedTuple):
    nonce: int  # of the call's text
    position: int
    body: str


_ours = partials.c.conversation_id == bindparam("conversation")
_PIECES = Query(select(*partials.c[Piece._fields]).where(_ours).order_by(partials.c.position))
_CLEAR = Query(delete(partials).where(_ours))


def pieces(connection: Connection, conversation: int) -> list[Piece]:
    return [Piece(*row) for row in _PIECES.rows(connection, conversation=conversation)]


def clear(connection: Connection, head: Head) -> None:
    _CLEAR.run(connection, conversation=head.id)


def body_of(text: str) -> str:
    return encode({"text": text})[0]


def text_of(some: Iterable[Piece]) -> str:
    return "".join([decode(piece.body)["text"] for piece in some])
