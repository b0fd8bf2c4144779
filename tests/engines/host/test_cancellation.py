import asyncio

import pytest

from engines import Host
from engines.testing import ScriptedModel
from tests.support.agents import Spy, run
from tests.support.cancelling import ALWAYS, at_every_await
from transcript import Store
from transcript.calls.steps import START_CALL
from transcript.drafts.steps import ADD_REPLY


@pytest.mark.parametrize("cancelled_in", [START_CALL, ADD_REPLY], ids=["start", "reply"])
async def test_a_turn_cancelled_while_it_records_a_call_ends_that_record(
    location, monkeypatch, cancelled_in
):
    async with Store.open(location) as store, Host(store) as host:
        run_step = store.backend.step

        def step(which, *arguments):
            if which is cancelled_in:
                turn.cancel()
            return run_step(which, *arguments)

        monkeypatch.setattr(store.backend, "step", step)
        turn = asyncio.create_task(run(host, "turn", "hello", ScriptedModel("hi")))
        await asyncio.wait([turn])

    async with Store.open(location) as store:
        [call] = await store.calls.list("chat")
    assert turn.cancelled() and call.ended_at is not None


async def test_a_host_that_is_cancelled_as_it_closes_still_disposes_of_its_engine(sqlite_path):
    async def trial(plan):
        engine = Spy()
        async with Store.open(sqlite_path) as store:
            host = await Host(store, lambda: engine).__aenter__()
            await plan.run(host.close())
        assert engine.names("dispose") == ["dispose"]

    assert await at_every_await(trial, again=ALWAYS)
