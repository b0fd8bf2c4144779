"""Our own export: a conversation's rows as JSON lines, from which it is restored exactly.

Each conversation is a `conversation` record, then its rows, then an `end` record. Derived data
stays behind, and consumers make it again.
"""

import asyncio
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import cycle
from tempfile import TemporaryFile
from typing import IO

from sqlalchemy import Boolean, Connection, Table, bindparam, select

from transcript import limits, validation
from transcript.db import schema
from transcript.db.expressions import under
from transcript.db.paging import Paged
from transcript.db.query import Query
from transcript.errors import DamagedExport, StoreError
from transcript.exchange.files import parse_line
from transcript.exchange.steps import Problem
from transcript.maintenance import verify
from transcript.messages.codec import encode
from transcript.models import Json
from transcript.store import Store

FORMAT, VERSION = "transcript-export", 2
TABLES = {
    "entry": schema.entries,
    "turn": schema.turns,
    "revision": schema.revisions,
    "draft": schema.drafts,
    "draft_message": schema.draft_messages,
    "queued": schema.queue,
    "call": schema.calls,
    "text": schema.texts,
    "subagent": schema.subagents,
}
JSON_COLUMNS = ("body", "metadata", "request")
# These mean something only in one database, or follow from the rest.
LOCAL_COLUMNS = ("id", "conversation_id", "parent_id", "unswept", "size", "lease_until", "duration")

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
    ours = under(_c.session_key, validation.closed_prefix(prefix))
    query = select(_c.session_key).where(ours).order_by(_c.id)
    return await store.backend.read(lambda connection: list(connection.scalars(query)))


async def export(store: Store, keys: Iterable[str], out: IO[bytes]) -> int:
    """Write conversations as JSONL that `import_paths` restores, and return how many.

    Each is read on one snapshot, and spooled so that a slow reader of `out` never holds that.
    Damage stops nothing: all that can be read is written, and then `DamagedExport` is raised.
    """
    wanted, written = [validation.session_key(key) for key in validation.listed(keys, "keys")], 0
    backend, damage = store.backend, dict[str, str]()
    out.write(_line({"type": FORMAT, "version": VERSION, "conversations": len(wanted)}))

    async def spooled(job: tuple[str, IO[bytes]]) -> tuple[str, IO[bytes], str | None]:
        key, spool = job
        spool.seek(0)
        spool.truncate()
        try:
            return key, spool, await backend.read(_dump, key, spool)
        except StoreError as error:
            if not verify.is_damage(error):
                raise
            return key, spool, str(error)

    with ExitStack() as stack:
        spools = [stack.enter_context(TemporaryFile()) for _ in range(backend.overlap)]
        async for key, spool, reason in backend.overlapping(spooled, zip(wanted, cycle(spools))):
            if reason:
                damage[key] = reason
            written += spool.tell() > 0
            spool.seek(0)
            while chunk := spool.read(limits.MIB):
                out.write(chunk)
                await asyncio.sleep(0)
    out.write(_line({"type": "end-of-export"}))
    if damage:
        raise DamagedExport([*damage], next(iter(damage.values())))
    return written


def _dump(connection: Connection, key: str, spool: IO[bytes]) -> str | None:
    """Returns what is damaged, which an import would otherwise be the first to tell."""
    if (found := _CONVERSATION.first(connection, key=key)) is None:
        return None
    damage, count = None, 0
    for record in _records(connection, dict(zip(_c.keys(), found, strict=True))):
        line = _line(record)
        if isinstance(parse_line(0, line), Problem):
            damage = damage or f"A record of type {record['type']!r} cannot be read."
            line = _line(record, as_text=True)
        spool.write(line)
        count += record["type"] in TABLES
    spool.write(_line({"type": "end", "rows": count}))
    exported = (each.text for each in verify.problems(connection, key) if each.check != "state")
    return damage or next(exported, None)


def _records(connection: Connection, row: Json) -> Iterator[Json]:
    parent = _PARENT.first(connection, id=row["parent_id"])
    named = parent and {"session_key": parent[0], "nonce": parent[1]}
    yield {"type": "conversation", **row, "parent": named}
    for name, records in _RECORDS.items():
        for each in records.of(connection, row["id"]):
            yield {"type": name, **each}


def _line(row: Json, *, as_text: bool = False) -> bytes:
    """Stored JSON is copied in as it stands or, so that damage spoils no other line, as text."""
    plain = {name: row[name] for name in row if name not in _NOT_PLAIN}
    bodies = {name: row[name] for name in JSON_COLUMNS if name in row}
    if as_text:
        plain, bodies = plain | bodies, {}
    stored = [f',"{name}":{body or "null"}' for name, body in bodies.items()]
    line = f"{encode(plain)[0][:-1]}{''.join(stored)}}}\n"
    if line.isascii() and "\x7f" not in line:  # told many times sooner than by the pattern
        return line.encode()
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", line).encode()
