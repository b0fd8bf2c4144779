import shutil
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.messages import exchange
from tests.support.stores import fill, run_sql, stored
from transcript import NotFound, SchemaMismatch, Store, StoreError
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
