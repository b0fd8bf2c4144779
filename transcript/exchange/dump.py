"""Our own export: a conversation's rows as JSON lines, from which it is restored exactly.

Each conversation is a `conversation` record, then its rows, then an `end` record. Derived data
stays behind, and consumers make it again.
"""

import asyncio
import re
from collections.abc import Iterable, Iterator
from tempfile import TemporaryFile
from typing import IO

from sqlalchemy import Boolean, Connection, Table, bindparam, select

from transcript import limits
from transcript.db import schema
from transcript.db.paging import Paged
from transcript.db.query import Query
from transcript.errors import StoreError
from transcript.exchange.files import parse_line
from transcript.exchange.steps import Problem
from transcript.log import inputs
from transcript.log.prefixes import under
from transcript.messages.codec import encode
from transcript.models import Json
from transcript.store import Store

FORMAT, VERSION = "transcript-export", 1
TABLES = {
    "entry": schema.entries,
    "turn": schema.turns,
    "revision": schema.revisions,
    "draft": schema.drafts,
    "draft_message": schema.draft_messages,
    "call": schema.calls,
    "text": schema.texts,
    "subagent": schema.subagents,
}
JSON_COLUMNS = ("body", "metadata", "request")
# These mean something only in one database, or follow from the rest.
LOCAL_COLUMNS = ("id", "conversation_id", "parent_id", "changed", "size", "lease_until", "duration")

_NOT_PLAIN = {*LOCAL_COLUMNS, *JSON_COLUMNS}
_PAGE = 100
# JSON may leave these bare, but they steer a terminal, or end a line for some readers.
_CONTROLS = re.compile(r"[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_c = schema.conversations.c
_PARENT = Query(select(_c.session_key, _c.nonce).where(_c.id == bindparam("id")))
_CONVERSATION = Query(select(schema.conversations).where(_c.session_key == bindparam("key")))


class _Records:
    """One table's rows of a conversation, by the names of their columns."""

    def __init__(self, table: Table) -> None:
        owner, *key = table.primary_key
        ours = select(table).where(owner == bindparam("conversation"))
        self._paged, self._names = Paged(ours, _PAGE, *key), table.c.keys()
        self._flags = [column.name for column in table.c if isinstance(column.type, Boolean)]

    def of(self, connection: Connection, conversation: int) -> Iterator[Json]:
        for row in self._paged.rows(connection, conversation=conversation):
            record = dict(zip(self._names, row, strict=True))
            yield record | {name: bool(record[name]) for name in self._flags}


_RECORDS = {name: _Records(table) for name, table in TABLES.items()}


async def session_keys(store: Store, prefix: str = "") -> list[str]:
    """Every key under a prefix, oldest first, with those that have only a draft."""
    ours = under(_c.session_key, inputs.key(prefix, "prefix", may_be_empty=True))
    query = select(_c.session_key).where(ours).order_by(_c.id)
    return await store.backend.read(lambda connection: list(connection.scalars(query)))


async def export(store: Store, keys: Iterable[str], out: IO[bytes]) -> int:
    """Write conversations as JSONL that `import_paths` restores, and return how many.

    Each is read on one snapshot, and spooled so that a slow reader of `out` never holds that.
    """
    wanted, written = [inputs.session_key(key) for key in keys], 0
    out.write(_line({"type": FORMAT, "version": VERSION, "conversations": len(wanted)}))
    with TemporaryFile() as spool:
        for key in wanted:
            written += await store.backend.read(_dump, key, spool)
            spool.seek(0)
            while chunk := spool.read(limits.MIB):
                out.write(chunk)
                await asyncio.sleep(0)
    out.write(_line({"type": "end-of-export"}))
    return written


def _dump(connection: Connection, key: str, spool: IO[bytes]) -> bool:
    spool.seek(0)
    spool.truncate()
    if (found := _CONVERSATION.first(connection, key=key)) is None:
        return False
    row = dict(zip(_c.keys(), found, strict=True))
    parent = _PARENT.first(connection, id=row["parent_id"])
    named = parent and {"session_key": parent[0], "nonce": parent[1]}
    spool.write(_line({"type": "conversation", **row, "parent": named}))
    count = 0
    for name, records in _RECORDS.items():
        for each in records.of(connection, row["id"]):
            line = _line({"type": name, **each})
            if isinstance(parse_line(0, line), Problem):  # or it would fail only when it is needed
                raise StoreError(
                    f"{key!r} has a damaged {name}, so its export could not be imported. "
                    "Run `transcript verify`."
                )
            spool.write(line)
            count += 1
    spool.write(_line({"type": "end", "rows": count}))
    return True


def _line(row: Json) -> bytes:
    """Stored JSON is copied in as it stands."""
    plain = {name: row[name] for name in row if name not in _NOT_PLAIN}
    stored = [f',"{name}":{row[name] or "null"}' for name in JSON_COLUMNS if name in row]
    line = f"{encode(plain)[0][:-1]}{''.join(stored)}}}\n"
    if line.isascii() and "\x7f" not in line:  # told many times sooner than by the pattern
        return line.encode()
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", line).encode()
