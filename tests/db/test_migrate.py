import asyncio
import os
import subprocess
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import inspect

from tests.support import postgres
from tests.support.children import child, open_and_commit, start_together
from tests.support.messages import exchange
from tests.support.stores import definitions, dump, fill, run_sql, stored
from transcript import NotFound, SchemaMismatch, Store
from transcript.db import schema
from transcript.db.migrate import migrations_folder

CHECKOUT = Path(__file__).parents[2]


def test_the_list_of_revisions_is_that_of_the_migrations():
    scripts = ScriptDirectory(str(migrations_folder())).walk_revisions()
    assert tuple(script.revision for script in scripts)[::-1] == schema.REVISIONS


async def test_the_migrated_schema_equals_the_declared_one(store):
    def differences(connection):
        options = {"version_table": schema.VERSION_TABLE, "compare_server_default": True}
        if connection.dialect.name == "sqlite":  # Alembic cannot describe FTS5's index
            options["include_object"] = lambda _, name, *__: "_search" not in (name or "")
        return compare_metadata(
            MigrationContext.configure(connection, opts=options), schema.metadata
        )

    assert await store.backend.read(differences) == []


async def test_index_conditions_keys_and_collations_are_as_declared(store):
    def as_declared(connection):
        schema.metadata.drop_all(connection)
        schema.metadata.create_all(connection)
        return definitions(connection)

    migrated = await store.backend.read(definitions)

    assert "WHERE" in migrated["transcript_events"]
    assert migrated == await store.backend.write(as_declared)


async def test_alembic_upgrade_head_works_from_the_checkout(location):
    done = await asyncio.to_thread(
        subprocess.run,
        [sys.executable, "-m", "alembic", "upgrade", "head"],
        cwd=CHECKOUT,
        env={**os.environ, "TRANSCRIPT_DB": location},
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stderr
    async with Store.open(location, read_only=True) as store:
        assert await stored(store) == []


async def test_alembic_drafts_no_change_where_the_declared_schema_has_none(store, location):
    config = Config(CHECKOUT / "alembic.ini", attributes={"location": location})
    await asyncio.to_thread(command.check, config)  # raises, with the changes that it would draft


async def test_several_processes_open_a_new_database_together(location):
    async with AsyncExitStack() as stack:
        hosts = [
            await stack.enter_async_context(child(open_and_commit, location, name, 1))
            for name in "abcde"
        ]
        await start_together(hosts)
        assert [await host.hear() for host in hosts] == [["committed"]] * 5

    async with Store.open(location, read_only=True) as store:
        assert len(await stored(store)) == 20


async def test_several_stores_of_one_process_open_a_new_database_together(location):
    async def use(n):
        async with Store.open(location) as store:
            return await fill(store, 1, start=n)

    turns = await asyncio.gather(*map(use, range(3)))

    assert sorted(entry.seq for turn in turns for entry in turn) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("read_only", [False, True])
async def test_a_newer_schema_is_refused_with_the_fix_named(store, location, read_only):
    await fill(store, 1)
    await run_sql(store, f"UPDATE {schema.VERSION_TABLE} SET version_num = '9999'")
    before = await dump(store)

    with pytest.raises(SchemaMismatch, match=r"9999.*upgrade transcript-store"):
        await Store.open(location, read_only=read_only)
    assert await dump(store) == before


async def test_an_older_schema_opened_read_only_is_an_error_not_an_empty_list(
    store, location, monkeypatch
):
    monkeypatch.setattr(schema, "REVISIONS", (*schema.REVISIONS, "next"))
    with pytest.raises(SchemaMismatch, match=r"older schema.*for writing"):
        await Store.open(location, read_only=True)


async def test_read_only_finds_no_store_where_there_is_none(location):
    with pytest.raises((NotFound, SchemaMismatch), match=r"no (transcript )?store"):
        await Store.open(location, read_only=True)


async def test_postgresql_shares_a_database_with_the_application(postgres_url):
    await postgres.execute(postgres_url, "CREATE TABLE alembic_version AS SELECT 'theirs' AS v")

    async with Store.open(postgres_url) as store:
        await fill(store, 1)
        assert await stored(store) == exchange(0)
        tables = await store.backend.read(lambda each: inspect(each).get_table_names())

    assert [name for name in tables if not name.startswith("transcript_")] == ["alembic_version"]
    assert (await postgres.execute(postgres_url, "TABLE alembic_version"))[0]["v"] == "theirs"


async def test_a_table_of_our_name_that_is_not_ours_is_refused(postgres_url):
    await postgres.execute(postgres_url, "CREATE TABLE transcript_entries (line text)")
    with pytest.raises(SchemaMismatch, match="transcript_entries"):
        await Store.open(postgres_url)
