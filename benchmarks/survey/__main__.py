"""Time every operation, cold and warm, at two sizes, and list the worst gaps first."""

import argparse
import asyncio
import logging
import re
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter, process_time

from benchmarks.bench import Bench, postgres
from benchmarks.measure import in_fresh_process
from benchmarks.survey import findings, inputs, stores
from benchmarks.survey.operations import OPERATIONS
from benchmarks.survey.run import Survey


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.survey", description=__doc__)
    names = [*(each.name for each in inputs.synthetic(quick=False)), "samples"]
    add = parser.add_argument
    add("pattern", nargs="?", default="", type=re.compile, help="of operations' names")
    add("--input", nargs="+", choices=names, default=names, help="default: all")
    add("--backend", choices=("sqlite", "postgres"), help="default: both")
    add("--samples", type=Path, help="a folder of real agents' logs")
    add("--stores", type=Path, help="a folder in which to keep the stores for another run")
    add("--csv", type=Path, help="write every figure here too")
    add("--quick", action="store_true", help="a tenth of the history")
    add("--cpu", action="store_true", help="this process's CPU time, for a busy machine")
    add("--list", action="store_true", help="name the operations, and time nothing")
    return parser.parse_args()


async def take(survey: Survey, benches: list[Bench], arguments: argparse.Namespace) -> None:
    made = inputs.synthetic(quick=arguments.quick)
    if "samples" in arguments.input:
        if arguments.samples and arguments.samples.is_dir():
            made.append(await inputs.real(arguments.samples))
        else:
            print("Skipped the real samples: --samples names no folder.", file=sys.stderr)
    made = [each for each in made if each.name in arguments.input and survey.paired_with(each)]
    start = perf_counter()
    largest = [(each, each.size * inputs.FACTOR) for each in made if each.past]
    await asyncio.gather(  # side by side, since nothing is being timed yet
        *(in_fresh_process(stores.build, bench, *each) for bench in benches for each in largest)
    )
    print(f"the largest stores: {perf_counter() - start:.0f} s", file=sys.stderr)
    for bench in benches:
        for each in made:
            await survey.take(bench, each)


def main() -> None:
    arguments = parse()
    chosen = [each for each in OPERATIONS if arguments.pattern.search(each.name)]
    if arguments.list:
        for each in chosen:
            print(f"{each.name}: {each.inputs}; against {each.floor.name}")
        return
    logging.disable(logging.INFO)  # which the MCP library turns on for the whole process
    survey = Survey(chosen, process_time if arguments.cpu else perf_counter)
    with ExitStack() as stack:
        tempfile.tempdir = "/var/tmp"  # a real disk, which /tmp often is not
        folder = arguments.stores or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        benches = [] if arguments.backend == "postgres" else [Bench(folder)]
        if arguments.backend != "sqlite":
            if url := stack.enter_context(stores.kept_server(folder)):
                benches.append(Bench(folder, url))
            else:
                advice = f"Install it, or set {postgres.URL_VARIABLE}."
                print(f"Skipped PostgreSQL. {advice}", file=sys.stderr)
        asyncio.run(take(survey, benches, arguments))
    if rows := findings.worst_first(survey.findings):
        print(findings.table(rows))
        if arguments.csv:
            findings.write_csv(rows, arguments.csv)
    if survey.failures or not rows:
        sys.exit("\n".join(survey.failures) or "No operation has that name and input. See --list.")


if __name__ == "__main__":
    main()
