"""Compacting the file, and copying it. Both run outside any transaction."""

from pathlib import Path

from sqlalchemy import Connection

from transcript.db import search_index

_READERS_PATIENCE = 2_000  # milliseconds; writers wait for as long as we wait for readers


def vacuum(connection: Connection) -> bool:
    run = connection.exec_driver_sql
    # `secure_delete` would not do: pages keep copies of what moved before it was deleted.
    search_index.scrub(connection)
    run("VACUUM")
    usual = run("PRAGMA busy_timeout").scalar_one()
    run(f"PRAGMA busy_timeout = {min(usual, _READERS_PATIENCE)}").all()
    try:
        return not run("PRAGMA wal_checkpoint(TRUNCATE)").one()[0]
    finally:
        run(f"PRAGMA busy_timeout = {usual}").all()


def copy(connection: Connection, destination: Path) -> None:
    """Unlike a copy of the pages, this carries nothing of what was deleted."""
    connection.exec_driver_sql("PRAGMA query_only=OFF")
    try:
        connection.exec_driver_sql("VACUUM INTO ?", (str(destination),))
    finally:
        connection.exec_driver_sql("PRAGMA query_only=ON")
