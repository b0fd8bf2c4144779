"""Whole turns through a default host, with drafts, call records and indexing, until all is done.

Every round has new conversations and new text. Ours ends when the host is idle, so all that the
host does on a peer's time is to poll, once a second, and find nothing.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from statistics import mean, median
from time import perf_counter, process_time
from typing import Any, NamedTuple

from benchmarks.bare import bare_writes
from benchmarks.bench import Bench
from benchmarks.contenders import Ours, langgraph, openai_agents
from benchmarks.contenders.base import WrongAnswer
from benchmarks.lines import RATE, Line, versus
from benchmarks.measure import interleave
from benchmarks.scenarios.players import SYNCS, Floor, Graph, Hosted, Player, Runner
from benchmarks.workload import LENGTH, flatten, fresh_conversations, gist
from engines import Host

FLOOR = f"{SYNCS} bare syncs"
_RIVALS = {
    Runner: "",
    Graph: ", beside LangGraph",
    Floor: ", beside bare syncs",
}  # in a line's name


class Load(NamedTuple):
    conversations: int  # in each round
    at_once: int
    length: int = LENGTH


class Run(NamedTuple):
    rate: float
    cpu: float  # of this process, in milliseconds a turn
    sent: float  # messages in a turn's last model call, on average


async def whole_turns(bench: Bench) -> list[Line]:
    alone = Load(bench.size(8, quick=2), 1)
    crowd = Load(64, 64, bench.size(LENGTH, quick=2))
    lines = []
    async with _players(bench) as players:
        for player in players.values():
            await run(player, crowd._replace(length=1))  # connections, and the tokenizer
            await run(player, Load(1, 1))
        for name, load, target in (
            ("whole turns, one at a time", alone, bench.target(sqlite=1.5, postgres=2)),
            ("whole turns, 64 at once", crowd, bench.target(sqlite=3, postgres=4)),
        ):
            lines += await _compare(name, players, load, bench.rounds, target)
    return lines


async def long_conversation(bench: Bench) -> list[Line]:
    """It soon fills our window, and then prunes and compacts as it goes.

    LangGraph is left out, since by default each of its steps stores the whole history again.
    """
    long = Load(1, 1, bench.size(400, quick=12))
    async with _players(bench) as every:
        players = {name: each for name, each in every.items() if not isinstance(each, Graph)}
        for player in players.values():
            await run(player, Load(1, 1))
        name = f"whole turns, {long.length} in one conversation"
        return await _compare(name, players, long, bench.size(3, quick=1), None)


async def run(player: Player, load: Load) -> Run:
    conversations = fresh_conversations(load.conversations, load.length)
    waiting, counts = iter(conversations.items()), []
    last: dict[str, list[Any]] = {}

    async def converse() -> None:
        for key, turns in waiting:
            for turn in turns:
                last[key] = await player.play(key, turn)
                counts.append(len(last[key]))

    async with player.round(conversations):
        start, cpu = perf_counter(), process_time()
        await asyncio.gather(*(converse() for _ in range(load.at_once)))
        await player.catch_up()
        took, cpu = perf_counter() - start, process_time() - cpu
    compacts = isinstance(player, Hosted) and load.length > LENGTH
    if not compacts and not isinstance(player, Floor):
        for key, turns in conversations.items():
            if list(map(player.gist, last[key])) != list(map(gist, flatten(turns)[:-1])):
                raise WrongAnswer(f"{type(player).__name__} did not send the whole history.")
    return Run(len(counts) / took, cpu * 1000 / len(counts), mean(counts))


async def _compare(
    name: str, players: Mapping[str, Player], load: Load, rounds: int, target: float | None
) -> list[Line]:
    """A line for each kind of rival. The target is against the `Runner`."""
    runs: dict[Player, list[Run]] = defaultdict(list)

    async def sample(player: Player, _: int) -> list[float]:
        runs[player].append(await run(player, load))
        return [runs[player][-1].rate]

    def notes(other: str) -> tuple[str, ...]:
        ours, theirs = (
            Run(*map(median, zip(*runs[players[each]], strict=True))) for each in (Ours.name, other)
        )
        cpu = f"CPU a turn: {ours.cpu:.1f} ms, and {theirs.cpu:.1f} ms for {other}"
        sent = f"Messages a call: {ours.sent:.0f}, and {theirs.sent:.0f} for {other}"
        return (cpu, sent) if theirs.sent else (cpu,)

    rates = await interleave(players, rounds, sample, patience=math.inf)
    lines = []
    for kind, suffix in _RIVALS.items():
        figures = {n: rates[n] for n, each in players.items() if isinstance(each, Hosted | kind)}
        line = versus(name + suffix, RATE, figures, target if kind is Runner else None)
        if line.against:
            lines.append(replace(line, notes=notes(line.against)))
        elif kind is Runner:
            lines.append(line)
    return lines


@asynccontextmanager
async def _players(bench: Bench) -> AsyncIterator[dict[str, Player]]:
    sessions = openai_agents.SQLAlchemy if bench.server else openai_agents.SQLite
    peers = [peer for peer in bench.peers if issubclass(peer, sessions | langgraph.Default)]
    async with (
        replace(bench, peers=peers).contenders() as contenders,
        bench.location() as location,
        bare_writes(bench, location) as write,
    ):
        players: dict[str, Player] = {FLOOR: Floor(write)}
        for name, each in contenders.items():
            if isinstance(each, Ours):
                players[name] = Hosted(await each.cleanup.enter_async_context(Host(each.store)))
            elif isinstance(each, langgraph.Default):
                players[f"Graph, {name}"] = Graph(each)
            elif isinstance(each, sessions):
                players[f"Runner, {name}"] = Runner(each)
        yield players
