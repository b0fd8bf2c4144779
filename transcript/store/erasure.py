"""Erasing a text from many conversations, then from the database's own bytes."""

from collections import Counter
from collections.abc import Callable

from sqlalchemy import Connection

from transcript.db.backend import Backend
from transcript.errors import NotFound, StoreError
from transcript.log import erasure, scopes
from transcript.log.cells import COLUMNS, START, Cell
from transcript.log.scopes import Member, Scope
from transcript.messages.eraser import Eraser
from transcript.models import EraseResult, Unreached
from transcript.store.retention import purge
from transcript.store.scopes import pages, shed

_PASSES = 5  # over one conversation; if each finds more, someone is still writing the text

_ADVICE = {
    "keys": "A key of {} holds the text, and keys cannot change. Delete the conversation, "
    "then erase again.",
    "numbers": "{} holds it as a number, or across fields. Rewrite or delete that conversation.",
    "writer": "The text is still being written to {}. Stop that, and erase again.",
    "relative": "{} is a parent or a subagent outside the scope, and holds the text. Erase there.",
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
        async for page in pages(backend, scope):
            for member in page if key else await backend.read(_suspects, self._eraser, page):
                await self._with_forks(member)
                for relative in await backend.read(scopes.relatives, member) if key else ():
                    if await self._holds(relative):
                        self._note("relative", relative)
        if shared := await backend.read(erasure.erase_shared, self._eraser, True):
            self._counts["notices and records of pruning"] = shared
        if not result.dry_run:
            if shared:
                await backend.write(erasure.erase_shared, self._eraser, False)
            await purge(backend)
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
            found = await self._backend.read(erasure.find, member.id, self._eraser, after)
            for reason, applies in (("keys", found.in_keys), ("numbers", found.in_numbers)):
                if applies:
                    self._note(reason, member)
            batch, size, after = batch + found.cells, size + found.size, found.next
            full = len(batch) >= erasure.BATCH_ROWS or size >= erasure.BATCH_BYTES
            if batch and (full or after is None):
                await self._replace(member, batch)
                batch, size, touched = [], 0, True
        return touched

    async def _replace(self, member: Member, cells: list[Cell]) -> None:
        if self._result.dry_run:
            self._counts.update(COLUMNS[cell.column].what for cell in cells)
            return
        key = member.session_key
        await shed(self._backend, member, with_state=True)
        erased = await self._backend.write(erasure.erase, key, member.id, self._eraser, cells)
        self._forget(key)
        self._counts += erased.counts
        if erased.interrupted and self._eraser.text(key) not in self._result.interrupted[-1:]:
            self._result.interrupted.append(self._eraser.text(key))

    async def _holds(self, member: Member) -> bool:
        found = erasure.Found(next=START)
        while found.next is not None and not found.cells:
            found = await self._backend.read(erasure.find, member.id, self._eraser, found.next)
        return bool(found.cells)

    async def _scrub(self) -> None:
        """Even if nothing was found: a delete, or an erasure that was killed, leaves bytes."""
        try:
            if self._backend.name == "sqlite" and not await self._backend.vacuum():
                self._unreached["reader", ""] = None
        except StoreError as error:
            self._unreached["file", str(error)] = None

    def _note(self, reason: str, member: Member) -> None:
        self._unreached[reason, repr(self._eraser.text(member.session_key))] = None


def _suspects(connection: Connection, eraser: Eraser, page: list[Member]) -> list[Member]:
    """Those that need a pass of their own. A later fork of any other copies nothing to erase."""
    ids = [member.id for member in page]
    spared = erasure.clear(connection, eraser, ids) - scopes.forked(connection, ids)
    return [each for each in page if each.id not in spared or eraser.survives_in(each.session_key)]
