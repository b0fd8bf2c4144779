import sqlite3
from contextlib import closing

import pytest

from engines.adapters.blocking import Blocking
from tests.support.messages import user
from tests.support.secrets import SECRET, files_holding
from tests.support.stores import fill
from transcript import Store
from transcript.db.keys import FILE_VARIABLE, VARIABLE
from transcript.db.sqlite import wal

OLD, NEW = "01" * 32, "02" * 32


@pytest.fixture(autouse=True)
def no_keys_unless_given(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)


@pytest.fixture
def sqlite_path(tmp_path):
    return str(tmp_path / "store.db")


@pytest.fixture
def location(sqlite_path):
    return sqlite_path


async def test_an_operator_encrypts_a_store_and_then_rotates_its_key(
    location, call, ask, monkeypatch, tmp_path
):
    async with Store.open(location) as store:
        await fill(store, 3, make=lambda _: [user(SECRET)])
    refused = await call("rekey")
    assert refused.exit_code == 2 and VARIABLE in refused.stderr and files_holding(location)

    monkeypatch.setenv(VARIABLE, OLD)
    first = await ask("rekey")
    assert first["values"] > 0 and first["retired"] == [] and not files_holding(location)

    monkeypatch.delenv(VARIABLE)
    monkeypatch.setenv(FILE_VARIABLE, str(file := tmp_path / "keys"))
    file.write_text(f"{NEW}\n")
    for line in ("list", "rekey", "migrate", "worker --once", "serve --port 0", "mcp"):
        refused = await call(line)
        assert refused.exit_code == 1 and first["key_id"] in refused.stderr, line
    file.write_text(f"{NEW}\n{OLD}\n")
    assert f"Keep {first['key_id']}" in (await call("rekey")).stdout

    file.write_text(f"{NEW}\n")
    assert SECRET in (await call("show KEY")).stdout and (await ask("verify"))["problems"] == []
    with Blocking(location) as blocking:
        assert SECRET in str(blocking.run(lambda host: host.store.window("chat")).messages)


async def test_a_rekey_says_when_a_reader_keeps_the_old_pages(location, call, monkeypatch):
    monkeypatch.setattr(wal, "LONGEST_WAIT", 0.05)
    async with Store.open(location) as store:
        await fill(store, 1)
    monkeypatch.setenv(VARIABLE, NEW)

    with closing(sqlite3.connect(location, isolation_level=None)) as reader:
        reader.executescript("BEGIN; SELECT * FROM transcript_entries")
        kept = await call("rekey")
        assert kept.exit_code == 6 and "transcript vacuum" in kept.stderr

    assert (await call("vacuum")).exit_code == 0 and not files_holding(location, "question")
