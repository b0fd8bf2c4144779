"""Usual commits on SQLite: one lookup for them all, and their writes together.

As on PostgreSQL, nothing is decided here. A turn is appended only where the full operation
plainly would append it, and any other goes to that operation.
"""

import sqlite3
from functools import cache
from typing import Any

from transcript.db.records import Appended, NewTurn

_ROWS = 64  # to a statement; its parameters stay under the 999 of older builds

# Parameters have no numbers, since Python 3.12.0 to 3.12.3 warn of those on every statement.
_FREE = (
    """
    WITH asked (session_key, session_id, after_key, key) AS (VALUES {})
    SELECT c.session_key, c.id, c.head_seq, c.session_id
    FROM asked a CROSS JOIN transcript_conversations c
    WHERE c.session_key = a.session_key AND c.changed
      AND c.session_id = coalesce(a.session_id, c.session_id)
      AND c.last_key = coalesce(a.after_key, c.last_key)
      AND NOT EXISTS (SELECT 1 FROM transcript_turns
                      WHERE conversation_id = c.id AND advancement_key = a.key)
      AND NOT EXISTS (SELECT 1 FROM transcript_drafts
                      WHERE conversation_id = c.id AND advancement_key = a.key)
    """,
    "(?, ?, ?, ?)",
)
_MOVE = """
UPDATE transcript_conversations
SET head_seq = head_seq + ?, messages = messages + ?, turns = turns + 1,
    head_nonce = ?, last_key = ?, updated_at = ?
WHERE id = ?
"""
# OR FAIL spares a statement its own journal. Any error rolls back the whole transaction anyway.
_TURNS = (
    "INSERT OR FAIL INTO transcript_turns"
    " (conversation_id, advancement_key, first_seq, last_seq, metadata) VALUES {}",
    "(?, ?, ?, ?, ?)",
)
_ENTRIES = (
    "INSERT OR FAIL INTO transcript_entries (conversation_id, seq, nonce, advancement_key, role,"
    " created_at, pinned, size, body, kind, revision, aborted, retracted) VALUES {}",
    "(?, ?, ?, ?, ?, ?, ?, ?, ?, 'message', 1, 0, 0)",
)


def append(driver: sqlite3.Connection, turns: list[NewTurn]) -> dict[str, Appended]:
    """Of turns in different conversations, store the usual ones. Returns those, by session key."""
    asked: list[Any] = []
    for turn in turns:
        if turn.token is None and turn.replaces is None:
            asked += (turn.session_key, turn.session_id, turn.after_key, turn.advancement_key)
    free = {row[0]: row for row in _run(driver, *_FREE, asked)}
    appended, moves, keys, entries = {}, [], list[Any](), list[Any]()
    for turn in turns:
        if turn.session_key not in free:
            continue
        _, conversation, seq, session_id = free[turn.session_key]
        key, nonce, count = turn.advancement_key, turn.nonce, len(turn.records)
        keys += (conversation, key, seq + 1, seq + count, turn.metadata)
        for role, at, pinned, size, body in turn.records:
            seq += 1
            # The driver binds a bool ten times as slowly as an int.
            entries += (conversation, seq, nonce, key, role, at, +pinned, size, body)
        moves.append((count, count, nonce, key, at, conversation))
        appended[turn.session_key] = Appended(conversation, seq, session_id)
    if moves:
        driver.executemany(_MOVE, moves)
        _run(driver, *_TURNS, keys)
        _run(driver, *_ENTRIES, entries)
    return appended


def _run(driver: sqlite3.Connection, sql: str, row: str, values: list[Any]) -> list[Any]:
    """Many rows to a statement, since each statement waits its turn for the GIL."""
    width, start, found = row.count("?"), 0, list[Any]()
    while left := (len(values) - start) // width:
        rows = min(_ROWS, 1 << left.bit_length() - 1)  # few shapes, so all stay prepared
        found += driver.execute(_shape(sql, row, rows), values[start : start + rows * width])
        start += rows * width
    return found


@cache
def _shape(sql: str, row: str, rows: int) -> str:
    return sql.format(", ".join([row] * rows))
