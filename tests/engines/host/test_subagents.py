import asyncio

import pytest

from engines import EngineError, Host, SubagentPreparation
from engines.host import subagents
from tests.support.agents import Spy, bulky, chat, engine
from tests.support.messages import exchange, user
from tests.support.stores import fill, stored
from transcript import Conflict, InvalidInput, NotFound


def ends(spy):
    return [(p.child_session_key, p.reason) for p in spy.params("on_subagent_ended")]


async def test_a_fork_starts_from_its_parent_and_an_isolated_child_from_nothing(store):
    await fill(store, 1)
    spy = Spy()
    async with Host(store, lambda: spy) as host:
        await host.spawn("chat", "forked", mode="fork", ttl=90)
        await host.spawn("chat", "alone")
        forked, alone = [await chat(host, 1, conversation=key) for key in ("forked", "alone")]

    assert forked.messages == [*exchange(0), user("question 1")] and len(alone.messages) == 1
    told = [
        (p.parent_session_key, p.context_mode, p.ttl_ms)
        for p in spy.params("prepare_subagent_spawn")
    ]
    assert told == [("chat", "fork", 90_000), ("chat", "isolated", None)]
    assert [each.session_key for each in await store.subagents.children("chat")] == [
        "forked",
        "alone",
    ]
    assert await stored(store) == exchange(0)


async def test_a_parent_too_large_to_fork_gives_an_isolated_child(local, monkeypatch):
    monkeypatch.setattr(subagents, "_LARGEST_FORK", 100)
    await fill(local, 3, make=bulky(100))
    async with Host(local) as host:
        assert (await host.spawn("chat", "child", mode="fork")).mode == "isolated"


@pytest.mark.parametrize("failure", [OSError("no slot"), asyncio.CancelledError()])
async def test_a_spawn_that_fails_is_rolled_back_once(store, failure):
    def rollback():
        rolled_back.append(True)
        raise RuntimeError("contained")

    async def prepare(*_):
        return SubagentPreparation(rollback=rollback)

    async def start(_):
        raise failure

    rolled_back = []
    await fill(store, 1)
    async with Host(store, engine(prepare_subagent_spawn=prepare)) as host:
        with pytest.raises(type(failure)):
            await host.spawn("chat", "child", mode="fork", start=start)

    assert rolled_back == [True] and await store.conversation("child") is None


async def test_a_rollback_spares_a_child_that_has_been_written_to(local):
    async with Host(local) as host:

        async def start(child):
            await chat(host, 0, conversation=child.session_key)
            raise OSError

        with pytest.raises(OSError):
            await host.spawn("chat", "child", start=start)
    assert await stored(local, "child") == exchange(0)


@pytest.mark.parametrize("fault", ["raises", "hangs"])
async def test_an_engine_that_cannot_prepare_fails_that_spawn_and_no_other(local, fault):
    async with Host(
        local, lambda: Spy(**{fault: "prepare_subagent_spawn"}), engine_timeout=0.5
    ) as host:
        with pytest.raises(EngineError):
            await host.spawn("chat", "child")
        assert await local.conversation("child") is None
        await host.spawn("chat", "child")


async def test_a_spawn_can_be_retried_but_takes_no_other_conversations_key(host, store):
    await fill(store, 1)
    assert await host.spawn("chat", "child") == await host.spawn("chat", "child")
    for error, parent, child, mode in [
        (Conflict, "child", "chat", "isolated"),
        (InvalidInput, "chat", "chat", "isolated"),
        (InvalidInput, "chat", "new", "clone"),
        (NotFound, "missing", "new", "fork"),
    ]:
        with pytest.raises(error):
            await host.spawn(parent, child, mode=mode)
    assert await stored(store) == exchange(0)


async def test_the_engine_hears_each_end_with_its_reason_and_only_deleting_removes(store):
    spy = Spy()
    async with Host(store, lambda: spy) as host:
        for key, ttl in (("a", 0.01), ("b", None), ("c", None), ("expired", 0.01), ("young", 900)):
            await host.spawn("chat", key, ttl=ttl)
        await host.end_subagent("a")
        await host.end_subagent("a")
        await host.end_subagent("b", "released")
        await host.end_subagent("c", "deleted")
        await asyncio.sleep(0.03)
        await host.sweep()
        assert await host.sweep() == []

    assert ends(spy) == [
        ("a", "completed"),
        ("b", "released"),
        ("c", "deleted"),
        ("expired", "swept"),
    ]
    left = {each.session_key for each in (await store.conversations()).items}
    assert left == {"a", "b", "expired", "young"}


@pytest.mark.parametrize("fault", ["raises", "hangs"])
async def test_an_end_that_a_broken_engine_missed_reaches_the_repaired_one(
    store, monkeypatch, fault
):
    async with Host(store, lambda: Spy(**{fault: "on_subagent_ended"}), engine_timeout=0.5) as host:
        await host.spawn("chat", "child")
        with monkeypatch.context() as patch:
            patch.setattr("transcript.subagents._RETELL", -1)
            await host.end_subagent("child")
    spy = Spy()
    async with Host(store, lambda: spy) as host:
        await host.sweep()
    assert ends(spy) == [("child", "completed")]


async def test_a_host_of_another_engine_leaves_the_sweeping_to_the_one_that_spawned(store):
    spy = Spy()
    async with Host(store, lambda: spy, background=False) as host, Host(store) as stranger:
        await host.spawn("chat", "child", ttl=0.001)
        await asyncio.sleep(0.02)
        assert await stranger.sweep() == []
        await host.sweep()
    assert ends(spy) == [("child", "swept")]
