"""Hypothesis calls plain functions, so these tests drive one event loop themselves."""

import asyncio
from collections import Counter

import httpx
import pytest

from transcript import Store
from transcript_admin.web import inspector


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture
def store(run, location):
    opened = run(Store.open(location).__aenter__())
    yield opened
    run(opened.close())


@pytest.fixture
def web(run, store):
    """A client of the inspector, in this process. An error of a page is raised in the test."""
    client = httpx.AsyncClient(
        transport=httpx.ASGITransport(inspector(store, "token")),
        base_url="http://127.0.0.1:8411",
        headers={"Authorization": "Bearer token"},
        follow_redirects=True,
    )
    yield client
    run(client.aclose())


@pytest.fixture
def tally(request):
    """What became of the examples."""
    counts = Counter()
    yield counts
    print(f"{request.node.name}: {', '.join(f'{n:,} {k}' for k, n in sorted(counts.items()))}")
