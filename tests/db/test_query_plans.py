"""Commits, pages and windows must not read more of a log because it is long."""

import asyncio
import json

from tests.support.messages import exchange, user
from tests.support.stores import fill, run_sql
from transcript import Store
from transcript.db import sqlite_file
from transcript.db.query import Query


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
    await store.conversations(limit=2)


async def grow(store):
    """A conversation of 10,000 messages, among many short ones."""
    await asyncio.gather(
        fill(store, 200, key="long", make=lambda n: exchange(n) * 25),
        *(fill(store, 1, key=f"chat-{n}") for n in range(1000)),
    )


async def test_sqlite_takes_as_many_steps_in_a_large_store_as_in_a_small_one(
    sqlite_path, monkeypatch
):
    steps, connect = [], sqlite_file.connect

    def counting(*arguments, **options):
        driver = connect(*arguments, **options)
        driver.execute("SELECT * FROM sqlite_master").fetchall()
        driver.set_progress_handler(lambda: steps.append(1), 1)
        return driver

    async def steps_for(key):
        with monkeypatch.context() as patch:
            patch.setattr(sqlite_file, "connect", counting)
            async with Store.open(sqlite_path) as counted:
                steps.clear()
                await hot_operations(counted, key)
        return len(steps)

    async with Store.open(sqlite_path) as store:
        await fill(store, 2, key="short", make=lambda n: exchange(n) * 25)
        small = await steps_for("short")
        await grow(store)
        large = await steps_for("long")

    assert 1000 < large < small * 1.3


def rows_visited(plan):
    own = (plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)) * plan["Actual Loops"]
    return max([own, *map(rows_visited, plan.get("Plans", []))])


async def test_postgresql_reads_few_rows_in_a_large_store(postgres_url, monkeypatch):
    visited, rows = {}, Query.rows

    def explain(connection, sql, arguments):
        if sql.startswith(("SELECT", "(SELECT")):
            [(plan,)] = connection.connection.dbapi_connection.run_async(
                lambda raw: raw.fetch(f"EXPLAIN (ANALYZE, FORMAT JSON) {sql}", *arguments)
            )
            plan = json.loads(plan) if isinstance(plan, str) else plan
            visited[sql] = max(visited.get(sql, 0), rows_visited(plan[0]["Plan"]))

    def explained(query, connection, **values):
        compiled = query.statement.compile(dialect=connection.dialect)
        given = compiled.construct_params(values)
        explain(connection, compiled.string, [given[name] for name in compiled.positiontup])
        return rows(query, connection, **values)

    async with Store.open(postgres_url) as store:
        await grow(store)
        tables = ("conversations", "entries", "turns")
        await run_sql(store, *(f"ANALYZE transcript_{name}" for name in tables))
        monkeypatch.setattr(Query, "rows", explained)
        await hot_operations(store, "long")

    assert len(visited) > 10
    assert {sql: count for sql, count in visited.items() if count > 100} == {}
