"""Usual commits on SQLite: one lookup each, and their writes together. A third of the statements.

As on PostgreSQL, nothing is decided here. A turn is appended only where the full operation
plainly would append it, and any other goes to that operation.
"""

import sqlite3
from functools import cache
from typing import Any

from transcript.db.records import Appended, NewTurn

_ROWS = 64  # to a statement; its parameters stay under the 999 of older builds

# Parameters have no numbers, since Python 3.12.0 to 3.12.3 warn of those on every statement.
_FREE = """
SELECT id, head_seq, session_id FROM transcript_conversations c
WHERE session_key = ? AND changed
  AND session_id = coalesce(?, session_id) AND last_key = coalesce(?, last_key)
  AND NOT EXISTS (SELECT 1 FROM transcript_turns
                  WHERE conversation_id = c.id AND advancement_key = ?)
  AND NOT EXISTS (SELECT 1 FROM transcript_drafts
                  WHERE conversation_id = c.id AND advancement_key = ?)
"""
_MOVE = """
UPDATE transcript_conversations
SET head_seq = head_seq + ?, messages = messages + ?, turns = turns + 1,
    head_nonce = ?, last_key = ?, updated_at = ?
WHERE id = ?
"""
# OR FAIL spares a statement its own journal. Any error rolls back the whole transaction anyway.
_TURNS = (
    "INSERT OR FAIL INTO transcript_turns"
    " (conversation_id, advancement_key, first_seq, last_seq, metadata) VALUES",
    "(?, ?, ?, ?, ?)",
)
_ENTRIES = (
    "INSERT OR FAIL INTO transcript_entries (conversation_id, seq, nonce, advancement_key, role,"
    " created_at, pinned, size, body, kind, revision, aborted, retracted) VALUES",
    "(?, ?, ?, ?, ?, ?, ?, ?, ?, 'message', 1, 0, 0)",
)


class Appends:
    """Turns accepted and not yet written. Flush before anything else uses the transaction."""

    def __init__(self, driver: sqlite3.Connection) -> None:
        self._driver = driver
        self._moves: dict[str, tuple[Any, ...]] = {}
        self._turns: list[Any] = []
        self._entries: list[Any] = []

    def accept(self, turn: NewTurn) -> Appended | None:
        if turn.token is not None or turn.replaces is not None:
            return None
        if turn.session_key in self._moves:
            self.flush()
        key, nonce, records = turn.advancement_key, turn.nonce, turn.records
        asked = (turn.session_key, turn.session_id, turn.after_key, key, key)
        free = self._driver.execute(_FREE, asked).fetchone()
        if free is None:
            return None
        conversation, seq, session_id = free
        count, at = len(records), records[-1].created_at
        self._moves[turn.session_key] = (count, count, nonce, key, at, conversation)
        self._turns += (conversation, key, seq + 1, seq + count, turn.metadata)
        for record in records:
            seq += 1
            self._entries += (conversation, seq, nonce, key, *record)
        return Appended(conversation, seq, session_id)

    def flush(self) -> None:
        if self._moves:
            self._driver.executemany(_MOVE, self._moves.values())
            self._insert(*_TURNS, self._turns)
            self._insert(*_ENTRIES, self._entries)
            self._moves, self._turns, self._entries = {}, [], []

    def _insert(self, head: str, row: str, values: list[Any]) -> None:
        """Many rows to a statement, since each statement waits its turn for the GIL."""
        width, start = row.count("?"), 0
        while left := (len(values) - start) // width:
            rows = min(_ROWS, 1 << left.bit_length() - 1)  # few shapes, so all stay prepared
            self._driver.execute(_shape(head, row, rows), values[start : start + rows * width])
            start += rows * width


@cache
def _shape(head: str, row: str, rows: int) -> str:
    return f"{head} {', '.join([row] * rows)}"
