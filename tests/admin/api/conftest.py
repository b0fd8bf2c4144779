import pytest

from tests.store.conftest import (  # noqa: F401
    migrated_file,
    migrated_url,
    postgres_url,
    sqlite_path,
)
from tests.support.providers import Provider
from tests.support.service import serving


@pytest.fixture
async def provider():
    async with Provider() as upstream:
        yield upstream


@pytest.fixture
async def service(store, provider):
    async with serving(store, provider.url) as running:
        yield running


@pytest.fixture
async def client(service):
    return await service.client("user-7/")


@pytest.fixture
async def chat(client):
    """The id of a new conversation."""
    return (await client.openai.conversations.create()).id
