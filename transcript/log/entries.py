"""Finding stored entries, and turning their rows into `Entry` values."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import accumulate
from typing import Literal, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    bindparam,
    case,
    func,
    literal_column,
    not_,
    select,
    true,
)

from transcript import limits
from transcript.db.query import Query, Row
from transcript.db.schema import IS_EVENT, entries, revisions
from transcript.errors import NotFound
from transcript.log.ids import entry_id, seq_of
from transcript.messages.codec import decode
from transcript.models import Entry, Kind, Message, to_datetime

# Where each column stands in a row of `select(entries)`.
(_, SEQ, NONCE, KIND, ROLE, KEY, TIME, REVISION, _, RETRACTED, PINNED, SIZE, BODY) = range(13)

END = 1 << 62  # past any `seq`

OURS = entries.c.conversation_id == bindparam("conversation")
VISIBLE = (entries.c.kind == literal_column("'message'")) & not_(entries.c.retracted)

Kinds = Literal["messages", "all"] | Kind  # "messages" leaves out retracted ones


def to_entries(rows: Iterable[Row], messages: Iterable[Message] | None = None) -> list[Entry]:
    """Entries that the caller may keep and change. Bodies are decoded unless they are given."""
    given = None if messages is None else iter(messages)
    # A turn's messages mostly share their time and their nonce, so each is converted once.
    result, known, moment, tagged, tag = [], 0, to_datetime(0), None, ""
    for _, seq, nonce, kind, role, key, at, revision, aborted, retracted, pinned, _, body in rows:
        if at != known:
            known, moment = at, to_datetime(at)
        if nonce != tagged:
            tagged, tag = nonce, entry_id(0, nonce)[1:]
        result.append(
            Entry(
                f"{seq}{tag}",
                seq,
                kind,
                role,
                decode(body) if given is None else next(given),
                revision,
                moment,
                key,
                aborted == 1,
                retracted == 1,
                pinned == 1,
            )
        )
    return result


def id_of(row: Row) -> str:
    return entry_id(row[SEQ], row[NONCE])


_AT = Query(select(entries).where(OURS, entries.c.seq == bindparam("seq")))
_NONCE_AT = Query(select(entries.c.nonce).where(OURS, entries.c.seq == bindparam("seq")))


def at(connection: Connection, conversation: int, seq: int) -> Row | None:
    return _AT.first(connection, conversation=conversation, seq=seq)


def id_at(connection: Connection, conversation: int, seq: int) -> str | None:
    row = _NONCE_AT.first(connection, conversation=conversation, seq=seq)
    return None if row is None else entry_id(seq, row[0])


def find(connection: Connection, conversation: int, name: str) -> Row | None:
    seq = seq_of(name)
    row = None if seq is None else at(connection, conversation, seq)
    return row if row and id_of(row) == name else None


def get(connection: Connection, conversation: int, name: str) -> Row:
    row = find(connection, conversation, name)
    if row is None:
        raise NotFound(f"This conversation has no entry {name!r}. Use an id from reading it.")
    return row


def scan(
    connection: Connection,
    conversation: int,
    *,
    after: int = 0,
    before: int = END,
    kinds: Kinds = "messages",
    newest_first: bool = False,
    limit: int = END,
    max_bytes: int | None = None,
) -> list[Row]:
    """Rows between two positions. Past `max_bytes` it stops early, though never before one."""
    scans = _scans(kinds, newest_first)
    where = {"conversation": conversation, "after": after, "before": before}
    # Bodies that cannot pass the bound together come at once. Larger ones follow, if they fit.
    small = limits.TURN_BYTES if max_bytes is None else max_bytes // limit
    rows = scans.small.rows(connection, limit=limit, small=small, **where)
    if max_bytes is None or all(row[BODY] for row in rows):
        return rows
    del rows[max(1, bisect_right(list(accumulate([row[SIZE] for row in rows])), max_bytes)) :]
    low, high = sorted((rows[0][SEQ], rows[-1][SEQ]))
    where |= {"after": low - 1, "before": high + 1}
    large = {row[SEQ]: row for row in scans.large.rows(connection, small=small, **where)}
    return [large.get(row[SEQ], row) for row in rows]


def exist(connection: Connection, conversation: int, after: int, before: int, kinds: Kinds) -> bool:
    query = _scans(kinds, False).first
    return bool(query.rows(connection, conversation=conversation, after=after, before=before))


def walk(
    connection: Connection,
    conversation: int,
    *,
    after: int = 0,
    before: int = END,
    kinds: Kinds = "messages",
    newest_first: bool = False,
) -> Iterator[Row]:
    """The rows of `scan`, fetched in growing pages for as long as the caller goes on."""
    limit = 16
    while rows := scan(
        connection,
        conversation,
        after=after,
        before=before,
        kinds=kinds,
        newest_first=newest_first,
        limit=limit,
        max_bytes=limits.PAGE_BYTES,
    ):
        yield from rows
        after, before = (after, rows[-1][SEQ]) if newest_first else (rows[-1][SEQ], before)
        limit = min(limit * 4, 4096)


class _Scans(NamedTuple):
    small: Query
    large: Query
    first: Query


@cache
def _scans(kinds: Kinds, newest_first: bool) -> _Scans:
    wanted: ColumnElement[bool]
    if kinds in ("messages", "all"):
        wanted = VISIBLE if kinds == "messages" else true()
    else:
        wanted = entries.c.kind == kinds
        wanted = wanted if kinds == "message" else wanted & IS_EVENT
    seq, small = entries.c.seq, entries.c.size <= bindparam("small")
    rows = select(entries).where(OURS, seq > bindparam("after"), seq < bindparam("before"), wanted)
    ordered = rows.order_by(seq.desc() if newest_first else seq)
    short = ordered.with_only_columns(*entries.c[:BODY], case((small, entries.c.body)))
    return _Scans(
        Query(short.limit(bindparam("limit", type_=seq.type))),
        Query(rows.where(not_(small))),
        Query(ordered.with_only_columns(seq).limit(literal_column("1"))),
    )


_KEYED = Query(
    select(entries).where(
        OURS,
        IS_EVENT,
        entries.c.kind == bindparam("kind"),
        entries.c.advancement_key == bindparam("key"),
    )
)


def keyed(connection: Connection, conversation: int, kind: Kind, key: str | None) -> Row | None:
    """The event that a first try stored under `key`. Each kind has keys of its own."""
    if key is None:
        return None
    return _KEYED.first(connection, conversation=conversation, kind=kind, key=key)


_BODIES = Query(
    select(func.coalesce(revisions.c.body, entries.c.body))
    .outerjoin_from(
        entries,
        revisions,
        (revisions.c.conversation_id == entries.c.conversation_id)
        & (revisions.c.seq == entries.c.seq)
        & (revisions.c.revision == bindparam("revision")),
    )
    .where(OURS, entries.c.seq.between(bindparam("first"), bindparam("last")))
    .order_by(entries.c.seq)
)


def bodies(
    connection: Connection, conversation: int, first: int, last: int, revision: int
) -> list[str]:
    """What a run of entries held at one revision."""
    rows = _BODIES.rows(
        connection, conversation=conversation, first=first, last=last, revision=revision
    )
    return [body for (body,) in rows]
