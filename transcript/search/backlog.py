"""What a search must know of the entries that the index has not reached."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

from sqlalchemy import Connection

from transcript.db.backend import Backend
from transcript.search import indexing
from transcript.search.indexing import Batch, IndexPosition
from transcript.search.search_index import Document

_CONVERSATIONS = 256  # to a read


@dataclass(slots=True)
class Backlog:
    """What the index would gain and lose, by `seq`, if it caught up."""

    documents: dict[int, Document] = field(default_factory=dict)
    outdated: dict[int, int] = field(default_factory=dict)  # the lengths of indexed documents


async def read(backend: Backend, lagging: Sequence[IndexPosition]) -> dict[int, Backlog]:
    """By conversation. It only proposes candidates, so a change meanwhile does no harm."""
    found = {each.conversation: Backlog() for each in lagging}
    waiting = [*lagging]
    while waiting:
        batches = await backend.read(_batches, waiting[:_CONVERSATIONS])
        del waiting[: len(batches)]
        await asyncio.to_thread(list, map(indexing.tokenise, [batch for batch, _ in batches]))
        for batch, outdated in batches:
            start, backlog = batch.start, found[batch.start.conversation]
            for first, last in batch.outdated:
                for seq in range(first, last + 1):
                    backlog.documents.pop(seq, None)
            backlog.documents |= {each.seq: each for each in batch.documents}
            backlog.outdated |= outdated
            if start.position < batch.through < start.head_seq:
                waiting.append(start._replace(position=batch.through))
    return found


def _batches(
    connection: Connection, starts: list[IndexPosition]
) -> list[tuple[Batch, dict[int, int]]]:
    batches = indexing.read(connection, starts)
    return [(batch, indexing.outdated(connection, batch)) for batch in batches]
