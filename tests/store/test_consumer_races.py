"""Subscribing and forgetting lock no conversation, so on PostgreSQL they overlap its writers."""

import asyncio

import pytest

from tests.support.stores import fill
from tests.support.workers import tallied, tally
from transcript.consumers import positions, state


@pytest.fixture
def location(postgres_url):
    return postgres_url


def once_after(monkeypatch, module, name, meanwhile):
    """Await `meanwhile()` in the middle of the next transaction that calls this function."""
    function = getattr(module, name)

    def paused(connection, *arguments, **options):
        monkeypatch.setattr(module, name, function)
        result = function(connection, *arguments, **options)
        connection.connection.dbapi_connection.run_async(lambda _: meanwhile())
        return result

    monkeypatch.setattr(module, name, paused)


async def test_a_first_run_survives_a_worker_that_subscribes_meanwhile(store, other, monkeypatch):
    await fill(store, 1)
    once_after(monkeypatch, positions, "_get", lambda: other.work.subscribe("job:tally"))

    await store.consumers.catch_up("chat", "job:tally", tally)

    assert await tallied(store, "chat") == ["turn-0"]


async def test_a_consumer_forgotten_as_it_stores_its_output_leaves_none_to_be_doubled(
    store, other, monkeypatch
):
    await fill(store, 1)
    forgetting = []

    async def forget():
        forgetting.append(asyncio.create_task(other.work.forget("job:tally")))
        await asyncio.wait(forgetting, timeout=0.2)

    once_after(monkeypatch, state, "apply", forget)
    await store.consumers.catch_up("chat", "job:tally", tally)
    await forgetting[0]

    await store.consumers.catch_up("chat", "job:tally", tally)
    assert await tallied(store, "chat") == ["turn-0"]
