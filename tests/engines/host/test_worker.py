import asyncio

import pytest

from engines import Host, Worker
from tests.support.agents import Spy, chat, engine, remembered, words
from tests.support.messages import exchange, user
from tests.support.stores import fill, run_sql, stored, until
from tests.support.workers import fussy, tallied, tally, torment
from transcript import InvalidInput, Store, Unavailable
from transcript.consumers import due, positions


async def once(store, *arguments, **options):
    async with Worker(store, *arguments, **options) as worker:
        await worker.run_once()
    return worker


async def test_one_run_indexes_delivers_maintains_sweeps_and_runs_jobs(store):
    spy = Spy(turn_maintenance_mode="background")
    await fill(store, 300)
    await store.subagents.spawn("chat", "child", mode="isolated", ttl=0.001)
    assert [(each.name, each.state, each.lag) for each in await store.work.list()] == [
        ("index", "due", 600)
    ]

    await once(store, lambda: spy, jobs=[tally])

    assert await store.work.list() == []
    assert (await store.consumers.get("chat", "index")).lag == 0
    assert await remembered(store) == [message["content"] for message in await stored(store)]
    assert await tallied(store, "chat") == [f"turn-{n}" for n in range(300)]
    assert spy.names("bootstrap", "commit_turn", "maintain")[0] == "bootstrap"
    assert {"after_turn", "maintain", "on_subagent_ended", "dispose"} <= set(spy.names())


async def test_a_job_added_later_gets_the_conversations_under_its_prefix_from_their_start(store):
    for key in ("a/1", "b/1"):
        await fill(store, 2, key=key)
    await once(store)
    await once(store, jobs=[tally], prefix="a/")
    await fill(store, 1, key="a/2")
    await once(store)  # a worker without the job leaves it due
    assert [(each.session_key, each.name) for each in await store.work.list()] == [
        ("a/2", "job:tally")
    ]

    await once(store, jobs=[tally], prefix="a/")

    assert [len(await tallied(store, key)) for key in ("a/1", "a/2", "b/1")] == [2, 1, 0]
    assert await store.work.forget("job:tally") == 2
    await fill(store, 1, key="a/3")
    await once(store)
    assert await store.work.list() == [] and await tallied(store, "a/1") == []


async def test_a_failing_turn_backs_off_then_parks_while_other_conversations_go_on(
    store, monkeypatch
):
    await store.commit_turn("bad", [user("poison")], advancement_key="poison")
    await fill(store, 1, key="bad")
    await fill(store, 2, key="good")

    first = await once(store, jobs=[fussy])
    assert (first.done, first.failed) == (1, 1)
    assert [each.state for each in await store.work.list()] == ["backing off"]
    monkeypatch.setattr(positions, "BACKOFF", 0)
    await run_sql(store, "UPDATE transcript_consumers SET due_at = 0 WHERE failures > 0")
    assert (await once(store, jobs=[fussy])).failed == 4
    await fill(store, 1, key="bad", start=1)
    assert (await once(store, jobs=[fussy])).failed == 0

    [parked] = await store.work.list()
    assert (parked.session_key, parked.state, parked.lag) == ("bad", "parked", 5)
    assert len(await tallied(store, "good", "fussy")) == 2
    await store.consumers.retry("bad", "job:fussy")
    await once(store, jobs={"fussy": tally})
    assert await tallied(store, "bad", "fussy") == ["poison", "turn-0", "turn-1"]


@pytest.mark.parametrize("method", ["bootstrap", "ingest", "after_turn", "maintain"])
async def test_an_engine_that_fails_in_one_conversation_goes_on_serving_the_others(local, method):
    async def breaks(self, params):
        if params.session_key == "bad":
            raise RuntimeError("no")
        return await getattr(Spy, method)(self, params)

    for key in ("bad", "good", "better"):
        await fill(local, 1, key=key)
    await once(local, type("Fussy", (Spy,), {method: breaks}), concurrency=1)

    assert [len(await remembered(local, key=key)) for key in ("good", "better")] == [2, 2]


async def test_the_error_of_a_job_says_how_to_go_on(local):
    async def fails(*_):
        raise KeyError("city")

    await fill(local, 1)
    await once(local, jobs=[fails])
    assert (await local.consumers.get("chat", "job:fails")).error == (
        "JobError: KeyError: 'city'. Repair the job, then run `transcript jobs --retry`."
    )


async def test_a_hanging_job_fails_at_its_deadline(local):
    async def hangs(*_):
        await asyncio.Event().wait()

    await fill(local, 1)
    await once(local, jobs=[hangs], maintenance_timeout=0.05)
    assert "no answer" in (await local.consumers.get("chat", "job:hangs")).error


async def test_no_more_conversations_are_worked_on_at_once_than_allowed(local):
    running, most = set(), []

    async def watch(_, lease):
        running.add(lease.target.session_key)
        most.append(len(running))
        await asyncio.sleep(0.05)
        running.remove(lease.target.session_key)

    for n in range(12):
        await fill(local, 1, key=f"c{n}")
    await once(local, jobs=[watch], concurrency=3)
    assert (len(most), max(most)) == (12, 3)


async def test_a_running_worker_takes_up_new_turns_tries_again_and_says_that_it_lives(store, other):
    outages = [Unavailable("down")]

    async def flaky(turn, lease):
        if outages:
            raise outages.pop()
        await tally(turn, lease)

    async with Worker(other, jobs={"tally": flaky}) as worker:
        running = asyncio.create_task(worker.run())
        await fill(store, 1)
        await until(lambda: tallied(store, "chat"))
        [notice] = await store.notices.list("worker")
        assert notice.live and notice.details["consumers"] == ["job:tally"]
        worker.stop()
        await running
    assert worker.failed == 1 and not (await store.notices.list("worker"))[0].live


async def test_a_commit_on_postgres_notifies_whoever_listens(postgres_url):
    woken = asyncio.Event()
    async with Store.open(postgres_url) as listener, Store.open(postgres_url) as writer:
        await listener.work.listen(woken.set)
        await fill(writer, 1)
        await asyncio.wait_for(woken.wait(), 30)


async def test_an_idle_round_writes_nothing_and_reads_the_same_however_many_conversations_rest(
    local,
):
    async def steps_of_an_idle_round():
        steps = []

        def counted(connection):
            connection.connection.dbapi_connection.set_progress_handler(lambda: steps.append(1), 1)
            try:
                return due.any_changed(connection), due.any_due(connection, ["index", "job:tally"])
            finally:
                connection.connection.dbapi_connection.set_progress_handler(None, 0)

        await once(local, jobs=[tally])
        await local.backend.write(counted)  # which prepares its statements
        steps.clear()
        assert await local.backend.write(counted) == (False, False)
        return len(steps)

    await fill(local, 1)
    few = await steps_of_an_idle_round()
    await asyncio.gather(*(fill(local, 1, key=f"c{n}") for n in range(100)))
    assert await steps_of_an_idle_round() == few


async def test_a_host_with_no_worker_does_the_same_work_in_its_background(store):
    spy = Spy()
    async with Host(store, lambda: spy) as host:
        await chat(host, 0)
        await store.commit_turn("chat", exchange(1), advancement_key="from elsewhere")
        await fill(store, 1, key="another engine's")
        await host.spawn("chat", "child", ttl=0.001)

        async def caught_up():
            return not await store.work.list() and spy.params("on_subagent_ended")

        await until(caught_up)

    assert (
        len(await remembered(store)) == 4 and await remembered(store, key="another engine's") == []
    )


async def test_a_worker_maintains_within_the_budget_that_the_conversations_host_uses(local):
    async def maintain(_, params):
        budgets.append(params.runtime_context.token_budget)

    budgets = []
    async with Host(local, context_window=8000) as host:
        await chat(host, 0)
    await once(local, engine(maintain=maintain, turn_maintenance_mode="background"))
    assert budgets == [6000]


@pytest.mark.parametrize("by", ["worker", "host"])
async def test_a_conversation_that_is_only_assembled_is_maintained_within_that_window(local, by):
    await fill(local, 1)
    async with Host(local, "lossless", background=by == "host") as host:
        await host.assemble("chat", context_window=1_000_000)
        await host.assemble("chat", context_window=4000, compact=False)
        await host.idle()
        await fill(local, 12, start=1, make=lambda n: [user(words(10_000, n))])
        await (host.idle() if by == "host" else once(local, "lossless"))

    maintained = await local.consumers.get("chat", "engine:lossless/maintain")
    assert not maintained.lag and (await local.window("chat")).summary is None


@pytest.mark.slow
async def test_workers_killed_and_frozen_at_random_apply_each_turn_once(store, location):
    keys, turns = [f"c{n}" for n in range(100)], []

    async def finished():
        if len(turns) < 6:
            await asyncio.gather(*(fill(store, 1, key=key, start=len(turns)) for key in keys))
            turns.append(f"turn-{len(turns)}")
            return False
        return not await store.work.list()

    await store.work.subscribe("job:tally")
    harm = await torment(location, finished)

    assert min(harm.values()) >= 3
    assert [await tallied(store, key) for key in keys] == [turns] * 100


@pytest.mark.parametrize("jobs", [[lambda *_: None], [tally, tally], {"a/b": tally}, {"name": 1}])
async def test_a_job_needs_a_lasting_name_of_its_own(local, jobs):
    with pytest.raises(InvalidInput):
        Worker(local, jobs=jobs)


async def test_an_engine_that_only_maintains_is_run_too_and_its_failure_is_counted(local):
    async def maintain(*_):
        raise RuntimeError("no")

    await fill(local, 1)
    assert (await once(local, engine(maintain=maintain))).failed == 1
