"""No operation may read more because the store is large, unless its answer is."""

import asyncio
import json
import re
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from sqlalchemy import Engine, event

from benchmarks.bench import Bench
from benchmarks.survey import inputs
from benchmarks.survey.operations import OPERATIONS
from benchmarks.survey.site import Site, Stage
from benchmarks.workload import make_turns
from tests.support.messages import exchange, reply, user
from tests.support.stores import fill, run_sql
from transcript import CallOutcome, Store
from transcript.db import schema
from transcript.db.postgres.steps import Statement
from transcript.db.query import Query
from transcript.db.sqlite import file as sqlite_file
from transcript.db.sqlite import steps as sqlite_steps
from transcript.db.steps import Step
from transcript.drafts import admission, emitting
from transcript.search import lookups

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("soon_wide")]

# Each reads in proportion to the number of conversations. The survey reports by how much.
GROWING = {
    "store.conversations (until)": "It passes over, in the index, those begun too late.",
}
# These add up a row for each conversation, since an exact score needs the size of its scope.
SUMMING = re.compile(r"search.*(everywhere|prefix)|(mcp|transcript) search|\(search\)")
READS = [
    each
    for each in OPERATIONS
    if each.stage == Stage.READS
    and {"long", "many"} & set(each.inputs.split())
    and not (each.whole or each.name in GROWING or "as a process" in each.name)
]


@pytest.fixture
def soon_wide(monkeypatch):
    """So that both stores here are past the size at which a scope counts as wide."""
    monkeypatch.setattr(lookups, "_WIDE", 100)


async def hot_operations(store, key):
    window = await store.window(key, last=10)
    kept = window.entries[0].id
    await store.create_successor(window.target, summary="so far", first_kept_entry_id=kept)
    await store.window(key, token_budget=100)
    for _ in range(2):
        await store.commit_turn(window.target, exchange(1), advancement_key="new")
    await store.window(key, last=10)
    await store.add_note(key, {}, advancement_key="note")
    for newest_first in (False, True):
        page = await store.read(key, limit=10, newest_first=newest_first)
        await store.read(key, page.cursor, limit=10, newest_first=newest_first)
    await store.read(key, kinds="note")
    await (await store.drafts.admit(key, [user("go")], advancement_key="draft")).commit()
    await store.commit_turn(key, exchange(2), advancement_key="edit", replaces="draft")
    await store.alternatives(key, ["new", "edit"])
    await store.switch_branch(key, "draft")
    await store.conversations(limit=2)
    await store.prune(older_than=timedelta(days=1), dry_run=True)


async def grow(store):
    """A conversation of 10,000 messages, among many short ones."""
    await asyncio.gather(
        fill(store, 200, key="long", make=lambda n: exchange(n) * 25),
        *(fill(store, 1, key=f"chat-{n}") for n in range(1000)),
    )


@asynccontextmanager
async def site_at(location, folder, *, entries, conversations):
    """A store as the survey's operations expect it, with that much else in it."""

    async def past(store, _):
        turns = entries // 50
        await fill(store, turns, key=inputs.KEY, make=lambda n: exchange(n) * 25, start=1000)
        await store.create_successor(inputs.KEY, summary="so far")
        await asyncio.gather(*(fill(store, 1, key=f"user-{n}/") for n in range(conversations)))
        await store.create_successor(inputs.KEY, summary="and then")
        await inputs.show_to_engines(store)

    made = replace(inputs.synthetic(quick=True)[0], turns=lambda _: make_turns(15), past=past)
    site = Site(Bench(folder), made, 0, str(location), folder)
    async with Store.open(location) as store:
        await inputs.fill(store, made, 0)
        site.entry = (await store.turn(inputs.KEY, site.turn_key)).entries[2]
        yield site, store


async def costs_of_reads(site, meter):
    """What each adds to a list, on a store that it finds newly opened.

    A read may start work in a host's background, so the count ends only once that host has closed.
    """
    costs = {}
    for each in READS:
        async with Store.open(site.location) as site.store:
            async with each.through(site) as site.via:
                site.ready = each.before and await each.before(site)
                meter.clear()
                await each.run(site)
            costs[each.name] = [*meter]
    return costs


@pytest.fixture
def steps(monkeypatch):
    """A list that gains an item for each step of SQLite's machine."""
    steps, connect = [], sqlite_file.connect

    def counting(*arguments, **options):
        driver = connect(*arguments, **options)
        driver.execute("SELECT * FROM sqlite_master").fetchall()
        driver.set_progress_handler(lambda: steps.append(1), 1)
        return driver

    return lambda: monkeypatch.setattr(sqlite_file, "connect", counting) or steps


async def test_sqlite_takes_as_many_steps_in_a_large_store_as_in_a_small_one(sqlite_path, steps):
    async def steps_for(key):
        async with Store.open(sqlite_path) as counted:
            meter.clear()
            await hot_operations(counted, key)
        return len(meter)

    async with Store.open(sqlite_path) as store:
        meter = steps()
        await fill(store, 2, key="short", make=lambda n: exchange(n) * 25)
        small = await steps_for("short")
        await grow(store)
        large = await steps_for("long")

    assert 1000 < large < small * 1.3


async def test_no_read_of_any_interface_takes_more_steps_in_a_large_sqlite_store(tmp_path, steps):
    async with (
        site_at(tmp_path / "small", tmp_path, entries=400, conversations=150) as (small, _),
        site_at(tmp_path / "large", tmp_path, entries=4000, conversations=1500) as (large, _),
    ):
        meter = steps()
        before, after = [await costs_of_reads(site, meter) for site in (small, large)]

    assert len(after) > 60 and [name for name in after if not after[name]] == []
    sums = {name: 13 * (1500 - 150) for name in after if SUMMING.search(name)}
    counts = {name: (len(before[name]), len(after[name]) - sums.get(name, 0)) for name in after}
    assert {name: pair for name, pair in counts.items() if pair[1] > pair[0] * 1.3 + 2000} == {}


def rows_visited(plan):
    own = (plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)) * plan["Actual Loops"]
    return max([own, *map(rows_visited, plan.get("Plans", []))])


@pytest.fixture
def plans(monkeypatch):
    """A list that gains each query, with the most rows that a node of its plan went through."""
    plans, rows = [], Query.rows

    def explain(connection, sql, arguments):
        if sql.startswith(("SELECT", "(SELECT")) and "transcript_" in sql:
            [(plan,)] = connection.connection.dbapi_connection.run_async(
                lambda raw: raw.fetch(f"EXPLAIN (ANALYZE, FORMAT JSON) {sql}", *arguments)
            )
            plan = json.loads(plan) if isinstance(plan, str) else plan
            plans.append((sql, rows_visited(plan[0]["Plan"])))

    def explained(query, connection, **values):
        compiled = query.statement.compile(dialect=connection.dialect)
        given = compiled.construct_params(values)
        explain(connection, compiled.string, [given[name] for name in compiled.positiontup])
        return rows(query, connection, **values)

    def executed(connection, _cursor, sql, arguments, *_):
        explain(connection, sql, arguments)

    async def start(store):
        await run_sql(store, *(f"ANALYZE {name}" for name in schema.metadata.tables))
        monkeypatch.setattr(Query, "rows", explained)
        event.listen(Engine, "after_cursor_execute", executed)
        return plans

    yield start
    if event.contains(Engine, "after_cursor_execute", executed):
        event.remove(Engine, "after_cursor_execute", executed)


async def test_postgresql_reads_few_rows_in_a_large_store(postgres_url, plans):
    async with Store.open(postgres_url) as store:
        await grow(store)
        visited = await plans(store)
        await hot_operations(store, "long")

    assert len(dict(visited)) > 10
    assert [(sql, count) for sql, count in visited if count > 100] == []


async def test_no_read_of_any_interface_goes_through_a_large_postgresql_store(
    postgres_url, tmp_path, plans
):
    async with site_at(postgres_url, tmp_path, entries=4000, conversations=1500) as (site, store):
        costs = await costs_of_reads(site, await plans(store))

    assert len(costs) > 60 and [name for name in costs if not costs[name]] == []
    large = [(name, sql) for name in costs for sql, count in costs[name] if count > 1000]
    assert [
        (name, sql) for name, sql in large if not (SUMMING.search(name) and "sum(" in sql)
    ] == []


async def start_call(store, attempt):
    window = await store.window(attempt.session_key, last=2)
    sent = [each.body for each in (*window.stored, *attempt.stored)]
    about = {"engine": "e", "model": None, "tokens": 1, "budget": 1, "system_prompt": "Be brief."}
    await attempt.start_call(window, sent, range(len(sent)), **about)


async def every_step(store, key, name):
    await store.commit_turn(key, exchange(0), advancement_key=f"{name}-whole")
    await store.commit_turn(f"{key}/{name}", exchange(0), advancement_key="first")
    attempt = await store.drafts.admit(
        key, [user("go")], advancement_key=name, with_state=("owner", "name")
    )
    await start_call(store, attempt)
    await attempt.end_call(CallOutcome())
    await start_call(store, attempt)
    await attempt.add([reply("so")], ends_call=CallOutcome())
    await start_call(store, attempt)
    for step in (emitting.EMIT, emitting.CLEAR):
        piece = emitting._Emitted(key, attempt._hold.token, len(attempt.stored), 1, 0, "{}")
        await store.backend.step(step, piece if step is emitting.EMIT else attempt._hold)
    attempt.emitter()("so")
    await attempt.add([reply("so")], ends_call=CallOutcome())
    await store.backend.step(admission.KEEP_PLACE, attempt._hold)
    await attempt.add([user("more")])
    await attempt.renew()
    await attempt.release()
    await (await store.drafts.resume(key)).commit()
    await store.add_note(key, {})
    await store.consumers.run(key, "job", AsyncMock())


async def grow_with_turns_under_way(store):
    """Each table that a step touches gets many rows of others, and the long conversation's own."""

    async def begin(key):
        attempt = await store.drafts.admit(key, [user("go")], advancement_key="k")
        await start_call(store, attempt)
        attempt.emitter()("so")
        await store.drafts.steer(key, user("also"), advancement_key="also")
        await attempt.release()
        state = store.consumers.state((await store.window(key, last=0)).target, "owner")
        state.put("name", 1)
        await state.save()
        await store.consumers.run(key, "job", AsyncMock())

    await grow(store)
    await asyncio.gather(*(begin(f"chat-{n}") for n in range(500)))
    attempt = await store.drafts.admit("long", [user("go")], advancement_key="calls")
    for _ in range(200):
        await start_call(store, attempt)
    for n in range(200):
        await store.drafts.steer("long", user("also"), advancement_key=f"also-{n}")
    await attempt.commit()


def kinds_of_step(parent=Step):
    for kind in parent.__subclasses__():
        if hasattr(kind, "request"):
            yield kind.__name__
        yield from kinds_of_step(kind)


async def test_no_step_does_more_in_a_large_sqlite_store(sqlite_path, steps, monkeypatch):
    run, costs = sqlite_steps.run, {}

    def counted(driver, step, requests):
        before, name = len(meter), type(step).__name__
        found = run(driver, step, requests)
        costs[name] = max(costs.get(name, 0), len(meter) - before)
        return found

    async def costs_for(key):
        costs.clear()
        async with Store.open(sqlite_path) as metered:
            await every_step(metered, key, "counted")
        return costs.copy()

    async with Store.open(sqlite_path) as store:
        await every_step(store, "short", "earlier")
        meter = steps()
        monkeypatch.setattr(sqlite_steps, "run", counted)
        small = await costs_for("short")
        await grow_with_turns_under_way(store)
        large = await costs_for("long")

    assert large.keys() == set(kinds_of_step()) and all(small.values())
    assert {name: cost for name, cost in large.items() if cost > small[name] * 1.3} == {}


def whole_indexes_read(plan, first_columns):
    """One that is not searched by its first column is read whole, which no count of rows shows."""
    index = plan.get("Index Name")
    if index and not re.search(rf"\({first_columns[index]}\b", plan.get("Index Cond", "")):
        yield index
    for child in plan.get("Plans", []):
        yield from whole_indexes_read(child, first_columns)


_FIRST_COLUMNS = """
SELECT indexrelid::regclass::text, attname::text
FROM pg_index JOIN pg_attribute ON (attrelid, attnum) = (indrelid, indkey[0])
"""


async def kept_plan(driver, sql, arguments):
    """The plan that the connection has kept, on a run that is undone."""
    prepared, values = await driver.prepare(sql), ""
    if arguments:
        kinds = enumerate(prepared.get_parameters(), 1)
        quoting = ", ".join(f"quote_nullable(${n}::{kind.name})" for n, kind in kinds)
        values = f"({', '.join((await driver.fetch(f'SELECT {quoting}', *arguments))[0])})"
    nested = driver.is_in_transaction()
    await driver.execute("SAVEPOINT plan" if nested else "BEGIN")
    [(plan,)] = await driver.fetch(
        f"EXPLAIN (ANALYZE, FORMAT JSON) EXECUTE {prepared.get_name()}{values}"
    )
    await driver.execute("ROLLBACK TO plan" if nested else "ROLLBACK")
    return (json.loads(plan) if isinstance(plan, str) else plan)[0]["Plan"]


@pytest.mark.parametrize("planned", ["while it was new", "while it was small", "with statistics"])
async def test_no_step_goes_through_a_large_postgresql_store(postgres_url, monkeypatch, planned):
    run, visited, read_whole = Statement.run, {}, set()

    async def explained(statement, driver, requests):
        async def fetch(sql, *arrays):
            plan, name = await kept_plan(driver, sql, arrays), type(statement._step).__name__
            visited[name] = max(visited.get(name, 0), rows_visited(plan))
            read_whole.update(whole_indexes_read(plan, dict(await driver.fetch(_FIRST_COLUMNS))))
            return await driver.fetch(sql, *arrays)

        return await run(statement, SimpleNamespace(fetch=fetch, keys=driver.keys), requests)

    async with Store.open(postgres_url, pool_size=1) as store, Store.open(postgres_url) as other:
        tables = schema.metadata.tables
        # New statistics would have the server plan again.
        await run_sql(store, *(f"ALTER TABLE {t} SET (autovacuum_enabled = off)" for t in tables))
        await every_step(store, "short", "first")
        if planned != "while it was new":
            await run_sql(store, *(f"ANALYZE {name}" for name in tables))
        for n in range(7):  # the server settles on a plan after five runs
            await every_step(store, "short", f"warm-{n}")
        await grow_with_turns_under_way(other)
        if planned == "with statistics":
            await run_sql(store, *(f"ANALYZE {name}" for name in tables))
        monkeypatch.setattr(Statement, "run", explained)
        await every_step(store, "long", "counted")

    assert visited.keys() == set(kinds_of_step()) and all(visited.values())
    assert read_whole == set()
    assert {name: count for name, count in visited.items() if count > 20} == {}


async def test_background_work_keeps_no_plan_that_reads_a_store_which_has_grown(
    postgres_url, monkeypatch
):
    rows, visited = Query.rows, {}

    def explained(query, connection, **values):
        sql, names, fixed, *_ = query._for(connection.dialect)
        given = [(values | fixed)[name] for name in names]
        if "transcript_" in sql:
            driver = connection.connection.dbapi_connection
            visited[sql] = rows_visited(driver.run_async(lambda raw: kept_plan(raw, sql, given)))
        return rows(query, connection, **values)

    async def add(store, first, last):
        await asyncio.gather(*(fill(store, 1, key=f"chat-{n}") for n in range(first, last)))
        await store.index()

    async def work(store, number):
        await asyncio.gather(*(fill(store, 1, key=f"chat-{n}", start=number) for n in (0, 1)))
        await store.work.due(["index", "job"], prefix="chat-", limit=4)
        assert await store.index.claim(waited=0, lease=5) == 4

    async with Store.open(postgres_url, pool_size=1) as store, Store.open(postgres_url) as other:
        tables = schema.metadata.tables
        await run_sql(store, *(f"ALTER TABLE {t} SET (autovacuum_enabled = off)" for t in tables))
        await store.work.subscribe("job", prefix="chat-")
        await add(other, 0, 500)
        await run_sql(store, *(f"ANALYZE {name}" for name in tables))
        for number in range(1, 8):
            await work(store, number)
        await add(other, 500, 1500)
        for method in ("rows", "run"):
            monkeypatch.setattr(Query, method, explained)
        await work(store, 8)

    assert len(visited) > 10
    assert {sql: count for sql, count in visited.items() if count > 50} == {}
