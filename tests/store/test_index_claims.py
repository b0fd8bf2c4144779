import asyncio
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from engines import Worker
from tests.support.stores import fill, until
from transcript.search import indexer, indexing


async def test_workers_do_not_tokenise_the_same_messages(store, other, monkeypatch):
    await asyncio.gather(*(fill(store, 1, key=f"chat-{n}") for n in range(300)))
    await store.work.due(["index"])
    tokenised, tokenise = [], indexing.tokenise

    def counted(step, *rest):
        tokenised.append(step.start.session_key)
        tokenise(step, *rest)

    monkeypatch.setattr(indexing, "tokenise", counted)
    monkeypatch.setattr(indexer, "LONGEST_CLAIM", 10**9)
    async with Worker(store, lease=1000) as one, Worker(other, lease=1000) as another:
        await asyncio.gather(one.run_once(), another.run_once())

    assert len(tokenised) == len(set(tokenised)) == 300


async def test_the_claim_of_a_process_that_died_is_due_again_and_can_be_indexed_at_once(store):
    for key in ("brief", "long"):
        await fill(store, 1, key=key)
        await store.work.due(["index"])
        duration = 1000 if key == "brief" else indexer.LONGEST_CLAIM
        assert key in await store.backend.write(indexer.claim_due, 10, 0, duration)
        if key == "brief":
            await until(lambda: store.work.due(["index"]))
            assert await store.index.claim(waited=0, lease=1) == 2

    assert await store.index() == 2


@pytest.mark.parametrize("beside", [None, "reading", "writing"])
async def test_indexing_lets_go_of_the_gil_only_while_an_operation_waits(
    store, monkeypatch, beside
):
    await fill(store, 3)
    pauses = []
    monkeypatch.setattr(indexer, "time", SimpleNamespace(monotonic=lambda: 1, sleep=pauses.append))
    with ExitStack() as under_way:
        if beside:
            getattr(store.backend, beside).enter()
            under_way.callback(getattr(store.backend, beside).leave)
        messages = await store.index()

    assert messages == 6
    assert len(pauses) == (messages if beside else 0)
