"""A feed that keeps a table equal to the store, through edits, erasures and deletions.

    transcript worker --feed examples.mirror_feed:mirror

The table is in the SQLite file that MIRROR_DB names, by default mirror.db.
"""

import asyncio
import hashlib
import json
import os
import sqlite3
from contextlib import closing

from transcript import Change

SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS entries (
    session_key, seq, id, kind, role, advancement_key, retracted, pinned, revision, message,
    PRIMARY KEY (session_key, seq)
);
CREATE TABLE IF NOT EXISTS versions (key_digest PRIMARY KEY, version);
"""
# It changes no row for a version that is out of date.
ADVANCE = """
INSERT INTO versions VALUES (?, ?)
ON CONFLICT DO UPDATE SET version = excluded.version WHERE version <= excluded.version
"""


async def mirror(change: Change) -> None:
    await asyncio.to_thread(write, change)


def write(change: Change) -> None:
    """One transaction, which does no harm if it is repeated or comes late."""
    key = change.session_key
    with closing(sqlite3.connect(os.environ.get("MIRROR_DB", "mirror.db"), timeout=30)) as db, db:
        db.executescript(SCHEMA)
        digest = hashlib.sha256(key.encode()).digest()  # this row outlives a deletion
        if not db.execute(ADVANCE, (digest, change.version)).rowcount:
            return  # this worker was frozen, and another has gone on
        if change.kind == "deletion":
            db.execute("DELETE FROM entries WHERE session_key = ?", (key,))
        for entry in change.entries:
            place = key, entry.seq, entry.id, entry.kind, entry.role, entry.advancement_key
            now = entry.retracted, entry.pinned, entry.revision, json.dumps(entry.message)
            db.execute("REPLACE INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", place + now)
