"""What a scenario may ask of a store."""

import asyncio
import math
from abc import ABC, abstractmethod
from contextlib import AsyncExitStack
from typing import Any, ClassVar, Self

from benchmarks.measure import within
from benchmarks.workload import Message, Turn, flatten, gist

POOL = 15  # SQLAlchemy's default limit, but all kept open: overflow connections reconnect


class WrongAnswer(Exception):
    """A read did not return what was committed, so its time means nothing."""


class Contender(ABC):
    """One store, at an SQLite path or a postgresql:// URL. Open it with `async with`."""

    name: ClassVar[str]
    distribution: ClassVar[str]
    backends: ClassVar[tuple[str, ...]] = ("sqlite", "postgres")
    seed_turns: ClassVar[int] = 100  # in each write, while preloading

    def __init__(self, location: str) -> None:
        self.location = location
        self.on_postgres = "://" in location
        self.cleanup = AsyncExitStack()

    @property
    def sqlalchemy_url(self) -> str:
        if self.on_postgres:
            return f"postgresql+asyncpg://{self.location.partition('://')[2]}"
        return f"sqlite+aiosqlite:///{self.location}"

    async def __aenter__(self) -> Self:
        await self.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.cleanup.aclose()

    @abstractmethod
    async def open(self) -> None:
        """Connect, and put whatever must be closed on `cleanup`."""

    @abstractmethod
    async def commit(self, key: str, turn: Turn) -> None:
        """Return once the messages are durable."""

    @abstractmethod
    async def load(self, key: str, last: int | None = None) -> list[Any]:
        """The newest messages or all of them, oldest first, decoded into the store's own types."""

    @abstractmethod
    def gist(self, loaded: Any) -> str:
        """The workload's `gist` of a message that `load` returned."""

    async def prepare(self, key: str) -> None:
        """Set up every connection that a read of `key` might use, caching none of its messages."""
        await asyncio.gather(*(self.load("unwritten", 1) for _ in range(8)))

    async def seed(self, key: str, turns: list[Turn], seconds: float = math.inf) -> bool:
        """Preload history, and say whether all of it went in before the time was up."""
        end = 0
        for start in within(seconds, range(0, len(turns), self.seed_turns)):
            end = start + self.seed_turns
            await self.commit(key, flatten(turns[start:end]))
        return end >= len(turns)

    def check(self, loaded: list[Any], expected: list[Message]) -> None:
        if not loaded or list(map(self.gist, loaded)) != list(map(gist, expected)):
            raise WrongAnswer(
                f"{self.name} returned {len(loaded)} messages, not the {len(expected)} committed."
            )
