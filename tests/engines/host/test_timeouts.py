"""An engine's timeout counts its own time, and not the store's or a blocked event loop's."""

import asyncio
import time

import pytest

from engines import AssembleResult, Host
from engines.plugins import guard
from engines.testing import ScriptedModel
from tests.support.agents import chat, engine
from tests.support.messages import calls
from tests.support.stores import fill, stalled

TIMEOUT = 0.3


def host_whose_engine(store, work):
    """It awaits `work()` whenever it assembles for the conversation `chat`."""

    async def assemble(_, params):
        if params.session_key == "chat":
            await work()
        return AssembleResult(messages=params.messages)

    return Host(store, engine(assemble=assemble), engine_timeout=TIMEOUT, background=False)


async def assert_in_service(host):
    assert (await chat(host, 9, conversation="later")).engine == "test"
    assert await host.store.notices.list("quarantine") == []


@pytest.mark.parametrize("from_a_task", [False, True])
async def test_a_stalled_database_is_not_held_against_an_engine(store, location, from_a_task):
    entered = asyncio.Event()

    async def write():
        entered.set()
        note = store.add_note("notes", {})
        await (asyncio.create_task(note) if from_a_task else note)

    await fill(store, 1, key="notes")
    async with host_whose_engine(store, write) as host:
        async with stalled(location):
            assembly = asyncio.create_task(host.assemble("chat"))
            await entered.wait()
            await asyncio.sleep(2 * TIMEOUT)
            assert not assembly.done()
        assert (await assembly).engine == "test"
        await assert_in_service(host)


async def test_a_stall_that_does_not_end_costs_only_that_assembly_its_engine(
    store, location, monkeypatch
):
    monkeypatch.setattr(guard, "_LONGEST_STALL", TIMEOUT)
    await fill(store, 1, key="notes")
    async with host_whose_engine(store, lambda: store.add_note("notes", {})) as host:
        async with stalled(location):
            context = await host.assemble("chat")
        assert context.engine == "legacy" and "The store has kept" in context.fallback_reason
        await assert_in_service(host)


async def test_a_tool_that_blocks_the_event_loop_is_not_held_against_an_engine(store):
    entered, blocked = asyncio.Event(), asyncio.Event()

    async def outlast_the_tool():
        entered.set()
        await blocked.wait()
        await asyncio.sleep(TIMEOUT / 10)

    async with host_whose_engine(store, outlast_the_tool) as host:
        async with host.turn("other", "go", advancement_key="k") as turn:
            await turn.call_model(ScriptedModel(calls("a")))
            beside = asyncio.create_task(chat(host, 0))
            await entered.wait()
            time.sleep(2 * TIMEOUT)
            blocked.set()
        assert (await beside).engine == "test"
        await assert_in_service(host)


@pytest.mark.parametrize("fault", ["hangs after a read", "is slow between reads", "computes"])
async def test_an_engine_that_takes_too_long_itself_is_quarantined(store, fault):
    async def hang():
        await store.conversation("chat")
        await asyncio.Event().wait()

    async def dawdle():
        for _ in range(100):
            await store.conversation("chat")
            await asyncio.sleep(TIMEOUT / 3)

    async def compute():
        for _ in range(1000):
            time.sleep(TIMEOUT / 30)
            await asyncio.sleep(0)

    work = {"hangs after a read": hang, "is slow between reads": dawdle, "computes": compute}
    async with host_whose_engine(store, work[fault]) as host:
        assert (await chat(host, 0)).engine == "legacy"
        [notice] = await store.notices.list("quarantine")
        assert "no answer in 0.3 s" in notice.details["reason"]


async def test_a_stall_excuses_no_engine_that_is_not_waiting_for_the_store(store, location):
    given_up = asyncio.Event()

    async def hang():
        try:
            await asyncio.Event().wait()
        finally:
            given_up.set()

    await fill(store, 1, key="notes")
    async with host_whose_engine(store, hang) as host:
        async with stalled(location):
            unrelated = asyncio.create_task(store.add_note("notes", {}))
            assembly = asyncio.create_task(host.assemble("chat"))
            await given_up.wait()
        await asyncio.gather(unrelated, assembly)
        assert (await host.status()).active == "legacy"
