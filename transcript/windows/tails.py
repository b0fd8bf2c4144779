"""The newest messages of a live session, held in memory and checked against the log's head.

Anything that changes an entry appends one. So a tail is still right if its head is still in the
log and only messages and notes came after it.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from sqlalchemy import Connection, bindparam, case, false, literal_column, select, true, union_all

from transcript.db import schema
from transcript.db.query import Query, Row
from transcript.ids import entry_id, seq_of
from transcript.log import entries, heads, lineage, tree, turns
from transcript.log.entries import BODY, END, KIND, SEQ
from transcript.log.heads import Head
from transcript.log.packs import Pack
from transcript.messages.codec import decode
from transcript.models import SessionTarget, StoredEntry

SYSTEM_MESSAGES = 64  # this many of the first stay standing, and as many of the newest
_OVERHEAD = 500  # bytes of memory for a row
_CATCH_UP = 256  # past this many new entries, loading afresh reads less


@dataclass(slots=True)
class Tail:
    """Its lists never change, so callers on any thread may share it."""

    target: SessionTarget
    last_key: str = ""
    summary: str | None = None
    first_kept: int = 1
    # Older rows in packs, newest first, then the others. A cold read may never open the packs.
    parts: tuple[Sequence[Pack], list[StoredEntry]] = field(default_factory=lambda: ((), []))
    length: int = 0
    standing: list[StoredEntry] = field(default_factory=list)  # pinned and system messages
    complete: bool = True  # whether it reaches back to `first_kept`
    weight: int = 0  # of its rows
    wanted: int = 0  # the most messages that a window has needed

    @property
    def rows(self) -> list[StoredEntry]:
        packs, rows = self.parts
        if packs:
            rows = typed(row for pack in reversed(packs) for row in reversed(pack.rows)) + rows
            self.parts = (), rows
        return rows

    def extended(self, new: list[StoredEntry]) -> "Tail":
        """With the messages and notes that follow its head."""
        head, said = entry_id(new[-1].seq, new[-1].nonce), [r for r in new if r.kind == "message"]
        standing = [row for row in said if row.pinned or row.role == "system"]
        return Tail(
            SessionTarget(self.target.session_key, self.target.session_id, head),
            said[-1].advancement_key or "" if said else self.last_key,
            self.summary,
            self.first_kept,
            ((), self.rows + said),
            self.length + len(said),
            _thin(self.standing + standing) if standing else self.standing,
            self.complete,
            self.weight + weigh(said),
            self.wanted,
        )

    def trimmed(self) -> "Tail":
        """Without what no window has needed, so that a tail does not grow with its history."""
        if self.length <= 2 * self.wanted:
            return self
        rows = self.rows[-self.wanted :]
        return replace(self, parts=((), rows), length=len(rows), complete=False, weight=weigh(rows))


def typed(rows: Iterable[Row]) -> list[StoredEntry]:
    return [*map(StoredEntry._make, rows)]


def weigh(rows: Sequence[StoredEntry]) -> int:
    return _OVERHEAD * len(rows) + sum([row.size for row in rows])


_e = schema.entries.c
_since = bindparam("since", type_=_e.seq.type)
_NEWS = Query(
    select(*schema.entries.c[:BODY], case((_e.seq > _since, _e.body)))
    .where(_e.conversation_id == heads.ID_OF_KEY.scalar_subquery(), _e.seq >= _since)
    .order_by(_e.seq)
    .limit(literal_column(str(_CATCH_UP)))
)

_standing = select(schema.entries).where(
    entries.OURS,
    schema.IS_STANDING,
    entries.VISIBLE,
    _e.seq > bindparam("after"),
    _e.seq < bindparam("before"),
)
_system = _standing.where(_e.pinned == false()).limit(SYSTEM_MESSAGES)
_STANDING = Query(
    union_all(
        _standing.where(_e.pinned == true()),
        select(_system.order_by(_e.seq).subquery()),
        select(_system.order_by(_e.seq.desc()).subquery()),
    )
)


def catch_up(connection: Connection, tail: Tail) -> Tail | None:
    """The tail as of now, by one statement, or None if it has to be loaded afresh."""
    target = tail.target
    rows = _NEWS.rows(connection, key=target.session_key, since=seq_of(target.head) or 0)
    if not rows or len(rows) == _CATCH_UP or entries.id_of(rows[0]) != target.head:
        return None
    if any(row[KIND] not in ("message", "note") for row in rows[1:]):
        return None
    return tail.extended(typed(rows[1:])) if len(rows) > 1 else tail


def load(
    connection: Connection,
    session_key: str,
    known: Tail | None,
    count: int,
    size: int | None,
    before_key: str | None,
    ahead: Callable[[Pack], object] | None,
) -> Tail:
    """A tail with `count` messages or `size` bytes more than `known`, as far as there are any."""
    head = heads.find(connection, session_key)
    if head is None:
        return Tail(SessionTarget(session_key))
    before = END if before_key is None else _retracted_from(connection, head, before_key)
    tail = catch_up(connection, known) if known and before_key is None else None
    if tail is None:
        tail = _start(connection, head, before)
        if known and before_key is not None:  # as far back as last time, and then further
            count, size = count + known.length, None
    if tail.complete:
        return tail
    before = tail.rows[0].seq if tail.length else min(before, head.head_seq + 1)
    after, packs, sizes = tail.first_kept - 1, [], []
    for pack in entries.packs(
        connection,
        head.id,
        after=after,
        before=before,
        newest_first=True,
        limit=count,
        max_bytes=size,
    ):
        packs.append(pack)
        sizes += pack.sizes
        if ahead is not None:
            ahead(pack)
    oldest = packs[-1].column(SEQ)[-1] if packs else 0
    more = bool(packs) and entries.exist(connection, head.id, after, oldest, "messages")
    length, weight = tail.length + len(sizes), tail.weight + _OVERHEAD * len(sizes) + sum(sizes)
    parts = packs, tail.rows
    return replace(
        tail, parts=parts, length=length, complete=not more, weight=weight, wanted=length
    )


def _retracted_from(connection: Connection, head: Head, key: str) -> int:
    """If nothing is left to retract, no later summary would go either."""
    start = tree.parting(connection, head, turns.require(connection, head, key).first_seq)
    return start if entries.exist(connection, head.id, start - 1, END, "messages") else END


def _start(connection: Connection, head: Head, before: int) -> Tail:
    began = lineage.live(connection, head, before=before)
    rows = _STANDING.rows(connection, conversation=head.id, after=head.reset_seq, before=before)
    return Tail(
        head.target,
        head.last_key,
        decode(began[BODY]).get("summary") if began else None,
        lineage.first_kept(began),
        standing=sorted(set(typed(rows))),
        complete=False,
    )


def _thin(standing: list[StoredEntry]) -> list[StoredEntry]:
    system = [row.seq for row in standing if not row.pinned]
    middle = set(system[SYSTEM_MESSAGES:-SYSTEM_MESSAGES])
    return [row for row in standing if row.seq not in middle]
