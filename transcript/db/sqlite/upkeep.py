"""Compacting the file, and copying it. Both run outside any transaction."""

from pathlib import Path
from typing import Any

from sqlalchemy import Connection

from transcript.db.sqlite import wal


def vacuum(connection: Connection) -> bool:
    # `secure_delete` would not do: pages keep copies of what moved before it was deleted.
    connection.exec_driver_sql("VACUUM")
    driver: Any = connection.connection.dbapi_connection
    timeout = connection.exec_driver_sql("PRAGMA busy_timeout").scalar_one() / 1000
    return wal.empty(driver, min(timeout, wal.LONGEST_WAIT))


def copy(connection: Connection, destination: Path) -> None:
    """Unlike a copy of the pages, this carries nothing of what was deleted."""
    connection.exec_driver_sql("PRAGMA query_only=OFF")
    try:
        connection.exec_driver_sql("VACUUM INTO ?", (str(destination),))
    finally:
        connection.exec_driver_sql("PRAGMA query_only=ON")
