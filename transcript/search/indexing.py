"""The consumer that keeps the search index: read a batch, tokenise it, then store it.

It takes no lease. A batch lands only if the position is still the one that it started from, so of
two processes that made the same batch one wasted its time, and a killed one holds nothing.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, delete, false, func, select, text, update

from transcript import limits
from transcript.consumers import positions as consuming
from transcript.consumers.due import IDS, INDEX
from transcript.db import schema
from transcript.db.expressions import Among, Now, array_of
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
_BATCH_ENTRIES = 1024


class IndexPosition(NamedTuple):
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
class Batch:
    """What the entries after a position mean for the index."""

    start: IndexPosition
    through: int
    outdated: list[tuple[int, int]] = field(default_factory=list)  # runs up to the position
    rows: dict[int, Row] = field(default_factory=dict)  # to tokenise, by `seq`
    documents: list[Document] = field(default_factory=list)
    size: int = 0


_c, _v = consumers.c, conversations.c
POSITION = func.coalesce(_c.position, 0)
POSITIONS = select(
    *_v["id", "session_key", "head_seq", "head_nonce"],
    POSITION,
    func.coalesce(_c.parked | ((_c.failures > 0) & consuming.WAITING), false()),
).outerjoin_from(conversations, consumers, (_c.conversation_id == _v.id) & (_c.name == INDEX))
_OF_IDS = Query(POSITIONS.where(Among(_v.id, IDS)))
_held = select(_v.id).where(Among(_v.id, IDS)).order_by(_v.id)
_HOLD = Query(_held.with_for_update(key_share=True))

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
        " SET documents = transcript_totals.documents + excluded.documents,"
        " length = transcript_totals.length + excluded.length"
    )
)
_seq = schema.entries.c.seq
_VISIBLE = Query(
    select(_seq)
    .where(entries.OURS, entries.VISIBLE, _seq.between(bindparam("low"), bindparam("high")))
    .order_by(_seq)
)
_NOW = Query(select(Now()))
_REST = Query(
    update(consumers)
    .values(due_at=None)
    .where(_c.conversation_id == bindparam("conversation"), _c.name == INDEX)
)


def positions_of(connection: Connection, session_keys: Collection[str]) -> list[IndexPosition]:
    """Not by `Among`, whose plan for a small store reads every conversation."""
    rows = connection.execute(POSITIONS.where(_v.session_key.in_(session_keys)).order_by(_v.id))
    return [IndexPosition._make(row) for row in rows]


def read(connection: Connection, starts: Sequence[IndexPosition]) -> list[Batch]:
    """A batch for each of the first conversations, as many as one transaction should take."""
    batches, room = [], _BATCH_BYTES
    for start in starts:
        batches.append(_step(connection, start))
        if (room := room - batches[-1].size) <= 0:
            break
    return batches


def tokenise(batch: Batch, after_each: Callable[[], object] = bool) -> None:
    start = batch.start
    if batch.through > LAST_SEQ or start.conversation >> CONVERSATION_BITS:
        raise LimitExceeded(
            f"Search covers {LAST_SEQ:,} entries of a conversation, in a store's first "
            f"{1 << CONVERSATION_BITS:,} conversations. Continue {start.session_key!r} elsewhere."
        )
    for seq, row in batch.rows.items():
        try:
            message = decode(row[BODY])
        except ValueError as error:
            raise Damaged(f"Entry {seq} of {start.session_key!r}") from error
        batch.documents.append(ranking.document(start.conversation, seq, searchable(message)))
        after_each()
    batch.rows = {}


def write(connection: Connection, batches: Sequence[Batch]) -> list[Batch]:
    """Store the batches that still apply, each with its position. Returns those."""
    ids = array_of(connection, [batch.start.conversation for batch in batches])
    _HOLD.run(connection, ids=ids)
    # Read after the locks are won, or a position would be as it was before the wait.
    current = {row[0]: IndexPosition._make(row) for row in _OF_IDS.rows(connection, ids=ids)}
    at = _NOW.rows(connection)[0][0]
    landed, moves, counts = [], [], []
    for batch in batches:
        start, now = batch.start, current.get(batch.start.conversation)
        if now is None or now.position != start.position:
            continue
        if now.head != start.head and not still_stands(connection, now.conversation, start.head):
            continue
        if batch.through == start.position:
            if now.position >= now.head_seq:
                _REST.run(connection, conversation=now.conversation)
            continue
        gone = outdated(connection, batch)
        for first, last in batch.outdated:
            search_index.remove(connection, now.conversation, first, last)
        added = weight([each.length for each in batch.documents])
        messages = len(batch.documents) - len(gone)
        counts.append((now.conversation, messages, added - weight(gone.values())))
        due_at = at if batch.through < now.head_seq else None
        moves.append((now.conversation, batch.through, batch.through, due_at))
        landed.append(batch)
    search_index.add(connection, [each for batch in landed for each in batch.documents])
    _MOVE.many(connection, moves)
    _COUNT.many(connection, counts)
    return landed


def fail(connection: Connection, session_key: str, error: str) -> None:
    """Back off, and at last park, as any consumer does."""
    hold = consuming.Hold(session_key, INDEX, new_nonce(), 1)
    if batch := consuming.CLAIM.missed(connection, consuming.Claiming(*hold, False, False))[1]:
        consuming.fail(connection, hold, batch._replace(through=0), {}, error)


def drop(connection: Connection, head: Head) -> None:
    """Remove a locked conversation's index, and make it due again from its start.

    A batch read before an erasure never lands, so erasing needs only this in its transaction and,
    for the bytes of an SQLite file, `search_index.scrub` afterwards.
    """
    search_index.remove(connection, head.id)
    connection.execute(delete(totals).where(totals.c.conversation_id == head.id))
    _MOVE.many(connection, [(head.id, 0, 0, _NOW.rows(connection)[0][0])])


def rewind(connection: Connection, head: Head, seq: int) -> None:
    """Remove the part of a locked conversation's index that follows `seq`."""
    if positions_of(connection, [head.session_key])[0].position > seq:
        gone = search_index.lengths(connection, head.id, seq + 1, LAST_SEQ)
        search_index.remove(connection, head.id, seq + 1)
        _COUNT.many(connection, [(head.id, -len(gone), -weight(gone.values()))])
        _MOVE.many(connection, [(head.id, seq, seq, _NOW.rows(connection)[0][0])])


def still_stands(connection: Connection, conversation: int, read_at: str) -> bool:
    """Whether what was read at that entry is of this history, with no erasure or switch since."""
    seq = seq_of(read_at) or 0
    return (not seq or entries.id_at(connection, conversation, seq) == read_at) and not any(
        entries.exist(connection, conversation, seq, entries.END, kind)
        for kind in ("erasure", "switch")
    )


def outdated(connection: Connection, batch: Batch) -> dict[int, int]:
    """The classes of length, by `seq`, of the indexed documents that a batch removes."""
    found: dict[int, int] = {}
    for first, last in batch.outdated:
        found |= search_index.lengths(connection, batch.start.conversation, first, last)
    return found


def weight(lengths: Collection[int]) -> int:
    return sum([ranking.LENGTHS[each] for each in lengths])


def _step(connection: Connection, start: IndexPosition) -> Batch:
    """Messages are read as they are now, so an event matters only to those before the batch.

    A switch does not matter at all, since it rewinds the index to where the branches part.
    """
    conversation, position = start.conversation, start.position
    batch, retracted_from = Batch(start, position), entries.END
    for row in entries.scan(
        connection,
        conversation,
        after=position,
        before=start.head_seq + 1,
        kinds="all",
        limit=_BATCH_ENTRIES,
        max_bytes=_BATCH_BYTES,
    ):
        wanted: list[Row | None] = [row] if row[KIND] == "message" else []
        if row[KIND] == "retraction":
            retracted_from = min(retracted_from, events.of_row(row)["from_seq"])
        elif row[KIND] == "rewrite":
            seqs = [seq for seq in events.of_row(row).get("seqs", ()) if seq <= position]
            batch.outdated += [(seq, seq) for seq in seqs]
            wanted = [entries.at(connection, conversation, seq) for seq in seqs]
        for each in wanted:
            if each and not each[RETRACTED]:
                batch.rows[each[SEQ]] = each
                batch.size += each[SIZE]
        batch.through = row[SEQ]
        if batch.size >= _BATCH_BYTES:
            break
    if retracted_from <= position:  # a switch may have revived some of what it hid
        seen = _VISIBLE.rows(
            connection, conversation=conversation, low=retracted_from, high=position
        )
        edges = pairwise([retracted_from - 1, *(seq for (seq,) in seen), position + 1])
        batch.outdated += [(low + 1, high - 1) for low, high in edges if high - low > 1]
    return batch
