"""What a search must know of the entries that the index has not reached, kept between searches."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sqlalchemy import Connection

from transcript import limits
from transcript.db.backend import Backend
from transcript.search import indexing
from transcript.search.indexing import Standing, Step
from transcript.search.search_index import Document

_KEPT_BYTES = 128 * limits.MIB
_OVERHEAD = 300  # bytes of Python objects around a document's codes


@dataclass(slots=True)
class Backlog:
    """The steps from the index's position on, folded. Once others can see it, it is not changed."""

    position: int
    through: int
    read_at: str | None = None  # the id of the head when its last step was read
    documents: dict[int, Document] = field(default_factory=dict)
    outdated: dict[int, int] = field(default_factory=dict)  # of indexed documents, as in a step
    size: int = _OVERHEAD

    def fold(self, step: Step, outdated: dict[int, int]) -> None:
        for first, last in step.outdated:
            for seq in range(first, last + 1):
                self.documents.pop(seq, None)
        self.documents |= {each.seq: each for each in step.documents}
        self.outdated |= {seq: length for seq, length in outdated.items() if seq <= self.position}
        self.size += sum([_OVERHEAD + 4 * len(each.codes) for each in step.documents])
        self.through, self.read_at = step.through, step.start.head


class Backlogs:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._kept: dict[int, Backlog] = {}  # by conversation, least recently used first
        self._size = 0

    async def of(self, lagging: Sequence[Standing]) -> dict[int, Backlog]:
        """Each conversation's backlog up to its head, reading only what is new since last time."""
        found: dict[int, Backlog] = {}
        waiting: list[Standing] = []
        for standing in lagging:
            kept = self._kept.get(standing.conversation)
            if not kept or kept.position != standing.position or kept.through > standing.head_seq:
                kept = Backlog(standing.position, standing.position)
            if kept.read_at != standing.head:
                kept = replace(kept, documents=dict(kept.documents), outdated=dict(kept.outdated))
                waiting.append(standing)
            found[standing.conversation] = kept
        while waiting:
            some = [(standing, found[standing.conversation]) for standing in waiting[-256:]]
            del waiting[-256:]
            read = await self._backend.read(_read, some)
            await asyncio.to_thread(_tokenise, [step for step, _, _ in read])
            waiting += [standing for standing, _ in some[len(read) :]]
            for (standing, backlog), (step, outdated, afresh) in zip(some, read, strict=False):
                if afresh:
                    backlog = Backlog(standing.position, standing.position)
                    found[standing.conversation] = backlog
                backlog.fold(step, outdated)
                if step.start.position < step.through < standing.head_seq:
                    waiting.append(standing)
        for conversation, backlog in found.items():
            self._keep(conversation, backlog)
        return found

    def forget(self, conversation: int) -> None:
        if old := self._kept.pop(conversation, None):
            self._size -= old.size

    def _keep(self, conversation: int, backlog: Backlog) -> None:
        self.forget(conversation)
        self._kept[conversation] = backlog
        self._size += backlog.size
        while self._size > _KEPT_BYTES:
            self.forget(next(iter(self._kept)))


def _read(
    connection: Connection, some: list[tuple[Standing, Backlog]]
) -> list[tuple[Step, dict[int, int], bool]]:
    """Each one's next step, what it outdates, and whether the steps before it no longer hold."""
    starts, afresh = [], []
    for standing, backlog in some:
        read_at = backlog.read_at
        lost = bool(
            read_at and not indexing.still_stands(connection, standing.conversation, read_at)
        )
        starts.append(standing if lost else standing._replace(position=backlog.through))
        afresh.append(lost)
    steps = zip(indexing.read(connection, starts), afresh, strict=False)
    return [(step, indexing.outdated(connection, step), lost) for step, lost in steps]


def _tokenise(steps: list[Step]) -> None:
    for step in steps:
        indexing.tokenise(step)
