"""The stores that releases wrote: an SQLite file and a PostgreSQL dump, each with its record."""

import asyncio
import shutil
from contextlib import contextmanager
from pathlib import Path

import asyncpg

from tests.support import postgres

FOLDERS = sorted(path.parent for path in Path(__file__).parent.glob("*/store.sql"))
ENCRYPTED, KEY = "-encrypted", "5a" * 32  # how such a folder's name ends, and the key to its stores


@contextmanager
def copy_of(folder, scratch, server=None):
    """The location of a copy: in the folder `scratch` or, given its URL, on a server."""

    async def load(url):
        connection = await asyncpg.connect(url)
        await connection.execute((folder / "store.sql").read_text(encoding="utf-8"))
        await connection.close()

    if server is None:
        yield shutil.copy(folder / "store.sqlite", scratch)
    else:
        with postgres.scratch_database(server) as url:
            asyncio.run(load(url))
            yield url
