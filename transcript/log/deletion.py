"""Removing a conversation, with everything that is keyed by it."""

from sqlalchemy import Connection, delete, select, update

from transcript.db import schema, search_index
from transcript.log import forks, heads
from transcript.models import DeleteResult, SessionTarget

_c = schema.conversations.c


def remove(
    connection: Connection, target: SessionTarget, with_forks: bool, dry_run: bool
) -> DeleteResult:
    head = heads.find(connection, target.session_key, locked=not dry_run)
    if head is None:
        return DeleteResult([], 0, [], dry_run)
    heads.check_session(connection, head, target.session_id)
    copies = forks.descendants(connection, head, locked=not dry_run)
    doomed, surviving = ([head, *copies], []) if with_forks else ([head], copies)
    if not dry_run:
        # Its forks pass to its own parent, whose entries they may hold too.
        heir = connection.scalar(select(_c.parent_id).where(_c.id == head.id))
        orphans = update(schema.conversations).where(_c.parent_id == head.id)
        connection.execute(orphans.values(parent_id=heir))
        for each in doomed:
            search_index.remove(connection, each.id)
            for table in schema.metadata.tables.values():
                if "conversation_id" in table.c:
                    connection.execute(delete(table).where(table.c.conversation_id == each.id))
            connection.execute(delete(schema.conversations).where(_c.id == each.id))
    return DeleteResult(
        [each.session_key for each in doomed],
        sum(each.head_seq for each in doomed),
        [each.session_key for each in surviving],
        dry_run,
    )
