import asyncio

import pytest

from engines import Host
from engines.testing import ScriptedModel
from tests.support.agents import Spy, run
from tests.support.cancelling import ALWAYS, at_every_await
from transcript import Store


@pytest.mark.parametrize("step", ["start", "ending"])
async def test_a_turn_cancelled_while_it_records_a_call_ends_that_record(
    location, monkeypatch, step
):
    async with Store.open(location) as store, Host(store) as host:
        record = getattr(store.calls, step)

        async def start(*arguments, **options):
            call = await record(*arguments, **options)
            turn.cancel()
            await asyncio.sleep(0.01)
            return call

        def ending(*arguments, **options):
            turn.cancel()
            return record(*arguments, **options)

        monkeypatch.setattr(store.calls, step, {"start": start, "ending": ending}[step])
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
