"""A backup taken under load holds all that was acknowledged, and a restore of it fools nobody."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from tests.faults.cluster import Cluster
from tests.faults.effort import effort
from tests.faults.script import CHATS
from tests.support import postgres
from transcript import StaleCursor, Store


async def restore(copy, location):
    """In place, under a store that stays open with its caches, which is the harder case."""
    if "://" in location:
        database = location.partition("?")[0]
        program = postgres.find_binaries() / "pg_restore"
        process = await asyncio.create_subprocess_exec(program, "-1", "-c", "-d", database, copy)
        assert await process.wait() == 0
    else:
        with closing(sqlite3.connect(copy)) as source, closing(sqlite3.connect(location)) as live:
            source.backup(live)


async def test_a_backup_taken_under_load_is_restored_and_work_goes_on(store, location, tmp_path):
    rounds, told = effort(short=1, long=8), None
    for number in range(rounds):
        copy = tmp_path / f"copy-{number}"
        async with resumed(location, told) as cluster:
            await cluster.progress(30)
            told = cluster.snapshot()
            await store.backup(copy)
            kept = {chat: await head_of(store, chat) for chat in CHATS}
            while any([await head_of(store, chat) == kept[chat] for chat in CHATS]):
                await cluster.progress(5)
            await cluster.check()
        lost = {chat: (await store.window(chat)).target.head for chat in CHATS}
        heads = {chat: await head_of(store, chat) for chat in CHATS}

        await restore(copy, location)

        await cluster.check(location, told)
        async with resumed(location, told) as cluster:
            while any([await head_of(store, chat) <= heads[chat] for chat in CHATS]):
                await cluster.progress(5)
            await cluster.check()
        async with Store.open(location) as fresh:
            for chat in CHATS:
                assert (await store.window(chat)).entries == (await fresh.window(chat)).entries
                with pytest.raises(StaleCursor):
                    await store.read(chat, store.cursor_at(chat, lost[chat]))
        told = cluster.snapshot()
    print(f"{rounds} backups restored; {cluster.history}")


def resumed(location, told):
    cluster = Cluster(location)
    if told:
        cluster.history = told.copy()
    return cluster


async def head_of(store, chat):
    return (await store.consumers.get(chat, "any")).head_seq
