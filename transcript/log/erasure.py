"""Erasing a text from one conversation: read to find it, then replace it a batch at a time.

Each batch is a whole erasure. It appends its entry, drops the derived data and ends every lease,
so a kill between two leaves nothing inconsistent, and nothing read before one can be stored.
"""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, delete, func, insert, select, tuple_, update

from transcript import limits
from transcript.db import schema
from transcript.db.expressions import Among, array_of
from transcript.db.paging import Paged
from transcript.db.query import Query
from transcript.log import calls, derived, drafts, entries, heads
from transcript.log.append import append_event
from transcript.log.cells import COLUMNS, SCREENED, START, Cell, Column, walk
from transcript.log.entries import KIND, REVISION
from transcript.log.heads import Head
from transcript.log.ids import now
from transcript.messages.codec import decode, encode
from transcript.messages.eraser import Eraser
from transcript.models import Json

BATCH_ROWS, BATCH_BYTES = 250, 2 * limits.MIB
_PAGE = 500  # rows
_DIGEST = re.compile(r'(?<=")[0-9a-f]{24}(?=")')
_s = schema.subagents.c
_SPAWNER = Query(select(_s.parent_key).where(_s.conversation_id == bindparam("conversation")))
_SPAWNERS = Query(
    select(_s.conversation_id, _s.parent_key).where(Among(_s.conversation_id, bindparam("ids")))
)


@dataclass(slots=True)
class Found:
    cells: list[Cell] = field(default_factory=list)
    size: int = 0
    in_keys: bool = False
    in_numbers: bool = False  # or across the punctuation of JSON
    next: Cell | None = None


class Erased(NamedTuple):
    counts: Counter[str]
    interrupted: bool


def clear(connection: Connection, eraser: Eraser, conversations: list[int]) -> set[int]:
    """Those in which `find` would surely find nothing, told by one query for each column.

    It gives up on one with a large value or many rows, for which `find` costs little more.
    """
    spawners = _SPAWNERS.rows(connection, ids=array_of(connection, conversations))
    cleared = {*conversations} - {child for child, key in spawners if eraser.survives_in(key)}
    for column in COLUMNS:
        waiting = sorted(cleared)
        while waiting:
            rows = column.of_several.rows(connection, ids=array_of(connection, waiting))
            for _, label, size, value, *_, owner in rows:
                doubtful = size and (value is None or eraser.may_be_in(value))
                if doubtful or (label and eraser.survives_in(label)):
                    cleared.discard(owner)
            if len(rows) < SCREENED:
                break
            if rows[0][-1] == (cut := rows[-1][-1]):
                cleared.discard(cut)
            waiting = [each for each in waiting if each >= cut and each in cleared]
    return cleared


def find(connection: Connection, conversation: int, eraser: Eraser, after: Cell) -> Found:
    """The next cells that hold the text. It reads a bounded amount, and says where to go on."""
    found, read = Found(), 0
    if after == START and (spawner := _SPAWNER.first(connection, conversation=conversation)):
        found.in_keys = eraser.survives_in(spawner[0])  # it stays when that conversation is deleted
    for cell, kind, label, size, value in walk(connection, conversation, after):
        column = COLUMNS[cell.column]
        found.in_keys |= bool(label) and eraser.survives_in(label)
        if size and value is None:
            value = column.get(connection, conversation, cell.key)
        if value and eraser.may_be_in(value):
            erased = _erased(eraser, column, kind, value)
            if erased != value:
                found.cells.append(cell)
                found.size += size
            if column.name in ("body", "metadata") and kind in (None, "message", "note"):
                found.in_numbers |= eraser.survives_in(erased)
        read += 500 + (size or 0)
        if read >= BATCH_BYTES or len(found.cells) >= BATCH_ROWS:
            found.next = cell
            break
    return found


def erase(
    connection: Connection, session_key: str, conversation: int, eraser: Eraser, cells: list[Cell]
) -> Erased:
    counts: Counter[str] = Counter()
    head = heads.find(connection, session_key, locked=True)
    if head is None or head.id != conversation:
        return Erased(counts, False)
    seqs: set[int] = set()
    digests: dict[str, str] = {}
    for number, key in cells:
        column = COLUMNS[number]
        table, where = column.table, column.at(head.id, key)
        row = entries.at(connection, head.id, *key) if table is schema.entries else None
        value = column.get(connection, head.id, key)
        erased = value and _erased(eraser, column, row[KIND] if row else None, value)
        if erased is None or erased == value:
            continue
        counts[column.what] += 1
        if table is schema.texts:  # its digest would confirm a guess
            connection.execute(delete(table).where(*where))
            digests[key[0]] = calls.keep_text(connection, head, erased)
            continue
        changes: Json = {column.name: erased}
        if "size" in table.c:
            changes["size"] = len(erased.encode())
        if row and row[KIND] == "message":  # so that a rewrite planned before is stale
            kept = (head.id, key[0], row[REVISION], now(), erased)
            connection.execute(insert(schema.revisions).values(kept))
            changes["revision"] = row[REVISION] + 1
        if table in (schema.entries, schema.revisions):
            seqs.add(key[0])
        connection.execute(update(table).where(*where).values(changes))
    _mend_calls(connection, head, digests)
    derived.drop(connection, head)
    interrupted = drafts.revoke(connection, head)
    what = {"from_seq": min(seqs, default=head.head_seq + 1), "seqs": sorted(seqs)}
    append_event(connection, head, "erasure", what)
    return Erased(counts, interrupted)


def erase_shared(connection: Connection, eraser: Eraser, dry_run: bool) -> int:
    """Erase from what belongs to no conversation: notices, and the record of prunings."""
    changed = 0
    for value in (schema.notices.c.body, schema.removals.c.session_key):
        keys, is_json = list(value.table.primary_key), value.name == "body"
        for text, *key in Paged(select(value, *keys), _PAGE, *keys).rows(connection):
            erased = encode(eraser.value(decode(text)))[0] if is_json else eraser.text(text)
            changed += erased != text
            if erased != text and not dry_run:
                one = update(value.table).where(tuple_(*keys) == tuple(key))
                connection.execute(one.values({value.name: erased}))
    return changed


def _erased(eraser: Eraser, column: Column, kind: str | None, stored: str) -> str:
    if column.name in ("error", "model"):
        return eraser.text(stored)
    try:
        value = decode(stored)
    except ValueError:  # damaged, which is no reason to keep a secret
        return eraser.text(stored)
    if column.name == "request":  # ours, but for the names of fields that were not sent
        parts = [part | _within(eraser, part, "without") for part in value["parts"]]
        erased = value | {"parts": parts}
    elif kind not in (None, "message", "note"):
        erased = value | _within(eraser, value, "summary", "metadata")
    elif column.name == "metadata" or kind == "note" or column.table is schema.state:
        erased = eraser.value(value)
    else:
        erased = eraser.message(value)
    return stored if erased == value else encode(erased)[0]


def _within(eraser: Eraser, holder: Json, *names: str) -> Json:
    return {name: eraser.value(holder[name]) for name in names if name in holder}


def _mend_calls(connection: Connection, head: Head, digests: dict[str, str]) -> None:
    c = schema.calls.c
    ours = update(schema.calls).where(c.conversation_id == head.id)
    # A call under way may end in an error that quotes its request. See `calls.end`.
    connection.execute(ours.where(c.ended_at.is_(None)).values(nonce=-func.abs(c.nonce)))
    if not digests:
        return
    requests = Paged(select(c.number, c.request).where(c.conversation_id == head.id), _PAGE)
    for number, request in requests.rows(connection):
        mended = _DIGEST.sub(lambda old: digests.get(old[0], old[0]), request)
        if mended != request:
            connection.execute(ours.where(c.number == number).values(request=mended))
