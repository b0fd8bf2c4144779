import asyncio
import json

import pytest

from tests.admin.cli.support import (
    fill_chat,
    invoke,
)
from tests.exchange.files import HEADER, jsonl
from tests.store.conftest import (  # noqa: F401
    migrated_file,
    migrated_url,
    postgres_url,
    sqlite_path,
)
from transcript import Store


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def call(location):
    return lambda line, **options: asyncio.to_thread(invoke, location, line, **options)


@pytest.fixture
def ask(call):
    async def answer(line, **options):
        done = await call(f"{line} --json", **options)
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout)

    return answer


@pytest.fixture
def source(tmp_path):
    """Ten messages, with three notes after each."""
    records = [HEADER]
    for number in range(10):
        message = {"role": ("user", "assistant")[number % 2], "content": f"text {number}"}
        records += [{"type": "message", "message": message}, *[{"type": "custom"}] * 3]
    return jsonl(tmp_path / "chat.jsonl", records)


@pytest.fixture
async def chat(monkeypatch, sqlite_path):  # noqa: F811
    monkeypatch.setenv("TRANSCRIPT_DB", sqlite_path)
    async with Store.open(sqlite_path) as store:
        await fill_chat(store)
        yield store
