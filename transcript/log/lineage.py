"""Reading sessions. Each is the compaction or reset entry that began it; the first has none."""

from sqlalchemy import Connection, bindparam, select

from transcript.db.query import Query, Row
from transcript.db.schema import conversations
from transcript.log import entries, events, heads
from transcript.log.entries import END, KIND, RETRACTED, SEQ, TIME
from transcript.log.heads import Head
from transcript.models import Session, to_datetime

_CREATED_AT = Query(
    select(conversations.c.created_at).where(conversations.c.id == bindparam("conversation"))
)


def first_kept(began: Row | None) -> int:
    if began is None:
        return 1
    what = events.of_row(began)
    seq: int = began[SEQ] + 1 if began[KIND] == "reset" else what["first_kept_seq"]
    return seq


def live(connection: Connection, head: Head, *, before: int = END) -> Row | None:
    """What began the newest session in force whose summary covers nothing from `before` on."""
    for row in entries.walk(
        connection, head.id, after=head.reset_seq, kinds="compaction", newest_first=True
    ):
        if not row[RETRACTED] and first_kept(row) <= before:
            return row
    return entries.at(connection, head.id, head.reset_seq)


def live_id(connection: Connection, head: Head) -> str:
    """The live session's id by the log, which the head only repeats."""
    began = live(connection, head)
    return entries.id_of(began) if began else head.first_session_id


def sessions(connection: Connection, session_key: str) -> list[Session]:
    head = heads.find(connection, session_key)
    if head is None:
        return []
    rows = entries.scan(connection, head.id, kinds="compaction")
    rows += entries.scan(connection, head.id, kinds="reset")
    rows.sort(key=lambda row: row[SEQ])
    return _describe(connection, head, [None, *rows])


def session(connection: Connection, session_key: str, session_id: str | None) -> Session | None:
    head = heads.find(connection, session_key)
    if head is None:
        return None
    name = head.session_id if session_id is None else session_id
    if name == head.first_session_id:
        return describe(connection, head, None)
    began = entries.find(connection, head.id, name)
    if began is None or began[KIND] not in ("compaction", "reset"):
        return None
    return describe(connection, head, began)


def describe(connection: Connection, head: Head, began: Row | None) -> Session:
    return _describe(connection, head, [began])[0]


def _describe(connection: Connection, head: Head, beginnings: list[Row | None]) -> list[Session]:
    """The ids that they name are looked up together, since a server charges for each trip."""
    whats = [events.of_row(began) if began else {} for began in beginnings]
    cuts = list(map(first_kept, beginnings))
    earlier = entries.ids_at(connection, head.id, [w["predecessor_seq"] for w in whats if w])
    kept = entries.ids_at(connection, head.id, cuts, visible=True)

    def first_message(cut: int, until: int) -> str | None:
        if cut >= until:
            return None
        if cut in kept:
            return kept[cut]
        later = entries.scan(connection, head.id, after=cut, before=until, limit=1)
        return entries.id_of(later[0]) if later else None

    found = []
    for began, what, cut in zip(beginnings, whats, cuts, strict=True):
        if began is None:
            name, predecessor = head.first_session_id, None
            at = _CREATED_AT.rows(connection, conversation=head.id)[0][0]
        else:
            name, at = entries.id_of(began), began[TIME]
            predecessor = earlier.get(what["predecessor_seq"], head.first_session_id)
        found.append(
            Session(
                head.session_key,
                name,
                name,
                predecessor_id=predecessor,
                reason="start" if began is None else began[KIND],
                summary=what.get("summary"),
                first_kept_seq=cut,
                first_kept_entry_id=first_message(cut, began[SEQ] if began else END),
                metadata=what.get("metadata", {}),
                created_at=to_datetime(at),
                live=name == head.session_id,
                retracted=began is not None and bool(began[RETRACTED]),
            )
        )
    return found
