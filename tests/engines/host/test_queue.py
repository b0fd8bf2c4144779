"""Turns that arrive while another runs."""

import asyncio

import pytest

from engines import Host, TurnAborted
from engines.testing import ScriptedModel
from tests.support.agents import run
from tests.support.children import child
from tests.support.messages import reply, user
from tests.support.people import Paused, begun, places, queued, said, wait_in_line
from tests.support.stores import stored
from transcript import DraftBusy, LeaseLost, LimitExceeded, TurnConflict, limits


async def test_turns_from_two_replicas_are_answered_in_order_of_arrival(host, replica, store):
    first = await begun(host, "A", model := Paused("ok"))
    models = {key: ScriptedModel("ok") for key in "BCDEF"}
    waiting = [
        await queued((replica, host)[n % 2], key, models[key]) for n, key in enumerate(models)
    ]

    model.go.set()
    await asyncio.gather(first, *waiting)

    assert await said(store) == [*"ABCDEF"] and await places(store) == []
    assert [each["content"] for each in models["F"].contexts[0].messages[::2]] == [*"ABCDEF"]


async def test_turns_begun_in_one_breath_on_a_new_host_keep_their_order(host, store):
    keys = [str(n) for n in range(20)]

    await asyncio.gather(*(run(host, key, key, ScriptedModel("ok")) for key in keys))

    assert await said(store) == keys


async def test_a_newcomer_does_not_pass_a_waiter_that_has_yet_to_wake(host, replica, store):
    first = await begun(host, "A", model := Paused("ok"))
    second = await queued(replica, "B")
    model.go.set()
    await first

    await run(host, "C", "C", ScriptedModel("ok"))

    assert await second and await said(store) == [*"ABC"]


async def test_a_waiter_that_is_cancelled_or_times_out_gives_up_its_place(host, store):
    first = await begun(host, "A", model := Paused("ok"))
    cancelled = await queued(host, "B")
    async with Host(store, busy_timeout=0.05) as hasty:
        with pytest.raises(DraftBusy, match="'A'"):
            await run(hasty, "C", "C", ScriptedModel())
    last = await queued(host, "D")
    cancelled.cancel()
    await asyncio.wait([cancelled])

    assert await places(store) == ["D"]
    model.go.set()
    await asyncio.gather(first, last)
    assert await said(store) == ["A", "D"]


async def test_the_place_of_a_killed_waiter_lapses_with_its_lease(host, store, location):
    first = await begun(host, "A", model := Paused("ok"))
    async with child(wait_in_line, location, 0.5) as waiter:
        await waiter.hear()
        last = await queued(host, "B")

    model.go.set()
    await asyncio.gather(first, last)

    assert await said(store) == ["A", "B"] and await places(store) == []


async def test_a_place_is_kept_for_longer_than_one_lease(store, replica):
    first = await begun(replica, "A", model := Paused("ok"))
    async with Host(store, lease=0.9) as host:
        second = await queued(host, "B")
        third = await queued(replica, "C")
        await asyncio.sleep(1.3)
        model.go.set()
        await asyncio.gather(first, second, third)

    assert await said(store) == [*"ABC"]


async def test_a_retry_shares_the_place_of_its_key_and_the_turn_runs_once(host, replica, store):
    first = await begun(host, "A", model := Paused("ok"))
    once = ScriptedModel("only once")
    tasks = [
        await queued(host, "B", once),
        await queued(host, "C"),
        await queued(replica, "B", once),
    ]

    model.go.set()
    _, one, _, again = await asyncio.gather(first, *tasks)

    assert await said(store) == [*"ABC"] and one.reply == again.reply == "only once"


async def test_a_retry_of_the_running_turn_goes_before_those_that_would_abort_it(host, store):
    first = await begun(host, "A", model := Paused(ConnectionError()))
    second, retry = await queued(host, "B"), await queued(host, "A", ScriptedModel("at last"))

    model.go.set()
    await asyncio.gather(first, second, retry, return_exceptions=True)

    assert await stored(store) == [user("A"), reply("at last"), user("B"), reply("ok")]


async def test_a_waiter_that_is_refused_when_its_turn_comes_holds_nobody_up(host, store):
    first = await begun(host, "A", model := Paused("ok"))
    stale, last = await queued(host, "B", after_key=""), await queued(host, "C")

    model.go.set()

    with pytest.raises(TurnConflict):
        await stale
    await asyncio.gather(first, last)
    assert await said(store) == ["A", "C"]


async def test_deleting_a_conversation_refuses_its_waiters_and_it_stays_deleted(host, store):
    first = await begun(host, "A", model := Paused("ok"))
    second = await queued(host, "B")

    await store.delete("chat")
    model.go.set()

    outcomes = await asyncio.gather(first, second, return_exceptions=True)
    assert [type(each) for each in outcomes] == [LeaseLost] * 2
    assert (await store.conversations()).items == []


async def test_a_full_queue_refuses_at_once(host, monkeypatch):
    monkeypatch.setattr(limits, "QUEUED", 2)
    first = await begun(host, "A", model := Paused("ok", "ok"))
    second = await queued(host, "B")
    assert await host.steer("chat", "C", advancement_key="C")

    with pytest.raises(LimitExceeded, match="queue of 'chat' is full"):
        await run(host, "D", "D", ScriptedModel())
    with pytest.raises(LimitExceeded):
        await host.steer("chat", "E", advancement_key="E")
    model.go.set()
    await asyncio.gather(first, second)


@pytest.mark.parametrize("key", ["A", "B"])
async def test_an_interruption_cancels_the_model_call_of_the_old_attempt(host, replica, store, key):
    old = await begun(host, "A", model := Paused())

    await run(replica, key, key, ScriptedModel("ok"), if_busy="interrupt")

    with pytest.raises(LeaseLost) as lost:
        await old
    assert model.cancelled and isinstance(lost.value, TurnAborted) == (key == "B")
    assert await said(store) == sorted({"A", key})


async def test_waiters_share_their_queries(host, store, answers):
    first = await begun(host, "A", model := Paused("ok"))
    waiting = [await queued(host, str(n)) for n in range(30)]
    await host.idle()
    answers.clear()
    began = asyncio.get_running_loop().time()

    await asyncio.sleep(0.5)

    a_second = len(answers) / (asyncio.get_running_loop().time() - began)
    assert a_second < {"sqlite": 100, "postgresql": 25}[store.database]
    model.go.set()
    await asyncio.gather(first, *waiting)
