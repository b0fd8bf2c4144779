"""An application that shares the database, and drafts its own migrations."""

import asyncio
import re
import subprocess
import sys

import pytest
from alembic import command
from alembic.config import Config
from sqlalchemy import Column, Integer, MetaData, Table

from tests.support import postgres
from transcript import Store, alembic_include_name
from transcript.db import schema

ENV = """
import asyncio
from alembic import context
from sqlalchemy import NullPool
from sqlalchemy.ext.asyncio import create_async_engine

def migrate(connection):
    context.configure(connection, **given)
    context.run_migrations()

async def main(url):
    async with create_async_engine(url, poolclass=NullPool).connect() as connection:
        await connection.run_sync(migrate)

given = dict(context.config.attributes)
asyncio.run(main(given.pop("url")))
"""
ITS_OWN = {
    ("create_table", "orders"),
    ("add_column", "users"),
    ("drop_column", "users"),
    ("drop_table", "transcript_notes"),
}


@pytest.fixture
def database(postgres_database):
    with postgres.scratch_database(postgres_database) as url:
        yield url


@pytest.fixture(params=["public", "tenant"])
async def draft(request, database, tmp_path):
    """Gives the operations of a drafted upgrade, each with its table or index."""
    await postgres.execute(database, "CREATE SCHEMA tenant")
    await postgres.execute(database, "CREATE TABLE users (id int, transcript_entries int)")
    await postgres.execute(database, "CREATE TABLE transcript_notes (id int)")
    async with Store.open(postgres.with_options(database, f"search_path={request.param}")):
        pass
    models = MetaData()
    Table("users", models, Column("id", Integer), Column("age", Integer))
    Table("orders", models, Column("id", Integer))
    config = Config(tmp_path / "alembic.ini")
    command.init(config, str(tmp_path / "migrations"))
    (tmp_path / "migrations/env.py").write_text(ENV)

    async def draft(**options):
        url = re.sub(r"^\w+", "postgresql+asyncpg", database)
        options |= {"url": url, "target_metadata": models}
        options["include_schemas"] = request.param != "public"
        config = Config(tmp_path / "alembic.ini", attributes=options)
        await asyncio.to_thread(command.revision, config, autogenerate=True)
        (script,) = tmp_path.glob("migrations/versions/*.py")
        upgrade = script.read_text().partition("def downgrade")[0]
        return set(re.findall(r"op\.(\w+)\((?:op\.f\()?'(\w+)'", upgrade))

    return draft


async def test_without_the_filter_every_table_of_the_store_is_dropped(draft):
    assert await draft() >= ITS_OWN | {("drop_table", name) for name in schema.TABLES}


async def test_with_the_filter_only_the_applications_changes_remain(draft):
    assert await draft(include_name=alembic_include_name) == ITS_OWN


async def test_the_filter_combines_with_the_applications_own(draft):
    def include_name(name, type_, parents):
        return alembic_include_name(name, type_, parents) and name != "transcript_notes"

    assert await draft(include_name=include_name) == ITS_OWN - {("drop_table", "transcript_notes")}


def test_importing_the_filter_does_not_import_alembic():
    code = "from transcript import alembic_include_name; import sys; exit('alembic' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
