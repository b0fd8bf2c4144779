"""Migrating takes longer than most of these tests, so here `location` holds an empty store."""

import asyncio
import shutil

import pytest

from tests.support import postgres
from transcript import Store
from transcript.db import schema


async def migrate(location):
    await (await Store.open(location)).close()


@pytest.fixture(scope="session")
def migrated_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("migrated") / "store.db"
    asyncio.run(migrate(path))
    return path


@pytest.fixture(scope="session")
def migrated_url(postgres_database):
    url = asyncio.run(postgres.new_schema(postgres_database))
    asyncio.run(migrate(url))
    return url


@pytest.fixture
def sqlite_path(migrated_file, tmp_path):
    return str(shutil.copy(migrated_file, tmp_path))


@pytest.fixture
async def postgres_url(migrated_url):
    deletes = "".join(f"DELETE FROM {table};" for table in schema.metadata.tables)
    await postgres.execute(migrated_url, f"DO $$ BEGIN {deletes} END $$")
    return migrated_url
