import pytest

from engines import Host
from tests.store.conftest import (  # noqa: F401
    migrated_file,
    migrated_url,
    postgres_url,
    sqlite_path,
)
from transcript import Store


@pytest.fixture
async def host(store):
    async with Host(store) as opened:
        yield opened


@pytest.fixture
async def local(sqlite_path):  # noqa: F811
    """A store on SQLite alone, for long tests of what no backend can affect."""
    async with Store.open(sqlite_path) as opened:
        yield opened


@pytest.fixture
async def replica(other):
    """A second host on the same database, which shares nothing else with the first."""
    async with Host(other) as opened:
        yield opened
