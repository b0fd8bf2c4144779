"""What a whole turn costs when PostgreSQL is a network away: its round trips, and its time."""

from statistics import median

from benchmarks import servers
from benchmarks.bench import Bench
from benchmarks.lines import Line
from benchmarks.measure import timed
from benchmarks.scenarios.hosts import play
from benchmarks.scenarios.players import Hosted
from benchmarks.workload import fresh_conversations
from engines import Host
from transcript import Store

_ADDED = 1.2  # milliseconds, to each round trip
_TRIPS = {"legacy": 9, "lossless": 14, "retrieval": 14}


async def far_server(bench: Bench) -> list[Line]:
    """Short conversations, one at a time.

    The round trips are all that the process makes until the host is idle, with its polls and its
    indexing. The time is that of a turn with `legacy`, while the host's background runs.
    """
    if not bench.server or not servers.is_local(bench.server):
        return []
    with servers.detour(bench.server, _ADDED / 1000) as trial:
        excess = await _added(bench.server, trial) - _ADDED  # the proxy's own time
    with servers.detour(bench.server, max(0, _ADDED - excess) / 1000) as detour:
        note = f"The detour added {await _added(bench.server, detour):.2f} ms."
        trips, times = {}, {}
        for engine in _TRIPS:
            trips[engine], times[engine] = await _measure(bench, engine, detour)
    return [
        *(Line(f"round trips a turn, {name}", "", trips[name], _TRIPS[name]) for name in _TRIPS),
        Line(f"one turn alone, {_ADDED} ms away", "ms", times["legacy"], 18, notes=(note,)),
    ]


async def _added(url: str, detour: servers.Detour) -> float:
    return await servers.round_trip(detour.to(url)) - await servers.round_trip(url)


async def _measure(bench: Bench, engine: str, detour: servers.Detour) -> tuple[float, float]:
    """A turn's mean round trips, and its median time."""

    async def converse(count: int) -> tuple[float, float]:
        conversations, times = fresh_conversations(count), []
        async with Hosted(host).round(conversations):
            before = detour.round_trips
            for key, turns in conversations.items():
                times += [(await timed(play(host, key, turn)))[0] for turn in turns]
            await host.idle()
            return (detour.round_trips - before) / len(times), median(times)

    async with (
        bench.location() as location,
        Store.open(detour.to(location)) as store,
        Host(store, engine, strict=True) as host,  # or a failing engine would pass as `legacy`
    ):
        await converse(bench.size(8, quick=1))  # connections, and their prepared statements
        return await converse(bench.size(24, quick=2))
