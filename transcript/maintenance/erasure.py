"""One run of an erasure: over a scope and its forks, and then what it could not reach."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import cast

from transcript.db import schema
from transcript.db.backend import Backend
from transcript.db.query import Row
from transcript.errors import NotFound, StoreError
from transcript.log import heads, scopes
from transcript.log.entries import BODY, KIND, SEQ
from transcript.log.scopes import Member, Scope, pages
from transcript.maintenance import deletion, derived, relatives, summaries
from transcript.maintenance.editor import Editor
from transcript.maintenance.erasable_columns import (
    COLUMNS,
    ENTRIES,
    LOGGED,
    START,
    Cell,
)
from transcript.maintenance.finding import BATCH_BYTES, Found, feeds_holding, find, suspects
from transcript.maintenance.replacing import Summaries, erase, erase_shared
from transcript.maintenance.summaries import Lineage
from transcript.messages.eraser import Eraser
from transcript.models import EraseResult, Unreached

BATCH_ROWS = 250
_PAGE = 500  # conversations
_PASSES = 6  # over one conversation; if each finds more, someone is still writing the text

_ADVICE = {
    "keys": "A key of {} holds the text, and keys cannot change. Delete the conversation, "
    "then erase again.",
    "feed": "The key of a deleted conversation holds the text, and stays until {} has heard of "
    "that. Run that feed, or forget it with `transcript jobs --name NAME --forget --yes`. "
    "Then erase again.",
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
            for member in page if key else await backend.read(suspects, self._eraser, page):
                await self._with_forks(member)
        await self._name_relatives(inside, scope.prefix)
        for name in await backend.read(feeds_holding, self._eraser):
            self._unreached["feed", repr(self._eraser.text(name))] = None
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

    async def _name_relatives(self, inside: list[Member], prefix: str) -> None:
        read, visited = self._backend.read, self._forks | {each.id for each in inside}
        # The parents of some may have been deleted.
        children = await read(relatives.descendants, [], relatives.Follow(True, True), prefix)
        family = await read(relatives.family, inside + children)
        others = [each for each in family if each.id not in visited]
        for start in range(0, len(others), _PAGE):
            for member in await read(suspects, self._eraser, others[start : start + _PAGE]):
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
