"""Telling other processes to look at a conversation now. It is a hint: SQLite has no way to."""

from sqlalchemy import Connection, func, select

from transcript.ids import tag

COMMITS, DRAFTS = "transcript", "transcript_drafts"  # the channels


def signal(connection: Connection, session_key: str) -> None:
    """It is heard once the transaction commits. Those that signal queue for one lock to do so."""
    if connection.dialect.name == "postgresql":
        # Any role of the database may listen, so a signal does not carry the key itself.
        connection.execute(select(func.pg_notify(DRAFTS, tag(session_key))))
