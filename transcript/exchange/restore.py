"""Importing our own export. A conversation is one transaction, so it is whole or absent."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from functools import cache
from typing import Any, get_args

from sqlalchemy import BigInteger, Connection, Table, bindparam, insert, select, update

from transcript import limits, validation
from transcript.calls import copied_passages, requests
from transcript.db import schema
from transcript.db.encryption import keys_of
from transcript.db.formats import upgrade_from_1
from transcript.db.query import Query, Row
from transcript.drafts import watching
from transcript.errors import Conflict, InvalidInput
from transcript.exchange import report
from transcript.exchange.dump import FORMAT, JSON_COLUMNS, LOCAL_COLUMNS, TABLES, VERSION
from transcript.exchange.files import File, Line
from transcript.exchange.report import Imported
from transcript.exchange.steps import LATEST
from transcript.ids import entry_id
from transcript.log import events, heads, provisional, turns
from transcript.log.heads import Head
from transcript.maintenance import deletion, verify
from transcript.messages import codec
from transcript.models import Json, Kind, Role, SessionTarget
from transcript.redaction.gate import Gate
from transcript.store import Store

_BATCH_BYTES = 4 * limits.MIB
_KEYS = ("session_key", "forked_from", "parent_key", "ancestor_key")
_COUNTED = {"message": "messages", "compaction": "compactions", "reset": "resets", "note": "notes"}
# Readers rely on these, and print them as they stand.
_CHOICES = {"kind": get_args(Kind), "role": get_args(Role)}
_AGAIN = "Export it again, from a store that passes `transcript verify`."

_c = schema.conversations.c
_ADOPT = Query(
    update(schema.conversations)
    .values(parent_id=bindparam("parent"))
    .where(_c.id == bindparam("fork"))
)


def claims(file: File) -> bool:
    return bool(file.opening) and file.opening[0].get("type") == FORMAT


async def restore(store: Store, file: File, tick: Callable[[], None]) -> AsyncIterator[Imported]:
    header = file.opening[0]
    if header.get("version") not in range(1, VERSION + 1):
        raise InvalidInput(
            f"The export is not of version 1 to {VERSION}. Upgrade transcript-store."
        )
    given = None
    if header.get("conversations") == 1 and file.key is not None:
        given, file.key = file.key_or(""), None  # it renames no parent
    parents: list[tuple[str, Json]] = []
    starts, erasures, restored = _starts(file), 0, list[str]()
    while start := await asyncio.to_thread(next, starts, None):
        key = given or file.key_for(str(start[2].get("session_key")))
        result = Imported(str(file.path), "export", key)
        try:
            added = await store.backend.write(_restore, store.gate, file, start, key, tick)
            restored += [key] if added else []
            erasures += added.pop("erasures", 0)
            report.count(result, added)
            if isinstance(parent := start[2].get("parent"), dict):
                parents.append((key, parent))
        except (Conflict, InvalidInput) as error:
            report.fail(result, error)
        await deletion.purge(store.backend)  # what it replaced, which may hold text erased since
        yield result
    for key, parent in parents:
        await store.backend.write(
            _link, key, file.key_for(str(parent.get("session_key"))), parent.get("nonce")
        )
    for key in restored if header["version"] == 1 else ():  # their sources are all here by now
        await store.backend.write(copied_passages.refer, key)
    if erasures and store.backend.name == "sqlite":
        await store.vacuum()  # as `erase` does, or the free pages keep the text


def _starts(file: File) -> Iterator[Line]:
    kind = None
    inside = False
    for line in file.lines():
        kind = line[2].get("type") if isinstance(line[2], dict) else None
        if kind == "conversation":
            yield line
        elif not inside and kind not in (FORMAT, "end-of-export"):
            raise InvalidInput(f"Line {line[0]} is damaged, and the rest was not read. {_AGAIN}")
        inside = kind == "conversation" or (inside and kind != "end")
    if kind != "end-of-export":
        raise InvalidInput(f"The export is cut short, so conversations may be missing. {_AGAIN}")


def _restore(
    connection: Connection, gate: Gate, file: File, start: Line, key: str, tick: Callable[[], None]
) -> Counter[str]:
    number, offset, record = start
    values = gate.row(_values(schema.conversations, record, file, number))
    values["session_key"] = key
    head = heads.lock(connection, validation.session_key(key), create_at=values["created_at"])
    theirs = entry_id(values["head_seq"], values["head_nonce"])
    if heads.holds(connection, head, theirs):
        return Counter()
    old, draft = head, watching.find(connection, key)
    forks = connection.scalars(select(_c.id).where(_c.parent_id == old.id)).all()
    if old.head_seq or draft:  # it may be an earlier state of the same log, which rows will show
        deletion.remove(connection, SessionTarget(key), False, False)
        head = heads.lock(connection, key, create_at=values["created_at"])
        _ADOPT.many(connection, [(head.id, fork) for fork in forks])
    ours = update(schema.conversations).where(_c.id == head.id)
    connection.execute(ours.values(values | {"unswept": True, "id": head.id}))
    head = heads.get(connection, key)

    lines = file.lines(offset, number)
    next(lines)
    added = _insert(connection, gate, file, lines, head, old, tick)
    if file.opening[0]["version"] == 1:
        upgrade_from_1(connection, head.id)
    if keys_of(connection).first:
        requests.rehash(connection, head)
    kept = draft is None or any(
        each and each.advancement_key == draft.advancement_key
        for each in (
            watching.find(connection, key),
            turns.find(connection, key, draft.advancement_key),
        )
    )
    if not kept or (old.head_seq and not heads.holds(connection, head, old.target.head or "")):
        raise Conflict(f"{key!r} holds what the export does not. Import it under another key.")
    if problems := verify.problems(connection, key):
        raise InvalidInput(f"The export of {key!r} is damaged. {problems[0].text} {_AGAIN}")
    provisional.restate(connection, head)
    return added


def _insert(
    connection: Connection,
    gate: Gate,
    file: File,
    lines: Iterator[Line],
    head: Head,
    old: Head,
    tick: Callable[[], None],
) -> Counter[str]:
    added = Counter(turns=head.turns - old.turns)
    rows: list[Row] = []
    table, seq, count, size = schema.entries, 0, 0, 0
    seen: set[int] = set()
    redacted: dict[str, str] = {}  # texts, by a digest that would now confirm a guess
    for number, _, record in lines:
        kind = str(record.get("type")) if isinstance(record, dict) else ""
        if TABLES.get(kind) is not table or size > _BATCH_BYTES:
            _inserter(table).many(connection, rows)
            rows, size = [], 0
            tick()
        if kind == "end" and record.get("rows") == count and seq == head.head_seq:
            kept = {old: requests.keep_text(connection, head, new) for old, new in redacted.items()}
            requests.rename(connection, head, kept)
            return added
        if kind not in TABLES:
            raise _damaged(number)
        table, count = TABLES[kind], count + 1
        values = gate.row(given := _values(table, record, file, number))
        if table is schema.texts and values != given:
            redacted[values["digest"]] = values["body"]
            continue
        values["conversation_id"] = head.id
        if unique := _unique(table, values):
            if hash(unique) in seen:
                raise _damaged(number)
            seen.add(hash(unique))
        rows.append(tuple(values.values()))
        size += len(values.get("body") or "") + 1000
        if kind == "draft":
            added["drafts"] += 1
        elif kind == "entry":
            seq += 1
            if values["seq"] != seq or not events.is_sound(values["kind"], record["body"]):
                raise _damaged(number)
            if seq > old.head_seq and values["kind"] in _COUNTED:
                added[_COUNTED[values["kind"]]] += 1
            elif 0 < old.head_seq < seq and values["kind"] == "erasure":
                added["erasures"] += 1
    raise InvalidInput(f"The export ends in the middle of this conversation. {_AGAIN}")


def _unique(table: Table, values: Json) -> tuple[Any, ...] | None:
    """What no other row may have. An entry's `seq` is checked by counting."""
    if table is not schema.entries:
        return table.name, *(values[column.name] for column in table.primary_key)
    kind, key = values["kind"], values["advancement_key"]
    return None if kind == "message" or key is None else (kind, key)


def _values(table: Table, record: Json, file: File, number: int) -> Json:
    """A row in the order of its table's columns, with each value checked against its type."""
    values: Json = {}
    size = 0
    for name, kind, nullable in _columns(table):
        value = record.get(name, kind() if table.c[name].server_default else None)
        if name in LOCAL_COLUMNS or (value is None and nullable):
            value = None if nullable else kind()
        elif name in JSON_COLUMNS and type(value) is dict:
            value, size = validation.body(codec.plain(value, f"Line {number}"), f"Line {number}")
        elif name in JSON_COLUMNS or type(value) is not kind or not _fits(table, name, value):
            raise _damaged(number)
        elif name in _KEYS:
            value = validation.session_key(file.key_for(str(value)))
        values[name] = value
    return values | {"size": size} if "size" in values else values


def _fits(table: Table, name: str, value: object) -> bool:
    if name in _CHOICES:
        return value in _CHOICES[name]
    if name.endswith("_at"):
        return isinstance(value, int) and 0 <= value < LATEST
    if isinstance(value, str):
        indexed = name in ("advancement_key", "digest")
        return validation.label(value, limits.KEY_BYTES if indexed else len(value)) == value
    bits = 62 if isinstance(table.c[name].type, BigInteger) else 30  # with room to count on
    return isinstance(value, int) and 0 <= value < 1 << bits


def _link(connection: Connection, key: str, parent_key: str, nonce: object) -> None:
    """A fork knows its parent only if that is here too, and is the same conversation."""
    parent = heads.find(connection, parent_key)
    if parent and parent.nonce == nonce:
        child = update(schema.conversations).where(_c.session_key == key)
        connection.execute(child.values(parent_id=parent.id))


def _damaged(number: int) -> InvalidInput:
    return InvalidInput(f"Line {number} is damaged, or lines before it are missing. {_AGAIN}")


@cache
def _columns(table: Table) -> list[tuple[str, type, bool]]:
    return [(each.name, each.type.python_type, bool(each.nullable)) for each in table.c]


@cache
def _inserter(table: Table) -> Query:
    return Query(insert(table))
