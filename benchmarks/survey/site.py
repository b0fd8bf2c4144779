"""An operation, and the store on which it runs."""

import json
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.bench import Bench
from benchmarks.survey.inputs import KEY, Input
from benchmarks.workload import Message, Turn, flatten
from transcript import Entry, Store


@dataclass
class Site:
    """One input at one size, on one backend."""

    bench: Bench
    input: Input
    size: int
    location: str
    folder: Path  # for files that operations write
    store: Store = field(init=False)  # opened anew for each operation
    entry: Entry = field(init=False)  # the largest message of the last turn of the input
    via: Any = None  # what the operation's `through` gave
    ready: Any = None  # what its `before` gave

    @cached_property
    def turns(self) -> list[Turn]:
        return self.input.turns(self.size)

    @property
    def turn(self) -> Turn:
        return self.turns[-1]

    @property
    def turn_key(self) -> str:
        return f"turn-{len(self.turns) - 1}"

    @cached_property
    def source(self) -> Path:
        """A file to import."""
        path = self.folder / "source.jsonl"
        lines = (json.dumps(message, ensure_ascii=False) + "\n" for message in flatten(self.turns))
        path.write_text("".join(lines), encoding="utf-8")
        return path

    def sink(self) -> str:
        """Where to add a turn. Bulky ones would pile up, so each has a conversation to itself."""
        return fresh() if self.input.bulky else KEY

    def edited(self) -> Message:
        return self.entry.message | {"edition": fresh()}

    def new_file(self, suffix: str = "") -> Path:
        return self.folder / f"{fresh()}{suffix}"


def fresh() -> str:
    return uuid.uuid4().hex


Step = Callable[[Site], Awaitable[Any]]
Interface = Callable[[Site], AbstractAsyncContextManager[Any]]


@asynccontextmanager
async def directly(_: Site) -> AsyncIterator[None]:
    yield None


class Stage(IntEnum):
    """Operations share a site, so those that change it most go last."""

    READS = 0
    ADDS = 1
    HIDES = 2
    REMOVES = 3


@dataclass(frozen=True)
class Job:
    """Something to time. Only `run` is on the clock."""

    name: str
    run: Step
    before: Step | None = None  # ahead of each run
    through: Interface = directly  # open during all its runs


@dataclass(frozen=True)
class Operation:
    name: str  # what it calls, with " + " between several, then any detail in brackets
    inputs: str  # the names of those that could hurt it
    floor: Job  # the fastest peer, or the least that the job could cost
    run: Step
    before: Step | None = None
    through: Interface = directly
    whole: bool = False  # whether its answer grows with the history
    stage: Stage = Stage.READS

    @property
    def job(self) -> Job:
        return Job(self.name, self.run, self.before, self.through)
