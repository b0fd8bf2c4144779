"""Cancelled at any await, once or again and again, an operation leaves nothing half done.

Leases here last an hour, so a retry that had to wait one out would fail.
"""

import asyncio
from itertools import count

import pytest

from engines import Host
from engines.testing import ScriptedModel
from tests.faults.effort import LONG, SEED, effort
from tests.support import postgres
from tests.support.agents import Spy, bulky, remembered, run
from tests.support.cancelling import ALWAYS, PATIENCE, at_every_await, nothing_left
from tests.support.messages import calls, exchange, reply, result, tool_turn, user
from tests.support.people import places
from tests.support.stores import fill, messages_of, stored, until
from transcript import Store

HOUR = 3600
WAYS = {
    "once": {"pairs": LONG},
    "late": {"late": True},
    "always": {"again": ALWAYS},
}

pytestmark = pytest.mark.timeout(1500)


@pytest.fixture(autouse=True)
async def no_leak(location):
    """It spans the stores of other fixtures, which close before it looks."""
    async with nothing_left():
        yield


@pytest.fixture(params=WAYS)
def everywhere(request, location):
    """Runs a trial at every await, each time with a new session key.

    A short run takes one in `step` of the awaits of a long operation. On PostgreSQL, where each
    statement is one, it takes fewer still.
    """

    async def sweep(trial, step=1):
        keys = (f"chat-{n}" for n in count())
        step = effort(short=step ** (2 if on_postgres(location) else 1), long=1)
        first = 1 + (SEED + list(WAYS).index(request.param)) % step
        runs = await at_every_await(
            lambda plan: trial(plan, next(keys)), first=first, step=step, **WAYS[request.param]
        )
        print(f"{runs} cancelled runs")
        assert runs

    return sweep


def on_postgres(location):
    return location.startswith("postgresql:")


async def plainly(store, key):
    await store.commit_turn(key, tool_turn(1), advancement_key="turn-1")


async def replacing(store, key):
    await store.commit_turn(key, tool_turn(1), advancement_key="turn-1", replaces="turn-0")


async def drafting(store, key):
    first, *rest = tool_turn(1)
    attempt = await store.drafts.admit(key, [first], advancement_key="turn-1", lease=HOUR)
    try:
        if attempt.result is None:
            await attempt.add(rest[:2], position=1)
            await attempt.commit(rest[2:])
    finally:
        await attempt.release()


@pytest.mark.parametrize("commit", [plainly, replacing, drafting])
async def test_a_commit_is_whole_or_absent_and_its_retry_stores_it_once(
    store, other, everywhere, commit
):
    whole = ([] if commit is replacing else exchange(0)) + tool_turn(1)

    async def trial(plan, key):
        await fill(store, 1, key=key)

        await plan.run(commit(store, key))

        assert await stored(other, key) in (exchange(0), whole)
        await commit(store, key)
        assert await stored(other, key) == whole
        assert await other.drafts.get(key) is None

    await everywhere(trial)


TURN = [user("go on"), calls("next"), result("next"), reply("finished")]


async def model(context):
    await asyncio.sleep(0)
    return TURN[3] if context.messages[-1]["role"] == "tool" else TURN[1]


async def summariser(request):
    await asyncio.sleep(0)
    return "They read some files."


def hosting(store, engine, **options):
    return Host(
        store,
        engine,
        summariser=summariser,
        context_window=2000,
        strict=True,
        lease=HOUR,
        busy_timeout=PATIENCE,
        **options,
    )


@pytest.mark.parametrize("name", ["spy", "lossless"] if LONG else ["spy"])
async def test_a_turn_with_a_tool_and_a_compaction_is_stored_and_delivered_once(
    store, other, everywhere, name
):
    async def trial(plan, key):
        async def all_ended():
            names = f"engine:{name}", f"engine:{name}/maintain"
            running = [(await other.consumers.get(key, each)).running for each in names]
            return not any(running) and all(call.ended_at for call in await other.calls.list(key))

        earlier = messages_of(await fill(store, 3, key=key, make=bulky(400)))
        async with hosting(store, Spy if name == "spy" else name, background=False) as host:
            await plan.run(run(host, "last", TURN[0], model, conversation=key))

            assert await stored(other, key) in (earlier, earlier + TURN)
            retry = await run(host, "last", TURN[0], model, conversation=key)
            assert (retry.messages, retry.fallback_reason) == (TURN, None)
        assert await stored(other, key) == earlier + TURN
        assert await other.drafts.get(key) is None
        assert (await other.window(key)).summary is not None
        if name == "spy":
            contents = [message["content"] for message in earlier + TURN]
            assert await remembered(other, key=key) == contents
        await until(all_ended)

    await everywhere(trial, step=5)
    assert (await other.verify()).problems == []


async def test_a_queued_turn_leaves_no_place_behind_and_loses_no_steering(store, other, everywhere):
    async def trial(plan, key):
        first = await other.drafts.admit(key, [user("first")], advancement_key="first", lease=HOUR)

        async def make_way():
            await until(lambda: places(other))
            await first.commit()

        async def steered(context):
            context.emit("So")
            assert await host.steer(key, "also", advancement_key="also")
            return reply("so far")

        async with Host(store, lease=HOUR, busy_timeout=PATIENCE, background=False) as host:
            making_way = asyncio.create_task(make_way())
            await plan.run(run(host, "next", "next", steered, conversation=key))
            making_way.cancel()
            await asyncio.wait([making_way])
            await first.commit()

            retry = await run(host, "next", "next", steered, conversation=key)

        rest = [user("also"), reply("so far")]
        assert retry.messages[1:] in (rest, [reply("so far"), *rest])
        assert await stored(other, key) == [user("first"), *retry.messages]
        assert (await other.drafts.get(key), await places(other)) == (None, [])

    await everywhere(trial, step=3)


@pytest.mark.parametrize("new", [False, True], ids=["existing", "new"])
async def test_opening_leaves_nothing_open_and_can_be_repeated(store, location, everywhere, new):
    database = on_postgres(location) and location.partition("?")[0]

    async def trial(plan, key):
        where = location
        if new:
            where = await postgres.new_schema(database) if database else f"{location}-{key}"

        async def open_and_close():
            async with Store.open(where):
                pass

        await plan.run(open_and_close())

        async with Store.open(where) as again:
            await fill(again, 1, key=key)
            assert await stored(again, key) == exchange(0)

    await everywhere(trial, step=2 if database else 1)


async def test_closing_a_store_finishes_the_writes_under_way(location, everywhere):
    async def trial(plan, key):
        store = await Store.open(location)
        writes = asyncio.gather(
            *(store.commit_turn(key, exchange(n), advancement_key=str(n)) for n in range(3)),
            store.add_note(key, {}),
        )
        await asyncio.sleep(0)

        await plan.run(store.close())

        await asyncio.wait_for(writes, PATIENCE)
        async with Store.open(location) as store:
            assert (await store.conversation(key)).entries == 7

    await everywhere(trial)


class Slow(Spy):
    """Takes a while to make, to maintain in the background, and to dispose of."""

    def __init__(self):
        super().__init__(turn_maintenance_mode="background")
        self.maintaining, self.disposals = asyncio.Event(), 0

    async def maintain(self, params):
        self.maintaining.set()
        await asyncio.sleep(0.02)
        return await super().maintain(params)

    async def dispose(self):
        await asyncio.sleep(0)
        self.disposals += 1


async def test_entering_a_host_disposes_of_what_it_made(location, everywhere):
    async def trial(plan, key):
        made = []

        async def factory():
            await asyncio.sleep(0)
            made.append(Slow())
            return made[-1]

        async def enter_and_leave():
            async with hosting(store, factory):
                pass

        async with Store.open(location) as store:
            await plan.run(enter_and_leave())
        assert [engine.disposals for engine in made] == [1]

    await everywhere(trial)


async def test_leaving_a_host_and_its_store_frees_its_leases_and_its_engine(location, everywhere):
    async def trial(plan, key):
        engine = Slow()
        store = await Store.open(location)
        host = hosting(store, lambda: engine)
        await run(host, "turn", "hello", ScriptedModel("hi"), conversation=key)
        await engine.maintaining.wait()

        async def leave():
            async with store, host:
                pass

        await plan.run(leave())

        await store.close()
        assert engine.disposals == 1
        async with Store.open(location) as store:
            assert await stored(store, key) == [user("hello"), reply("hi")]
            assert not (await store.consumers.get(key, "engine:spy/maintain")).running
            await store.delete(key)

    await everywhere(trial)
