"""Finding stored entries, and turning their rows into `Entry` values."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import accumulate
from typing import Literal, NamedTuple, TypedDict, Unpack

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
from transcript.db.encryption import keys_of
from transcript.db.expressions import Among, array_of
from transcript.db.query import Query, Row
from transcript.db.schema import IS_EVENT, entries, revisions
from transcript.errors import NotFound
from transcript.ids import entry_id, seq_of
from transcript.log.packs import Folded, Pack, fold
from transcript.messages.codec import decode
from transcript.models import Entry, Kind, Message, to_datetime

# Where each column stands in a row of `select(entries)`.
(_, SEQ, NONCE, KIND, ROLE, KEY, TIME, REVISION, _, RETRACTED, PINNED, SIZE, BODY) = range(13)

END = limits.END
_PACK_ROWS = 256
_FOLD_ROWS = 64  # fewer are quicker as they are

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


def unpack(pack: Pack) -> list[Entry]:
    return to_entries(pack.outlines(), pack.messages())


def id_of(row: Row) -> str:
    return entry_id(row[SEQ], row[NONCE])


_AT = Query(select(entries).where(OURS, entries.c.seq == bindparam("seq")))
_NONCE_AT = Query(select(entries.c.nonce).where(OURS, entries.c.seq == bindparam("seq")))


def at(connection: Connection, conversation: int, seq: int) -> Row | None:
    return _AT.first(connection, conversation=conversation, seq=seq)


def id_at(connection: Connection, conversation: int, seq: int) -> str | None:
    row = _NONCE_AT.first(connection, conversation=conversation, seq=seq)
    return None if row is None else entry_id(seq, row[0])


_nonces = select(entries.c.seq, entries.c.nonce).where(
    OURS, Among(entries.c.seq, bindparam("seqs"))
)
_NONCES, _VISIBLE_NONCES = Query(_nonces), Query(_nonces.where(VISIBLE))


def ids_at(
    connection: Connection, conversation: int, seqs: list[int], *, visible: bool = False
) -> dict[int, str]:
    """By `seq`, the ids of those entries or, with `visible`, of those that readers see."""
    query = _VISIBLE_NONCES if visible else _NONCES
    rows = query.rows(connection, conversation=conversation, seqs=array_of(connection, seqs))
    return {seq: entry_id(seq, nonce) for seq, nonce in rows}


def find(connection: Connection, conversation: int, name: str) -> Row | None:
    seq = seq_of(name)
    row = None if seq is None else at(connection, conversation, seq)
    return row if row and id_of(row) == name else None


def get(connection: Connection, conversation: int, name: str) -> Row:
    row = find(connection, conversation, name)
    if row is None:
        raise NotFound(f"This conversation has no entry {name!r}. Use an id from reading it.")
    return row


class Stretch(TypedDict, total=False):
    after: int
    before: int
    kinds: Kinds
    newest_first: bool
    limit: int
    max_bytes: int | None


def scan(connection: Connection, conversation: int, **stretch: Unpack[Stretch]) -> list[Row]:
    return [row for pack in packs(connection, conversation, **stretch) for row in pack.rows]


def packs(
    connection: Connection,
    conversation: int,
    *,
    after: int = 0,
    before: int = END,
    kinds: Kinds = "messages",
    newest_first: bool = False,
    limit: int = END,
    max_bytes: int | None = None,
) -> Iterator[Pack]:
    """Rows between two positions. Past `max_bytes` it stops early, though never before one."""
    scans, room, least = _scans(kinds, newest_first), END if max_bytes is None else max_bytes, 1
    most = min(max(limit // 4, _PACK_ROWS), 4 * _PACK_ROWS)
    # Positions have no gaps, so a run of them bounds a fold. LIMIT would cost it a sixth more.
    folds = connection.dialect.name == "sqlite" and kinds in ("messages", "all") and before < END
    folds = folds and not keys_of(connection).first  # each body is decrypted by itself
    fetched = most  # by the last query. After a run that had none, LIMIT finds the next row.
    while count := min(limit, most):
        # Bodies that cannot pass the bound together come at once. Larger ones follow, if they fit.
        small = min(room, limits.PAGE_BYTES) // count
        where = {"conversation": conversation, "small": small}
        run = range(after + 1, before)
        run = run[-count:] if newest_first else run[:count]
        if folds and fetched and len(run) >= _FOLD_ROWS:
            [folded] = scans.folded.rows(connection, low=run[0], high=run[-1], **where)
            pack: Pack = Folded(folded, newest_first)
            reached = run[0] if newest_first else run[-1]
        else:
            found = scans.small.rows(connection, after=after, before=before, limit=count, **where)
            pack, reached = Pack(found), found[-1][SEQ] if len(found) == count else 0
        fetched, totals = len(pack.sizes), [0, *accumulate(pack.sizes)]
        del pack.sizes[max(least, bisect_right(totals, room) - 1) :]
        if max(pack.sizes, default=0) > small:
            index_of = {seq: index for index, seq in enumerate(pack.column(SEQ))}
            large = scans.large.rows(connection, low=min(index_of), high=max(index_of), **where)
            pack.large = {index_of[seq]: body for seq, body in large}
        if pack.sizes:
            yield pack
            least = 0
        if not reached or (fetched and totals[-1] >= room):
            return
        after, before = (after, reached) if newest_first else (reached, before)
        limit, room = limit - fetched, room - totals[-1]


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
        limit = min(limit * 4, 4 * _PACK_ROWS)


class _Scans(NamedTuple):
    small: Query
    folded: Query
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
    body = case((small, entries.c.body), else_=literal_column("'null'"))
    columns = (*entries.c[:BODY], body.label("body"))
    ordered = (
        select(*columns)
        .where(OURS, seq > bindparam("after"), seq < bindparam("before"), wanted)
        .order_by(seq.desc() if newest_first else seq)
    )
    limited = ordered.limit(bindparam("limit", type_=seq.type))
    within = seq.between(bindparam("low"), bindparam("high"))
    return _Scans(
        Query(limited),
        Query(fold(*columns).where(OURS, within, wanted)),
        Query(select(seq, entries.c.body).where(OURS, within, wanted, not_(small))),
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
