"""The search index: FTS5 on SQLite, GIN on PostgreSQL. It maps codes to documents, and no more.

A code is a negative 32-bit number that stands for a term. Each message's codes are kept in a row,
which GIN indexes. FTS5 keeps no content, and forgets a row only when told its exact tokens: the row
has them, whatever has become of the message or of the tokeniser. Ranking is left to the caller,
so it is the same on both.
"""

import json
import struct
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import NamedTuple

from sqlalchemy import Connection, Executable, bindparam, delete, insert, select, text

from transcript.db.query import Query
from transcript.db.schema import documents

# A posting is one number: the conversation, the `seq`, and the class of the message's length.
# Ranking therefore reads nothing but the index, and a conversation is one range of it.
LENGTH_BITS, SEQ_BITS, CONVERSATION_BITS = 6, 27, 30
LENGTH_MASK, LAST_SEQ = (1 << LENGTH_BITS) - 1, (1 << SEQ_BITS) - 1
CONVERSATION_SHIFT = LENGTH_BITS + SEQ_BITS


class Document(NamedTuple):
    conversation: int
    seq: int
    length: int  # its class
    codes: Sequence[int]  # ascending

    @property
    def posting(self) -> int:
        return self.conversation << CONVERSATION_SHIFT | self.seq << LENGTH_BITS | self.length


def place(posting: int) -> tuple[int, int]:
    """The conversation and the `seq`."""
    return posting >> CONVERSATION_SHIFT, posting >> LENGTH_BITS & LAST_SEQ


_d = documents.c
_between = (_d.conversation_id == bindparam("conversation")) & _d.seq.between(
    bindparam("first"), bindparam("last")
)
_INSERT = Query(insert(documents))
_DELETE = Query(delete(documents).where(_between))
_stored = select(documents).where(_between).order_by(_d.seq)
_STORED = Query(_stored)
_LENGTHS = Query(select(_d.seq, _d.length).where(_between))

# Many rows to a statement, since on SQLite each statement waits its turn for the GIL.
_INSERT_PACKED = Query(
    text(
        "INSERT INTO transcript_documents SELECT json_extract(value, '$[0]'),"
        " json_extract(value, '$[1]'), json_extract(value, '$[2]'),"
        " substr(:packed, json_extract(value, '$[3]'), json_extract(value, '$[4]'))"
        " FROM json_each(:rows)"
    )
)
_listing = "CAST(key AS INTEGER), value FROM json_each(:tokens)"
_FTS_ADD = Query(text(f"INSERT INTO transcript_search (rowid, codes) SELECT {_listing}"))
_FTS_REMOVE = Query(
    text(
        "INSERT INTO transcript_search (transcript_search, rowid, codes)"
        f" SELECT 'delete', {_listing}"
    )
)
_FTS_FIND = Query(
    text(
        "SELECT (SELECT json_group_array(rowid) FROM transcript_search"
        " WHERE transcript_search MATCH value AND rowid BETWEEN :low AND :high)"
        " FROM json_each(:tokens) ORDER BY key"
    )
)

# A row also holds its conversation's id as a code, so GIN itself narrows a search to it. The
# `+ 0` keeps the planner off the primary key, by which it would read the whole conversation.
_gin = (
    f"SELECT ARRAY(SELECT (conversation_id << {CONVERSATION_SHIFT}) | (seq << {LENGTH_BITS})"
    " | length FROM transcript_documents WHERE {})"
    " FROM unnest(CAST(:codes AS integer[])) WITH ORDINALITY AS asked(code, n) ORDER BY n"
)
_GIN_FIND = Query(text(_gin.format("codes @> ARRAY[code]")))
_GIN_FIND_IN = Query(
    text(_gin.format("codes @> ARRAY[code, :mark] AND conversation_id + 0 = :conversation"))
)
_GIN_ON = Query(text("SET LOCAL enable_bitmapscan = on"))
_GIN_OFF = Query(text("SET LOCAL enable_bitmapscan = off"))
_GIN_GATHER = Query(text("SET LOCAL gin_pending_list_limit = '16MB'"))
_GIN_MERGE = Query(text("SET LOCAL gin_pending_list_limit = '64kB'"))


def add(connection: Connection, new: Collection[Document]) -> None:
    ordered = sorted(new)  # FTS5 starts a new segment whenever a rowid falls
    if not ordered:
        return
    if _is_sqlite(connection):
        packed = [_packed(each.codes) for each in ordered]
        starts = accumulate(map(len, packed), initial=1)
        cuts = [(*d[:3], at, 4 * len(d.codes)) for d, at in zip(ordered, starts, strict=False)]
        # The last byte is spare, since `substr` of an empty blob is NULL.
        _INSERT_PACKED.run(connection, rows=json.dumps(cuts), packed=b"".join([*packed, b"\0"]))
        tokens = {d.posting: _tokens(codes) for d, codes in zip(ordered, packed, strict=True)}
        _FTS_ADD.run(connection, tokens=json.dumps(tokens))
        return
    rows = [(*each[:3], [*each.codes, each.conversation]) for each in ordered]
    # Every lookup reads GIN's pending list through, so the last row has a long one merged.
    _GIN_GATHER.run(connection)
    _INSERT.many(connection, rows[:-1])
    _GIN_MERGE.run(connection)
    _INSERT.many(connection, rows[-1:])


def remove(connection: Connection, conversation: int, first: int = 0, last: int = LAST_SEQ) -> None:
    """Forget a run of documents. On SQLite their codes stay in the file until `scrub`."""
    where = {"conversation": conversation, "first": first, "last": last}
    if _is_sqlite(connection):
        _feed(connection, _FTS_REMOVE, _stored, **where)
    _DELETE.run(connection, **where)


def scrub(connection: Connection) -> None:
    """Merge FTS5's segments, which is when removed codes leave them. It reads the whole index."""
    if _is_sqlite(connection):
        _command(connection, "optimize")


def repair(connection: Connection) -> None:
    """Build FTS5 or GIN afresh from the rows, for the whole store. Writers wait meanwhile."""
    if not _is_sqlite(connection):
        connection.execute(text("REINDEX INDEX transcript_search"))
        return
    _command(connection, "delete-all")
    _feed(connection, _FTS_ADD, select(documents).order_by(_d.conversation_id, _d.seq))


def lengths(connection: Connection, conversation: int, first: int, last: int) -> dict[int, int]:
    rows = _LENGTHS.rows(connection, conversation=conversation, first=first, last=last)
    return {row[0]: row[1] for row in rows}


def stored(connection: Connection, conversation: int, first: int, last: int) -> list[Document]:
    rows = _STORED.rows(connection, conversation=conversation, first=first, last=last)
    if _is_sqlite(connection):
        return [Document(c, seq, n, _unpacked(codes)) for c, seq, n, codes in rows]
    return [Document(c, seq, n, codes[:-1]) for c, seq, n, codes in rows]


def postings(
    connection: Connection, codes: Sequence[int], conversation: int | None
) -> list[list[int]]:
    """For each code, the documents that have it, in one conversation or in all."""
    if _is_sqlite(connection):
        low = (conversation or 0) << CONVERSATION_SHIFT
        high = low + (1 << (63 if conversation is None else CONVERSATION_SHIFT)) - 1
        tokens = json.dumps(_tokens(_packed(codes)).split())
        rows = _FTS_FIND.rows(connection, tokens=tokens, low=low, high=high)
        return [json.loads(found) for (found,) in rows]
    _GIN_ON.run(connection)
    query = _GIN_FIND if conversation is None else _GIN_FIND_IN
    rows = query.rows(connection, codes=list(codes), mark=conversation, conversation=conversation)
    _GIN_OFF.run(connection)
    return [found for (found,) in rows]


def _feed(connection: Connection, to: Query, selected: Executable, **where: int) -> None:
    for rows in connection.execute(selected, where).partitions(1000):
        tokens = {Document(*row).posting: _tokens(row.codes) for row in rows}
        to.run(connection, tokens=json.dumps(tokens))


def _command(connection: Connection, name: str) -> None:
    command = text("INSERT INTO transcript_search (transcript_search) VALUES (:name)")
    connection.execute(command, {"name": name})


def _is_sqlite(connection: Connection) -> bool:
    return connection.dialect.name == "sqlite"


def _packed(codes: Sequence[int]) -> bytes:
    return struct.pack(f">{len(codes)}i", *codes)


def _unpacked(packed: bytes) -> Sequence[int]:
    return struct.unpack_from(f">{len(packed) // 4}i", packed)


def _tokens(packed: bytes) -> str:
    return packed.hex(" ", 4)
