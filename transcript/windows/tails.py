"""The newest messages of a live session, held in memory and checked against the log on each use.

Anything that changes an entry appends one. So a tail is still right if its head is still in the
log and only messages and notes came after it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import repeat

from msgspec import Struct
from sqlalchemy import Connection, bindparam, case, false, literal_column, select, true, union_all

from transcript.db import schema
from transcript.db.query import Query, Row
from transcript.ids import seq_of
from transcript.log import entries, heads, lineage, turns
from transcript.log.entries import BODY, END, KEY, KIND, PINNED, ROLE, SEQ, SIZE
from transcript.log.heads import Head
from transcript.log.packs import Pack
from transcript.messages import Links, TokenCounter, links_of
from transcript.messages.codec import copier, decode
from transcript.models import Message, SessionTarget

SYSTEM_MESSAGES = 64  # this many of the first stay standing, and as many of the newest
_OVERHEAD = 2_000  # bytes of memory for a row and the containers of its message
_CATCH_UP = 256  # past this many new entries, loading afresh reads less


class Held(Struct, eq=False, gc=False):  # a Struct is made in C, and thousands are made at once
    """A stored message, and what has been worked out from it. It hands out only copies."""

    size: int
    pack: Pack | None  # where its row is, until that is first needed
    index: int = 0
    _row: Row = ()
    _seen: bool = False
    _copy: Callable[[], Message] | None = None
    _links: Links | None = None
    _tokens: int | None = None

    @classmethod
    def of(cls, row: Row) -> "Held":
        return cls(row[SIZE], None, 0, row)

    @property
    def row(self) -> Row:
        if (pack := self.pack) is not None:
            self._row, self.pack = pack.rows[self.index], None
        return self._row

    def message(self) -> Message:
        if self._copy is None:
            # A copier is not worth making for one read, nor keeping for thousands of small values.
            if not self._seen or 80 * self.row[BODY].count(",") > _OVERHEAD + self.size:
                self._seen = True
                return decode(self.row[BODY])
            self._copy = copier(decode(self.row[BODY]))
        return self._copy()

    def links(self) -> Links:
        if self._links is None:
            self._links = links_of(self.message())
        return self._links

    def tokens(self, counter: TokenCounter) -> int:
        if self._tokens is None:
            self._tokens = counter(self.message())
        return self._tokens


@dataclass(slots=True)
class Tail:
    """Its lists never change, so callers on any thread may share it."""

    target: SessionTarget
    last_key: str = ""
    summary: str | None = None
    first_kept: int = 1
    held: list[Held] = field(default_factory=list)
    standing: list[Held] = field(default_factory=list)  # pinned and system messages
    complete: bool = True  # whether `held` reaches back to `first_kept`
    weight: int = 0  # of `held`
    wanted: int = 0  # the most messages that a window has needed
    summary_tokens: int | None = None


def messages(held: list[Held]) -> list[Message]:
    return [copy() if (copy := each._copy) else each.message() for each in held]


def weight(sizes: list[int]) -> int:
    """The bytes of memory that messages take once decoded, roughly."""
    return _OVERHEAD * len(sizes) + 3 * sum(sizes)


def weigh(held: Iterable[Held]) -> int:
    return weight([each.size for each in held])


_e = schema.entries.c
_since = bindparam("since", type_=_e.seq.type)
_NEWS = Query(
    select(*schema.entries.c[:BODY], case((_e.seq > _since, _e.body)))
    .where(
        _e.conversation_id == heads.ID_OF_KEY.scalar_subquery(),
        _e.seq >= _since,
    )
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
    if len(rows) == 1:
        return tail
    if any(row[KIND] not in ("message", "note") for row in rows[1:]):
        return None
    new = [Held.of(row) for row in rows[1:] if row[KIND] == "message"]
    standing = [each for each in new if each.row[PINNED] or each.row[ROLE] == "system"]
    return Tail(
        SessionTarget(target.session_key, target.session_id, entries.id_of(rows[-1])),
        new[-1].row[KEY] if new else tail.last_key,
        tail.summary,
        tail.first_kept,
        tail.held + new,
        _thin(tail.standing + standing) if standing else tail.standing,
        tail.complete,
        tail.weight + weigh(new),
        tail.wanted,
        tail.summary_tokens,
    )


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
    before = END if before_key is None else turns.require(connection, head, before_key).first_seq
    if before != END and not entries.exist(connection, head.id, before - 1, END, "messages"):
        before = END  # nothing is left to retract, so no later summary would go either
    tail = catch_up(connection, known) if known and before_key is None else None
    if tail is None:
        tail = _start(connection, head, before)
        if known and before_key is not None:  # as far back as last time, and then further
            count, size = count + len(known.held), None
    if tail.complete:
        return tail
    before = tail.held[0].row[SEQ] if tail.held else min(before, head.head_seq + 1)
    after = tail.first_kept - 1
    older: list[Held] = []
    for pack in entries.packs(
        connection,
        head.id,
        after=after,
        before=before,
        newest_first=True,
        limit=count,
        max_bytes=size,
    ):
        older += map(Held, pack.sizes, repeat(pack), range(len(pack.sizes)))
        before = pack.column(SEQ)[-1]
        if ahead is not None:
            ahead(pack)
    older.reverse()
    more = bool(older) and entries.exist(connection, head.id, after, before, "messages")
    if known and not tail.held:
        older = _reuse(older, known.held)
    held = older + tail.held
    weight = tail.weight + weigh(older)
    return replace(tail, held=held, complete=not more, weight=weight, wanted=len(held))


def trim(tail: Tail) -> Tail:
    """Let go of what no window has needed, so that a tail does not grow with its history."""
    if len(tail.held) <= 2 * tail.wanted:
        return tail
    held = [each for each in tail.held[-tail.wanted :] if each.row]  # which frees their packs
    return replace(tail, held=held, complete=False, weight=weigh(held))


def _start(connection: Connection, head: Head, before: int) -> Tail:
    began = lineage.live(connection, head, before=before)
    rows = _STANDING.rows(connection, conversation=head.id, after=head.reset_seq, before=before)
    by_seq = {row[SEQ]: row for row in rows}
    return Tail(
        head.target,
        head.last_key,
        decode(began[BODY]).get("summary") if began else None,
        lineage.first_kept(began),
        standing=[Held.of(by_seq[seq]) for seq in sorted(by_seq)],
        complete=False,
    )


def _reuse(new: list[Held], old: list[Held]) -> list[Held]:
    """Keep the token counts of the entries that a compaction or a rewrite left as they were."""
    by_seq = {each.row[SEQ]: each for each in old}
    return [
        same if (same := by_seq.get(each.row[SEQ])) and same.row == each.row else each
        for each in new
    ]


def _thin(standing: list[Held]) -> list[Held]:
    system = [each for each in standing if not each.row[PINNED]]
    middle = set(system[SYSTEM_MESSAGES:-SYSTEM_MESSAGES])
    return [each for each in standing if each not in middle]
