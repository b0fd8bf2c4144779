import asyncio
import resource
import shutil
import sqlite3
import stat
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from tests.support import modes
from tests.support.children import child
from tests.support.messages import exchange
from tests.support.stores import fill, run_sql, stored
from transcript import (
    LimitExceeded,
    NotFound,
    ReadOnly,
    SchemaMismatch,
    Store,
    StoreError,
    Unavailable,
)
from transcript.db import schema


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


async def test_the_file_and_its_side_files_are_private_and_fully_synced(sqlite_path, tmp_path):
    def settings(connection):
        pragmas = ("journal_mode", "synchronous")
        return [connection.exec_driver_sql(f"PRAGMA {name}").scalar() for name in pragmas]

    async with Store.open(sqlite_path) as store:
        await fill(store, 1)
        assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o600}
        assert await store.backend.write(settings) == ["wal", 2]


async def test_a_closed_store_is_one_file_that_can_be_copied(sqlite_path, tmp_path):
    async with Store.open(sqlite_path) as store:
        await fill(store, 1)
        await stored(store)
    shutil.copy(sqlite_path, tmp_path / "copy.db")

    async with Store.open(tmp_path / "copy.db", read_only=True) as copy:
        assert await stored(copy) == exchange(0)


def text_file(path):
    path.write_text('{"role": "user", "content": "hi"}\n' * 200)


def one_byte(path):
    path.write_text("\n")


def other_database(path):
    with closing(sqlite3.connect(path)) as theirs:
        theirs.execute("CREATE TABLE theirs (x)")


def other_database_with_its_wal(path):
    """As its program would leave it in a crash, with the table still in the WAL alone."""
    with closing(sqlite3.connect(path.with_name("live"))) as theirs:
        theirs.execute("PRAGMA journal_mode=WAL")
        theirs.execute("CREATE TABLE theirs (x)")
        for suffix in ("", "-wal"):
            shutil.copy(path.with_name(f"live{suffix}"), f"{path}{suffix}")


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("make", [text_file, one_byte, other_database, other_database_with_its_wal])
async def test_a_file_that_is_not_ours_is_refused_untouched(tmp_path, make, read_only):
    make(tmp_path / "theirs")
    before = contents(tmp_path)

    with pytest.raises(SchemaMismatch, match="not a transcript store"):
        await Store.open(tmp_path / "theirs", read_only=read_only)
    assert contents(tmp_path) == before


async def test_a_file_with_a_newer_schema_is_refused_untouched(sqlite_path, tmp_path):
    async with Store.open(sqlite_path) as store:
        await run_sql(store, f"UPDATE {schema.VERSION_TABLE} SET version_num = '9999'")
    before = contents(tmp_path)

    with pytest.raises(SchemaMismatch):
        await Store.open(sqlite_path)
    assert contents(tmp_path) == before


async def test_read_only_creates_nothing(tmp_path):
    with pytest.raises(NotFound):
        await Store.open(tmp_path / "folder" / "missing.db", read_only=True)
    assert contents(tmp_path) == {}


async def test_a_path_that_cannot_be_a_file_is_a_typed_error(tmp_path):
    text_file(tmp_path / "file")
    for path in (tmp_path, tmp_path / "file" / "store.db"):
        with pytest.raises(StoreError):
            await Store.open(path)


async def test_a_damaged_file_is_named_as_such(sqlite_path):
    async with Store.open(sqlite_path) as store:
        await fill(store, 1)
    path = Path(sqlite_path)
    path.write_bytes(path.read_bytes()[:100].ljust(path.stat().st_size, b"\xff"))

    with pytest.raises(StoreError, match="damaged"):
        await Store.open(path)


async def test_an_sqlite_that_is_too_old_is_refused_before_a_file_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 31, 1))

    with pytest.raises(StoreError, match=r"3\.32 or later"):
        await Store.open(tmp_path / "store.db")
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(("module", "named"), [("fts5", "FTS5"), ("json_each", "JSON")])
async def test_an_sqlite_that_lacks_a_module_is_refused(tmp_path, monkeypatch, module, named):
    class Lacking(sqlite3.Connection):
        def execute(self, statement):
            return super().execute(statement.replace(module, "absent"))

    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=Lacking))

    with pytest.raises(StoreError, match=f"lacks {named}"):
        await Store.open(tmp_path / "store.db")


async def test_a_value_too_long_for_sqlite_is_past_a_limit(sqlite_path):
    async with Store.open(sqlite_path) as store:
        with pytest.raises(LimitExceeded):
            await run_sql(store, "SELECT zeroblob(3000000000)")


async def test_running_out_of_descriptors_is_retryable(sqlite_path):
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    await (await Store.open(sqlite_path)).close()
    async with Store.open(sqlite_path) as store:
        for _ in range(2):  # first the lock's files are wanting, and then a reader's own
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, limit[1]))
            try:
                calls = [fill(store, 1), *(stored(store) for _ in range(20))]
                outcomes = await asyncio.gather(*calls, return_exceptions=True)
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, limit)
            assert {type(each) for each in outcomes} <= {list, Unavailable}
            await fill(store, 1)

        assert await stored(store) == exchange(0)


async def visit(path, *, read_only=False):
    async with child(modes.visit, path, read_only) as visitor:
        return await visitor.hear()


async def test_a_file_that_cannot_be_written_is_refused_to_a_writer_and_open_to_a_reader(tmp_path):
    path = tmp_path / "store.db"
    await visit(path)
    path.chmod(0o400)
    before = contents(tmp_path)

    assert isinstance(await visit(path), ReadOnly)
    assert contents(tmp_path) == before
    assert await visit(path, read_only=True) == exchange(0)

    path.chmod(0o600)  # the reader's side files took the old mode
    assert "store.db-wal cannot be written" in str(await visit(path))


async def test_where_nothing_can_be_written_a_backup_is_read_and_a_store_says_why_not(tmp_path):
    path, copy = tmp_path / "store.db", tmp_path / "copy.db"
    await visit(path)
    async with Store.open(path) as store:
        await store.backup(copy)
    copy.chmod(0o444)
    tmp_path.chmod(0o500)

    assert await visit(copy, read_only=True) == exchange(0)
    assert "Only a backup" in str(await visit(path, read_only=True))
