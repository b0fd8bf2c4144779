"""Erasing a text from one conversation: read to find it, then replace it a batch at a time.

Each batch is a whole erasure. It appends its entry, drops the derived data and ends every lease,
so a kill between two leaves nothing inconsistent, and nothing read before one can be stored.
"""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from sqlalchemy import Connection, Table, bindparam, delete, func, insert, select, tuple_, update

from transcript import limits
from transcript.calls import requests
from transcript.db import schema
from transcript.db.backend import Backend
from transcript.db.expressions import Among, array_of
from transcript.db.paging import Paged
from transcript.db.query import Query
from transcript.drafts import steps
from transcript.errors import NotFound, StoreError
from transcript.ids import now
from transcript.log import entries, heads, scopes
from transcript.log.append import append_event
from transcript.log.entries import KIND, REVISION
from transcript.log.heads import Head
from transcript.log.scopes import Member, Scope, pages
from transcript.maintenance import deletion, derived, relatives
from transcript.maintenance.erasable_columns import (
    COLUMNS,
    SCREENED,
    START,
    Cell,
    Column,
    Key,
    walk,
)
from transcript.messages.codec import decode, encode
from transcript.messages.eraser import Eraser
from transcript.models import EraseResult, Json, Unreached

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
                found.in_numbers |= eraser.survives_erasure(erased)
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
            digests[key[0]] = requests.keep_text(connection, head, erased)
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
        _mark_erased(connection, head, table, key)
        connection.execute(update(table).where(*where).values(changes))
    _mend_calls(connection, head, digests)
    derived.drop(connection, head)
    interrupted = steps.revoke(connection, head)
    what = {"from_seq": min(seqs, default=head.head_seq + 1), "seqs": sorted(seqs)}
    append_event(connection, head, "erasure", what)
    return Erased(counts, interrupted)


def _mark_erased(connection: Connection, head: Head, table: Table, key: Key) -> None:
    """Record it with the turn or the draft, whose retry will carry the text as it was."""
    if table is schema.draft_messages:
        marking = update(schema.drafts).where(schema.drafts.c.conversation_id == head.id)
    elif table in (schema.entries, schema.revisions):
        e, t = schema.entries.c, schema.turns.c
        ours = e.conversation_id == head.id, e.seq == key[0], e.kind == "message"
        its = t.advancement_key == select(e.advancement_key).where(*ours).scalar_subquery()
        marking = update(schema.turns).where(t.conversation_id == head.id, its)
    else:
        return
    connection.execute(marking.values(erased=True))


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
    if column.name == "request":  # ours, but for fields that were not sent and quoted keys
        parts = [part | _within(eraser, part, "without") for part in value["parts"]]
        for source in [each for part in parts for each in part.get("quotes", {}).values()]:
            source[0] = eraser.value(source[0])
        return encode(value | {"parts": parts})[0] if parts != decode(stored)["parts"] else stored
    if kind not in (None, "message", "note"):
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
    # A call under way may end in an error that quotes its request. See `calls.steps.ending`.
    connection.execute(ours.where(c.ended_at.is_(None)).values(nonce=-func.abs(c.nonce)))
    if not digests:
        return
    stored = Paged(select(c.number, c.request).where(c.conversation_id == head.id), _PAGE)
    for number, request in stored.rows(connection):
        mended = _DIGEST.sub(lambda old: digests.get(old[0], old[0]), request)
        if mended != request:
            connection.execute(ours.where(c.number == number).values(request=mended))


_PASSES = 5  # over one conversation; if each finds more, someone is still writing the text

_ADVICE = {
    "keys": "A key of {} holds the text, and keys cannot change. Delete the conversation, "
    "then erase again.",
    "numbers": "{} holds it as a number, or across fields. Rewrite or delete that conversation.",
    "writer": "The text is still being written to {}. Stop that, and erase again.",
    "relative": "{} is a relative outside the scope, and holds the text. Erase there.",
    "reader": "A reader holds an old snapshot, so the file and its WAL keep the old bytes. "
    "Close it, then run `transcript vacuum`.",
    "file": "The file keeps the old bytes until `transcript vacuum` succeeds. {}",
    "postgresql": "PostgreSQL keeps old row versions and sampled statistics until `transcript "
    "vacuum --full`, and its WAL, archives and replicas until they are recycled.",
    "copies": "Backups, exports, disk snapshots, the memory of running processes and model "
    "providers keep their copies, and a fragment, a paraphrase, base64 or encrypted reasoning "
    "cannot be found. If the text is a credential, revoke it.",
}


class Erasure:
    """One run of `store.erase`."""

    def __init__(
        self, backend: Backend, text: str, dry_run: bool, forget: Callable[[str], None]
    ) -> None:
        self._backend, self._eraser, self._forget = backend, Eraser(text), forget
        self._counts: Counter[str] = Counter()
        self._forks: set[int] = set()  # visited, since a prefix may reach one twice
        self._unreached: dict[tuple[str, str], None] = {}
        self._result = EraseResult([], {}, [], [], dry_run)

    async def run(self, scope: Scope) -> EraseResult:
        key = scope.session_key
        backend, result = self._backend, self._result
        backend.check(writing=not result.dry_run)
        if key is not None and not await backend.read(scopes.page, scope):
            shown = self._eraser.text(key)
            raise NotFound(f"There is no conversation {shown!r}. Check the session key.")
        inside: list[Member] = []
        async for page in pages(backend, scope):
            inside += page if key or scope.prefix else []
            for member in page if key else await backend.read(_suspects, self._eraser, page):
                await self._with_forks(member)
        await self._name_relatives(inside)
        if shared := await backend.read(erase_shared, self._eraser, True):
            self._counts["notices and records of pruning"] = shared
        if not result.dry_run:
            if shared:
                await backend.write(erase_shared, self._eraser, False)
            await deletion.purge(backend)
            await self._scrub()
        if backend.name == "postgresql":
            self._unreached["postgresql", ""] = None
        self._unreached["copies", ""] = None
        result.records = dict(self._counts)
        result.unreached = [
            Unreached(reason, _ADVICE[reason].format(what)) for reason, what in self._unreached
        ]
        return result

    async def _with_forks(self, first: Member) -> None:
        waiting = [first]
        while waiting:
            member = waiting.pop()
            if member.id in self._forks:
                continue
            if member.parent_id is not None:
                self._forks.add(member.id)
            await self._erase(member)
            # Asked only now, when a new fork would copy what is erased already.
            waiting += reversed(await self._backend.read(scopes.forks, member))

    async def _erase(self, member: Member) -> None:
        """Pass over it until a pass finds nothing: a summary may land while one is under way."""
        if self._eraser.survives_in(member.session_key):
            self._note("keys", member)
        if not await self._pass(member):
            return
        self._result.conversations.append(self._eraser.text(member.session_key))
        for _ in range(_PASSES):
            if self._result.dry_run or not await self._pass(member):
                return
        self._note("writer", member)

    async def _pass(self, member: Member) -> bool:
        batch: list[Cell] = []
        after: Cell | None = START
        size, touched = 0, False
        while after is not None:
            found = await self._backend.read(find, member.id, self._eraser, after)
            for reason, applies in (("keys", found.in_keys), ("numbers", found.in_numbers)):
                if applies:
                    self._note(reason, member)
            batch, size, after = batch + found.cells, size + found.size, found.next
            full = len(batch) >= BATCH_ROWS or size >= BATCH_BYTES
            if batch and (full or after is None):
                await self._replace(member, batch)
                batch, size, touched = [], 0, True
        return touched

    async def _replace(self, member: Member, cells: list[Cell]) -> None:
        if self._result.dry_run:
            self._counts.update(COLUMNS[cell.column].what for cell in cells)
            return
        key = member.session_key
        await derived.shed(self._backend, member, with_state=True)
        erased = await self._backend.write(erase, key, member.id, self._eraser, cells)
        self._forget(key)
        self._counts += erased.counts
        if erased.interrupted and self._eraser.text(key) not in self._result.interrupted[-1:]:
            self._result.interrupted.append(self._eraser.text(key))

    async def _name_relatives(self, inside: list[Member]) -> None:
        read, visited = self._backend.read, self._forks | {each.id for each in inside}
        others = [each for each in await read(relatives.family, inside) if each.id not in visited]
        for start in range(0, len(others), _PAGE):
            for member in await read(_suspects, self._eraser, others[start : start + _PAGE]):
                if await self._holds(member):
                    self._note("relative", member)

    async def _holds(self, member: Member) -> bool:
        found = Found(next=START)
        while found.next is not None and not found.cells:
            found = await self._backend.read(find, member.id, self._eraser, found.next)
        return bool(found.cells)

    async def _scrub(self) -> None:
        """Even if nothing was found: a delete, or an erasure that was killed, leaves bytes."""
        try:
            if self._backend.name == "sqlite" and not await deletion.vacuum(self._backend):
                self._unreached["reader", ""] = None
        except StoreError as error:
            self._unreached["file", str(error)] = None

    def _note(self, reason: str, member: Member) -> None:
        self._unreached[reason, repr(self._eraser.text(member.session_key))] = None


def _suspects(connection: Connection, eraser: Eraser, page: list[Member]) -> list[Member]:
    """Those that need a pass of their own. A later fork of any other copies nothing to erase."""
    ids = [member.id for member in page]
    spared = clear(connection, eraser, ids) - scopes.forked(connection, ids)
    return [each for each in page if each.id not in spared or eraser.survives_in(each.session_key)]
