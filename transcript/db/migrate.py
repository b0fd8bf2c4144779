"""Bringing a database to this version's schema. Alembic is loaded only when there is work."""

import asyncio
import threading
from pathlib import Path

from sqlalchemy import Connection, column, inspect, select, table

from transcript.db import schema
from transcript.db.backend import Backend
from transcript.db.location import Location
from transcript.errors import SchemaMismatch

_alembic = threading.Lock()  # Alembic keeps the migration under way in module globals


async def ensure_schema(backend: Backend, location: Location) -> None:
    revision = await backend.read(stored_revision)
    if revision == schema.REVISIONS[-1]:
        return
    if backend.read_only:
        state = "holds no transcript store yet" if revision is None else "has an older schema"
        raise SchemaMismatch(
            f"{backend.location} {state}, and was opened read-only. Check that it is the right "
            "database, then run `transcript migrate`, or open it once for writing."
        )
    backend.drop_idle()  # the migration opens its own, and the server may allow only one
    await asyncio.to_thread(_upgrade, location, backend.timeout)


def stored_revision(connection: Connection) -> str | None:
    """The schema's revision, or None if there is none yet. One that we cannot use is refused."""
    inspector = inspect(connection)
    revision: str | None = None
    if inspector.has_table(schema.VERSION_TABLE):
        revision = connection.scalar(select(table(schema.VERSION_TABLE, column("version_num"))))
    if revision is None:
        if taken := sorted(set(inspector.get_table_names()) & set(schema.metadata.tables)):
            raise SchemaMismatch(
                f"The database has a table {taken[0]} that is not a transcript store's, and was "
                "left untouched. Use another database or, on PostgreSQL, another schema."
            )
    elif revision not in schema.REVISIONS:
        raise SchemaMismatch(
            f"The store has schema {revision!r}, and this version knows up to "
            f"{schema.REVISIONS[-1]!r}. It was left untouched; upgrade transcript-store to use it."
        )
    return revision


def alembic_include_name(name: str | None, type_: str, parent_names: object) -> bool:
    """Hides the store's tables, in any schema, from an application's own Alembic.

    Pass it to `context.configure` as `include_name`, or autogenerate will drop them.
    """
    return type_ != "table" or name not in schema.TABLES


def migrations_folder() -> Path:
    packaged = Path(__file__).parents[1] / "migrations"
    return packaged if packaged.is_dir() else packaged.parents[1] / "migrations"  # a checkout


def _upgrade(location: Location, timeout: float) -> None:
    with _alembic:
        from alembic import command
        from alembic.config import Config

        config = Config(attributes={"location": location, "timeout": timeout})
        config.set_main_option("script_location", str(migrations_folder()).replace("%", "%%"))
        command.upgrade(config, "head")
