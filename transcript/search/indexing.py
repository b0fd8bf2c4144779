"""The consumer that keeps the search index: read a step, tokenise it, then store it.

It takes no lease. A step lands only if the position is still the one that it started from, so of
two processes that made the same step one wasted its time, and a killed one holds nothing.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, delete, false, func, select, text, update

from transcript import limits
from transcript.consumers import positions as consuming
from transcript.consumers.due import INDEX
from transcript.db.expressions import Now
from transcript.db.query import Query, Row
from transcript.db.schema import consumers, conversations, totals
from transcript.errors import Damaged, LimitExceeded
from transcript.ids import entry_id, new_nonce, seq_of
from transcript.log import entries, events
from transcript.log.entries import BODY, KIND, RETRACTED, SEQ, SIZE
from transcript.log.heads import Head
from transcript.messages.codec import decode
from transcript.search import ranking, search_index
from transcript.search.search_index import CONVERSATION_BITS, LAST_SEQ, Document
from transcript.search.terms import searchable

_BATCH_BYTES = 1 * limits.MIB  # keeps a write transaction short
_STEP_ENTRIES = 1024


class Standing(NamedTuple):
    """How far a conversation is indexed."""

    conversation: int
    session_key: str
    head_seq: int
    head_nonce: int
    position: int
    resting: bool  # parked, or backing off

    @property
    def head(self) -> str:
        return entry_id(self.head_seq, self.head_nonce)


@dataclass(slots=True)
class Step:
    """What the entries after a position mean for the index."""

    start: Standing
    through: int
    outdated: list[tuple[int, int]] = field(default_factory=list)  # runs up to the position
    rows: dict[int, Row] = field(default_factory=dict)  # to tokenise, by `seq`
    documents: list[Document] = field(default_factory=list)
    size: int = 0


_c, _v = consumers.c, conversations.c
POSITION = func.coalesce(_c.position, 0)
STANDINGS = select(
    *_v["id", "session_key", "head_seq", "head_nonce"],
    POSITION,
    func.coalesce(_c.parked | ((_c.failures > 0) & consuming.WAITING), false()),
).outerjoin_from(conversations, consumers, (_c.conversation_id == _v.id) & (_c.name == INDEX))

_MOVE = Query(
    text(
        "INSERT INTO transcript_consumers (conversation_id, name, position, reached, token,"
        " lease_until, failures, parked, due_at)"
        f" VALUES (:conversation, '{INDEX}', :position, :reached, 0, 0, 0, false, :due_at)"
        " ON CONFLICT (conversation_id, name) DO UPDATE SET position = excluded.position,"
        " reached = excluded.reached, due_at = excluded.due_at, failures = 0, parked = false,"
        " error = NULL"
    )
)
_COUNT = Query(
    text(
        "INSERT INTO transcript_totals VALUES (:conversation, :messages, :length)"
        " ON CONFLICT (conversation_id) DO UPDATE"
        " SET messages = transcript_totals.messages + excluded.messages,"
        " length = transcript_totals.length + excluded.length"
    )
)
_NOW = Query(select(Now()))
_REST = Query(
    update(consumers)
    .values(due_at=None)
    .where(_c.conversation_id == bindparam("conversation"), _c.name == INDEX)
)


def standings(connection: Connection, session_keys: Collection[str]) -> list[Standing]:
    rows = connection.execute(STANDINGS.where(_v.session_key.in_(session_keys)).order_by(_v.id))
    return [Standing._make(row) for row in rows]


def read(connection: Connection, starts: Sequence[Standing]) -> list[Step]:
    """A step for each of the first conversations, as many as make a batch."""
    steps, room = [], _BATCH_BYTES
    for start in starts:
        steps.append(_step(connection, start))
        if (room := room - steps[-1].size) <= 0:
            break
    return steps


def tokenise(step: Step) -> None:
    start = step.start
    if step.through > LAST_SEQ or start.conversation >> CONVERSATION_BITS:
        raise LimitExceeded(
            f"Search covers {LAST_SEQ:,} entries of a conversation, in a store's first "
            f"{1 << CONVERSATION_BITS:,} conversations. Continue {start.session_key!r} elsewhere."
        )
    for seq, row in step.rows.items():
        try:
            message = decode(row[BODY])
        except ValueError as error:
            raise Damaged(f"Entry {seq} of {start.session_key!r}") from error
        step.documents.append(ranking.document(start.conversation, seq, searchable(message)))
    step.rows = {}


def write(connection: Connection, steps: Sequence[Step]) -> list[Step]:
    """Store the steps that still apply, each with its position. Returns those."""
    ids = [step.start.conversation for step in steps]
    held = select(_v.id).where(_v.id.in_(ids)).order_by(_v.id).with_for_update(key_share=True)
    connection.execute(held)
    # Read after the locks are won, or a position would be as it was before the wait.
    current = {
        row[0]: Standing._make(row) for row in connection.execute(STANDINGS.where(_v.id.in_(ids)))
    }
    at = _NOW.rows(connection)[0][0]
    landed, moves, counts = [], [], []
    for step in steps:
        start, now = step.start, current.get(step.start.conversation)
        if now is None or now.position != start.position:
            continue
        if now.head != start.head and not still_stands(connection, now.conversation, start.head):
            continue
        if step.through == start.position:
            if now.position >= now.head_seq:
                _REST.run(connection, conversation=now.conversation)
            continue
        gone = outdated(connection, step)
        for first, last in step.outdated:
            search_index.remove(connection, now.conversation, first, last)
        added = weight([each.length for each in step.documents])
        messages = len(step.documents) - len(gone)
        counts.append((now.conversation, messages, added - weight(gone.values())))
        due_at = at if step.through < now.head_seq else None
        moves.append((now.conversation, step.through, step.through, due_at))
        landed.append(step)
    search_index.add(connection, [each for step in landed for each in step.documents])
    _MOVE.many(connection, moves)
    _COUNT.many(connection, counts)
    return landed


def fail(connection: Connection, session_key: str, error: str) -> None:
    """Back off, and at last park, as any consumer does."""
    hold = consuming.Hold(session_key, INDEX, new_nonce(), 1)
    if batch := consuming.claim(connection, hold, False, False)[1]:
        consuming.fail(connection, hold, batch._replace(through=0), {}, error)


def drop(connection: Connection, head: Head) -> None:
    """Remove a locked conversation's index, and make it due again from its start.

    A step read before an erasure never lands, so erasing needs only this in its transaction and,
    for the bytes of an SQLite file, `search_index.scrub` afterwards.
    """
    search_index.remove(connection, head.id)
    connection.execute(delete(totals).where(totals.c.conversation_id == head.id))
    _MOVE.many(connection, [(head.id, 0, 0, _NOW.rows(connection)[0][0])])


def rewind(connection: Connection, head: Head, seq: int) -> None:
    """Remove the part of a locked conversation's index that follows `seq`."""
    if standings(connection, [head.session_key])[0].position > seq:
        gone = search_index.lengths(connection, head.id, seq + 1, LAST_SEQ)
        search_index.remove(connection, head.id, seq + 1)
        _COUNT.many(connection, [(head.id, -len(gone), -weight(gone.values()))])
        _MOVE.many(connection, [(head.id, seq, seq, _NOW.rows(connection)[0][0])])


def still_stands(connection: Connection, conversation: int, read_at: str) -> bool:
    """Whether what was read at that entry is of this history, with no erasure since."""
    seq = seq_of(read_at) or 0
    return (not seq or entries.id_at(connection, conversation, seq) == read_at) and not (
        entries.exist(connection, conversation, seq, entries.END, "erasure")
    )


def outdated(connection: Connection, step: Step) -> dict[int, int]:
    """The classes of length, by `seq`, of the indexed documents that a step removes."""
    found: dict[int, int] = {}
    for first, last in step.outdated:
        found |= search_index.lengths(connection, step.start.conversation, first, last)
    return found


def weight(lengths: Collection[int]) -> int:
    return sum([ranking.LENGTHS[each] for each in lengths])


def _step(connection: Connection, start: Standing) -> Step:
    """Messages are read as they are now, so an event matters only to those before the step."""
    conversation, position = start.conversation, start.position
    step = Step(start, position)
    for row in entries.scan(
        connection,
        conversation,
        after=position,
        before=start.head_seq + 1,
        kinds="all",
        limit=_STEP_ENTRIES,
        max_bytes=_BATCH_BYTES,
    ):
        wanted: list[Row | None] = [row] if row[KIND] == "message" else []
        if row[KIND] == "retraction" and (first := events.of_row(row)["from_seq"]) <= position:
            step.outdated.append((first, position))
        elif row[KIND] == "rewrite":
            seqs = [seq for seq in events.of_row(row).get("seqs", ()) if seq <= position]
            step.outdated += [(seq, seq) for seq in seqs]
            wanted = [entries.at(connection, conversation, seq) for seq in seqs]
        for each in wanted:
            if each and not each[RETRACTED]:
                step.rows[each[SEQ]] = each
                step.size += each[SIZE]
        step.through = row[SEQ]
        if step.size >= _BATCH_BYTES:
            break
    return step
