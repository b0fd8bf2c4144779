"""Keeping the search index: the one path for workers, hosts and searches.

It is a consumer that takes many conversations to a transaction. A claim only puts off their
`due_at`, so that processes do not all tokenise the same messages. Positions do the fencing.
"""

import asyncio
import time
from collections.abc import Callable, Iterable

from sqlalchemy import BigInteger, Connection, bindparam, select, update

from transcript import validation
from transcript.consumers import due
from transcript.consumers.due import IDS, INDEX, MOST, WAITED, sweep
from transcript.consumers.positions import KEY_OF, is_due
from transcript.db.backend import Backend
from transcript.db.expressions import Among, Now, array_of
from transcript.db.query import Query
from transcript.db.schema import consumers
from transcript.errors import Damaged
from transcript.log import heads
from transcript.search import index_check, indexing, search_index
from transcript.search.indexing import Batch, IndexPosition
from transcript.validation import Place

LONGEST_CLAIM = 10_000_000  # microseconds for which a claim is kept from others

_c, _lasting = consumers.c, bindparam("lasting", type_=BigInteger)
_due = select(_c.conversation_id, KEY_OF).where(_c.name == INDEX, is_due(WAITED))
_DUE = Query(_due.order_by(_c.due_at).limit(MOST).with_for_update(skip_locked=True))
_CLAIM = Query(
    update(consumers)
    .values(due_at=Now() + _lasting, duration=_lasting)
    # After a failure, a `due_at` that lies ahead would mean a backoff.
    .where(Among(_c.conversation_id, IDS), _c.name == INDEX, _c.failures == 0)
)


def claim_due(connection: Connection, limit: int, waited: int, duration: int) -> list[str]:
    """The session keys of the conversations that have waited longest, and that nobody has taken."""
    found = _DUE.rows(connection, waited=waited, most=limit)
    _CLAIM.run(connection, ids=array_of(connection, [id for id, _ in found]), lasting=duration)
    return [key for _, key in found if key is not None]


_CONVERSATIONS = 256  # to a batch
_CLAIMED = 128  # conversations
_WORTH_HALVING = 16
_CROWD = 8  # writes under way in this process
_CROWD_LASTS = 0.1  # seconds; a server's writes come in waves, and it parses between them
_SHORT_PAUSE, _LONG_PAUSE = 0.00001, 0.001  # seconds after each message


class Index:
    """`store.index`. Await a call of it to index; a search is complete without that, but slower."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._crowded_until = 0.0

    async def __call__(self, session_keys: Iterable[Place] | None = None) -> int:
        """Index these conversations, or all that are due. Returns how many messages it indexed.

        One that fails backs off and is at last parked, like any consumer, and the others go on.
        """
        self._backend.check(writing=True)
        if session_keys is None:
            return await self._all_due()
        given = validation.listed(session_keys, "session_keys")
        keys = list(dict.fromkeys(map(validation.session_key, given)))
        indexed = 0
        for start in range(0, len(keys), _CONVERSATIONS):
            indexed += await self._catch_up(keys[start : start + _CONVERSATIONS])
        return indexed

    async def claim(self, *, waited: float, lease: float) -> int:
        """Index some of what has been due for `waited` seconds, which others then leave alone."""
        wait = validation.micros(waited, "waited", may_be_zero=True)
        duration = min(validation.micros(lease, "lease"), LONGEST_CLAIM)
        return await self(await self._backend.write(claim_due, _CLAIMED, wait, duration))

    async def drop(self, conversation: Place) -> None:
        """Remove a conversation's index, which is then due to be built again."""
        await self._backend.write(_drop, validation.session_key(conversation))

    async def repair(self) -> None:
        """Rebuild the database's own lookup structure, which all conversations share.

        To mend whatever `check` found: this, then `drop` each such conversation, then index.
        """
        await self._backend.write(search_index.repair)

    async def check(self, conversation: Place) -> list[str]:
        """What is wrong with a conversation's index, if anything. Trailing the log is no fault."""
        return await self._backend.read(index_check.problems, validation.session_key(conversation))

    async def _all_due(self) -> int:
        await sweep(self._backend)
        indexed, seen = 0, set[str]()  # each once, or steady commits would never let it return
        while True:
            # Looking ahead takes in the claims of others, who may be slow or gone.
            found = await self._backend.read(
                due.due, [due.INDEX], "", _CONVERSATIONS, -LONGEST_CLAIM
            )
            if not (keys := [key for key, _ in found if key not in seen]):
                return indexed
            seen.update(keys)
            indexed += await self._catch_up(keys)

    async def _catch_up(self, keys: list[str]) -> int:
        """A server stores one half's batch while we tokenise the other's."""
        if self._backend.name == "sqlite" or len(keys) < _WORTH_HALVING:
            return await self._advance(keys)
        halves = [asyncio.create_task(self._advance(half)) for half in (keys[::2], keys[1::2])]
        try:
            return sum(await asyncio.gather(*halves))
        finally:
            for half in halves:
                half.cancel()

    async def _advance(self, keys: list[str]) -> int:
        """Take each conversation as far as its head is now."""
        read, write = self._backend.read, self._backend.write
        positions = await read(indexing.positions_of, keys, snapshot=False)
        waiting = [each for each in positions if not each.resting]
        goals = {each.conversation: each.head_seq for each in waiting}
        indexed = 0
        while waiting:
            try:
                batches = await read(indexing.read, waiting)
            except Damaged as damage:
                return indexed + await self._isolate(waiting, damage)
            del waiting[: len(batches)]
            ready, failed = await asyncio.to_thread(_tokenise, batches, self._give_way)
            for session_key, error in failed:
                await write(indexing.fail, session_key, error)
            landed = {batch.start: batch for batch in await write(indexing.write, ready)}
            indexed += sum([len(batch.documents) for batch in landed.values()])
            moved = [start._replace(position=batch.through) for start, batch in landed.items()]
            overtaken = [
                batch.start.session_key
                for batch in ready
                if batch.start not in landed and batch.through > batch.start.position
            ]
            moved += await read(indexing.positions_of, overtaken) if overtaken else []
            waiting += [each for each in moved if each.position < goals.get(each.conversation, 0)]
        return indexed

    def _give_way(self) -> None:
        """A thread that keeps the GIL makes an operation wait 5 ms whenever it needs it back."""
        if (writes := self._backend.writing.operations) >= _CROWD:
            self._crowded_until = time.monotonic() + _CROWD_LASTS
        if time.monotonic() < self._crowded_until:
            time.sleep(_LONG_PAUSE)
        elif writes or self._backend.reading.operations:
            time.sleep(_SHORT_PAUSE)

    async def _isolate(self, suspects: list[IndexPosition], damage: Damaged) -> int:
        """Index each alone, so that only the conversation that cannot be read fails."""
        if len(suspects) > 1:
            return sum([await self._advance([each.session_key]) for each in suspects])
        await self._backend.write(
            indexing.fail, suspects[0].session_key, validation.error_text(damage)
        )
        return 0


def _drop(connection: Connection, session_key: str) -> None:
    if head := heads.find(connection, session_key, locked=True):
        indexing.drop(connection, head)


def _tokenise(
    batches: list[Batch], after_each: Callable[[], None]
) -> tuple[list[Batch], list[tuple[str, str]]]:
    ready, failed = [], []
    for batch in batches:
        try:
            indexing.tokenise(batch, after_each)
        except Exception as error:
            failed.append((batch.start.session_key, validation.error_text(error)))
        else:
            ready.append(batch)
    return ready, failed
