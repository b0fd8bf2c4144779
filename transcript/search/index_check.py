"""Checking a conversation's search index against its log, as far as the index claims to reach."""

from itertools import islice
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, select

from transcript.db.encryption import Key
from transcript.db.query import Query, compute
from transcript.db.schema import conversations, totals
from transcript.errors import StoreError
from transcript.search import indexing, keyed_codes, search_index
from transcript.search.search_index import LAST_SEQ, Document, Part

_CODES = 1024  # to a lookup

_POSITION = Query(indexing.POSITIONS.where(conversations.c.session_key == bindparam("key")))
_TOTALS = Query(
    select(totals.c.documents, totals.c.length).where(
        totals.c.conversation_id == bindparam("conversation")
    )
)


class _Sum(NamedTuple):
    messages: int = 0
    length: int = 0


def problems(connection: Connection, session_key: str) -> list[str]:
    """One sentence for each kind of damage."""
    if (row := _POSITION.first(connection, key=session_key)) is None:
        return []
    known = indexing.IndexPosition._make(row)
    conversation, position = known.conversation, known.position
    if position > known.head_seq:
        return [f"The index is at entry {position}, past the head of the log."]
    pending: set[int] = set()  # changed since they were indexed, which is no damage
    start = known
    while start.position < start.head_seq:
        [batch] = indexing.read(connection, [start])
        pending.update(indexing.outdated(connection, batch))
        if batch.through == start.position:
            break
        start = start._replace(position=batch.through)

    wrong: set[int] = set()
    expected: dict[int, int] = {}  # the sum of the postings of each code
    counted, keys = _Sum(), search_index.keys_in_use(connection)
    start = known._replace(position=0, head_seq=position)
    while start.position < LAST_SEQ:
        [batch] = indexing.read(connection, [start])
        first = start.position + 1
        last = batch.through if start.position < batch.through < position else LAST_SEQ
        stored = search_index.stored(connection, conversation, first, last)
        try:
            wrong |= compute(connection, _compare, batch, stored, expected, keys)
        except StoreError as error:
            return [str(error)]
        weight = indexing.weight([each.length for each in stored])
        counted = _Sum(counted.messages + len(stored), counted.length + weight)
        start = start._replace(position=last)

    found = []
    if wrong := wrong - pending:
        found.append(f"The index differs from the log at {len(wrong)} entries, from {min(wrong)}.")
    if _Sum(*_TOTALS.first(connection, conversation=conversation) or ()) != counted:
        found.append("The index's totals are not those of its documents.")
    codes = iter(expected)
    while some := sorted(islice(codes, _CODES)):
        answers = search_index.postings(connection, some, [Part(conversation)], as_stored=True)
        if list(map(sum, answers)) != [expected[code] for code in some]:
            return [*found, "Looking up a term does not give the documents that have it."]
    return found


def _compare(
    batch: indexing.Batch, stored: list[Document], expected: dict[int, int], keys: list[Key | None]
) -> set[int]:
    """The `seq`s whose documents are not what the log gives. It adds to `expected` too."""
    indexing.tokenise(batch)
    due = {
        d.seq: [(d.posting, *keyed_codes.as_stored(key, d.codes)) for key in keys]
        for d in batch.documents
        if d.seq > batch.start.position
    }
    held = {d.seq: (d.posting, *d.codes) for d in stored}
    for posting, codes in stored:
        for code in codes:
            expected[code] = expected.get(code, 0) + posting
    return {seq for seq in due.keys() | held.keys() if held.get(seq) not in due.get(seq, ())}
