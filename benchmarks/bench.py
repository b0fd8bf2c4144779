"""The conditions of a run on one backend, and the scratch databases that it hands out."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TypeVar

from benchmarks.contenders import Contender, Ours
from benchmarks.measure import interleave
from benchmarks.workload import make_turns

T = TypeVar("T")
Sample = Callable[[Contender, int], Awaitable[list[float]]]  # given the number of the round

postgres = import_module("tests.support.postgres")  # by name, since it has no annotations


@dataclass(frozen=True)
class Bench:
    folder: Path  # for SQLite's files
    server: str | None = None  # the URL of a PostgreSQL server, to use that instead
    peers: Sequence[type[Contender]] = ()
    quick: bool = False

    @property
    def backend(self) -> str:
        return "postgres" if self.server else "sqlite"

    @property
    def kinds(self) -> list[type[Contender]]:
        return [Ours, *self.peers]

    @property
    def rounds(self) -> int:
        return self.size(7, quick=2)

    def size(self, full: T, *, quick: T) -> T:
        return quick if self.quick else full

    def target(self, *, sqlite: float, postgres: float) -> float:
        return postgres if self.server else sqlite

    @asynccontextmanager
    async def location(self) -> AsyncIterator[str]:
        """An empty database, removed afterwards."""
        if self.server is None:
            with tempfile.TemporaryDirectory(prefix=".bench-", dir=self.folder) as folder:
                yield str(Path(folder, "store.db").resolve())
            return
        database = postgres.scratch_database(self.server)  # it runs an event loop of its own
        url = await asyncio.to_thread(database.__enter__)
        try:
            yield url
        finally:
            await asyncio.to_thread(database.__exit__, None, None, None)

    @asynccontextmanager
    async def contenders(self) -> AsyncIterator[dict[str, Contender]]:
        """Ours and each peer by name, open on a database of its own with its tables made."""
        async with AsyncExitStack() as stack:
            opened: dict[str, Contender] = {}
            for kind in self.kinds:
                location = await stack.enter_async_context(self.location())
                opened[kind.name] = await stack.enter_async_context(kind(location))
                await opened[kind.name].commit("warm-up", make_turns(1)[0])
            yield opened

    async def compare(
        self, contenders: Mapping[str, Contender], sample: Sample
    ) -> dict[str, float]:
        """Each contender's median."""
        return await interleave(contenders, self.rounds, sample)
