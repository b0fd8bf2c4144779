"""Whole turns through a default host, with drafts, call records and indexing, until all is done."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from importlib import import_module
from statistics import mean
from time import perf_counter, process_time
from typing import NamedTuple

from benchmarks.bare import bare_writes
from benchmarks.bench import Bench
from benchmarks.contenders import Ours, openai_agents
from benchmarks.contenders.base import WrongAnswer
from benchmarks.lines import RATE, Line
from benchmarks.measure import within
from benchmarks.scenarios.hosts import play
from benchmarks.workload import Turn, make_turns
from engines import Host
from transcript.messages.codec import encode

# A turn of two model calls and a tool is on disk at each of these: its input, the start of each
# call, each reply with the end of its call, the tool's result, and the commit.
SYNCS = 7
FLOOR = f"{SYNCS} bare syncs"
_PATIENCE = 20  # seconds, after which no conversation begins another turn


class Player(NamedTuple):
    play: Callable[[str, Turn], Awaitable[int]]  # gives the messages in its last model call
    finish: Callable[[int], Awaitable[None]] | None = None  # given the number of turns played


class _Run(NamedTuple):
    rate: float
    cpu: float  # of this process, in milliseconds a turn
    sent: float  # messages, on average


Entrant = Callable[[Bench, str], AbstractAsyncContextManager[Player]]


async def whole_turns(bench: Bench) -> list[Line]:
    """The one conversation soon fills its window, and then prunes and compacts as it goes."""
    entrants: dict[str, Entrant] = {Ours.name: _host, FLOOR: _floor}
    if (peer := _sessions(bench)) in bench.peers:
        entrants[f"Runner, {peer.name}"] = _runner
    lines = []
    for conversations, each in ((1, bench.size(400, quick=8)), (64, bench.size(16, quick=1))):
        turns = make_turns(conversations * each)
        runs = {
            name: await _run(bench, way, turns, conversations) for name, way in entrants.items()
        }
        ours, name = runs.pop(Ours.name), f"whole turns, {conversations} at once"
        rates = {other: run.rate for other, run in runs.items()}
        for other, run in runs.items():
            notes = (
                f"CPU a turn: {ours.cpu:.1f} ms, and {run.cpu:.1f} ms for {other}",
                f"Messages a call: {ours.sent:.0f}, and {run.sent:.0f} for {other}",
            )
            ratio = ours.rate / run.rate
            lines.append(Line(name, RATE, ours.rate, None, True, other, ratio, rates, notes))
    return lines


async def _run(bench: Bench, entrant: Entrant, turns: list[Turn], conversations: int) -> _Run:
    sent = []

    async def converse(number: int) -> None:
        for turn in within(_PATIENCE, turns[number::conversations]):
            sent.append(await player.play(f"chat/{number}", turn))

    async with bench.location() as location, entrant(bench, location) as player:
        await player.play("warm-up", turns[0])
        start, cpu = perf_counter(), process_time()
        await asyncio.gather(*map(converse, range(conversations)))
        played = len(sent)
        if player.finish:
            await player.finish(played)
        rate = played / (perf_counter() - start)
        return _Run(rate, (process_time() - cpu) * 1000 / played, mean(sent))


@asynccontextmanager
async def _host(_: Bench, location: str) -> AsyncIterator[Player]:
    async def finish(played: int) -> None:
        await host.idle()
        listing = await ours.store.conversations(prefix="chat/")
        if sum(each.turns for each in listing.items) != played:
            raise WrongAnswer("The store lacks turns that were played.")
        if await ours.store.index():
            raise WrongAnswer("The host was idle before its index had caught up.")

    async def turn(key: str, messages: Turn) -> int:
        return len((await play(host, key, messages)).contexts[-1].messages)

    async with Ours(location) as ours, Host(ours.store) as host:
        yield Player(turn, finish)


@asynccontextmanager
async def _floor(bench: Bench, location: str) -> AsyncIterator[Player]:
    async def turn(_: str, messages: Turn) -> int:
        texts = [encode(message)[0] for message in messages]
        for text in texts + [""] * (SYNCS - len(texts)):
            await write(text)
        return 0

    async with bare_writes(bench, location) as write:
        yield Player(turn)


@asynccontextmanager
async def _runner(bench: Bench, location: str) -> AsyncIterator[Player]:
    """By default it sends the whole history, counts no tokens, and keeps no draft or index."""
    play = import_module("benchmarks.contenders.agents_runner").play
    async with _sessions(bench)(location) as sessions:
        yield Player(lambda key, turn: play(sessions.session(key), turn))


def _sessions(bench: Bench) -> type[openai_agents.SQLAlchemy | openai_agents.SQLite]:
    return openai_agents.SQLAlchemy if bench.server else openai_agents.SQLite
