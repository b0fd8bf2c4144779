"""A derived value that names its source lasts only while that source stands."""

from bisect import bisect_left

from sqlalchemy import Connection, bindparam, delete, select, update

from transcript.db.query import Query, Row
from transcript.db.schema import consumers, state
from transcript.log import entries
from transcript.log.heads import Head
from transcript.models import Json

_s = state.c
_ours = _s.conversation_id == bindparam("conversation")
DELETE = Query(
    delete(state).where(_ours, _s.owner == bindparam("owner"), _s.name == bindparam("name"))
)
_REACHING = Query(
    select(*_s["owner", "name", "from_seq", "through_seq", "replay"]).where(
        _ours, _s.through_seq >= bindparam("start")
    )
)
_REWIND = Query(
    update(consumers)
    .values(position=bindparam("back"))
    .where(
        consumers.c.conversation_id == bindparam("conversation"),
        consumers.c.name == bindparam("owner"),
        consumers.c.position > bindparam("back"),
    )
)


def invalidate(connection: Connection, head: Head, event: Json) -> None:
    """Drop what an event outdates, and rewind the consumers that made it."""
    reaching = _REACHING.rows(connection, conversation=head.id, start=event["from_seq"])
    dropped: list[Row] = [row for row in reaching if touches(event, row[2], row[3])]
    if not dropped:
        return
    DELETE.many(connection, [(head.id, owner, name) for owner, name, *_ in dropped])
    starts: dict[str, int] = {}
    for owner, _, start, _, replay in dropped:
        if replay and start < starts.get(owner, entries.END):
            starts[owner] = start
    for owner, start in starts.items():
        _REWIND.run(connection, conversation=head.id, owner=owner, back=start - 1)


def touches(event: Json, first: int | None, last: int | None) -> bool:
    """A rewrite lists the entries that it changed; any other event changes all from its first."""
    if first is None or last is None or event.get("from_seq", last + 1) > last:
        return False
    changed = event.get("seqs")
    return changed is None or bisect_left(changed, first) < bisect_left(changed, last + 1)
