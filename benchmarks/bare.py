"""The floor under any durable write: one row of a bare table, synced."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from importlib import import_module

from benchmarks.bench import Bench

_Insert = Callable[[list[tuple[str]]], Awaitable[object]]


@asynccontextmanager
async def bare_writes(
    bench: Bench, location: str
) -> AsyncIterator[Callable[[str], Awaitable[None]]]:
    """A function that stores a text. Those that wait at the same time share a transaction."""
    waiting: list[tuple[str]] = []
    next_sync: asyncio.Task[None] | None = None
    lock = asyncio.Lock()

    async def sync() -> None:
        nonlocal waiting, next_sync
        async with lock:
            batch, waiting, next_sync = waiting, [], None
            await insert(batch)

    async def write(text: str) -> None:
        nonlocal next_sync
        waiting.append((text,))
        next_sync = next_sync or asyncio.create_task(sync())
        await next_sync

    async with (_postgres if bench.server else _sqlite)(location) as insert:
        yield write


@asynccontextmanager
async def _sqlite(path: str) -> AsyncIterator[_Insert]:
    async def insert(rows: list[tuple[str]]) -> None:
        with connection:  # it blocks the event loop, as no library may
            connection.executemany("INSERT INTO t VALUES (?)", rows)

    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(
            "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE t (body text)"
        )
        yield insert


@asynccontextmanager
async def _postgres(url: str) -> AsyncIterator[_Insert]:
    connection = await import_module("asyncpg").connect(url)
    try:
        await connection.execute("CREATE TABLE t (body text)")
        yield lambda rows: connection.executemany("INSERT INTO t VALUES ($1)", rows)
    finally:
        await connection.close()
