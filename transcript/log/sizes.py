"""How many bytes of text a conversation holds. The database adds its indexes and free space."""

from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Table, cast, func, select

from transcript.db import schema
from transcript.db.expressions import Bytes


def _sum(table: Table, size: ColumnElement[Any]) -> ColumnElement[int]:
    ours = table.c.conversation_id == schema.conversations.c.id
    return select(cast(func.coalesce(func.sum(size), 0), BigInteger)).where(ours).scalar_subquery()


# Each is a column of a query of the conversations.
PARTS = {
    "entries": _sum(schema.entries, schema.entries.c.size),
    "revisions": _sum(schema.revisions, Bytes(schema.revisions.c.body)),
    "drafts": _sum(schema.draft_messages, schema.draft_messages.c.size),
    "calls": _sum(schema.calls, Bytes(schema.calls.c.request))
    + _sum(schema.texts, Bytes(schema.texts.c.body)),
    "state": _sum(schema.state, Bytes(schema.state.c.body)),
}
_first, *_others = PARTS.values()
WHOLE: ColumnElement[int] = sum(_others, _first)
