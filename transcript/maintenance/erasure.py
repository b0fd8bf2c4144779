"""Erasing a text from one conversation: read to find it, then replace it a batch at a time.

Each batch appends its entry, drops the derived data and ends every lease, so a kill between two
leaves nothing inconsistent, and nothing read before one can be stored. The last batch also replaces
the summaries, and its entry is `complete`. Any later erasure finishes one that lacks that.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from sqlalchemy import Connection, Table, bindparam, delete, func, insert, select, tuple_, update

from transcript import limits
from transcript.calls import requests
from transcript.db import schema
from transcript.db.backend import Backend
from transcript.db.expressions import Among, array_of
from transcript.db.paging import Paged
from transcript.db.query import Query, Row
from transcript.drafts import steps
from transcript.errors import NotFound, StoreError
from transcript.ids import now, seq_of
from transcript.log import entries, heads, partials, scopes
from transcript.log.append import append_event
from transcript.log.entries import BODY, KIND, REVISION, SEQ
from transcript.log.heads import Head
from transcript.log.partials import Piece
from transcript.log.scopes import Member, Scope, pages
from transcript.maintenance import deletion, derived, relatives, summaries
from transcript.maintenance.editor import Editor
from transcript.maintenance.erasable_columns import (
    COLUMNS,
    ENTRIES,
    LOGGED,
    SCREENED,
    START,
    Cell,
    Key,
    walk,
)
from transcript.maintenance.summaries import Lineage
from transcript.messages.codec import decode, encode
from transcript.messages.eraser import Eraser
from transcript.models import EraseResult, Json, Unreached

BATCH_ROWS, BATCH_BYTES = 250, 2 * limits.MIB
_PAGE = 500  # rows
_s = schema.subagents.c
_SPAWNER = Query(select(_s.parent_key).where(_s.conversation_id == bindparam("conversation")))
_SPAWNERS = Query(
    select(_s.conversation_id, _s.parent_key).where(Among(_s.conversation_id, bindparam("ids")))
)


@dataclass(slots=True)
class Found:
    cells: dict[Cell, int] = field(default_factory=dict)  # with their sizes
    in_keys: bool = False
    in_numbers: bool = False  # or across the punctuation of JSON
    next: Cell | None = None


class Summaries(NamedTuple):
    """New texts by `seq`, and the head of the log that they were made from."""

    texts: dict[int, str]
    read_at: int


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
            for kind, label, size, value, *_, owner in rows:
                doubtful = size and (value is None or eraser.may_be_in(value))
                doubtful = doubtful or (kind == "erasure" and '"complete"' not in value)
                doubtful = doubtful or column.table is schema.partials  # it may span pieces
                if doubtful or (label and eraser.survives_in(label)):
                    cleared.discard(owner)
            if len(rows) < SCREENED:
                break
            if rows[0][-1] == (cut := rows[-1][-1]):
                cleared.discard(cut)
            waiting = [each for each in waiting if each >= cut and each in cleared]
    return cleared


def find(connection: Connection, conversation: int, editor: Editor, after: Cell) -> Found:
    """The next cells that hold the text. It reads a bounded amount, and says where to go on."""
    found, read, eraser = Found(), 0, editor.eraser
    if after == START and (spawner := _SPAWNER.first(connection, conversation=conversation)):
        found.in_keys = eraser.survives_in(spawner[0])  # it stays when that conversation is deleted
    for cell, kind, label, size, value in walk(connection, conversation, after):
        column = COLUMNS[cell.column]
        found.in_keys |= bool(label) and eraser.survives_in(label)
        if size and value is None:
            value = column.get(connection, conversation, cell.key)
        if column.table is schema.partials:
            if cell.key == (0,) and _is_emitted(connection, conversation, eraser):
                found.cells[cell] = 0
        elif value:
            if (erased := editor.erased(cell, kind, value)) != value:
                found.cells[cell] = size
            if column.name in ("body", "metadata") and kind in (None, "message", "note"):
                found.in_numbers |= eraser.survives_erasure(erased)
        read += 500 + (size or 0)
        # Texts are read on one snapshot, or a rekey could rename one to where this has been.
        if read >= BATCH_BYTES and column.table is not schema.texts:
            found.next = cell
            break
    return found


def _is_emitted(connection: Connection, conversation: int, eraser: Eraser) -> bool:
    """Whether the call under way has said it. Ending that call removes all that it has said."""
    p = schema.partials.c
    pieces = select(*p[Piece._fields]).where(p.conversation_id == conversation).order_by(p.position)
    text = partials.text_of(Piece(*row) for row in connection.execute(pieces))
    return eraser.text(text) != text


def erase(
    connection: Connection,
    member: Member,
    editor: Editor,
    cells: list[Cell],
    last: Summaries | None,
) -> bool:
    """One batch. Returns whether it ended a running turn."""
    head = heads.find(connection, member.session_key, locked=True)
    if head is None or head.id != member.id:
        return False
    seqs: set[int] = set()
    digests: dict[str, str] = {}
    for number, key in cells:
        column = COLUMNS[number]
        table, where = column.table, column.at(head.id, key)
        row = entries.at(connection, head.id, *key) if table is schema.entries else None
        value = column.get(connection, head.id, key)
        erased = value and editor.erased(Cell(number, key), row[KIND] if row else None, value)
        if erased is None or erased == value:
            continue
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
        if table in LOGGED:
            seqs.add(key[0])
        _mark_erased(connection, head, table, key)
        connection.execute(update(table).where(*where).values(changes))
    _mend_calls(connection, head, digests)
    derived.drop(connection, head)
    interrupted = steps.revoke(connection, head)
    complete = last is not None and _replace_summaries(connection, head, editor.eraser, seqs, last)
    what: Json = {"from_seq": min(seqs, default=head.head_seq + 1), "seqs": sorted(seqs)}
    append_event(connection, head, "erasure", what | ({"complete": True} if complete else {}))
    return interrupted


def _replace_summaries(
    connection: Connection, head: Head, eraser: Eraser, seqs: set[int], new: Summaries
) -> bool:
    """Adds them to `seqs`. One that came too late to get a text is blanked, for the next pass."""
    overtaken = entries.exist(connection, head.id, new.read_at, entries.END, "erasure")
    texts, complete = {} if overtaken else new.texts, True
    for each in summaries.trace(connection, head.id, seqs).outdated:
        summaries.replace(connection, head.id, each, texts.get(each.seq), eraser)
        seqs.add(each.seq)
        complete &= each.seq in texts or each.retracted
        if each.seq == seq_of(head.session_id):
            summaries.make_due(connection, head.id)
    return complete


def _mark_erased(connection: Connection, head: Head, table: Table, key: Key) -> None:
    """Record it with the turn or the draft, whose retry will carry the text as it was."""
    if table is schema.draft_messages:
        marking = update(schema.drafts).where(schema.drafts.c.conversation_id == head.id)
    elif table is schema.queue:
        q = schema.queue.c
        marking = update(table).where(q.conversation_id == head.id, q.advancement_key == key[0])
    elif table in LOGGED:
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


def _mend_calls(connection: Connection, head: Head, digests: dict[str, str]) -> None:
    c = schema.calls.c
    ours = update(schema.calls).where(c.conversation_id == head.id)
    # A call under way may end in an error that quotes its request. See `calls.steps.ending`.
    connection.execute(ours.where(c.ended_at.is_(None)).values(nonce=-func.abs(c.nonce)))
    requests.rename(connection, head, digests)


_PASSES = 6  # over one conversation; if each finds more, someone is still writing the text

_ADVICE = {
    "keys": "A key of {} holds the text, and keys cannot change. Delete the conversation, "
    "then erase again.",
    "numbers": "{} holds it as a number, or across fields. Rewrite or delete that conversation.",
    "writer": "The text is still being written to {}. Stop that, and erase again.",
    "relative": "{} is a relative outside the scope, and holds the text. Erase there.",
    "summary": "A summary in {} held the text, and its messages are not in the store to make it "
    "again from. Read it for the text in other words.",
    "reader": "A reader holds an old snapshot, so the file and its WAL keep the old bytes. "
    "Close it, then run `transcript vacuum`.",
    "file": "The file keeps the old bytes until `transcript vacuum` succeeds. {}",
    "postgresql": "PostgreSQL keeps old row versions and sampled statistics until `transcript "
    "vacuum --full`, and its WAL, archives and replicas until they are recycled.",
    "copies": "Backups, exports, disk snapshots, the memory of running processes and model "
    "providers keep their copies, and a reply's own wording, media, base64 or encrypted reasoning "
    "cannot be searched. If the text is a credential, revoke it.",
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
        """Pass over it until a pass finds nothing: a copy may land while one is under way."""
        read, eraser = self._backend.read, self._eraser
        if eraser.survives_in(member.session_key):
            self._note("keys", member)
        cells = await self._find(member, Editor(eraser))
        if not cells and await read(summaries.unfinished, member.id) is None:
            return
        changed = _seqs(cells)
        lineage = await read(summaries.trace, member.id, changed)
        for number in range(_PASSES):
            editor = Editor(eraser, lineage)
            cells = await self._find(member, editor)
            due = await read(summaries.trace, member.id, _seqs(cells))
            if not cells and not due.outdated:
                return
            if not number:
                self._result.conversations.append(eraser.text(member.session_key))
            await self._count(member, cells, due)
            if self._result.dry_run:
                return
            await self._replace(member, editor, cells)
            changed |= due.origins
            lineage = (await read(summaries.trace, member.id, changed))._replace(outdated=[])
        self._note("writer", member)

    async def _find(self, member: Member, editor: Editor) -> dict[Cell, int]:
        cells, after = dict[Cell, int](), cast(Cell | None, START)
        while after is not None:
            found = await self._backend.read(find, member.id, editor, after)
            for reason, applies in (("keys", found.in_keys), ("numbers", found.in_numbers)):
                if applies:
                    self._note(reason, member)
            cells |= found.cells
            after = found.next
        return cells

    async def _count(self, member: Member, cells: dict[Cell, int], due: Lineage) -> None:
        outdated = {each.seq for each in due.outdated}
        matched = _seqs(cells) & due.summaries.keys()
        others = (cell for cell in cells if not _seqs([cell]) & matched)
        self._counts.update(COLUMNS[cell.column].what for cell in others)
        self._counts += Counter(summaries=len(outdated | matched))
        for seq in matched - outdated:
            if await self._backend.read(summaries.lacks_originals, member.id, due.summaries[seq]):
                self._note("summary", member)

    async def _replace(self, member: Member, editor: Editor, cells: dict[Cell, int]) -> None:
        backend, key, batch, size = self._backend, member.session_key, list[Cell](), 0

        async def write(last: Summaries | None) -> None:
            await derived.shed(backend, member, with_state=True)
            interrupted = await backend.write(erase, member, editor, batch, last)
            self._forget(key)
            if interrupted and self._eraser.text(key) not in self._result.interrupted[-1:]:
                self._result.interrupted.append(self._eraser.text(key))

        def erased(row: Row) -> str:
            return editor.erased(Cell(ENTRIES, (row[SEQ],)), row[KIND], row[BODY])

        steered = any(COLUMNS[cell.column].table is schema.queue for cell in cells)
        for cell, weight in cells.items():
            # Steering that a draft has taken in must stay the same in both.
            paired = steered and cell.column < ENTRIES
            if (len(batch) >= BATCH_ROWS or size >= BATCH_BYTES) and not paired:
                await write(None)
                batch, size = [], 0
            batch.append(cell)
            size += weight
        if head := await backend.read(heads.find, key):
            lineage = await backend.read(summaries.trace, member.id, _seqs(batch))
            texts = await summaries.extracted(backend, member.id, lineage, self._eraser, erased)
            await write(Summaries(texts, head.head_seq))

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
            found = await self._backend.read(find, member.id, Editor(self._eraser), found.next)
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


def _seqs(cells: Iterable[Cell]) -> set[int]:
    return {key[0] for number, key in cells if COLUMNS[number].table in LOGGED}


def _suspects(connection: Connection, eraser: Eraser, page: list[Member]) -> list[Member]:
    """Those that need a pass of their own. A later fork of any other copies nothing to erase."""
    ids = [member.id for member in page]
    spared = clear(connection, eraser, ids) - scopes.forked(connection, ids)
    return [each for each in page if each.id not in spared or eraser.survives_in(each.session_key)]
