"""A scenario is a coroutine function from a `Bench` to lines of the report. List new ones here."""

from collections.abc import Awaitable, Callable

from benchmarks.bench import Bench
from benchmarks.lines import Line
from benchmarks.scenarios import (
    background,
    beside,
    commits,
    disk,
    distance,
    growth,
    hosts,
    imports,
    inspector,
    memory,
    overload,
    processes,
    reads,
    recall,
    refusals,
    scale,
    search,
    sessions,
    sizing,
    stalls,
    start_up,
    sustained,
)

SCENARIOS: dict[str, Callable[[Bench], Awaitable[list[Line]]]] = {
    "commit": commits.one_at_a_time,
    "concurrent": commits.many_at_once,
    "loop": reads.read_then_commit,
    "beside": beside.an_open_host,
    "refusals": refusals.one_among_many,
    "processes": processes.sharing_a_database,
    "sizing": sizing.sizing,
    "cold": reads.nothing_cached,
    "start": start_up.short_lived,
    "disk": disk.space,
    "scale": scale.long_conversation,
    "assembly": hosts.warm_assembly,
    "turns": hosts.whole_turns,
    "sustained": sustained.whole_turns,
    "distance": distance.far_server,
    "overload": overload.starved_server,
    "lossless": background.summaries_in_time,
    "workers": background.tormented_workers,
    "session": sessions.through_the_sdk,
    "memory": memory.footprint,
    "import": imports.large_file,
    "inspector": inspector.operating,
    "stalls": stalls.longest_stalls,
    "search": search.searching,
    "growth": growth.tenfold,
    "recall": recall.recalling,
}
