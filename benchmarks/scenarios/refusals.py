"""What one refused commit costs those that are written at the same time."""

import asyncio
import math
import uuid

from benchmarks.bench import Bench
from benchmarks.contenders.base import WrongAnswer
from benchmarks.lines import Line, share
from benchmarks.measure import interleave, timed
from benchmarks.scenarios.commits import CONVERSATIONS
from benchmarks.workload import Turn, fresh_turns
from transcript import Store, TurnConflict


async def one_among_many(bench: Bench) -> list[Line]:
    """Both rates count every answer, so a refusal that cost as much as a commit would give 1."""
    bursts = bench.size(16, quick=4)

    async def sample(refusing: bool, number: int) -> list[float]:
        places = [(number + n * CONVERSATIONS // bursts) % CONVERSATIONS for n in range(bursts)]
        return [await _burst(store, place if refusing else None) for place in places]

    async with bench.location() as location, Store.open(location) as store:
        for refused in (None, 0):  # conversations, connections and statements
            await _burst(store, refused)
        cases = {"one": True, "none": False}
        rates = await interleave(cases, bench.rounds, sample, patience=math.inf)
    name = f"{CONVERSATIONS} commits at once, one refused"
    return [share(name, rates["one"], rates["none"], "none refused", 0.8)]


async def _burst(store: Store, refused: int | None) -> float:
    """Answers a second, to one commit in each conversation."""

    async def commit(number: int, turn: Turn) -> str:
        try:
            result = await store.commit_turn(
                f"chat-{number}",
                turn,
                advancement_key=uuid.uuid4().hex,
                after_key="never committed" if number == refused else None,
            )
        except TurnConflict:
            return "refused"
        return result.status

    commits = [commit(*each) for each in enumerate(fresh_turns(CONVERSATIONS))]
    elapsed, answers = await timed(asyncio.gather(*commits))
    if answers != ["refused" if n == refused else "committed" for n in range(CONVERSATIONS)]:
        raise WrongAnswer("The commit with the wrong key, and no other, must be refused.")
    return CONVERSATIONS / elapsed * 1000
