"""Words that the tables share."""

from collections.abc import AsyncIterable
from dataclasses import replace
from typing import Any

from benchmarks.survey.site import Operation, Site, Stage, fresh

# Sets of inputs.
HISTORY = "long many"
BULKY = "result steps fanout"
CONTENT = f"chinese samples images {BULKY}"
ALL = f"{HISTORY} {CONTENT}"
BULK = "plain chinese images result"  # for work on every message


def staged(stage: Stage, *operations: Operation) -> list[Operation]:
    return [replace(each, stage=stage) for each in operations]


async def drain(items: AsyncIterable[Any]) -> list[Any]:
    return [each async for each in items]


async def committed(site: Site, key: str | None = None) -> Any:
    return await site.store.commit_turn(key or site.sink(), site.turn, advancement_key=fresh())
