"""Usual commits on PostgreSQL, many to one statement: one round trip instead of seven.

The statement decides nothing. It appends a turn only where the full operation plainly would:
the key is new, no draft has it, every condition matches as given, and nobody holds the
conversation. Any other turn is set aside for that operation. A key stored after the statement's
snapshot breaks the unique index, which undoes the statement and sets all its turns aside.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NamedTuple

from transcript import limits
from transcript.db.backend import settle
from transcript.db.backpressure import Load
from transcript.db.postgres.errors import is_outage
from transcript.db.records import Appended, NewTurn, size_of
from transcript.errors import StoreError

_TURNS = 32  # small enough that the server works on one batch while we prepare the next
_BYTES = 4 * limits.MIB
_IN_FLIGHT = 3

# Arrays come through sub-selects, which hide their lengths: the server then keeps one plan.
# The lateral lookups keep that plan on the indexes, however small the tables were when it was made.
_APPEND = """
WITH terms AS MATERIALIZED ({terms}), asked AS (
    SELECT * FROM unnest(
        (SELECT $1::text[]), (SELECT $2::text[]), (SELECT $3::bigint[]), (SELECT $4::bigint[]),
        (SELECT $5::bigint[]), (SELECT $6::text[]), (SELECT $7::text[]), (SELECT $8::text[])
    ) WITH ORDINALITY AS a(session_key, key, nonce, length, at, metadata, session_id, after_key, n)
    WHERE EXISTS (SELECT FROM terms)
), free AS (
    SELECT a.*, c.id FROM asked a, LATERAL (
        SELECT id FROM transcript_conversations c
        WHERE c.session_key = a.session_key
          AND c.session_id = coalesce(a.session_id, c.session_id)
          AND c.last_key = coalesce(a.after_key, c.last_key)
        FOR NO KEY UPDATE SKIP LOCKED
    ) c
    WHERE (SELECT 1 FROM transcript_turns t
           WHERE t.conversation_id = c.id AND t.advancement_key = a.key) IS NULL
      AND (SELECT 1 FROM transcript_drafts d
           WHERE d.conversation_id = c.id AND d.advancement_key = a.key) IS NULL
), moved AS (
    UPDATE transcript_conversations c
    SET head_seq = c.head_seq + f.length, head_nonce = f.nonce, last_key = f.key,
        messages = c.messages + f.length, turns = c.turns + 1, updated_at = f.at, changed = true
    FROM free f WHERE c.id = f.id AND c.id = ANY (ARRAY(SELECT id FROM free))
    RETURNING f.n, c.id, c.head_seq, c.session_id
), created AS (
    INSERT INTO transcript_conversations (
        session_key, nonce, head_seq, head_nonce, session_id, reset_seq, last_key,
        messages, turns, updated_at, changed, created_at
    )
    SELECT session_key, nonce, length, nonce, '0-' || to_hex(nonce), 0, key, length, 1,
           at, true, at
    FROM asked a
    WHERE session_id IS NULL AND coalesce(after_key, '') = '' AND n NOT IN (SELECT n FROM moved)
      AND (SELECT 1 FROM transcript_conversations c WHERE c.session_key = a.session_key) IS NULL
    ORDER BY session_key
    ON CONFLICT DO NOTHING
    RETURNING session_key, id, head_seq, session_id
), heads AS (
    SELECT a.n, h.id, h.head_seq, h.session_id, h.head_seq - a.length AS base,
           a.key, a.nonce, a.at, a.metadata
    FROM asked a JOIN (
        SELECT * FROM moved UNION ALL
        SELECT a.n, c.id, c.head_seq, c.session_id FROM created c JOIN asked a USING (session_key)
    ) h USING (n)
), keyed AS (
    INSERT INTO transcript_turns (conversation_id, advancement_key, first_seq, last_seq, metadata)
    SELECT id, key, base + 1, head_seq, metadata FROM heads
), stored AS (
    INSERT INTO transcript_entries (
        conversation_id, seq, nonce, kind, role, advancement_key, created_at, revision,
        aborted, retracted, pinned, size, body
    )
    SELECT h.id, h.base + m.position, h.nonce, 'message', m.role, h.key, h.at, 1,
           false, false, m.pinned, octet_length(m.body), m.body
    FROM unnest(
        (SELECT $9::bigint[]), (SELECT $10::bigint[]), (SELECT $11::text[]),
        (SELECT $12::bool[]), (SELECT $13::text[])
    ) AS m(n, position, role, pinned, body) JOIN heads h USING (n)
)
SELECT n, id, head_seq, session_id FROM heads
"""


class _Waiting(NamedTuple):
    turn: NewTurn
    the_long_way: Callable[[], Awaitable[Any]]
    future: asyncio.Future[Any]


class Batcher:
    """Keeps each conversation's commits in the order asked, and lets none wait for another's."""

    def __init__(
        self,
        terms: str,
        load: Load,
        fetch: Callable[..., Awaitable[list[Any]]],
        spawn: Callable[[Coroutine[Any, Any, None]], object],
    ) -> None:
        self._append = _APPEND.format(terms=terms)
        self._load, self._fetch, self._spawn = load, fetch, spawn
        self._lines: dict[str, deque[_Waiting]] = {}  # only the first of a line is under way
        self._ready: deque[_Waiting] = deque()
        self._senders = 0

    def commit(
        self, turn: NewTurn, the_long_way: Callable[[], Awaitable[Any]]
    ) -> asyncio.Future[Any]:
        self._load.enter(turn.weight)
        waiting = _Waiting(turn, the_long_way, asyncio.get_running_loop().create_future())
        if line := self._lines.get(turn.session_key):
            line.append(waiting)
        else:
            self._lines[turn.session_key] = deque([waiting])
            self._start(waiting)
        return waiting.future

    def _start(self, waiting: _Waiting) -> None:
        turn = waiting.turn
        if turn.token is not None or turn.replaces is not None:
            self._spawn(self._set_aside(waiting))
            return
        self._ready.append(waiting)
        if self._senders < _IN_FLIGHT and len(self._ready) % _TURNS == 1:
            self._senders += 1
            self._spawn(self._send_all())

    async def _send_all(self) -> None:
        try:
            while self._ready:
                batch: list[_Waiting] = []
                size = 0
                while self._ready and len(batch) < _TURNS and size < _BYTES:
                    batch.append(self._ready.popleft())
                    size += size_of(batch[-1].turn.records)
                await self._send(batch)
        finally:
            self._senders -= 1

    async def _send(self, batch: list[_Waiting]) -> None:
        turns = [waiting.turn for waiting in batch]
        asked = [
            (
                turn.session_key,
                turn.advancement_key,
                turn.nonce,
                len(turn.records),
                turn.records[0].created_at,
                turn.metadata,
                turn.session_id,
                turn.after_key,
            )
            for turn in turns
        ]
        messages = [
            (n, position, record.role, record.pinned, record.body)
            for n, turn in enumerate(turns, 1)
            for position, record in enumerate(turn.records, 1)
        ]
        try:
            rows = await self._fetch(
                self._append, *zip(*asked, strict=True), *zip(*messages, strict=True)
            )
        except Exception as error:
            if is_outage(error):
                # The statement may have landed. Only the caller's retry can say `duplicate`.
                for waiting in batch:
                    self._finish(waiting, None, error)
                return
            rows = []
        heads = {n: Appended(*head) for n, *head in rows}
        for n, waiting in enumerate(batch, 1):
            if n in heads:
                self._finish(waiting, heads[n], None)
            else:
                self._spawn(self._set_aside(waiting))

    async def _set_aside(self, waiting: _Waiting) -> None:
        try:
            result = await waiting.the_long_way()
        except Exception as error:
            self._finish(waiting, None, error)
        else:
            self._finish(waiting, result, None)

    def _finish(self, waiting: _Waiting, result: Any, error: Exception | None) -> None:
        line = self._lines[waiting.turn.session_key]
        # Those behind it would meet the same lock or outage, each after a wait of its own.
        for _ in range(len(line) if isinstance(error, StoreError) else 1):
            turn, _, future = line.popleft()
            self._load.leave(turn.weight)
            settle(future, result, error)
        if line:
            self._start(line[0])
        else:
            del self._lines[waiting.turn.session_key]
