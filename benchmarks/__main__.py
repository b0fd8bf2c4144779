"""Time the store beside its peers. The fastest peer on each line is the one to beat."""

import argparse
import asyncio
import gc
import sqlite3
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from time import perf_counter

from benchmarks import report
from benchmarks.bench import Bench, postgres
from benchmarks.contenders import PEERS, Ours
from benchmarks.durability import durability
from benchmarks.scenarios import SCENARIOS

BACKENDS = ("sqlite", "postgres")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = [Ours.name, *(peer.name for peer in PEERS)]
    add = parser.add_argument
    add("scenarios", nargs="*", metavar="SCENARIO", help=f"of {', '.join(SCENARIOS)}; default: all")
    add("--backend", choices=BACKENDS, help="default: both")
    add("--only", nargs="+", choices=names, default=names, help="peers to run; ours always runs")
    add("--quick", action="store_true", help="small sizes, to see that it works")
    add("--json", action="store_true", help="print JSON, with every peer's figure")
    add("--dir", type=Path, default="/var/tmp", help="on a real disk, which /tmp often is not")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.scenarios if name not in SCENARIOS]:
        parser.error(f"there is no scenario {unknown[0]!r}; choose from {', '.join(SCENARIOS)}")
    if not arguments.dir.is_dir():
        parser.error(f"{arguments.dir} is not a folder; name one with --dir")
    return arguments


async def run(bench: Bench, scenarios: list[str]) -> report.Results:
    settings = {kind.name: await durability(bench, kind) for kind in bench.kinds}
    if not settings[Ours.name].synced:
        sys.exit(f"Commits are not synced here ({settings[Ours.name].setting}). Turn syncing on.")
    bench = replace(bench, peers=[peer for peer in bench.peers if settings[peer.name].synced])
    gc.collect()
    gc.freeze()  # or each full collection would walk every peer's imports, on someone's time
    lines = []
    for name in scenarios:
        start = perf_counter()
        found = await SCENARIOS[name](bench)
        lines += found
        # Progress carries the figures, so an interrupted run loses nothing.
        print(f"{bench.backend} {name}: {perf_counter() - start:.0f} s", file=sys.stderr)
        for line in found:
            print("", *filter(None, report.cells(line)), sep="  ", file=sys.stderr)
    database = f"SQLite {sqlite3.sqlite_version}"
    if bench.server:
        [[version]] = await postgres.execute(bench.server, "SHOW server_version")
        database = f"PostgreSQL {version}"
    return report.Results(database, settings, lines)


def main() -> None:
    arguments = parse()
    tempfile.tempdir = str(arguments.dir.resolve())  # the server's files go there too
    chosen = [peer for peer in PEERS if peer.name in arguments.only]
    distributions = [Ours.distribution, *(peer.distribution for peer in chosen)]
    about = report.header(distributions, quick=arguments.quick)
    results = {}
    for backend in [arguments.backend] if arguments.backend else BACKENDS:
        with postgres.server_url(durable=True) if backend == "postgres" else nullcontext() as url:
            if backend == "postgres" and url is None:
                about["Skipped"] = f"PostgreSQL. Install it, or set {postgres.URL_VARIABLE}."
                continue
            peers = [peer for peer in chosen if backend in peer.backends]
            bench = Bench(arguments.dir, url, peers, arguments.quick)
            results[backend] = asyncio.run(run(bench, arguments.scenarios or list(SCENARIOS)))
    if arguments.json:
        print(report.as_json(about, results))
    else:
        report.show(about, results)


if __name__ == "__main__":
    main()
