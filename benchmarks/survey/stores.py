"""Stores that are built once and kept in a folder. Each run works on copies of them."""

import asyncio
import hashlib
import os
import shutil
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.bench import Bench, postgres
from benchmarks.survey import inputs
from benchmarks.survey.inputs import Input
from transcript import Store
from transcript.db import schema


@contextmanager
def kept_server(folder: Path) -> Iterator[str | None]:
    """The server that the environment names, or one whose data stays in the folder, or None."""
    if (url := os.environ.get(postgres.URL_VARIABLE)) or not (binaries := postgres.find_binaries()):
        yield url
        return
    server = postgres.Server(binaries, durable=True)
    kept, data = folder / "postgres", server.folder / "data"
    if kept.exists():
        shutil.move(kept, data)
        server.start()
    else:
        server.__enter__()
    try:
        yield server.url
    finally:
        server.run("pg_ctl", "stop", "-w", "-m", "fast")
        shutil.move(data, kept)
        shutil.rmtree(server.folder)


async def build(bench: Bench, made: Input, size: int) -> str:
    """The name of a store of this input. Another schema, or another recipe, gives another name."""
    recipe = Path(inputs.__file__).read_bytes() + _layout().encode()
    name = f"survey_{made.name}_{size}_{hashlib.sha256(recipe).hexdigest()[:8]}"
    if bench.server:
        built = await postgres.execute(bench.server, "SELECT datname FROM pg_database")
        if name in {row[0] for row in built}:
            return name
    elif (bench.folder / name).exists():
        return name
    async with bench.location() as location:
        async with Store.open(location) as store:
            await inputs.fill(store, made, size)
        if bench.server:
            await postgres.execute(location, "VACUUM ANALYZE")  # as autovacuum would have by now
            await _clone(bench.server, urlsplit(location).path[1:], name)
        else:
            Path(location).rename(bench.folder / name)
    return name


@asynccontextmanager
async def copy_of(bench: Bench, name: str) -> AsyncIterator[str]:
    async with bench.location() as location:
        if bench.server:
            scratch = urlsplit(location).path[1:]
            await postgres.execute(bench.server, f"DROP DATABASE {scratch}")
            await _clone(bench.server, name, scratch)
        else:
            await asyncio.to_thread(shutil.copy, bench.folder / name, location)
            with Path(location).open("rb") as file:  # or the first commit would sync the copy
                os.fsync(file.fileno())
        yield location


async def _clone(server: str, source: str, name: str) -> None:
    await postgres.execute(server, f"CREATE DATABASE {name} TEMPLATE {source}")


def _layout() -> str:
    tables = schema.metadata.sorted_tables
    indexes = sorted(str(index.name) for table in tables for index in table.indexes)
    return repr([*(str(column) for table in tables for column in table.c), *indexes])
