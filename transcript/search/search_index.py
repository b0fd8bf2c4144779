"""The search index: FTS5 on SQLite, GIN on PostgreSQL. It maps codes to documents, and no more.

A code is a negative 32-bit number that stands for a term. Each message's codes are kept in a row,
which GIN indexes. FTS5 keeps no content, and forgets a row only when told its exact tokens: the row
has them, whatever has become of the message or of the tokeniser. Ranking is left to the caller,
so it is the same on both.
"""

import json
import struct
from collections.abc import Collection, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import msgspec
from sqlalchemy import (
    Connection,
    Executable,
    bindparam,
    delete,
    func,
    insert,
    literal_column,
    select,
    text,
)

from transcript.db.encryption import Key, keys_of
from transcript.db.expressions import Among, array_of
from transcript.db.keys import IN_USE
from transcript.db.query import Query, Row, compute
from transcript.db.schema import documents
from transcript.search import keyed_codes

# A posting is one number: the conversation, the `seq`, and the class of the message's length.
# Ranking therefore reads nothing but the index, and a conversation is one range of it.
LENGTH_BITS, SEQ_BITS, CONVERSATION_BITS = 6, 27, 30
LENGTH_MASK, LAST_SEQ = (1 << LENGTH_BITS) - 1, (1 << SEQ_BITS) - 1
CONVERSATION_SHIFT = LENGTH_BITS + SEQ_BITS
STRETCH = 1 << 13  # entries, the least part of a conversation that can be looked in by itself

OWNER = documents.c.posting.bitwise_rshift(literal_column(str(CONVERSATION_SHIFT)))


class Document(NamedTuple):
    posting: int
    codes: Sequence[int]  # ascending

    @property
    def seq(self) -> int:
        return place(self.posting)[1]

    @property
    def length(self) -> int:
        """Its class."""
        return self.posting & LENGTH_MASK


class Part(NamedTuple):
    """Where to look: the whole index, one conversation, or its stretch of that number."""

    conversation: int | None = None
    stretch: int | None = None


def posting(conversation: int, seq: int, length: int = 0) -> int:
    return conversation << CONVERSATION_SHIFT | seq << LENGTH_BITS | length


def place(posting: int) -> tuple[int, int]:
    """The conversation and the `seq`."""
    return posting >> CONVERSATION_SHIFT, posting >> LENGTH_BITS & LAST_SEQ


_d = documents.c
_between = _d.posting.between(bindparam("low"), bindparam("high"))
_INSERT = Query(insert(documents))
_DELETE = Query(delete(documents).where(_between))
_stored = select(documents).where(_between).order_by(_d.posting)
_STORED = Query(_stored)
_NAMED = Query(select(documents).where(Among(_d.posting, bindparam("postings"))))
_FIRST = Query(
    _stored.with_only_columns(_d.posting).limit(bindparam("most", type_=_d.posting.type))
)
_LAST = Query(select(func.max(_d.posting)).where(_between))

# Many rows to a statement, since on SQLite each statement waits its turn for the GIL.
_INSERT_PACKED = Query(
    text(
        "INSERT INTO transcript_documents SELECT json_extract(value, '$[0]'),"
        " substr(:packed, json_extract(value, '$[1]'), json_extract(value, '$[2]'))"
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
        "SELECT (SELECT json_group_array(posting) FROM ("
        "SELECT found.rowid AS posting"
        " FROM json_each(:parts) AS part CROSS JOIN transcript_search AS found"
        " WHERE transcript_search MATCH asked.value AND found.rowid"
        " BETWEEN json_extract(part.value, '$.low') AND json_extract(part.value, '$.high')"
        " LIMIT :most)) FROM json_each(:tokens) AS asked ORDER BY asked.key"
    )
)

# A row's codes end in two marks, for its conversation and its stretch, by which GIN itself narrows
# a lookup: it leaps between separate conditions, and would step through the members of one array.
# A part that has no mark asks for the code again.
_GIN_FIND = Query(
    text(
        "SELECT ARRAY(SELECT posting FROM"
        " unnest(CAST(:conversations AS integer[]), CAST(:stretches AS integer[])) AS part(c, s)"
        " JOIN transcript_documents ON codes @> ARRAY[code]"
        " AND codes @> ARRAY[coalesce(s, code)] AND codes @> ARRAY[coalesce(c, code)] LIMIT :most)"
        " FROM unnest(CAST(:codes AS integer[])) WITH ORDINALITY AS asked(code, n) ORDER BY n"
    )
)
_GIN_ON = Query(text(f"SELECT ARRAY({IN_USE}), set_config('enable_bitmapscan', 'on', true)"))
_KEYS = Query(text(IN_USE))
_GIN_OFF = Query(text("SET LOCAL enable_bitmapscan = off"))
_GIN_GATHER = Query(text("SET LOCAL gin_pending_list_limit = '16MB'"))
_GIN_MERGE = Query(text("SET LOCAL gin_pending_list_limit = '64kB'"))


def add(connection: Connection, new: Collection[Document]) -> None:
    ordered = sorted(new)  # FTS5 starts a new segment whenever a rowid falls
    if not ordered:
        return
    if key := keys_of(connection).first:
        ordered = compute(connection, _keyed, key, ordered)
    if _is_sqlite(connection):
        packed = [_packed(each.codes) for each in ordered]
        starts = accumulate(map(len, packed), initial=1)
        cuts = [(d.posting, at, 4 * len(d.codes)) for d, at in zip(ordered, starts, strict=False)]
        # The last byte is spare, since `substr` of an empty blob is NULL.
        _INSERT_PACKED.run(connection, rows=json.dumps(cuts), packed=b"".join([*packed, b"\0"]))
        tokens = {d.posting: _tokens(codes) for d, codes in zip(ordered, packed, strict=True)}
        _FTS_ADD.run(connection, tokens=json.dumps(tokens))
        return
    rows = []
    for each in ordered:
        conversation, seq = place(each.posting)
        rows.append((each.posting, [*each.codes, conversation, _mark(seq // STRETCH)]))
    # Every lookup reads GIN's pending list through, so the last row has a long one merged.
    _GIN_GATHER.run(connection)
    _INSERT.many(connection, rows[:-1])
    _GIN_MERGE.run(connection)
    _INSERT.many(connection, rows[-1:])


def remove(connection: Connection, conversation: int, first: int = 0, last: int = LAST_SEQ) -> None:
    """Forget a run of documents. On SQLite their codes stay in the file until `scrub`."""
    where = _bounds(conversation, first, last)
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
    _feed(connection, _FTS_ADD, select(documents).order_by(_d.posting))


def lengths(
    connection: Connection, conversation: int, first: int, last: int, most: int = LAST_SEQ
) -> dict[int, int]:
    """The classes of length of a run's documents, or of its first ones, by `seq` and in order."""
    rows = _FIRST.rows(connection, most=most, **_bounds(conversation, first, last))
    return {place(found)[1]: found & LENGTH_MASK for (found,) in rows}


def reach(connection: Connection, conversation: int) -> int:
    """The `seq` of a conversation's last document, or 0."""
    return place(_LAST.rows(connection, **_bounds(conversation, 0, LAST_SEQ))[0][0] or 0)[1]


def stored(connection: Connection, conversation: int, first: int, last: int) -> list[Document]:
    return _documents(connection, _STORED.rows(connection, **_bounds(conversation, first, last)))


def named(connection: Connection, postings: list[int], codes: Sequence[int]) -> list[Document]:
    """Those documents, with at least these of their codes."""
    found = _documents(connection, _NAMED.rows(connection, postings=array_of(connection, postings)))
    if not keys_of(connection).first:
        return found
    plain: dict[int, int] = {}
    for key in keys_in_use(connection):
        plain.update(zip(keyed_codes.hashed(key, codes), codes, strict=True))
    return [Document(at, sorted(map(plain.__getitem__, plain.keys() & held))) for at, held in found]


def keys_in_use(connection: Connection) -> list[Key | None]:
    return keyed_codes.usable(keys_of(connection), [name for (name,) in _KEYS.rows(connection)])


def postings(
    connection: Connection,
    codes: Sequence[int],
    parts: Sequence[Part],
    most: int = 1 << 62,
    as_stored: bool = False,
) -> list[list[int]]:
    """For each code, the documents in those parts that have it, or any `most` of them."""
    # A conversation past the limit has none, and GIN would take its number for a stretch's mark.
    parts = [part for part in parts if not (part.conversation or 0) >> CONVERSATION_BITS]
    if not codes or not parts:
        return [[] for _ in codes]
    if _is_sqlite(connection):
        keys = keys_in_use(connection)
    else:
        keys = keyed_codes.usable(keys_of(connection), _GIN_ON.rows(connection)[0][0])
    asked = [keyed_codes.hashed(key, codes) for key in ([None] if as_stored else keys)]
    found, count = _look_up(connection, [*chain(*asked)], parts, most), len(codes)
    if len(asked) == 1:
        return found
    return [[*chain(*found[number::count])][:most] for number in range(count)]


def _look_up(
    connection: Connection, codes: list[int], parts: Sequence[Part], most: int
) -> list[list[int]]:
    if _is_sqlite(connection):
        tokens = json.dumps(_tokens(_packed(codes)).split())
        bounds = json.dumps(list(map(_bounds_of, parts)))
        rows = _FTS_FIND.rows(connection, tokens=tokens, parts=bounds, most=most)
        return [msgspec.json.decode(found) for (found,) in rows]
    rows = _GIN_FIND.rows(
        connection,
        codes=codes,
        conversations=[part.conversation for part in parts],
        stretches=[None if part.stretch is None else _mark(part.stretch) for part in parts],
        most=most,
    )
    _GIN_OFF.run(connection)
    return [found for (found,) in rows]


def _keyed(key: Key, plain: list[Document]) -> list[Document]:
    return [Document(at, keyed_codes.as_stored(key, codes)) for at, codes in plain]


def _mark(stretch: int) -> int:
    return 1 << CONVERSATION_BITS | stretch  # above every conversation's


def _bounds(conversation: int, first: int, last: int) -> dict[str, int]:
    """Of a run's postings. What lies past the index's limits has none, and overflows nothing."""
    if conversation >> CONVERSATION_BITS or first > LAST_SEQ:
        return {"low": 0, "high": -1}
    high = posting(conversation, min(last, LAST_SEQ), LENGTH_MASK)
    return {"low": posting(conversation, first), "high": high}


def _bounds_of(part: Part) -> dict[str, int]:
    if part.conversation is None:
        return {"low": 0, "high": (1 << 63) - 1}
    if part.stretch is None:
        return _bounds(part.conversation, 0, LAST_SEQ)
    return _bounds(part.conversation, part.stretch * STRETCH, (part.stretch + 1) * STRETCH - 1)


def _documents(connection: Connection, rows: list[Row]) -> list[Document]:
    if _is_sqlite(connection):
        return [Document(found, _unpacked(codes)) for found, codes in rows]
    return [Document(found, codes[:-2]) for found, codes in rows]


def _feed(connection: Connection, to: Query, selected: Executable, **where: int) -> None:
    for rows in connection.execute(selected, where).partitions(1000):
        to.run(connection, tokens=json.dumps({row.posting: _tokens(row.codes) for row in rows}))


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
