"""Telling other processes to look at a conversation now. It is a hint: SQLite has no way to."""

from hashlib import blake2b

from sqlalchemy import Connection, func, select

COMMITS, DRAFTS = "transcript", "transcript_drafts"  # the channels


def signal(connection: Connection, session_key: str) -> None:
    """It is heard once the transaction commits. Those that signal queue for one lock to do so."""
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_notify(DRAFTS, name_of(session_key))))


def name_of(session_key: str) -> str:
    """Any role of the database may listen, so a signal does not carry the key itself."""
    return blake2b(session_key.encode(), digest_size=6).hexdigest()
