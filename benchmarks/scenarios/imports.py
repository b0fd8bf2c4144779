"""Importing one large pi session, against only parsing its lines."""

import json
import resource
import sys
import tempfile
from datetime import UTC, datetime, timedelta
from itertools import cycle
from pathlib import Path
from time import perf_counter

from benchmarks.bench import Bench
from benchmarks.lines import Line
from benchmarks.measure import in_fresh_process
from benchmarks.workload import flatten, make_turns
from transcript import Store
from transcript.exchange import import_paths

_COMPACT_EVERY = 4000  # messages


async def large_file(bench: Bench) -> list[Line]:
    megabytes = bench.size(1000, quick=10)
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=bench.folder) as folder:
        path = Path(folder, "session.jsonl").resolve()
        count = _write_session(path, megabytes * 10**6)
        before = await in_fresh_process(_parse, path)
        async with bench.location() as location:
            took, peak = await in_fresh_process(_import, location, path, count)
        parsing = (before + await in_fresh_process(_parse, path)) / 2
    name, target = f"import of {megabytes:,} MB", 6
    notes = (f"{count:,} messages. Indexing for search comes later, and is not included.",)
    return [
        Line(name, "ms", took, target, False, "json", took / parsing, {"json": parsing}, notes),
        Line(f"{name}, peak memory", "MB", peak, 300),
    ]


def _write_session(path: Path, size: int) -> int:
    start, count, parent = datetime(2025, 1, 1, tzinfo=UTC), 0, None
    with path.open("w") as file:
        written = file.write(json.dumps({"type": "session", "version": 3, "id": "large"}) + "\n")
        for count, message in enumerate(cycle(flatten(make_turns(1000))), 1):
            at = (start + timedelta(seconds=count)).isoformat(timespec="milliseconds")
            entries = [{"type": "message", "id": _id(count), "message": message}]
            if count % _COMPACT_EVERY == 0:
                cut = {"summary": f"Up to {count}.", "firstKeptEntryId": _id(count - 99)}
                entries.append({"type": "compaction", "id": f"c{count}", **cut})
            for entry in entries:
                record = entry | {"parentId": parent, "timestamp": at}
                written += file.write(json.dumps(record, separators=(",", ":")) + "\n")
                parent = entry["id"]
            if written >= size:
                break
    return count


def _id(number: int) -> str:
    """Scattered like pi's own, which are random."""
    return f"{number * 2654435761 % 2**32:08x}"


async def _parse(path: Path) -> float:
    start = perf_counter()
    with path.open(encoding="utf-8") as file:
        for line in file:
            json.loads(line)
    return (perf_counter() - start) * 1000


async def _import(location: str, path: Path, count: int) -> tuple[float, float]:
    async with Store.open(location) as store:
        start = perf_counter()
        [result] = [each async for each in import_paths(store, [path])]
        took = (perf_counter() - start) * 1000
    if (result.messages, result.problem_count) != (count, 0):
        raise AssertionError(f"Expected {count:,} messages and no problem: {result}")
    unit = 1 if sys.platform == "darwin" else 1024
    return took, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
