"""Dropping what consumers made of a conversation, so that they make it again."""

from sqlalchemy import Connection, delete, false, func, not_, select, update

from transcript.consumers.positions import IS_FEED
from transcript.db.backend import Backend
from transcript.db.expressions import Now
from transcript.db.schema import consumers
from transcript.db.schema import state as values
from transcript.log import heads, sources
from transcript.log.heads import Head
from transcript.log.scopes import Member
from transcript.search import indexing, search_index

STEP = 1_000  # entries whose derived data one transaction drops


def reach(connection: Connection, conversation: int) -> int:
    """The last entry from which anything was derived."""
    sources = select(func.max(values.c.through_seq)).where(values.c.conversation_id == conversation)
    return max(connection.scalar(sources) or 0, search_index.reach(connection, conversation))


def rewind(connection: Connection, session_key: str, seq: int, with_state: bool) -> None:
    """Drop what was made from the entries after `seq`. Each such step leaves all consistent."""
    if head := heads.find(connection, session_key, locked=True):
        indexing.rewind(connection, head, seq)
        if with_state:
            sources.invalidate(connection, head, {"from_seq": seq + 1})


def drop(connection: Connection, head: Head) -> None:
    """Drop it all, and end every lease: what a holder has read may no longer be stored."""
    connection.execute(delete(values).where(values.c.conversation_id == head.id))
    zeros = dict.fromkeys(("position", "reached", "token", "lease_until", "failures"), 0)
    afresh = update(consumers).values(**zeros, parked=false(), error=None, due_at=Now())
    connection.execute(afresh.where(consumers.c.conversation_id == head.id, not_(IS_FEED)))
    indexing.drop(connection, head)


def drop_by_key(connection: Connection, session_key: str, with_state: bool) -> None:
    if head := heads.find(connection, session_key, locked=True):
        (drop if with_state else indexing.drop)(connection, head)


async def shed(backend: Backend, conversation: Member, *, with_state: bool) -> None:
    """Drop most of a long conversation's derived data, so that one transaction can do the rest."""
    last = await backend.read(reach, conversation.id)
    for seq in range(last - STEP, 0, -STEP):
        await backend.write(rewind, conversation.session_key, seq, with_state)
